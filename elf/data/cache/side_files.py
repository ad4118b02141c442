"""Tracks the files that a task reads besides its source, such as a vocabulary. A change makes a cached result stale.

A file counts if the task's options or code name it, or if Python reports that the task opened it.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from elf.data.cache import names
from elf.data.cache.dependencies import Dependencies, is_installed

Stamps = dict[str, str | None]
"""The stamp of each path, as the task spelled it. A stamp changes whenever the file or folder does.

It is None if nothing exists at that path.
"""

_SYSTEM_FOLDERS = ("/etc", "/proc", "/sys")
_FILE_NAME = re.compile(r"\S.{0,1000}\.\w{1,12}")
# This many files of up to this size are stamped by their content. The others are stamped by their size and date.
_HASHED_FILES = 64
_HASHED_BYTES = 2**22
_HASH_PREFIX = "content "

# What these threads open is elf's own business, or that of a bucket's client, such as its credentials.
_OTHER_THREADS = ("fsspecIO", "asyncio_", "elf-copy", "elf-shards")

_LISTENING: list["Watch"] = []


def are_unchanged(stamps: Mapping[str, str | None]) -> bool:
    for path, stamp in stamps.items():
        by_content = str(stamp).startswith(_HASH_PREFIX)
        if _stamp(path, by_content=by_content) != stamp:
            return False
    return True


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Lets elf look at files in the block without their counting as the task's."""
    paused = _LISTENING.copy()
    _LISTENING.clear()
    try:
        yield
    finally:
        _LISTENING.extend(paused)


class Watch:
    """Collects the side files of one call of `describe` or `prepare`."""

    def __init__(
        self, dependencies: Dependencies, source_files: Iterable[Path], caches: Iterable[Any], cache_root: Path
    ) -> None:
        """Ignores the source's files, everything in the folders `caches`, and elf's entries in `cache_root`."""
        self._source_files = frozenset(map(os.path.abspath, source_files))
        folders = (re.escape(os.path.abspath(folder)) + "(/|$)" for folder in (*_SYSTEM_FOLDERS, *caches) if folder)
        entries = re.escape(os.path.abspath(cache_root)) + "/" + names.PATTERN
        self._ignored = re.compile("|".join([*folders, entries]))
        self._stamps: Stamps = {}
        self._read: set[str] = set()
        self._written: set[str] = set()
        self.has_rewritten_files = False
        """Whether the task wrote a file from its start. A call that is cut short could leave that file incomplete."""
        for path in _named_paths(dependencies):
            self._add(path)

    def stamps(self) -> Stamps:
        """Returns each file's stamp from when the task first read it, or its stamp now if the task also wrote to it."""
        stamps = {}
        for path, stamp in self._stamps.copy().items():
            if os.path.abspath(path) not in self._written:
                if stamp is None or os.path.exists(path):  # Otherwise it was a temporary file.
                    stamps[path] = stamp
            elif path in self._read:
                stamps[path] = _stamp(path, by_content=len(stamps) < _HASHED_FILES)
        return stamps

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Records the files that any thread opens, and the folders that it lists, inside the block."""
        _install_audit_hook()
        _LISTENING.append(self)
        try:
            yield
        finally:
            _LISTENING.remove(self)

    def _record(self, path: str, flags: int) -> None:
        if self._ignored.match(os.path.abspath(path)) or is_installed(path) or path.endswith((".py", ".pyc")):
            return
        if flags & (os.O_WRONLY | os.O_CREAT):
            self._written.add(os.path.abspath(path))
            if flags & os.O_TRUNC and path != os.devnull:
                self.has_rewritten_files = True
        else:
            self._add(path)
            self._read.add(path)

    def _add(self, path: str) -> None:
        if path not in self._stamps and os.path.abspath(path) not in self._source_files:
            self._stamps[path] = _stamp(path, by_content=len(self._stamps) < _HASHED_FILES)


def _named_paths(dependencies: Dependencies) -> Iterator[str]:
    """Yields the paths that the task's strings may name, since Python does not report files that C code opens."""
    file_names = {text.lstrip("/") for text in dependencies.strings}
    for text in sorted(dependencies.strings):
        if not os.path.isdir(text):
            if os.path.isfile(text) or _FILE_NAME.fullmatch(text):
                yield text
        elif text.strip("./"):  # "." and "/" are usually just text.
            # Every file counts in a folder that the settings name. In other folders, only `file_names` count.
            is_whole = text in dependencies.settings
            if is_whole:
                yield text
            with contextlib.suppress(OSError):
                for entry in os.scandir(text):
                    if entry.is_file() and (is_whole or entry.name in file_names):
                        yield entry.path


@functools.cache
def _install_audit_hook() -> None:
    """Installs the hook once. Python cannot remove it, so this waits until a result is about to be cached."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _LISTENING or event not in ("open", "os.listdir", "os.scandir", "sqlite3.connect"):
        return
    if threading.current_thread().name.startswith(_OTHER_THREADS):
        return
    # Files that an import opens do not count, nor do new temporary ones, nor those that this module reads to stamp.
    caller = getattr(sys._getframe().f_back, "f_globals", {}).get("__name__", "")
    if isinstance(arguments[0], int) or caller.startswith("importlib") or caller in ("tempfile", __name__):
        return
    path = os.fsdecode(arguments[0] or ".")
    flags = arguments[2] if event == "open" else os.O_RDONLY
    for watch in _LISTENING:
        watch._record(path, flags)


def _stamp(path: str, *, by_content: bool) -> str | None:
    try:
        if os.path.isdir(path):
            children = sorted(name for name in os.listdir(path) if not name.startswith((".", "__pycache__")))
            return hashlib.sha256(ascii(children).encode()).hexdigest()
        if not os.path.isfile(path):
            return None
        stat = os.stat(path)
        if not by_content or stat.st_size > _HASHED_BYTES:
            return f"{stat.st_size} bytes at {stat.st_mtime_ns}"
        with open(path, "rb") as file:
            return _HASH_PREFIX + hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError):
        return None
