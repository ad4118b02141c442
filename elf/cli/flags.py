"""absl flags, with `--config.a.b=VALUE` beside them."""

from collections.abc import Sequence

from absl import flags

from elf.config import layers
from elf.errors import ConfigError, suggest

_OVERRIDE = "--config."


def define_config(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "config",
        None,
        "A YAML, JSON or Python file, or a preset's name. --config.a.b=VALUE then sets one key; VALUE is read as YAML.",
        required=True,
        flag_values=values,
    )


def parse(values: flags.FlagValues, arguments: Sequence[str], usage: str) -> list[tuple[str, str]]:
    """Fills in `values`, and returns the overrides in their order. Answers --help and exits."""
    if {"-h", "--help"} & set(arguments):
        lines = (f"  --{name}\n{flags.text_wrap(values[name].help, indent=' ' * 6)}" for name in values)
        print(usage, "", *lines, sep="\n")
        raise SystemExit(0)
    try:
        overrides, rest = _split(values.read_flags_from_files(list(arguments)))
        _, *stray = values(["elf", *rest])
    except flags.UnrecognizedFlagError as error:
        hint = f"For a config key, write --config.{error.flagname}=VALUE."
        close = suggest(f"--{error.flagname}", [f"--{name}" for name in values])
        raise ConfigError(f"there is no flag --{error.flagname}. {close} {hint}") from None
    except flags.Error as error:
        missing = [f"--{name}" for name in values if values[name].value is None and f"--{name}=None" in str(error)]
        raise ConfigError(f"{' and '.join(missing)} must be given. {usage}" if missing else str(error)) from None
    if stray:
        raise ConfigError(f"{stray[0]!r} is not a flag. Write --name=value, and quote a value that has spaces.")
    return overrides


def read_config(name: str, overrides: Sequence[tuple[str, str]]) -> layers.Layers:
    config = layers.read(name)
    for key, text in overrides:
        config = config.override(key, text)
    return config


def _split(arguments: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    overrides, rest = [], []
    while arguments:
        argument = arguments.pop(0)
        if not argument.startswith(_OVERRIDE):
            rest.append(argument)
            continue
        key, has_value, text = argument.removeprefix(_OVERRIDE).partition("=")
        if not has_value and (not arguments or arguments[0].startswith("--")):
            raise ConfigError(f"{argument} has no value. Write {argument}=VALUE.")
        overrides.append((key, text if has_value else arguments.pop(0)))
    return overrides, rest
