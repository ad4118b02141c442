"""Picks the command, parses its flags, and turns errors into messages and exit codes."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from absl import flags

from elf import console
from elf.cluster.signals import ProcessStopSignals, StopSignals
from elf.errors import ConfigError, ElfWarning, RunError, activities, first_line, suggest, under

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
"""Each is the function `run_NAME` of `commands.py`."""
_OVERRIDE = "config."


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
            _run(name, rest, signals)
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


def _run(name: str, arguments: list[str], signals: StopSignals) -> None:
    if name not in COMMANDS:
        raise ConfigError(f"{name!r} is not a command. {suggest(name, COMMANDS)}")
    from elf.cli import commands  # This takes a moment, so it comes after the signals are caught.

    command = getattr(commands, f"run_{name}")
    if {"-h", "--help"} & set(arguments):
        print(inspect.getdoc(command))
        return
    parameters = inspect.signature(command).parameters
    declared = {key: parameter for key, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY}
    try:
        arguments = flags.FlagValues().read_flags_from_files(arguments)
    except flags.Error as error:
        raise ConfigError(str(error)) from None
    overrides, arguments = _take(arguments, lambda key: key.startswith(_OVERRIDE))
    options, arguments = _take(arguments, lambda key: "options" in parameters and key not in declared)
    if overrides and "overrides" not in parameters:
        raise ConfigError(f"this command reads no config, so --{overrides[0][0]} would do nothing.")
    values = _parse(arguments, declared)
    if missing := [
        f"--{key}" for key in declared if key not in values and declared[key].default is inspect.Parameter.empty
    ]:
        raise ConfigError(f"{' and '.join(missing)} must be given. See: elf {name} --help")
    overrides = [(key.removeprefix(_OVERRIDE), text) for key, text in overrides]
    on_offer = {"overrides": overrides, "options": dict(options), "signals": signals}
    command(**values, **{key: value for key, value in on_offer.items() if key in parameters})


def _take(arguments: list[str], is_wanted: Callable[[str], bool]) -> tuple[list[tuple[str, str]], list[str]]:
    """Returns the names and values of the wanted flags, in order, and the other arguments."""
    wanted, rest = [], []
    while arguments:
        argument = arguments.pop(0)
        name, has_value, text = argument.removeprefix("--").partition("=")
        if not (argument.startswith("--") and is_wanted(name)):
            rest.append(argument)
        elif not has_value and (not arguments or arguments[0].startswith("--")):
            raise ConfigError(f"{argument} has no value. Write {argument}=VALUE.")
        else:
            wanted.append((name, text if has_value else arguments.pop(0)))
    return wanted, rest


def _parse(arguments: list[str], declared: dict[str, inspect.Parameter]) -> dict[str, Any]:
    """Returns the flags that are given, each converted to the type of its parameter."""
    from elf.config.schema import validate

    parser = flags.FlagValues()
    for name, parameter in declared.items():
        define = flags.DEFINE_bool if parameter.annotation is bool else flags.DEFINE_string
        define(name, None, "", parser)
    try:
        _, *stray = parser(["elf", *arguments])
    except flags.UnrecognizedFlagError as error:
        name = error.flagname
        hint = suggest(f"--{name}", [f"--{other}" for other in declared])
        raise ConfigError(f"there is no flag --{name}. {hint} For a config key, write --config.{name}=VALUE.") from None
    except flags.Error as error:
        raise ConfigError(str(error)) from None
    if stray:
        raise ConfigError(f"{stray[0]!r} is not a flag. Write --name=value, and quote a value that has spaces.")
    values = {name: value for name, value in parser.flag_values_dict().items() if value is not None}
    for name, value in values.items():
        if declared[name].annotation not in (str, str | None):  # pydantic would refuse a path that is not UTF-8.
            with under(f"--{name}"):
                values[name] = validate(declared[name].annotation, value)
    return values
