"""`elf train`."""

from collections.abc import Sequence

from elf.cli.flags import Flags
from elf.cluster.joining import Rendezvous, has_peers
from elf.cluster.signals import StopSignals
from elf.config import layers
from elf.errors import ConfigError

USAGE = "Usage: elf train --config=digits --workdir=runs/a [--config.optimizer.name=muon ...]"


def main(words: Sequence[str], signals: StopSignals) -> None:
    flags = Flags(USAGE)
    flags.config()
    flags.text("workdir", "The run's directory. If it has a checkpoint, the run resumes.", required=True)
    flags.number("stop_after_step", "Saves after this step and exits. Schedules stay those of the whole run.", least=1)
    flags.switch("accept_changes", "Resumes although the task or the data has changed, and keeps that checkpoint.")
    flags.text("coordinator", "HOST:PORT of process 0, where no scheduler tells it.")
    flags.number("num_processes", "How many processes join the coordinator.")
    flags.number("process_id", "Which of them this is, from 0.")
    flags.switch("check", "Tries the hosts with a few steps and a save in a scratch folder. It exits with 0 or 1.")
    values = flags.parse(words)
    rendezvous = _rendezvous(values.coordinator, values.num_processes, values.process_id)
    if values.check:
        from elf.cli.check import messages, supervisor

        supervisor.check(messages.Request(values.config, values.overrides, values.workdir, rendezvous), signals)
        return

    signals.begin_launch(has_peers=has_peers(rendezvous))
    config_layers = layers.read(values.config).overridden(values.overrides)

    from elf.trainer.api import run
    from elf.trainer.inputs import Arguments

    arguments = Arguments(accept_changes=values.accept_changes)
    run(config_layers, values.workdir, arguments, signals, values.stop_after_step, rendezvous)


def _rendezvous(coordinator: str | None, num_processes: int | None, process_id: int | None) -> Rendezvous | None:
    """Returns where the processes meet, or None if that is left to a scheduler."""
    if num_processes == 1:  # The process runs alone, even as one of srun's tasks.
        return Rendezvous("localhost:1", 1, process_id or 0)
    if coordinator is None and num_processes is None and process_id is None:
        return None
    if coordinator is None or num_processes is None or process_id is None:
        raise ConfigError("--coordinator, --num_processes and --process_id go together. Give all three.")
    return Rendezvous(coordinator, num_processes, process_id)
