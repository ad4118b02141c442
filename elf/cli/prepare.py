"""`elf prepare`."""

from collections.abc import Sequence

from elf import console
from elf.cli.flags import Flags
from elf.config import layers

USAGE = "Usage: elf prepare --config=gpt2_small [--config.data.cache_dir=gs://bucket/cache ...]"


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.config()
    values = flags.parse(arguments)
    config_layers = layers.read(values.config).overridden(values.overrides)

    from elf.trainer.config import checked_config
    from elf.trainer.inputs import Arguments, make_inputs

    with checked_config(config_layers) as config:
        inputs = make_inputs(config, Arguments())
    for name, loader in {"train": inputs.train, **inputs.evals}.items():
        console.say(f"{name}: {len(loader.source):,} examples.")
    console.say(f"What can be cached is in {config.data.cache_root}.")
