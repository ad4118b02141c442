"""How fast a run goes and where its time goes: the `perf/...` metrics, and the profiler."""

import collections
import contextlib
import re
import resource
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax

from elf import console
from elf.errors import warn

KINDS = ("training", "starting", "compiling", "data", "evaluating", "saving", "sampling")
_STARVED_SHARE = 0.25
_STARVED_SECONDS = 1.0

# Dense bfloat16 TFLOP/s of one device, by whole words of its `device_kind`.
_PEAKS = {
    "TPU v4": 275,
    "TPU v4 lite": 137,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
    "TPU7": 1153.5,
    "TPU7x": 1153.5,
    "A100": 312,
    "H100": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H200": 989,
    "H200 NVL": 835,
    "GH200": 989,
    "B200": 2250,
    "GB200": 2500,
}


def peak_flops(device_kind: str) -> float | None:
    """Returns FLOP/s, or None for an unknown device. The longest match counts, since `H100 NVL` has `H100` in it."""
    if "MIG" in device_kind.split():  # It is only a part of the GPU that it is named after.
        return None
    matches = [name for name in _PEAKS if re.search(rf"\b{name}\b", device_kind)]
    return 1e12 * _PEAKS[max(matches, key=len)] if matches else None


class Stopwatch:
    """Assigns each second to one kind of work: that of the innermost `timing` block, or else of the last `switch`."""

    def __init__(self) -> None:
        self._kind = "starting"
        self._since = time.monotonic()
        self._seconds: dict[str, float] = collections.defaultdict(float)

    def switch(self, kind: str) -> str:
        """Starts timing another kind of work, and returns the kind before."""
        before = self._kind
        now = time.monotonic()
        self._seconds[before] += now - self._since
        self._kind = kind
        self._since = now
        return before

    @contextlib.contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        before = self.switch(kind)
        try:
            yield
        finally:
            self.switch(before)

    def read(self) -> dict[str, float]:
        self.switch(self._kind)
        return {kind: self._seconds[kind] for kind in KINDS}


class Throughput:
    """Makes the `perf/...` metrics of each record."""

    def __init__(self, stopwatch: Stopwatch, batch_size: int, peak_steps_per_second: float | None) -> None:
        """`peak_steps_per_second` is what the devices' peak FLOP/s would allow, where that is known."""
        self._stopwatch = stopwatch
        self._batch_size = batch_size
        self._peak_steps_per_second = peak_steps_per_second
        self._reported = dict.fromkeys(KINDS, 0.0)
        self._last_measurement: tuple[int, float] | None = None
        """The steps that were done by then, and the seconds that had gone into them."""
        self._steps_per_second: float | None = None
        self._has_warned = False

    def start(self, step: int) -> None:
        """Starts measuring at the first call. The steps before it do not count, since they fill the pipeline."""
        if not self._last_measurement:
            self._stopwatch.switch("training")
            self._last_measurement = step, _step_seconds(self._stopwatch.read())

    def metrics(self, steps_done: int, tokens_per_step: float | None) -> dict[str, float]:
        """Returns the figures since the last call.

        Records are written late, so the speed goes by the steps that the device has done, not by the record's step.
        Records that are written together share one measurement.
        """
        metrics = self._shares() | _peak_memory()
        if self._last_measurement and steps_done > self._last_measurement[0]:
            steps_before, seconds_before = self._last_measurement
            seconds = _step_seconds(self._reported)
            self._steps_per_second = (steps_done - steps_before) / max(seconds - seconds_before, 1e-9)
            self._last_measurement = steps_done, seconds
        if speed := self._steps_per_second:
            metrics["perf/steps_per_second"] = speed
            metrics["perf/examples_per_second"] = speed * self._batch_size
            if tokens_per_step:
                metrics["perf/tokens_per_second"] = speed * tokens_per_step
            if self._peak_steps_per_second:
                metrics["perf/mfu"] = speed / self._peak_steps_per_second
        self._warn_if_starved(self._reported)
        return metrics

    def _shares(self) -> dict[str, float]:
        """Returns the time since the last call, and its shares."""
        now = self._stopwatch.read()
        spent = {kind: now[kind] - self._reported[kind] for kind in KINDS}
        self._reported = now
        seconds = max(sum(spent.values()), 1e-9)
        return {"perf/seconds": seconds} | {f"perf/share/{kind}": spent[kind] / seconds for kind in KINDS}

    def _warn_if_starved(self, seconds: dict[str, float]) -> None:
        share = seconds["data"] / max(_step_seconds(seconds), 1e-9)
        if share > _STARVED_SHARE and seconds["data"] > _STARVED_SECONDS and not self._has_warned:
            self._has_warned = True
            warn(
                f"data is the bottleneck: the devices wait for batches {share:.0%} of the time. "
                "Raise data.workers, or move work from the task's `transform` into `prepare` or onto the device."
            )


class Profiler:
    """Captures a JAX trace of a few steps."""

    def __init__(self, folder: Path, steps: range) -> None:
        """It traces the steps that start when one of `steps` are done."""
        self._folder = folder
        self._steps = steps
        self._is_on = False

    def update(self, step: int) -> None:
        """Starts or ends the trace when so many steps are done. No step may be in flight at either point."""
        if step not in self._steps:
            self.close()
        elif not self._is_on:
            jax.profiler.start_trace(self._folder)
            self._is_on = True

    def close(self) -> None:
        if self._is_on:
            self._is_on = False
            jax.profiler.stop_trace()
            console.say(f"The trace is in {self._folder / 'plugins/profile'}.")


def _step_seconds(seconds: Mapping[str, float]) -> float:
    return seconds["training"] + seconds["data"]


def _peak_memory() -> dict[str, float]:
    """Returns the peaks so far. A CPU device reports none."""
    unit = 1 if sys.platform == "darwin" else 1024
    metrics: dict[str, float] = {"perf/host_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()]
    if all(peaks):
        metrics["perf/device_memory_bytes"] = max(peaks)
    return metrics
