"""Which config trained which steps of a run, from the lines of its history."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from elf.config.layers import Layers
from elf.errors import ConfigError
from elf.redaction import redacted
from elf.rundir import records
from elf.rundir.directory import RunDir


class Start(NamedTuple):
    step: int
    """How many steps were done when it began. It trained all further ones, up to the next start."""
    config: dict[str, Any]


def read(rundir: RunDir, overrides: Sequence[tuple[str, str]] = ()) -> list[Start]:
    """Returns the starts whose steps the run has kept, oldest first. A resume takes back all steps after its own.

    `overrides` are flags that give a stored value again, with any secret that was taken out of it.
    """
    starts: list[Start] = []
    config = rundir.read_config().values
    for record in reversed(list(records.read(rundir.history_file))):
        if starts and record["step"] >= starts[-1].step:
            continue
        config = record.get("config", config)
        starts.append(Start(record["step"], config))
        config = _before(config, record.get("changes", {}))  # elf 0.1 stored only the changes.
    starts = starts[::-1] or [Start(0, config)]
    for override in overrides:
        starts = _given_again(starts, override)
    return starts


def _given_again(starts: list[Start], override: tuple[str, str]) -> list[Start]:
    """Returns the starts with the flag applied to each one that had that value."""
    restored = {}
    for start in starts:
        with contextlib.suppress(ConfigError):  # This start may lack the key.
            config = Layers(start.config, {}).overridden([override]).values
            if redacted(config) == redacted(start.config):
                restored[start.step] = config
    if not restored:
        raise ConfigError("the run never had this value. Here a flag can only give the run's own again.", override[0])
    return [Start(start.step, restored.get(start.step, start.config)) for start in starts]


def _before(config: Mapping[str, Any], changes: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Returns the config with these changes undone. `changes` has [before, now] by dotted key."""
    earlier = copy.deepcopy(dict(config))
    for key, (before, _) in changes.items():
        *sections, name = key.split(".")
        if key.partition(".")[0] not in earlier:  # It is a change of the code or the data.
            continue
        section = earlier
        for part in sections:
            section = section.get(part) or {}
        section[name] = before
        if before is None and sections[:1] in (["optimizer"], ["task"]) and name != "clip":
            del section[name]  # Another optimizer or task would refuse the key.
    return earlier
