"""What elf raises and warns, and the helpers that make a message name its cause."""

import contextlib
import difflib
import warnings
from collections.abc import Iterable, Iterator

DURING = "This happened while"


class ConfigError(ValueError):
    """Bad flags, config or data, or a workdir that cannot be used."""

    def __init__(self, problem: str, key: object = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.key = str(key)  # dotted, as in a flag
        self.origin = ""  # the file and line that set the key

    def __str__(self) -> str:
        return ": ".join(part for part in (self.origin, self.key, self.problem) if part)


class RunError(RuntimeError):
    """A run failed for a reason that the message gives in full."""


class Stopped(SystemExit):
    """A stop signal arrived and the run is saved. Run it again to go on."""

    def __init__(self) -> None:
        super().__init__(75)


class ElfWarning(UserWarning):
    """Something is allowed, but probably not what was meant."""


def warn(message: str) -> None:
    warnings.warn(message, ElfWarning, stacklevel=2)


@contextlib.contextmanager
def under(*keys: object) -> Iterator[None]:
    """Puts a ConfigError from inside the block below these keys, so that code need not know where it sits."""
    try:
        yield
    except ConfigError as error:
        error.key = ".".join(str(key) for key in (*keys, error.key) if key != "")
        raise


@contextlib.contextmanager
def during(activity: str) -> Iterator[None]:
    """Says what was going on when an exception, usually from the user's code, left the block."""
    try:
        yield
    except Exception as error:
        error.add_note(f"{DURING} {activity}.")
        raise


def suggest(name: object, valid: Iterable[object]) -> str:
    """A sentence with the valid name nearest to `name`, or else with some of the valid names."""
    names = {str(option).lower(): str(option) for option in valid}
    wrong = str(name).lower()
    close = difflib.get_close_matches(wrong, names, n=1) or [n for n in names if wrong and wrong in n]
    if close:
        return f"Did you mean {names[close[0]]!r}?"
    return f"Choose from: {listing(names.values(), 20)}." if names else "There is nothing to choose from."


def listing(names: Iterable[object], most: int = 6) -> str:
    """`a, b, c and 4 more`."""
    shown = [str(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
