"""`elf replay`: what stands out in a step, and the commands that make the run again without it."""

import json
import linecache
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from elf import console
from elf.cli.flags import Flags
from elf.errors import ConfigError
from elf.redaction import redacted
from elf.rundir.directory import RunDir
from elf.runs import outputs
from elf.storage import paths

if TYPE_CHECKING:
    from elf.runs.replay import Examination

USAGE = "Usage: elf replay --workdir=runs/a --step=1200 [--out=step.json]"
_REPLAY = outputs.json_kind("a replay", ["step", "rows", "parameters", "not_finite"])
_SHOWN = 5
_SHOWN_CHARACTERS = 200


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.text("workdir", "The run to look into. It may be live, and nothing in it is changed.", required=True)
    flags.number("step", "The step to make again, counted from 1.", least=1)
    flags.text("out", "A JSON file to write all rows and parameters to.")
    values = flags.parse(arguments)
    if values.step is None:
        raise ConfigError(f"--step must be given. {USAGE}")
    out = paths.parse(values.out) if values.out else None
    rundir = RunDir.open(values.workdir)
    if out:
        outputs.check(out, _REPLAY, [rundir])

    from elf.runs.replay import examine
    from elf.trainer.inputs import Arguments

    found = examine(rundir, values.step, Arguments(), values.overrides)
    console.say("\n".join(_lines(found, rundir, values.overrides)))
    if out:
        outputs.write_json(out, found.to_dict())


def _lines(found: "Examination", rundir: RunDir, overrides: Sequence[tuple[str, str]]) -> Iterator[str]:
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


def _row_lines(found: "Examination") -> Iterator[str]:
    median = found.rows[len(found.rows) // 2].loss
    phase = f" in the phase {found.phase}" if found.phase else ""
    yield f"\nThe worst of its {len(found.rows):,} rows{phase}, where the median has {median:.4g}:"
    for row in found.rows[:_SHOWN]:
        source = f" ({row.source})" if row.source else ""
        yield f"  {row.loss:>10.4g}  {row.where}{source}"
        if row.text is not None:  # `repr` keeps a corrupt text from sending commands to the terminal.
            yield f"{'':14}{row.text[:_SHOWN_CHARACTERS]!r}{' ...' if row.text[_SHOWN_CHARACTERS:] else ''}"


def _parameter_lines(found: "Examination") -> Iterator[str]:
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


def _fork_lines(found: "Examination", rundir: RunDir, overrides: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yields a command for each start on the way, since each trained with its own config. `overrides` are replay's."""
    from elf.trainer.datasets import FROM_PYTHON

    last = found.starts[-1].config
    skip_steps = [*last["guard"].get("skip_steps", []), [found.step, found.step]]
    if FROM_PYTHON in (last["task"]["name"], last["data"]["train"], last["data"]["eval"]):
        yield f"\nTo pass over this step, fork the run from before it, with guard.skip_steps: {skip_steps}."
        return
    yield "\nTo fork the run from before this step, and pass over it:"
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
