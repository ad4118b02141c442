"""Which config trained which steps of a run, from the lines of its history."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from elf.rundir import records
from elf.rundir.directory import RunDir


class Start(NamedTuple):
    step: int
    """How many steps were done when it began. It trained all further ones, up to the next start."""
    config: dict[str, Any]


def read(rundir: RunDir) -> list[Start]:
    """Returns the starts whose steps the run has kept, oldest first. A resume takes back all steps after its own."""
    starts: list[Start] = []
    config = rundir.read_config().values
    for record in reversed(list(records.read(rundir.history_file))):
        if starts and record["step"] >= starts[-1].step:
            continue
        config = record.get("config", config)
        starts.append(Start(record["step"], config))
        config = _before(config, record.get("changes", {}))  # elf 0.1 stored only the changes.
    return starts[::-1] or [Start(0, config)]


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
