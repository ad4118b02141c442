"""What the launcher tells its user, and the errors that end it."""

from __future__ import annotations

import contextlib
import os


class Refusal(Exception):
    """The command cannot work as it was given. The launcher exits with 2."""


class Failure(Exception):
    """The launcher cannot go on. It exits with 1."""


def say(message: str) -> None:
    _write(2, f"launch_tpu.sh: {message}\n".encode(errors="replace"))


def show(output: bytes) -> None:
    """Prints a worker's output as it is."""
    _write(1, output)


def _write(descriptor: int, data: bytes) -> None:
    # Ctrl-C also ends a `tee` that reads this output. The TPU must be cleaned up all the same.
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]
