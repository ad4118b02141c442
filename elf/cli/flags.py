"""Parses a command's flags with absl, and the `--config.a.b=VALUE` overrides beside them."""

import types
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from elf.errors import ConfigError, suggest

Overrides = list[tuple[str, str]]
_OVERRIDE = "config."


class Flags:
    """One command's flags."""

    def __init__(self, usage: str) -> None:
        self._usage = usage
        self._values = flags.FlagValues()

    def text(self, name: str, meaning: str, *, required: bool = False) -> None:
        flags.DEFINE_string(name, None, meaning, self._values, required=required)

    def number(self, name: str, meaning: str, *, default: int | None = None, least: int | None = None) -> None:
        flags.DEFINE_integer(name, default, meaning, least, 2**31 - 1, self._values)

    def switch(self, name: str, meaning: str) -> None:
        flags.DEFINE_bool(name, False, meaning, self._values)

    def config(self) -> None:
        kinds = "A YAML, JSON or Python file, or a preset's name."
        self.text("config", f"{kinds} --config.a.b=VALUE then sets one key; VALUE is read as YAML.", required=True)

    def weights_and_step(
        self,
        meaning: str = "raw, ema, ema2, ... or posthoc:0.07. By default ema, or those that made --step=best the best.",
    ) -> None:
        self.text("weights", meaning)
        serializer = flags.ArgumentSerializer[Any]()
        flags.DEFINE(
            _StepParser(), "step", None, "A saved step, or best. By default the newest.", self._values, serializer
        )

    def parse(self, arguments: Sequence[str], *, takes_overrides: bool = True, takes_others: bool = False) -> Any:
        """Returns the values by name, with `overrides` in their order and any `others` as text. --help exits."""
        values = self._values
        if {"-h", "--help"} & set(arguments):
            lines = (f"  --{name}\n{flags.text_wrap(values[name].help, indent=' ' * 6)}" for name in values)
            print(self._usage, "", *lines, sep="\n")
            raise SystemExit(0)
        try:
            rest = values.read_flags_from_files(list(arguments))
            overrides, rest = _split(rest, lambda name: name.startswith(_OVERRIDE))
            others, rest = _split(rest, lambda name: takes_others and name not in values)
            _, *stray = values(["elf", *rest])
        except flags.UnrecognizedFlagError as error:
            hint = f"For a config key, write --config.{error.flagname}=VALUE."
            close = suggest(f"--{error.flagname}", [f"--{name}" for name in values])
            raise ConfigError(f"there is no flag --{error.flagname}. {close} {hint}") from None
        except flags.Error as error:
            missing = [f"--{name}" for name in values if values[name].value is None and f"--{name}=None" in str(error)]
            if missing:
                raise ConfigError(f"{' and '.join(missing)} must be given. {self._usage}") from None
            raise ConfigError(str(error)) from None
        if overrides and not takes_overrides:
            raise ConfigError(f"this command reads no config, so --{overrides[0][0]} would do nothing.")
        if stray:
            raise ConfigError(f"{stray[0]!r} is not a flag. Write --name=value, and quote a value that has spaces.")
        overrides = [(name.removeprefix(_OVERRIDE), text) for name, text in overrides]
        return types.SimpleNamespace(**values.flag_values_dict(), overrides=overrides, others=dict(others))


class _StepParser(flags.ArgumentParser[Any]):
    def parse(self, argument: str) -> Any:
        if argument != "best" and not argument.isdecimal():
            raise ValueError("it should be a step's number, or best")
        return argument if argument == "best" else int(argument)


def _split(arguments: list[str], is_wanted: Callable[[str], bool]) -> tuple[Overrides, list[str]]:
    """Returns the names and values of the wanted flags, and the other arguments."""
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
