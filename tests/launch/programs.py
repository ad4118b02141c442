"""The launchers, and small shell programs that stand in for train.py under them."""

import os
import shlex
import sys
import time

from tests import runs
from tests.cluster import pod

GPU, SLURM, TPU = LAUNCHERS = [runs.ROOT / "scripts" / f"launch_{name}.sh" for name in ("gpu", "slurm", "tpu")]

CONFIG = pod.config(steps=120, accumulation={}, checkpoint={"every": 40}, eval={"every": None})
CONFIG["log"] |= {"every": 10}
CONFIG["optimizer"] = {"name": "sgd", "momentum": 0.9, "learning_rate": 0.003}


def program(path, text):
    with open(path, "w") as file:
        file.write(f"#!/bin/bash\n{text}\n")
    os.chmod(path, 0o755)
    return os.path.abspath(path)


def fake_python(folder, text):
    """A Python that runs this shell text in place of train.py, and is the real one for anything else.

    The text has $here for the folder, $host for its host's number, and $start for how often that host has started.
    `save` commits a new checkpoint in $here/run, and `idle` waits until a signal ends it as it would a run.
    """
    preamble = f"""
[[ $1 == *train.py ]] || PYTHONPATH={shlex.quote(str(runs.ROOT))} exec {shlex.quote(sys.executable)} "$@"
here={shlex.quote(str(folder))}
host=${{WORKER:-${{SLURM_PROCID:-${{HOST_NUMBER:-0}}}}}}
echo >>"$here/starts$host"
start=$(wc -l <"$here/starts$host")
save() {{ mkdir -p "$here/run/checkpoints/$start"; }}
idle() {{
  trap 'echo signal >>"$here/signals$host"; sleep 0.2; save; exit 75' TERM INT USR1
  touch "$here/idle$host"
  until [[ -e $here/finish ]]; do sleep 0.05; done
}}
"""
    return program(folder / "my python", preamble + text)


def stand_in_for_slurm():
    """Slurm's commands, for a job of one task that runs at once. The task's process id is left in the file `task`."""
    program("bin/sbatch", "exec bash")
    program("bin/srun", 'while [[ $1 == --* ]]; do shift; done; echo $$ >task; exec "$@"')
    program("bin/squeue", "echo RUNNING")
    program("bin/scontrol", 'echo "scontrol $1"')


def starts(folder):
    """How often each host has started the fake run."""
    return [len(file.read_text()) for file in sorted(folder.glob("starts*"))]


def launch(*command, **options):
    return runs.finish(runs.start_program(*command, **options))


def wait_for(happened, process, seconds=200):
    deadline = time.monotonic() + seconds
    while not happened():
        assert process.poll() is None and time.monotonic() < deadline, runs.finish(process, 5)
        time.sleep(0.02)


def read_until(process, text):
    """Reads the process's output up to the end of the first line that has this text, and returns it."""
    output = b""
    while not (output.endswith(b"\n") and text.encode() in output):
        byte = os.read(process.stdout.fileno(), 1)  # A buffer would keep the rest from `runs.finish`.
        assert byte, output.decode()
        output += byte
    return output.decode()
