"""What a late resume, a large save and a long run cost."""

import concurrent.futures
import contextlib
import dataclasses
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import elf
from elf.config.schema import Timeline
from elf.rundir.checkpoints import read_arrays, read_manifest
from elf.rundir.directory import RunDir
from elf.rundir.saver import CheckpointConfig, Saver, Scoreboard
from scripts.bench._shared import QUIET, problem, ratio, reporting, seconds

SMALL = QUIET | {"steps": 2 * 10**7, "batch_size": 32, "log": {"every": 10}}


def run_at(workdir: Path, step: int) -> None:
    """A run of 10 steps, relabelled as being at `step`, with a line of metrics for every 50 steps before it."""
    with elf.iterate(SMALL, workdir, **problem(3, 32)) as run:
        record = next(run)
    if step > 10:
        rundir = RunDir(workdir)
        early = read_manifest(rundir.checkpoints.at(10))
        arrays = read_arrays(rundir.checkpoints.at(10), early, dict.fromkeys(early.arrays))
        arrays["step"] = arrays["step"] * 0 + step
        parts = early.state_dicts
        moved = {**parts, **{name: parts[name] | {"step": step} for name in ("data", "metrics")}}
        late = dataclasses.replace(early, step=step, state_dicts=moved, probe=None)  # Its batch is another.
        scoreboard = Scoreboard(rundir, None, early.run)
        saver = Saver(rundir, CheckpointConfig(keep=1), Timeline(step), 0, scoreboard, lambda: None)
        saver.save(late, arrays)
        saver.wait()
        with (workdir / "metrics.jsonl").open("w") as file:
            file.writelines(json.dumps({"step": s, **record.metrics}) + "\n" for s in range(50, step + 1, 50))


def resume_seconds(workdir: Path) -> float:
    with contextlib.ExitStack() as stack:
        return seconds(lambda: next(stack.enter_context(elf.iterate(SMALL, workdir, **problem(3, 32)))))


def large_saves(workdir: Path) -> str:
    """A save comes just before its step's record, so it blocks for as long as that record takes more than others."""
    config = {"steps": 100, "batch_size": 8, "log": {"every": 1}, "checkpoint": {"every": 4, "keep": 1}}
    shares, blocked, whole, slowed = [], [], [], []
    with elf.iterate(config, workdir, **problem(17, 2048)) as run:  # 67M parameters, two moments and an average
        next(run)
        for step in range(4, 21, 4):
            *_, plain = (seconds(run.__next__) for _ in range(2))
            blocked.append(seconds(run.__next__) - plain)
            returned = time.perf_counter()
            slowed.append(seconds(run.__next__) - plain)
            while not RunDir(workdir).checkpoints.at(step).path.exists():
                time.sleep(0.01)
            whole.append(blocked[-1] + time.perf_counter() - returned)
            shares.append(blocked[-1] / whole[-1])
            time.sleep(2)  # for the rotation
    text = "{:.3f} ({:.2f} s / {:.2f} s). The next step, which shares the cores with the save, takes {:.2f} s more."
    return text.format(*map(statistics.median, (shares, blocked, whole, slowed)))


def peak_memory(workdir: Path) -> list[int]:
    """After 50,000 steps and after 500,000, with the same logs, evaluations and saves all the way."""
    config = {"steps": 500_000, "batch_size": 32, "checkpoint": {"every": 5000}, "eval": {"every": 2500}}
    given = problem(3, 32)
    with (
        reporting(),
        elf.iterate(config | {"log": {"every": 500}}, workdir, **given, eval_data=given["train_data"]) as run,
    ):
        return [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss for r in run if r.step in (50_000, 500_000)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, reporting() as report:
        early, late, large, long = (Path(temporary, name) for name in ("early", "late", "large", "long"))
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            first, last = fresh_process.submit(peak_memory, long).result()
        report(f"Peak memory, after 10 times the steps / before (flat is 1): {last / first:.3f}")
        run_at(early, 10)
        run_at(late, 10**7)
        times = ratio(lambda: resume_seconds(late), lambda: resume_seconds(early), turns=9)
        report(f"Time to resume, at step 10^7 / at step 10 (the same is 1): {times}")
        report(f"Saving 1.07 GB, time blocked / whole time (at most 0.1): {large_saves(large)}")
