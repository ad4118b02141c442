"""What `elf eval` and `elf replay` print."""

import json
import linecache
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from elf import console
from elf.data.config import FROM_PYTHON
from elf.pictures import Picture
from elf.redaction import redacted
from elf.rundir.directory import RunDir
from elf.rundir.saver import BestConfig
from elf.runs.replay import Examination

_SHOWN = 5
"""How many rows and parameters a replay lists."""
_SHOWN_CHARACTERS = 200

_Scores = Mapping[str, Mapping[str, Any]]
"""The scores on one evaluation set, by the name of the weights."""


def score_tables(step: int, metrics: Mapping[str, Any], best_config: BestConfig | None) -> Iterator[str]:
    """Yields a heading and a table for each evaluation set."""
    by_set: dict[str, dict[str, dict[str, Any]]] = {}
    for key, value in metrics.items():
        if key.count("/") > 1:
            prefix, name, metric = key.split("/", 2)
            by_set.setdefault(prefix, {}).setdefault(name, {})[metric] = value
    for prefix, rows in by_set.items():
        examples = metrics.get(f"{prefix}/examples")
        size = f", on {console.count_text(int(examples), 'example')}" if examples else ""
        yield f"{prefix} at step {step}{size}:"
        yield _table(rows, _mark_best(rows, best_config) if len(rows) > 1 else {})


def _mark_best(rows: _Scores, config: BestConfig | None) -> dict[str, str]:
    """Returns a mark for the best weights. The metric of `checkpoint.best` decides, or else the loss."""
    criteria = [BestConfig(metric="loss", mode="min")]
    if config:
        criteria.insert(0, BestConfig(metric=config.metric.split("/", 2)[-1], mode=config.mode))
    for criterion in criteria:
        scores = {name: value for name, row in rows.items() if (value := criterion.score(row)) is not None}
        if scores:
            return {max(scores, key=scores.__getitem__): f"<- best {criterion.metric}"}
    return {}


def _table(rows: _Scores, marks: Mapping[str, str]) -> str:
    """Returns the numbers in columns, followed by any scores that are text or images."""
    columns: list[str] = []
    texts = []
    for name, row in rows.items():
        for metric, value in row.items():
            if isinstance(value, str):
                texts.append(f"\n{name} {metric}:\n{value}")
            elif isinstance(value, Picture):
                texts.append(f"{name} {metric} is an image of {value.width} x {value.height} pixels.")
            elif metric not in columns:
                columns.append(metric)
    lines = []
    for name, row in rows.items():
        numbers = [f"{row.get(column, math.nan):.6g}" for column in columns]
        lines.append([name, *numbers, marks.get(name, "")])
    return "\n".join([console.table(["weights", *columns, ""], lines), *texts])


def replay_lines(found: Examination, rundir: RunDir, overrides: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yields what stands out in the step, and the commands that make the run again without it."""
    yield f"\nStep {found.step} has a loss of {found.loss:.8g}."
    if found.skip_reason:
        yield f"It is skipped: {found.skip_reason}."
    yield from _row_lines(found)
    yield from _parameter_lines(found)
    if origin := found.not_finite:
        yield f"\n{origin}"
        if code := linecache.getline(origin.file or "", origin.line or 0).strip():
            yield f"    {code}"
    yield from _fork_lines(found, rundir, overrides)


def _row_lines(found: Examination) -> Iterator[str]:
    median = found.rows[len(found.rows) // 2].loss
    phase = f" in the phase {found.phase}" if found.phase else ""
    yield f"\nThe worst of its {len(found.rows):,} rows{phase}, where the median has {median:.4g}:"
    for row in found.rows[:_SHOWN]:
        source = f" ({row.source})" if row.source else ""
        yield f"  {row.loss:>10.4g}  {row.where}{source}"
        if row.text is not None:  # `repr` keeps a corrupt text from sending commands to the terminal.
            yield f"{'':14}{row.text[:_SHOWN_CHARACTERS]!r}{' ...' if row.text[_SHOWN_CHARACTERS:] else ''}"


def _parameter_lines(found: Examination) -> Iterator[str]:
    def growth(name: str) -> float:
        """Returns how many times larger the gradient is than on the batch before."""
        before = found.grad_norms_before.get(name, math.nan)
        return found.parameters[name]["grad_norm"] / before if before > 0 else math.nan

    def rank(name: str) -> tuple[bool, float, float]:
        norm = found.parameters[name]["grad_norm"]
        if not math.isfinite(norm):
            return True, 0, 0
        return False, 0 if math.isnan(growth(name)) else growth(name), norm

    rows = []
    for name in sorted(found.parameters, key=rank, reverse=True)[:_SHOWN]:
        norms = found.parameters[name]
        grown = "" if math.isnan(growth(name)) else f"{growth(name):.3g} x"
        rows.append([name, f"{norms['grad_norm']:.4g}", grown, f"{norms['norm']:.4g}", f"{norms['update_norm']:.4g}"])
    yield "\nThe parameters whose gradients stand out:"
    yield console.table(["parameter", "gradient", "against the batch before", "norm", "update"], rows)


def _fork_lines(found: Examination, rundir: RunDir, overrides: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yields a command for each start on the way, since each trained with its own config. `overrides` are replay's."""
    last = found.starts[-1].config
    skip_steps = [*last["guard"].get("skip_steps", []), [found.step, found.step]]
    if FROM_PYTHON in (last["task"]["name"], last["data"]["train"], last["data"]["eval"]):
        yield f"\nTo skip this step, fork the run from before it, with guard.skip_steps: {skip_steps}."
        return
    yield "\nTo fork the run from before this step, and skip it:"
    stored = rundir.read_config().values
    stops = [start.step for start in found.starts[1:]]
    for start, stop in zip(found.starts, [*stops, None], strict=True):
        config = redacted(start.config)
        if found.checkpoint is not None:
            config |= {"init": {"from": str(rundir), "state": "all", "step": found.checkpoint}}
        if stop is None:
            config |= {"guard": config["guard"] | {"skip_steps": skip_steps}}
        words = ["elf", "train", f"--config={rundir.config_file}", f"--workdir={rundir}-without-{found.step}"]
        words += [f"--config.{key}={json.dumps(value)}" for key, value in _flags(stored, config)]
        words += [f"--config.{key}={redacted(value)}" for key, value in overrides]
        if stop is not None:
            words.append(f"--stop_after_step={stop}")
        yield shlex.join(words)


def _flags(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the keys and values that turn one config into the other."""
    for section, values in wanted.items():
        before = stored.get(section)
        if isinstance(before, Mapping) and isinstance(values, Mapping) and before.keys() == values.keys():
            yield from ((f"{section}.{key}", value) for key, value in values.items() if value != before[key])
        elif values != before:
            yield section, values
