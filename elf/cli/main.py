"""Picks the command, and turns errors into messages and exit codes."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from elf.errors import ConfigError, ElfWarning, RunError, suggest

COMMANDS = {"train": "Runs a config, or resumes it."}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if name in ("", "help", "-h", "--help"):
        listed = "\n".join(f"  {command:<8}{text}" for command, text in COMMANDS.items())
        print(f"Usage: elf COMMAND [--help] [flags]\n\n{listed}", file=sys.stdout if name else sys.stderr)
        return 0 if name else 2
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            if name not in COMMANDS:
                raise ConfigError(f"{name!r} is not a command. {suggest(name, COMMANDS)}")
            importlib.import_module(f"elf.cli.{name}").main(rest)
        except (ConfigError, RunError) as error:
            print(f"elf: error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
            return 2 if isinstance(error, ConfigError) else 1
    return 0


def _show_warning(message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None) -> None:
    ours = issubclass(category, ElfWarning)
    text = f"elf: warning: {message}\n" if ours else warnings.formatwarning(message, category, filename, lineno, line)
    sys.stderr.write(("\r\033[K" if sys.stderr.isatty() else "") + text)  # over the progress bar
