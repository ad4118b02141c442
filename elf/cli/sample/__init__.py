"""`elf sample`."""

from collections.abc import Sequence
from pathlib import Path

from elf import console
from elf.cli.flags import Flags, run_or_config
from elf.config.syntax import parse_yaml
from elf.rundir.directory import warning_if_unwritable

USAGE = """Usage: elf sample --workdir=runs/a [--prompt=TEXT] [--num_samples=N] [--OPTION=VALUE ...]
Any other flag is an option of the task's `sample`, such as --temperature=0.8 or --top_p=0.9."""


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.text("workdir", "The run to sample from. The samples are also put in its samples/.")
    flags.text("config", "In place of --workdir: a config, whose init.from or task.pretrained gives the weights.")
    flags.text("prompt", "The text to continue, or the condition.")
    flags.number("num_samples", "How many to make (4).", default=4, least=1)
    flags.number("seed", "By default the run's.", least=0)
    flags.weights_and_step()
    values = flags.parse(arguments, takes_others=True)
    rundir, config_layers = run_or_config(values)

    from elf.cli.sample import drawing
    from elf.rundir import samples
    from elf.trainer.config import checked_config
    from elf.trainer.sample import SampleRequest

    options = {name: parse_yaml(text, f"--{name}")[0] for name, text in values.others.items()}
    with checked_config(config_layers) as config:
        seed = config.seed if values.seed is None else values.seed
        request = SampleRequest(seed, values.num_samples, values.prompt, options)
        if rundir:
            name, drawn = drawing.from_run(config, rundir, values.weights, values.step, request)
        else:
            name, drawn = "samples", drawing.from_init(config, request)

    with warning_if_unwritable("the samples"):
        if isinstance(drawn, list):
            console.say("\n---\n".join(drawn))
            if rundir:
                samples.write(rundir.samples, name, drawn)
        elif rundir:
            console.say(f"Wrote {samples.write(rundir.samples, name, drawn)}.")
        else:
            console.say(f"Wrote {samples.write(Path(), samples.free_name(Path(), name), drawn)}.")
