"""Without a `cache_key`, what a task has made belongs to one run. The cache has a small record of each such run."""

import os
import secrets
from pathlib import Path
from typing import NamedTuple

from elf.data.cache import names, values
from elf.data.cache.names import Identity

_SUFFIX = ".run"
_ENDED_RUNS_KEPT = 4  # One that has just ended may well be made longer.


class Owner(NamedTuple):
    run: str
    attempt: str
    """It stays the same over restarts, and changes after an error, since the mended code may make other rows."""

    def identity(self, data: Identity) -> Identity:
        """Returns an identity whose names show their run and their attempt, as others show a file and its version."""
        return Identity(self.run, self.attempt, data)


def new_id() -> str:
    return secrets.token_hex(16)


def recall(root: Path, run: str) -> Owner:
    """Returns the run with its present attempt, or with a new one if the cache does not know it."""
    record = values.recall(_file(root, run))
    return Owner(run, record["attempt"] if record else new_id())


def remember(root: Path, owner: Owner, workdir: Path | None) -> None:
    """`workdir` is where the run will go on after a preemption. It is None for one that has ended."""
    file = _file(root, owner.run)
    record = {"attempt": owner.attempt, "workdir": workdir and os.fspath(workdir)}
    if values.recall(file) != record:  # Another host may have written it.
        values.remember(file, record)


def expired(root: Path) -> dict[str, Path]:
    """Returns the record of each run whose results are no longer worth keeping, by the address in their names."""
    ended = [file for file in root.glob(f"*{_SUFFIX}") if (record := values.recall(file)) and _has_ended(record)]
    ended.sort(key=lambda file: file.stat().st_mtime_ns, reverse=True)
    return {names.address_of(file.name): file for file in ended[_ENDED_RUNS_KEPT:]}


def _has_ended(record: dict[str, str | None]) -> bool:
    workdir = record["workdir"]
    return not workdir or not ("://" in workdir or os.path.exists(workdir))


def _file(root: Path, run: str) -> Path:
    return root / f"{names.name_for(Identity(run, None))}{_SUFFIX}"
