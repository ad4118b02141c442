"""Tells a damaged checkpoint from a machine that cannot read a good one.

Only a missing file, a parse error or a wrong checksum is damage. Any other failure is tried again, and then stops
the program with nothing changed.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax

from elf.errors import ConfigError, MachineError, on_all_hosts
from elf.storage import access, paths

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]
"""Takes this host's value, and returns that of every host."""

_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_UNPARSED = (ValueError, LookupError, TypeError, AttributeError, AssertionError, RecursionError)
# TensorStore raises ValueError for everything. The status at the start of its text says what happened.
_DAMAGE_STATUSES = ("NOT_FOUND", "DATA_LOSS", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT")
# S3 answers an expired token with 400, which TensorStore calls INVALID_ARGUMENT. Only 404 and 416 are about a file.
_REFUSED_REQUEST = re.compile(r"http_response_code='(?!404|416)[45]")


class Damaged(Exception):
    """The files of a checkpoint are not what was saved."""


def reading(folder: Path, what: str, read: Callable[[], T]) -> T:
    """Returns what `read` gives for a part of the checkpoint in `folder`, or raises Damaged once that is certain."""

    def attempt() -> T:
        try:
            return read()
        except Exception as error:
            if isinstance(error, ConfigError) or not _looks_like_damage(error):
                raise
        # Libraries report a file that they cannot look at as a missing one, so the verdict needs more evidence.
        _open_every_file(folder)
        try:
            return read()
        except Exception as error:
            if isinstance(error, ConfigError) or not _looks_like_damage(error):
                raise
            cause = access.root_cause(error)
            raise Damaged(f"its {what} cannot be read ({type(cause).__name__}: {str(cause)[:100].strip()})") from None

    return access.retrying_any_error(folder, attempt, lasting=(Damaged, jax.errors.JaxRuntimeError))


def read_on_all_hosts(folder: Path, gather: Gather, read: Callable[[], T], *, same_files: bool) -> T:
    """Runs `read` on every host, and gives all of them the same outcome.

    With `same_files`, all hosts read the same bytes, so damage that only some of them see is not in the checkpoint.
    """
    result: Any = None
    failure: Exception | None = None
    try:
        result = read()
    except (Damaged, ConfigError) as error:
        failure = error
    outcomes = gather([folder.name, type(failure).__name__, str(failure)])
    if len(outcomes) == 1 and failure:
        raise failure
    for host, (_, kind, message) in enumerate(outcomes):
        if kind in ("ConfigError", "MachineError"):
            error_class = MachineError if kind == "MachineError" else ConfigError
            raise on_all_hosts(error_class(f"on host {host}: {message}"))
    damage = [message for _, kind, message in outcomes if kind == "Damaged"]
    if len({step for step, _, _ in outcomes}) > 1 or (same_files and 0 < len(damage) < len(outcomes)):
        problem = f"the hosts see different checkpoints in {folder.parent}. Nothing was changed. Run again."
        raise on_all_hosts(MachineError(problem))
    if damage:
        raise Damaged(damage[0])
    return result


def _looks_like_damage(error: BaseException) -> bool:
    cause = access.root_cause(error)
    if isinstance(cause, OSError):
        return isinstance(cause, _MISSING)
    if _REFUSED_REQUEST.search(str(cause)):
        return False
    status = re.match(r"([A-Z_]{7,}): ", str(cause))
    return status[1] in _DAMAGE_STATUSES if status else isinstance(cause, _UNPARSED)


def _open_every_file(path: Path) -> None:
    """Raises the machine's own error, if there is one for any file below the path."""
    if paths.is_broken_link(path):
        raise OSError(f"{path} is a link to {os.readlink(path)}, which is not there")
    try:
        if path.is_dir():
            for child in path.iterdir():
                if child != path:
                    _open_every_file(child)
        else:
            with path.open("rb") as file:
                file.read(1)
    except _MISSING:
        pass
