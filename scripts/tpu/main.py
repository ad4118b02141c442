"""The launcher's entry point."""

from __future__ import annotations

import shlex
import tempfile
from pathlib import Path

from scripts.tpu import bundle, inputs
from scripts.tpu.console import Refusal, say
from scripts.tpu.gcloud import Tpu
from scripts.tpu.options import Options, parse
from scripts.tpu.signals import Leave
from scripts.tpu.supervisor import Supervisor
from scripts.tpu.workers import Workers


def main(arguments: list[str]) -> int:
    """Returns the exit code."""
    try:
        options = parse(arguments)
        tpu = Tpu(options)
        project = bundle.files_to_ship(Path.cwd())
        inputs.check(options, set(project))
        if options.dry_run:
            _print_one_turn(options, tpu, project)
            return 0
        tpu.prepare()
        with tempfile.TemporaryDirectory(prefix="elf-") as folder:
            bundle.show(project)
            archive = bundle.pack(options, project, Path(folder))
            return Supervisor(options, tpu, archive).run()
    except Refusal as refusal:
        say(f"error: {refusal}")
        return 2
    except Leave as leave:
        return leave.exit_code
    except KeyboardInterrupt:  # It came before the supervisor, so nothing has been created.
        return 130


def _print_one_turn(options: Options, tpu: Tpu, project: list[str]) -> None:
    workers = Workers(tpu, options.train)
    commands = [tpu.create_command()]
    commands += [tpu.copy_command(node, Path(bundle.NAME)) for node in tpu.nodes]
    for script in (workers.install_script(), workers.start_script(1)):
        commands += [tpu.ssh_command(node, "all", script) for node in tpu.nodes]
    if not options.keep:
        commands.append(tpu.delete_command())
    for command in commands:
        print(shlex.join(command))
    for name, text in bundle.scripts(options).items():
        print(f"\n# {name}:\n{text}", end="")
    print("\n# project/:", *(f"# {shlex.quote(name)}" for name in project), sep="\n")
