"""Text for the person who watches a run."""

import contextlib
import errno
import math
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

from elf.redaction import redacted

_MUTED = threading.Event()
_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")


def say(text: str) -> None:
    """Prints a line, above the progress bar if there is one."""
    if _MUTED.is_set():
        return
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    printable = text.encode(encoding, "backslashreplace").decode(encoding)
    with tqdm.external_write_mode():
        write(sys.stdout, printable + "\n")


def write(stream: Any, text: str) -> None:
    """Writes and flushes. If the stream's reader or terminal is gone, the text is dropped and the program goes on."""
    if _is_open(stream):
        tolerant = _TolerantStream(stream)
        tolerant.write(text)
        tolerant.flush()


def mute() -> None:
    """Silences `say` and progress bars. Every host but the first calls this."""
    _MUTED.set()


def tolerate_closed_streams() -> None:
    """Makes every `print` in the process, the task's included, drop its text if the reader or terminal is gone.

    It replaces `sys.stdout` and `sys.stderr`, so call it only in a process that elf started.
    """
    # Fill any closed standard descriptor. Otherwise the next file opened would get its number, and so its output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    sys.stdout = _TolerantStream(sys.stdout or os.fdopen(descriptor, "w", closefd=False))
    sys.stderr = _TolerantStream(sys.stderr or os.fdopen(descriptor, "w", closefd=False))


def bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Returns a progress bar that shows only on a terminal, so that it never fills a log."""
    is_hidden = _MUTED.is_set() or not (_is_open(sys.stderr) and sys.stderr.isatty())
    return _Bar(items, disable=is_hidden, leave=False, dynamic_ncols=True, **options)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a text table whose first column is aligned left and whose other columns are aligned right."""
    all_rows = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*all_rows, strict=True)]
    lines = []
    for first, *rest in all_rows:
        cells = [first.ljust(widths[0])]
        cells += [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def count_text(number: int, noun: str) -> str:
    """Returns text such as `1 host` or `2,000 steps`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def bytes_text(size: float) -> str:
    """Returns a number of bytes as text in decimal units, such as `1.5 GB`."""
    size = float(f"{size:.3g}")  # Rounding may carry it over to the next unit.
    exponent = int(math.log10(max(size, 1)))
    power = min(exponent // 3, len(_BYTE_UNITS) - 1)
    return f"{size / 1000**power:.3g} {_BYTE_UNITS[power]}"


class _TolerantStream:
    """Wraps a stream, and redirects it to the null device once its reader or terminal is gone.

    It also redacts addresses, since a library's traceback may quote one.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, redacted(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, method: Any, *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.EBADF):
                raise
            # Python flushes once more as it exits, and a failure then would change the exit code.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def _is_open(stream: Any) -> bool:
    return stream is not None and not getattr(stream, "closed", False)


class _Bar(tqdm):
    monitor_interval = 0  # Otherwise tqdm starts a monitor thread that outlives the bar.
