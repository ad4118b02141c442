"""A stand-in for `gcloud compute tpus`, whose workers are local processes with their homes in $CLOUD.

It takes only commands and flags that are in Google's reference.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

WORKERS = 2
FLAGS = {
    (
        "queued-resources",
        "create",
    ): "--node-id= --node-count= --node-prefix= --accelerator-type= --runtime-version= --spot",
    ("queued-resources", "describe"): "--format=",
    ("queued-resources", "delete"): "--force",
    ("tpu-vm", "ssh"): "--worker= --command=",
    ("tpu-vm", "scp"): "--worker=",
}


def parse(arguments):
    assert arguments[:2] == ["compute", "tpus"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("names", nargs=2 if arguments[3] == "scp" else 1)
    for flag in f"{FLAGS[tuple(arguments[2:4])]} --zone= --project= --quiet".split():
        parser.add_argument(flag.rstrip("="), action="store" if flag.endswith("=") else "store_true")
    return arguments[3], parser.parse_args(arguments[4:])


def power_off(cloud):
    """Ends the workers that this stand-in started, each with its whole session."""
    for home in cloud.glob("worker*"):
        if (home / "elf-run/pid").exists() and not (home / "elf-run/exit").exists():
            os.killpg(os.getpgid(int((home / "elf-run/pid").read_text())), signal.SIGKILL)
        shutil.rmtree(home, ignore_errors=True)


def main(cloud, verb, options):
    state = cloud / "state"
    if verb in ("create", "delete"):
        with (cloud / "calls").open("a") as calls:
            print(verb, file=calls)
    if state.exists() == (verb == "create"):
        return "ERROR: ALREADY_EXISTS" if verb == "create" else "ERROR: NOT_FOUND"
    if verb == "create":
        for number in range(WORKERS):
            (cloud / f"worker{number}").mkdir()
        state.write_text("WAITING_FOR_RESOURCES")
    elif verb == "describe":
        print(now := state.read_text())
        if now == "WAITING_FOR_RESOURCES":
            state.write_text("ACTIVE")
    elif verb == "delete":
        power_off(cloud)
        state.unlink()
    elif state.read_text() != "ACTIVE":
        return "ERROR: the TPU is not ready"
    else:
        for number in range(WORKERS) if options.worker == "all" else [int(options.worker)]:
            home = cloud / f"worker{number}"
            env = os.environ | {"HOME": str(home), "WORKER": str(number)}
            if verb == "scp":
                shutil.copy(options.names[0], home)
            elif code := subprocess.call(["bash", "-c", options.command], cwd=home, env=env):
                return code
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(os.environ["CLOUD"]), *parse(sys.argv[1:])))
