"""The cache's folder: the names of what it holds, its small JSON values, and eviction.

A name shows whether it was made from an older version of some file, so such results can be evicted at once.

A run holds a lock on a lease, which is a file that lists the names it needs. The lease's date says when they were last
used. elf cannot know who is reading a bucket, so there it evicts only this machine's copies.

What a task without a `cache_key` has made belongs to one run, its owner. It is evicted soon after that run has ended.
"""

import collections
import contextlib
import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from elf import console
from elf.config.schema import show
from elf.errors import ConfigError, ElfWarning, warn
from elf.storage import access, locks, paths

_NAME_LENGTH = 32
NAME_PATTERN = "[0-9a-f]{32}"
"""A regular expression that matches any name."""
INDEX_FILE = "index.json"
"""An entry's folder counts only once it has this file."""

_VERSION = 9
_ADDRESS = slice(0, 12)
_STAMP = slice(12, 20)
_START = b'{"checksum": '
_WRAPPED = re.compile(rb'\{"checksum": (\d+), "value": (.*)\}', re.DOTALL)
_MOST_WARNINGS = 20
_DEFAULT_SHARE = 0.8
_GUARD = f"{'0' * _NAME_LENGTH}.guard"
# Only these are ever removed, since a user may keep other files in the same folder.
_OWN_FILE = re.compile(NAME_PATTERN + r"(-\d+)?(\.(tmp|lock|json|copy|part|verified))?")
_DATA_FILE = re.compile(r"origins|\d+(\.rows)?")  # These are the files of an entry, besides its index.
_OWNER_SUFFIX = ".run"
_ENDED_RUNS_KEPT = 4  # One that has just ended may well be made longer.


class Identity(NamedTuple):
    """Which data something was made from."""

    address: str
    stamp: object
    """It changes whenever the data at that address does."""
    reading: object = None
    """Any choice that gives other rows from the same data."""


def name_for(identity: Identity, *more: object) -> str:
    """Returns 32 hexadecimal digits: 12 for the address, 8 for the stamp, and 12 for everything together."""
    stamp = digest(identity.stamp)
    return digest(identity.address)[:12] + stamp[:8] + digest((stamp, identity.reading, more))[:12]


def digest(value: object) -> str:
    return hashlib.sha256(repr((_VERSION, value)).encode(errors="backslashreplace")).hexdigest()


def key_text(cache_key: object, whose: str) -> str:
    """Returns a task's or a source's `cache_key` as JSON."""
    try:
        return json.dumps(cache_key, sort_keys=True)
    except (TypeError, ValueError):
        raise ConfigError(f"{whose} cache_key is {show(cache_key)}. Make it a value that JSON can hold.") from None


def recall(file: Path) -> Any:
    """Returns the value that `remember` put in the file, or None if it is missing, damaged or unreadable."""
    with contextlib.suppress(OSError, ValueError):
        return read(file)
    return None


def remember(file: Path, value: Any) -> None:
    """Stores a JSON value if it can. A failure is silent, since an entry that cannot be written gets a message."""
    with contextlib.suppress(OSError, ConfigError), access.accessing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(to_text(value))


def forget(file: Path) -> None:
    with contextlib.suppress(OSError, ConfigError), access.accessing(file):
        file.unlink()


def read(file: Path) -> Any:
    """Like `recall`, but it raises: a ConfigError if the machine keeps failing, and a ValueError for damage."""
    with access.accessing(file, passing=FileNotFoundError):
        content = access.retrying(file, file.read_bytes)
    match = _WRAPPED.fullmatch(content)
    if not match or int(match[1]) != google_crc32c.value(match[2]):
        raise ValueError("its index has the wrong checksum")
    return json.loads(match[2])


def to_text(value: Any) -> str:
    text = json.dumps(value)
    return f'{{"checksum": {google_crc32c.value(text.encode())}, "value": {text}}}'


