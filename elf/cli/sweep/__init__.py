"""`elf sweep`."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from elf.cli.flags import Flags
from elf.cluster.signals import StopSignals
from elf.config import layers
from elf.config.schema import validate
from elf.errors import ConfigError
from elf.storage import paths

USAGE = "Usage: elf sweep --config=digits --sweep=sweep.yaml --workdir=runs/s [--config.a.b=VALUE ...]"


def main(arguments: Sequence[str], signals: StopSignals) -> None:
    flags = Flags(USAGE)
    flags.config()
    flags.text(
        "sweep", "A YAML file with the metric, its mode, the keys to vary and the number of trials.", required=True
    )
    flags.text(
        "workdir", "The sweep's directory. It resumes there, and workers that share it share the trials.", required=True
    )
    values = flags.parse(arguments)
    if not importlib.util.find_spec("optuna"):
        raise ConfigError("`elf sweep` needs Optuna. In elf's checkout, run: pip install '.[sweep]'")
    config = layers.read(values.config).overridden(values.overrides)
    sweep_layers = layers.read_file(Path(values.sweep).expanduser())

    from elf.cli.sweep.search import SweepConfig
    from elf.cli.sweep.worker import Worker, publish
    from elf.rundir.trials import SweepDir

    with sweep_layers.locating_errors():
        sweep = validate(SweepConfig, sweep_layers.values)
    folder = SweepDir(paths.parse(values.workdir))
    worker = Worker(folder, sweep, config, signals)
    worker.begin()
    worker.work()
    publish(folder, sweep)
