"""`elf train`."""

from collections.abc import Sequence

from absl import flags

from elf.cli.flags import define_config, parse, read_config
from elf.cluster.stops import Stops

USAGE = "Usage: elf train --config=digits --workdir=runs/a [--config.optimizer.name=muon ...]"


def main(arguments: Sequence[str], stops: Stops) -> None:
    values = flags.FlagValues()
    define_config(values)
    flags.DEFINE_string(
        "workdir",
        None,
        "The run's directory. If it has a checkpoint, the run resumes.",
        required=True,
        flag_values=values,
    )
    flags.DEFINE_integer(
        "stop_after_step",
        None,
        "Saves after this step and exits. Schedules stay those of the whole run.",
        lower_bound=1,
        flag_values=values,
    )
    overrides = parse(values, arguments, USAGE)
    config = read_config(values.config, overrides)

    from elf.run.api import run_through  # imports JAX, which --help and a wrong flag need not wait for

    run_through(config, values.workdir, stops, stop=values.stop_after_step)
