"""Says whether restarting a run is worth the hardware. The launchers and the GKE manifest all ask it.

    python -m elf.cli.restart NUMBER [the flags of `elf train`]

NUMBER counts the restarts of one launch, from 1. The exit code is 0 for yes and 2 for no.

Progress is a newer committed checkpoint. It is noted in the workdir at each restart, since that is all that a
requeued job or a new pod still has. Asking twice about the same restart does no harm.
"""

import json
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from absl import flags

from elf import console
from elf.errors import ConfigError
from elf.rundir.directory import RunDir
from elf.storage import files, paths

_WAIT_SECONDS = (1, 5, 15, 40, 60, 60, 60, 60)  # Five minutes in all, for a file server to come back.


class Restart(NamedTuple):
    number: int
    steps: int
    """The step of the newest checkpoint at that time. A run that has failed saves no newer one."""


def main(arguments: Sequence[str]) -> int:
    if not arguments or not arguments[0].isdecimal():
        _say("give the restart's number, and then the flags of `elf train`.")
        return 2
    objection = _objection(int(arguments[0]), arguments[1:])
    if objection:
        _say(f"the run is not restarted, because {objection}")
        return 2
    return 0


def _objection(number: int, train_flags: Sequence[str]) -> str | None:
    """Returns the reason not to restart, if there is one."""
    values = flags.FlagValues()
    workdir = flags.DEFINE_string("workdir", None, "", values, required=True)
    is_check = flags.DEFINE_bool("check", False, "", values)
    try:
        values(["elf", *train_flags], known_only=True)
        rundir = RunDir(paths.parse(workdir.value))
    except (flags.Error, ConfigError) as error:
        return f"its --workdir cannot be used: {error}"
    if is_check.value:
        return "it is a --check."

    waits = list(_WAIT_SECONDS)
    while True:
        try:
            return _lack_of_progress(rundir, number)
        except Exception as error:  # The libraries for buckets raise every kind.
            if not waits:
                return f"{rundir} has been out of reach for five minutes. Launch it again once this is fixed: {error}"
            _say(f"{rundir} is out of reach, so the restart waits {waits[0]} s: {error}")
        time.sleep(waits.pop(0))


def _lack_of_progress(rundir: RunDir, number: int) -> str | None:
    """Notes this restart. Returns an objection if the two before it left no newer checkpoint."""
    notes_file = rundir.restarts_file
    steps = max(rundir.checkpoints.steps(), default=0)
    # Notes with this number or a higher one are from an earlier launch, or from asking twice.
    last_two = [restart for restart in _read_notes(notes_file) if restart.number < number][-2:]
    with files.atomic_write(notes_file) as unfinished:
        unfinished.write_text(json.dumps([*last_two, Restart(number, steps)]))
    if len(last_two) < 2 or steps > min(restart.steps for restart in last_two):
        return None
    return (
        f"two restarts in a row made no progress: its checkpoints still end at step {steps}. "
        "Fix the error in the log, and launch it again. If it was only interrupted, lower checkpoint.every_minutes."
    )


def _read_notes(file: Path) -> list[Restart]:
    try:
        return [Restart(int(number), int(steps)) for number, steps in json.loads(file.read_bytes())]
    except (FileNotFoundError, ValueError, TypeError):  # A power cut may leave the file empty.
        return []


def _say(message: str) -> None:
    console.write(sys.stderr, f"elf: {message}\n")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback.
    sys.exit(main(sys.argv[1:]))
