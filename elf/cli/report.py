"""`elf report`."""

import glob
import os
from collections.abc import Sequence

from elf import console
from elf.cli.flags import Flags
from elf.errors import ConfigError
from elf.rundir.directory import REPORT_HEAD, RunDir
from elf.rundir.trials import SweepDir
from elf.runs import outputs
from elf.storage import access, files, paths

USAGE = "Usage: elf report --workdir=runs/a[,runs/b ...] [--out=page.html]"
_REPORT = outputs.Kind("a report", lambda file: file.read(len(REPORT_HEAD)) == REPORT_HEAD.encode())


def main(arguments: Sequence[str]) -> None:
    flags = Flags(USAGE)
    flags.text(
        "workdir", "A run or a sweep, or a glob or several runs joined by commas. They may be live.", required=True
    )
    flags.text("out", "The page to write. By default report.html in the first run's directory.")
    values = flags.parse(arguments, takes_overrides=False)
    names = [values.workdir] if os.path.isdir(values.workdir) else values.workdir.strip(", ").split(",")
    out = paths.parse(values.out) if values.out else None
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out is {values.out!r}. It must end in .html.")
    sweep = SweepDir(paths.parse(names[0].strip()))
    is_sweep = len(names) == 1 and files.exists(sweep.definition_file)
    opened = [RunDir(sweep.path)] if is_sweep else [rundir for name in names for rundir in _runs(name.strip())]
    rundirs = list({rundir.path: rundir for rundir in opened}.values())  # A run that is named twice counts once.
    if out:
        outputs.check(out, _REPORT, [] if is_sweep else rundirs)
    else:
        rundirs[0].check_report_place()
        out = rundirs[0].report_file

    from elf.report import page

    if is_sweep:
        page.write_sweep(sweep, out)
    else:
        page.write(rundirs, out)
    console.say(f"Wrote {out}.")


def _runs(name: str) -> list[RunDir]:
    """Returns the run of this name, or else the runs that it matches as a glob, with numbers in their order."""
    path = paths.parse(name)
    if not glob.has_magic(name) or files.exists(path):
        return [RunDir.open(name)]
    root = next(parent for parent in path.parents if not glob.has_magic(str(parent)) or files.exists(parent))
    with access.accessing(root):
        matches = [RunDir(match) for match in root.glob("/".join(path.parts[len(root.parts) :]))]
        found = [rundir for rundir in matches if rundir.config_file.exists()]
    if not found:
        raise ConfigError(f"no run directory matches {name!r}.")
    return sorted(found, key=lambda rundir: (len(str(rundir)), str(rundir)))
