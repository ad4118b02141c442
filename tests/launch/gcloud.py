"""A stand-in for gcloud, whose TPU workers are local processes with their homes in $CLOUD.

It knows nothing about elf. Its flags, states and failures follow the source of gcloud 528, in the files that the
comments name, and the API's error messages as its users have published them.

A test steers it with files in $CLOUD:

  state        The queued resource's state. Each look at it moves a new one a step closer to ACTIVE.
  frozen       Holds a state. The queued resource goes no further once it is in it.
  outcomes     What each of the next requests becomes in place of ACTIVE, such as FAILED.
  node_state   The state of the nodes, if it is not READY. The queued resource stays ACTIVE through a repair.
  unreachable  The numbers of the workers that ssh cannot reach.
  offline      While it exists, Google's API cannot be reached.
  calls        The stand-in appends each create and delete that it carried out.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

WORKERS = 2
SETTINGS = {"compute/zone": "home-zone", "core/project": "home-project"}
FLAGS = {
    "queued-resources create": "--node-id= --node-count= --node-prefix= --accelerator-type= --runtime-version= --spot",
    "queued-resources describe": "--format=",
    "queued-resources delete": "--force",
    "tpu-vm describe": "--format=",
    "tpu-vm ssh": "--worker= --command= --ssh-flag=",
    "tpu-vm scp": "--worker= --scp-flag=",
}
# queued_resources/create.yaml
ALPHA_FLAGS = {"queued-resources create": "--autocheckpoint-enabled --provisioning-model="}
NEXT_STATE = {"WAITING_FOR_RESOURCES": "PROVISIONING", "SUSPENDING": "SUSPENDED"}  # tpu_v2_messages.py
DELETABLE = ("ACCEPTED", "WAITING_FOR_RESOURCES", "SUSPENDED", "FAILED")
UNUSABLE_NODE_STATES = ("STOPPED", "STOPPING", "DELETING", "HIDDEN", "PREEMPTED", "TERMINATED")  # tpu_vm/ssh.py


def read(path):
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


def write(path, text):
    """Replaces the file at once, since a test and the stand-in both read it."""
    unfinished = path.with_name(f"{path.name}.{os.getpid()}")
    unfinished.write_text(text)
    unfinished.replace(path)


def append(path, line):
    with path.open("a") as file:
        print(line, file=file)


def homes(cloud):
    return sorted(cloud.glob("*-w-*"))


def processes(home):
    """The ids of a worker's processes, which are those that work in its home."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(home):
                found.append(int(process.name))
    return found


def reboot(home):
    """Ends a worker's processes without notice. Its disk stays."""
    for number in (signal.SIGSTOP, signal.SIGKILL):  # None may see another one die.
        for pid in processes(home):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def power_off(cloud):
    for home in homes(cloud):
        reboot(home)
        shutil.rmtree(home, ignore_errors=True)


def preempt(cloud):
    write(cloud / "state", "SUSPENDING")
    power_off(cloud)


def create(cloud, options):
    if (cloud / "state").exists():
        return "ERROR: ALREADY_EXISTS"
    if options.spot and getattr(options, "provisioning_model", "SPOT") != "SPOT":  # Alpha's default is STANDARD.
        return "ERROR: STANDARD provisioning model is incompatible with Spot"
    nodes = [options.node_id]
    if options.node_count:
        nodes = [f"{options.node_prefix}-{number}" for number in range(int(options.node_count))]
    for node in nodes:
        for number in range(WORKERS):
            (cloud / f"{node}-w-{number}").mkdir()
    (cloud / "node_state").unlink(missing_ok=True)
    write(cloud / "state", "WAITING_FOR_RESOURCES")
    append(cloud / "calls", "create")
    return 0


def describe(cloud, options):
    state = read(cloud / "state") or "DELETING"
    details = {"state": state}
    if state == "FAILED":
        details["failedData"] = {"error": {"code": 8, "message": "There is no more capacity in the zone."}}
    if state in ("SUSPENDING", "SUSPENDED"):
        details["stateInitiator"] = "SERVICE"
    print(state if options.format == "value(state.state)" else json.dumps({"state": details}))
    if state == read(cloud / "frozen"):
        return 0
    if state == "PROVISIONING":
        outcome, *later = read(cloud / "outcomes").split() or ["ACTIVE"]
        write(cloud / "outcomes", " ".join(later))
        write(cloud / "state", outcome)
    elif state in NEXT_STATE:
        write(cloud / "state", NEXT_STATE[state])
    return 0


