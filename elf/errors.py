"""What elf raises and warns, and the helpers that make a message name its cause."""

import contextlib
import difflib
import warnings
from collections.abc import Iterable, Iterator
from typing import TypeVar

from elf.redaction import redacted

DURING = "This happened while"
_E = TypeVar("_E", bound=BaseException)


class ConfigError(ValueError):
    """Raised for bad flags, a bad config or bad data, or for a workdir that cannot be used. A command exits with 2.

    `problem` says what is wrong. `key` is the dotted config key at fault, if there is one, and the message names it.
    """

    def __init__(self, problem: str, key: object = "") -> None:
        self.problem: str = redacted(problem)
        super().__init__(self.problem)
        self.key = str(key)  # The key is dotted, as in a flag.
        self.origin = ""  # This becomes the file and line that set the key, if they are known.

    def __str__(self) -> str:
        return redacted(": ".join(part for part in (self.origin, self.key, self.problem) if part))


class RunError(RuntimeError):
    """Raised when a run fails for a reason that the message gives in full. A command exits with 1."""

    def __str__(self) -> str:
        return redacted(super().__str__())


class MachineError(ConfigError, RunError):
    """A disk, a store or a peer kept failing. The command exits with 1, since running it again later may work."""


class Stopped(SystemExit):
    """Raised once a stop signal has arrived and the run is saved. Its exit code is 75. Run it again to go on."""

    def __init__(self) -> None:
        super().__init__(75)


class ElfWarning(UserWarning):
    """The category of elf's warnings. Each names something that is allowed, but probably not what was meant."""

    def __str__(self) -> str:
        return redacted(super().__str__())


def warn(message: str) -> None:
    warnings.warn(message, ElfWarning, stacklevel=2)


def refuse(problem: str, key: str = "", *, strict: bool) -> None:
    """Raises a ConfigError. A resume is not `strict`, and only warns, since nobody may be there to mend it."""
    if strict:
        raise ConfigError(problem, key)
    warn(problem)


def on_all_hosts(error: _E) -> _E:
    """Marks an error that all hosts raise at the same point, so that they can still save and exit together."""
    error.is_on_all_hosts = True  # type: ignore[attr-defined]
    return error


@contextlib.contextmanager
def under(*keys: object) -> Iterator[None]:
    """Prefixes these keys to the key of a ConfigError from the block, so that inner code need not know its full key."""
    try:
        yield
    except ConfigError as error:
        error.key = ".".join(str(key) for key in (*keys, error.key) if key != "")
        raise


class during:
    """Adds a note that names the activity to any exception from the block, which usually runs the user's code.

    It is entered for each batch and each example, where a generator would cost three times as much.
    """

    def __init__(self, activity: str) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            error.add_note(f"{DURING} {redacted(self._activity)}.")


def activities(error: BaseException) -> list[str]:
    """Returns the notes that `during` has added to an error, without those that JAX adds."""
    return [note for note in getattr(error, "__notes__", ()) if note.startswith(DURING)]


def first_line(error: BaseException) -> str:
    """Returns the start of a library's message, which may go on for pages."""
    return str(error).strip().partition("\n")[0]


def suggest(name: object, valid: Iterable[object]) -> str:
    """Returns a sentence that suggests the valid name nearest to `name`, or else lists some of the valid names."""
    by_lowercase = {str(option).lower(): str(option) for option in valid}
    if not by_lowercase:
        return "There is nothing to choose from."
    wrong = str(name).lower()
    close = difflib.get_close_matches(wrong, by_lowercase, n=1)
    if wrong and not close:
        close = [option for option in by_lowercase if wrong in option]
    if close:
        return f"Did you mean {by_lowercase[close[0]]!r}?"
    return f"Choose from: {listing(by_lowercase.values(), 20)}."


def listing(names: Iterable[object], most: int = 6) -> str:
    """Returns the first `most` names and a count of the rest, as in `a, b, c and 4 more`."""
    texts = [str(name) for name in names]
    shown = ", ".join(texts[:most])
    return f"{shown} and {len(texts) - most} more" if len(texts) > most else shown
