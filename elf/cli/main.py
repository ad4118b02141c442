"""Picks the command, and turns errors into messages and exit codes."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from elf import console
from elf.cluster.signals import ProcessStopSignals, StopSignals
from elf.errors import ConfigError, ElfWarning, RunError, activities, first_line, suggest

COMMANDS = {
    "train": "Runs a config, or resumes it.",
    "plan": "Says what a run would do and need, without running it.",
    "prepare": "Builds a config's data cache.",
    "eval": "Scores any of a run's steps and weights, on any data.",
    "predict": "Writes a run's predictions for any data to a Parquet file.",
    "sample": "Makes texts or images with a run's weights.",
    "replay": "Makes one step of a run again, and shows what went wrong in it.",
    "sweep": "Tries a config with many values, and ranks them.",
    "export": "Writes a run's weights to one file, or as a Hugging Face model.",
    "report": "Makes one HTML page about a run, or several.",
}
_HOMES = {
    "train": "train.train",
    "plan": "train.plan",
    "prepare": "train.prepare",
    "eval": "runs.evaluate",
    "predict": "runs.predict",
    "sample": "runs.sample",
    "export": "runs.export",
    "replay": "runs.replay",
    "sweep": "sweep.main",
    "report": "runs.report",
}
"""Each command's module in this package, and its function."""


def script(*command: str) -> NoReturn:
    """Runs `main` as the whole program, and exits with its code."""
    console.tolerate_closed_streams()
    sys.exit(main([*command, *sys.argv[1:]], ProcessStopSignals()))


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    name, *rest = arguments or [""]
    if name in ("", "help", "-h", "--help"):
        listed = "\n".join(f"  {command:<9}{text}" for command, text in COMMANDS.items())
        print(f"Usage: elf COMMAND [--help] [flags]\n\n{listed}", file=sys.stdout if name else sys.stderr)
        return 0 if name else 2
    # Only training has anything to save, so a signal ends the other commands as it would any program.
    trains = name in ("train", "sweep")
    with signals.caught() if trains else contextlib.nullcontext(), warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            if name not in COMMANDS:
                raise ConfigError(f"{name!r} is not a command. {suggest(name, COMMANDS)}")
            module, function = _HOMES[name].split(".")
            command = getattr(importlib.import_module(f"elf.cli.{module}"), function)
            if trains:
                command(rest, signals)
            else:
                command(rest)
        except (ConfigError, RunError) as error:
            print(f"elf: error: {error}", *activities(error), sep="\n", file=sys.stderr)
            return 1 if isinstance(error, RunError) else 2
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
                raise
            advice = "Try a smaller model or batch, or a machine with more memory."
            print(f"elf: error: there is not enough memory ({first_line(error)}). {advice}", file=sys.stderr)
            return 1
    return 0


def show_warning(message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None) -> None:
    if issubclass(category, ElfWarning):
        text = f"elf: warning: {message}\n"
    else:
        text = warnings.formatwarning(message, category, filename, lineno, line)
    erase_bar = "\r\033[K" if sys.stderr.isatty() else ""
    console.write(sys.stderr, erase_bar + text)
