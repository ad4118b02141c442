"""Races whole programs on one machine: only one runs at a time, in short turns, and the others are stopped.

So a drift in the machine's speed meets all alike, and no program's threads work during another's turn.
A program reports by printing lines that start with `step N`, as elf's log does.
"""

import contextlib
import dataclasses
import os
import re
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence

import numpy as np

_PATIENCE = 120


@dataclasses.dataclass(frozen=True)
class Ratio:
    whole: float
    parts: np.ndarray
    rates: tuple[float, float]

    def __str__(self) -> str:
        spread = f"{self.parts.min():.2f} to {self.parts.max():.2f}"
        return f"{self.whole:.2f} ({spread}; {self.rates[0]:.4g} / {self.rates[1]:.4g} steps a second)"


class Runner:
    def __init__(self, command: Sequence[object], stack: contextlib.ExitStack) -> None:
        self.clock, self.marks, self._rest = 0.0, [(0.0, 0)], b""
        self._errors = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        env = os.environ | {"PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=self._errors, env=env)
        self._process = stack.enter_context(process)
        stack.callback(process.kill)
        process.send_signal(signal.SIGSTOP)

    @property
    def step(self) -> int:
        return self.marks[-1][1]

    def run(self, seconds: float) -> None:
        """Its clock moves only in here."""
        started, pipe = time.perf_counter(), self._process.stdout.fileno()
        self._process.send_signal(signal.SIGCONT)
        while (left := started + seconds - time.perf_counter()) > 0:
            if select.select([pipe], [], [], left)[0]:
                self._note(os.read(pipe, 2**16), self.clock + time.perf_counter() - started)
        self._process.send_signal(signal.SIGSTOP)
        self.clock += time.perf_counter() - started
        if self.clock > self.marks[-1][0] + _PATIENCE:
            raise RuntimeError(f"{self._process.args} has reported no step for {_PATIENCE} s.")

    def _note(self, output: bytes, now: float) -> None:
        if not output:
            self._errors.seek(0)
            raise RuntimeError(f"{self._process.args} ended early:\n{self._errors.read().decode()[-3000:]}")
        lines, _, self._rest = (self._rest + output).rpartition(b"\n")
        self.marks += [(now, int(step)) for step in re.findall(rb"^step (\d+)", lines, re.M)]


def race(
    commands: Mapping[str, Sequence[object]], *, warm_up: int, steps: int, parts: int, turn: float = 0.25
) -> dict[str, Ratio]:
    """The first program's speed over each other's, while it makes `steps`, and in equal `parts` of those."""
    with contextlib.ExitStack() as stack:
        runners = {name: Runner(command, stack) for name, command in commands.items()}
        for runner in runners.values():
            while runner.step < warm_up or len(runner.marks) < 3:
                runner.run(turn)
        first, *others = runners.values()
        starts, last_step = [runner.clock for runner in runners.values()], first.step + steps
        while first.step <= last_step + steps // parts // 10:
            for runner in runners.values():
                runner.run(turn)
        for runner in others:  # one more report each, to lie beyond the end
            reports = len(runner.marks)
            while len(runner.marks) == reports:
                runner.run(turn)
    times, counts = np.array(first.marks).T
    edges = np.interp(np.interp(starts[0], times, counts) + np.linspace(0, steps, parts + 1), counts, times) - starts[0]
    own, *theirs = (
        np.diff(np.interp(start + edges, *np.array(runner.marks).T))
        for start, runner in zip(starts, runners.values(), strict=True)
    )
    return {
        name: Ratio(own.sum() / made.sum(), own / made, (own.sum() / edges[-1], made.sum() / edges[-1]))
        for name, made in zip(list(runners)[1:], theirs, strict=True)
    }
