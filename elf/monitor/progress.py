"""Shows a run's progress: as a bar on a terminal, and as plain lines in a log."""

import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from elf import console
from elf.pictures import Picture

_BAR = "{n_fmt}/{total_fmt} |{bar}| {desc}, {rate_noinv_fmt}, ETA {remaining}"


class Progress:
    def __init__(self, first_step: int, total_steps: int) -> None:
        self._first_step = first_step
        self._total_steps = total_steps
        self._bar = console.bar(initial=first_step, total=total_steps, unit=" steps", bar_format=_BAR, desc="compiling")
        self._started = time.monotonic()

    def update_bar(self, step: int, loss: float, mean_loss: float, learning_rate: float) -> None:
        self._bar.set_description_str(f"loss {loss:.4g} (mean {mean_loss:.4g}), lr {learning_rate:.3g}", refresh=False)
        self._bar.update(step - self._bar.n)

    def show_record(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Prints the scores of an evaluation, and the training metrics too if there is no bar."""
        groups = _by_prefix(metrics)
        if self._bar.disable and "train" in groups:
            shown = {name: value for name, value in groups["train"].items() if name != "skipped" or value}
            console.say(f"step {step}/{self._total_steps}  {_format(shown)}{self._speed(step, metrics)}")
        for prefix, values in groups.items():
            if _is_scores(prefix):
                console.say(f"step {step}/{self._total_steps}  {prefix}  {_format(values)}")

    def show_summary(
        self,
        step: int,
        skipped: int,
        last_record: Mapping[str, Any],
        seconds: Mapping[str, float],
        checkpoint: object,
        reason_to_end: str | None,
    ) -> None:
        duration = tqdm.format_interval(time.monotonic() - self._started)
        steps_made = step - self._first_step
        is_finished = bool(reason_to_end) or step >= self._total_steps
        verb = "Finished" if is_finished else "Stopped"
        made = console.count_text(steps_made, "step")
        lines = [f"{verb} at step {step}/{self._total_steps}: {made} in {duration}, {skipped} skipped in all."]
        if reason_to_end and step < self._total_steps:
            lines.append(f"  {reason_to_end}")
        if last_record["step"] == step:
            lines += _record_lines(last_record)
        if steps_made:
            shares = {kind: spent / sum(seconds.values()) for kind, spent in seconds.items()}
            listed = "  ".join(f"{kind} {share:.0%}" for kind, share in shares.items() if share >= 0.005)
            lines.append(f"  {'time':<10} {listed}")
        if checkpoint:
            hint = "" if is_finished else " Run it again to go on, without any --stop_after_step."
            lines.append(f"Saved in {checkpoint}.{hint}")
        console.say("\n".join(lines))

    def close(self) -> None:
        self._bar.close()

    def _speed(self, step: int, metrics: Mapping[str, Any]) -> str:
        text = ""
        if speed := metrics.get("perf/steps_per_second"):
            eta = tqdm.format_interval((self._total_steps - step) / speed)
            text += f"  {tqdm.format_sizeof(speed)} steps/s  ETA {eta}"
        if tokens := metrics.get("perf/tokens_per_second"):
            text += f"  {tqdm.format_sizeof(tokens)} tokens/s"
        if mfu := metrics.get("perf/mfu"):
            text += f"  MFU {mfu:.1%}"
        return text


def _record_lines(record: Mapping[str, Any]) -> list[str]:
    lines = []
    for prefix, values in _by_prefix(record).items():
        line = f"  {prefix:<10} {_format(values)}"
        if prefix == "train":
            lines.append(line)
        elif _is_scores(prefix):
            examples = record.get(f"{prefix.partition('/')[0]}/examples")
            lines.append(f"{line}  on {console.count_text(int(examples), 'example')}" if examples else line)
    return lines


def _is_scores(prefix: str) -> bool:
    return prefix.startswith("eval") and "/" in prefix


def _by_prefix(metrics: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the metrics in groups such as `train` and `eval/ema`."""
    groups: dict[str, dict[str, Any]] = {}
    for name, value in metrics.items():
        if name.startswith("train/loss_max") and not _has_spike(metrics):
            continue
        *prefix, short_name = name.split("/", 2 if name.startswith("eval") else 1)
        groups.setdefault("/".join(prefix), {})[short_name] = value
    return groups


def _has_spike(metrics: Mapping[str, Any]) -> bool:
    """The worst step is printed only if it stands out."""
    mean, worst = metrics.get("train/loss"), metrics.get("train/loss_max")
    return isinstance(mean, float) and isinstance(worst, float) and worst - mean > 2 * abs(mean)


def _format(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {_format_value(value)}" for name, value in values.items())


def _format_value(value: Any) -> str:
    if isinstance(value, Picture | Mapping):  # A stored record has a mapping in a picture's place.
        return "(an image)"
    return f"{value:.4g}" if isinstance(value, float) else f"{value!r:.80}"
