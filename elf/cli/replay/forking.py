"""The commands that make a run again up to a step, and pass over that one."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from elf.cli.replay.examining import Examination
from elf.redaction import redacted
from elf.rundir.directory import RunDir
from elf.trainer.datasets import FROM_PYTHON


def lines(found: Examination, rundir: RunDir, overrides: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yields a command for each start on the way, since each trained with its own config. `overrides` are replay's."""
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
