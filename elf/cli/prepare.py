"""`elf prepare`."""

import re
from collections.abc import Sequence

from elf import console
from elf.cli.flags import Flags
from elf.config import layers
from elf.errors import ConfigError, warn

USAGE = "Usage: elf prepare --config=gpt2_small [--part=0/8] [--config.data.cache_dir=gs://bucket/cache ...]"


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.config()
    flags.text("part", "I/N prepares every Nth shard, from shard I on. I counts from 0, as in a job array.")
    values = flags.parse(arguments)
    part = None if values.part is None else _parse_part(values.part)
    config_layers = layers.read(values.config).overridden(values.overrides)

    from elf.data.cache import keys
    from elf.data.cache.catalog import Part
    from elf.data.views import ViewError
    from elf.task import hook
    from elf.trainer.config import checked_config
    from elf.trainer.inputs import Arguments, make_inputs, prepare_part

    with checked_config(config_layers) as config:
        if part:
            for name, count in prepare_part(config, Part(*part)).items():
                console.say(f"{name}: part {values.part} is ready, with {console.count_text(count, 'shard')}.")
        else:
            try:
                inputs = make_inputs(config, Arguments())
            except ViewError as error:  # The cache does not depend on the view, and serves other options as well.
                prepare_part(config, Part(0, 1))
                warn(f"the cache is ready, but a run with this config would be refused: {error}")
                return
            if hook(inputs.task, "prepare") and keys.declared_by(inputs.task) is None:
                console.say("The task has no `cache_key`, so a run will call its `prepare` again.")
            for name, loader in {"train": inputs.train, **inputs.evals}.items():
                console.say(f"{name}: {console.count_text(len(loader.source), 'example')}.")
    console.say(f"What can be cached is in {config.data.cache_root}.")


def _parse_part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip(), re.ASCII)
    if not match or not int(match[1]) < int(match[2]):
        raise ConfigError(f"--part is {text!r}. Write I/N with I from 0 to N - 1, so that of 8 parts the last is 7/8.")
    return int(match[1]), int(match[2])
