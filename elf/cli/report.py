"""`elf report`."""

import os
from collections.abc import Sequence

from elf import console
from elf.cli.flags import Flags
from elf.errors import ConfigError
from elf.rundir.directory import RunDir
from elf.storage import paths

USAGE = "Usage: elf report --workdir=runs/a[,runs/b ...] [--out=page.html]"


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.text("workdir", "A run, or several joined by commas to compare them. They may be live.", required=True)
    flags.text("out", "The page to write. By default report.html in the first run's directory.")
    values = flags.parse(arguments, takes_overrides=False)
    names = [values.workdir] if os.path.isdir(values.workdir) else values.workdir.strip(", ").split(",")
    opened = (RunDir.open(name.strip()) for name in names)
    rundirs = list({rundir.path: rundir for rundir in opened}.values())  # A run that is named twice counts once.
    out = paths.parse(values.out) if values.out else rundirs[0].report_file
    if out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out is {values.out!r}. It must end in .html.")
    if not values.out:
        rundirs[0].check_report_place()

    from elf.report import page

    page.write(rundirs, out)
    console.say(f"Wrote {out}.")