@contextlib.contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """Yields a list that collects the text of each ElfWarning inside the block. They are not shown.

    They are stored with the block's result, and repeated whenever that is reused, since their cause is still there.
    """
    messages: list[str] = []
    show = warnings.showwarning

    def record(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if not issubclass(category, ElfWarning):
            show(message, category, *location)
        elif str(message) not in messages:
            messages.append(str(message))

    with warnings.catch_warnings(action="always", category=ElfWarning):
        warnings.showwarning = record  # type: ignore[assignment]
        yield messages


def repeat_warnings(messages: Iterable[str]) -> None:
    """Shows recorded warnings. Each shard may have its own, so only the first few are shown."""
    distinct = list(dict.fromkeys(messages))
    for message in distinct[:_MOST_WARNINGS]:
        warn(message)
    if len(distinct) > _MOST_WARNINGS:
        warn(f"there are {len(distinct) - _MOST_WARNINGS} more warnings about this data.")


class Lease:
    """Keeps these names in the cache until it is closed, or dropped, or its process ends."""

    def __init__(self, root: Path, needed: Collection[str]) -> None:
        self._close: Any = None
        root = paths.on_this_machine(root)
        text = "\n".join(needed)
        path = root / f"{digest(text)[:_NAME_LENGTH]}.lease"
        with contextlib.suppress(OSError), locks.exclusive(root / _GUARD):  # The cache may be read-only.
            file = path.open("a+")
            self._close = weakref.finalize(self, file.close)
            if file.tell() != len(text):
                file.truncate(0)
                file.write(text)
                file.flush()
            fcntl.flock(file, fcntl.LOCK_SH)
            path.touch()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A worker's parent holds it.

    def close(self) -> None:
        if self._close:
            self._close()


@contextlib.contextmanager
def making_room(root: Path, max_bytes: int | None, current: Collection[str]) -> Iterator[None]:
    """Evicts before and after a block that adds to the cache. `current` are names for the files as they are now."""
    _evict(root, max_bytes, current)
    yield
    needed = _evict(root, max_bytes, current)
    if max_bytes and needed > max_bytes:
        warn(
            f"the runs that are going on need {console.bytes_text(needed)} of the cache in {root}, and "
            f"data.max_cache_gb is {max_bytes / 1e9:g}. Raise that, or put data.cache_dir in a bucket."
        )


def evict_ended_runs(root: Path) -> None:
    """Removes what belongs to runs that have ended. No other run could use it."""
    root = paths.on_this_machine(root)
    with contextlib.suppress(OSError):
        expired = _expired_runs(root)
        if not expired or locks.why_locks_are_local(root):
            return
        with locks.exclusive(root / _GUARD):
            items = _items(root)
            in_use, _ = _read_leases(root, items.keys())
            unused = expired.keys() - {name[_ADDRESS] for name in in_use}
            for name, parts in items.items():
                if name[_ADDRESS] in unused:
                    _remove(parts)
            for address in unused:
                expired[address].unlink(missing_ok=True)


def total_bytes(items: Iterable[Path]) -> int:
    total = 0
    for item in items:
        with contextlib.suppress(FileNotFoundError):  # Another process may be at work here.
            total += total_bytes(item.iterdir()) if item.is_dir() else item.stat().st_size
    return total


def _evict(root: Path, max_bytes: int | None, current: Collection[str]) -> int:
    """Removes what is out of date, and then what has gone unused for longest. Returns the bytes that are left."""
    root = paths.on_this_machine(root)
    if locks.why_locks_are_local(root):
        return 0
    with contextlib.suppress(OSError), locks.exclusive(root / _GUARD):  # It may be read-only, or have no locks.
        items = _items(root)
        sizes = {name: total_bytes(parts) for name, parts in items.items()}
        left = sum(sizes.values())
        limit = max_bytes or _DEFAULT_SHARE * (left + shutil.disk_usage(root).free)
        stamps = {name[_ADDRESS]: name[_STAMP] for name in current}
        outdated = {name for name in items if stamps.get(name[_ADDRESS]) not in (None, name[_STAMP])}
        if not outdated and left <= limit:
            return left
        in_use, last_used = _read_leases(root, items.keys())
        freed = 0
        unused = items.keys() - in_use
        for name in unused & outdated:
            _remove(items[name])
            left -= sizes[name]
        for name in sorted(unused - outdated, key=lambda name: last_used.get(name) or _date(items[name])):
            if left > limit:
                _remove(items[name])
                left -= sizes[name]
                freed += sizes[name]
        if freed:
            console.say(f"Evicted {console.bytes_text(freed)} that no run is using from {root} (data.max_cache_gb).")
        return left
    return 0


def _items(root: Path) -> dict[str, list[Path]]:
    """Returns the files and folders of each name."""
    items = collections.defaultdict(list)
    for entry in os.scandir(root):
        if _OWN_FILE.fullmatch(entry.name) and _is_own(entry):
            items[entry.name[:_NAME_LENGTH]].append(Path(entry.path))
    return items


def _is_own(entry: os.DirEntry[str]) -> bool:
    """Returns whether elf made this. Other programs name files by a digest too, so the content has to tell."""
    if entry.is_dir():
        return all(name == INDEX_FILE or _DATA_FILE.fullmatch(name) for name in os.listdir(entry))
    if entry.name.endswith(".json"):
        with open(entry, "rb") as file:
            return file.read(len(_START)) == _START
    return "." in entry.name


def _read_leases(root: Path, present: Collection[str]) -> tuple[set[str], dict[str, float]]:
    """Returns the names that runs are using, and when each other one was last leased."""
    in_use: set[str] = set()
    last_used: dict[str, float] = {}
    for path in root.glob("[0-9a-f]" * _NAME_LENGTH + ".lease"):
        with path.open("r+") as file:
            leased = file.read().split()
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                in_use.update(leased)
                continue
            date = path.stat().st_mtime
            last_used |= {name: max(date, last_used.get(name, 0)) for name in leased}
            if leased and not any(name in present for name in leased):
                path.unlink()
    return in_use, last_used


def _date(parts: list[Path]) -> float:
    return max(part.stat().st_mtime for part in parts)


def _remove(parts: list[Path]) -> None:
    for part in parts:
        if part.is_dir():
            # The index goes first, so that what a kill leaves does not count as an entry.
            (part / INDEX_FILE).unlink(missing_ok=True)
            shutil.rmtree(part, ignore_errors=True)
        else:
            part.unlink(missing_ok=True)


class Owner(NamedTuple):
    run: str
    attempt: str
    """It stays the same over restarts, and changes after an error, since the fixed code may make other rows."""

    def identity(self, data: Identity) -> Identity:
        """Returns an identity whose names show their run and their attempt, as others show a file and its version."""
        return Identity(self.run, self.attempt, data)


def new_id() -> str:
    return secrets.token_hex(16)


def recall_owner(root: Path, run: str) -> Owner:
    """Returns the run with its present attempt, or with a new one if the cache does not know it."""
    record = recall(_owner_file(root, run))
    return Owner(run, record["attempt"] if record else new_id())


def remember_owner(root: Path, owner: Owner, workdir: Path | None) -> None:
    """`workdir` is where the run will go on after a preemption. It is None for one that has ended."""
    file = _owner_file(root, owner.run)
    record = {"attempt": owner.attempt, "workdir": workdir and os.fspath(workdir)}
    if recall(file) != record:  # Another host may have written it.
        remember(file, record)


def _expired_runs(root: Path) -> dict[str, Path]:
    """Returns the record of each run whose results are no longer worth keeping, by the address in their names."""
    ended = [file for file in root.glob(f"*{_OWNER_SUFFIX}") if (record := recall(file)) and _has_ended(record)]
    ended.sort(key=lambda file: file.stat().st_mtime_ns, reverse=True)
    return {file.name[_ADDRESS]: file for file in ended[_ENDED_RUNS_KEPT:]}


def _has_ended(record: dict[str, str | None]) -> bool:
    workdir = record["workdir"]
    return not workdir or not ("://" in workdir or os.path.exists(workdir))


def _owner_file(root: Path, run: str) -> Path:
    return root / f"{name_for(Identity(run, None))}{_OWNER_SUFFIX}"
