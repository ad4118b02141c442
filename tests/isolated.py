"""Commands in a network namespace of their own, which has only loopback: they can reach nothing else."""

import shutil
import subprocess

from tests import needs, runs


def run(*command, env, seconds=200):
    """Its exit code and output. Whatever it leaves running ends with it."""
    unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.call([*unshare, "true"]):
        needs.lacking("a network namespace needs root, unshare and ip")
    inside = ["bash", "-c", 'ip link set lo up && "$@"; exit $?', "bash", *map(str, command)]
    return runs.finish(runs.start_program(*unshare, *inside, env=env), seconds)