def delete(cloud, options):
    state = read(cloud / "state")
    if state not in DELETABLE and not (state == "ACTIVE" and options.force):
        return f"ERROR: DeleteQueuedResource is not supported when state is {state}"
    write(cloud / "state", "DELETING")
    power_off(cloud)
    append(cloud / "calls", "delete")
    (cloud / "state").unlink()
    return 0


def agent_lacks_key():
    """tpu_vm/ssh.py, VerifyKeyInAgent. An agent that is absent or empty gets only a warning."""
    key = Path.home() / ".ssh/google_compute_engine"
    if not key.exists():
        return subprocess.run(["ssh-add", "-l"], capture_output=True, check=False).returncode == 0
    fingerprint = subprocess.check_output(["ssh-keygen", "-lf", key]).split()[1]
    listing = subprocess.run(["ssh-add", "-l"], capture_output=True, check=False)
    return listing.returncode == 0 and fingerprint not in listing.stdout


def on_node(cloud, verb, options):
    """tpu_vm/ssh.py: all workers run at once and share the output. The first failure gives the exit code."""
    node = options.names[-1].rstrip(":")
    node_state = read(cloud / "node_state") or "READY"
    if read(cloud / "state") != "ACTIVE" or not (cloud / f"{node}-w-0").exists():
        return "ERROR: NOT_FOUND"
    if verb == "describe":
        print(node_state)
        return 0
    if node_state in UNUSABLE_NODE_STATES:
        return f"ERROR: the TPU is {node_state}"
    numbers = range(WORKERS) if options.worker == "all" else [int(options.worker)]
    if verb == "scp" and len(numbers) > 1 and agent_lacks_key():
        return "ERROR: SSH Key is not present in the SSH agent."
    started = [connect(cloud, node, number, verb, options) for number in numbers]
    codes = [process.wait() if process else 255 for process in started]
    return next(filter(None, codes), 0)


def connect(cloud, node, number, verb, options):
    print(f"{verb.upper()}: Attempting to connect to worker {number}...", file=sys.stderr)
    if str(number) in read(cloud / "unreachable").split():
        print("ssh: connect to host port 22: Connection timed out", file=sys.stderr)
        return None
    home = cloud / f"{node}-w-{number}"
    command = ["cp", os.path.abspath(options.names[0]), home] if verb == "scp" else ["bash", "-c", options.command]
    # ssh passes on none of the caller's variables.
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "WORKER": str(number)}
    return subprocess.Popen(command, cwd=home, env=env)


def parse(arguments):
    is_alpha = arguments[0] == "alpha"
    compute, tpus, group, verb, *rest = arguments[1:] if is_alpha else arguments
    assert (compute, tpus) == ("compute", "tpus")
    command = f"{group} {verb}"
    flags = f"{FLAGS[command]} --zone= --project= --quiet {ALPHA_FLAGS.get(command, '') if is_alpha else ''}"
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("names", nargs=2 if verb == "scp" else 1)
    for flag in flags.split():
        parser.add_argument(flag.rstrip("="), action="store" if flag.endswith("=") else "store_true")
    return group, verb, parser.parse_args(rest)


def main(cloud, arguments):
    if arguments[:2] == ["config", "get-value"]:
        print(SETTINGS[arguments[2]])
        return 0
    group, verb, options = parse(arguments)
    if (cloud / "offline").exists():
        return "ERROR: gcloud crashed (ConnectionError)"
    if verb == "create":
        return create(cloud, options)
    if not (cloud / "state").exists():
        return "ERROR: NOT_FOUND"
    if group == "tpu-vm":
        return on_node(cloud, verb, options)
    return describe(cloud, options) if verb == "describe" else delete(cloud, options)


if __name__ == "__main__":
    sys.exit(main(Path(os.environ["CLOUD"]), sys.argv[1:]))
