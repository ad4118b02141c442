"""`elf replay`."""

from collections.abc import Sequence

from elf import console
from elf.cli import outputs
from elf.cli.flags import Flags
from elf.errors import ConfigError
from elf.rundir.directory import RunDir
from elf.storage import paths

USAGE = "Usage: elf replay --workdir=runs/a --step=1200 [--out=step.json]"
_REPLAY = outputs.json_kind("a replay", ["step", "rows", "parameters", "not_finite"])


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.text("workdir", "The run to look into. It may be live, and nothing in it is changed.", required=True)
    flags.number("step", "The step to make again, counted from 1.", least=1)
    flags.text("out", "A JSON file to write all rows and parameters to.")
    values = flags.parse(arguments)
    if values.step is None:
        raise ConfigError(f"--step must be given. {USAGE}")
    out = paths.parse(values.out) if values.out else None
    rundir = RunDir.open(values.workdir)
    if out:
        outputs.check(out, _REPLAY, [rundir])

    from elf.cli.replay import examining, summary
    from elf.trainer.inputs import Arguments

    found = examining.examine(rundir, values.step, Arguments(), values.overrides)
    console.say("\n".join(summary.lines(found, rundir, values.overrides)))
    if out:
        outputs.write_json(out, found.to_dict())
