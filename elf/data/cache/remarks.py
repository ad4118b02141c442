"""Warnings about the data are stored with a result and repeated when it is reused, since their cause is still there."""

import contextlib
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from elf.errors import ElfWarning, warn

_MOST_SHOWN = 20


@contextlib.contextmanager
def recording(*, shows: bool = True) -> Iterator[list[str]]:
    """Yields a list that collects the text of each ElfWarning inside the block. Without `shows`, they are hidden."""
    messages: list[str] = []
    show = warnings.showwarning

    def record(message: Warning | str, category: type[Warning], *location: Any) -> None:
        is_ours = issubclass(category, ElfWarning)
        if is_ours and str(message) not in messages:
            messages.append(str(message))
        if shows or not is_ours:
            show(message, category, *location)

    with contextlib.ExitStack() as stack:
        if not shows:
            stack.enter_context(warnings.catch_warnings(action="always", category=ElfWarning))
        stack.callback(setattr, warnings, "showwarning", show)
        warnings.showwarning = record  # type: ignore[assignment]
        yield messages


def repeat(messages: Iterable[str], *, already_shown: Collection[str] = ()) -> None:
    """Gives stored warnings again. Each shard may have its own, so only the first few are shown."""
    new = [message for message in dict.fromkeys(messages) if message not in already_shown]
    for message in new[:_MOST_SHOWN]:
        warn(message)
    if len(new) > _MOST_SHOWN:
        warn(f"there are {len(new) - _MOST_SHOWN} more warnings about this data.")
