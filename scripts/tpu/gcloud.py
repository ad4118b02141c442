"""One TPU, as the Google Cloud CLI shows it. Every call of gcloud is here."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

from scripts.tpu.console import Refusal
from scripts.tpu.options import Options

GONE = "GONE"
UNKNOWN = "UNKNOWN"

_KEY = "~/.ssh/google_compute_engine"
# Without these, a network that drops packets would keep a call waiting for hours.
_SSH_OPTIONS = ("-oConnectTimeout=15", "-oServerAliveInterval=30")
# A VM in one of these states never comes back.
_DEAD_NODE_STATES = ("PREEMPTED", "TERMINATED")
_ALPHA_FLAGS = ("--autocheckpoint-enabled", "--provisioning-model", "--max-run-duration")


class Reply(NamedTuple):
    code: int
    output: bytes
    errors: str

    @property
    def problem(self) -> str:
        """The end of gcloud's messages, which is where the cause is."""
        return "\n".join(self.errors.strip().splitlines()[-8:])


class State(NamedTuple):
    name: str
    """The queued resource's state, such as ACTIVE. It is GONE if there is none, and UNKNOWN if Google did not say."""
    problem: str = ""
    """Why it is FAILED or UNKNOWN."""
    is_by_user: bool = False
    """Whether a person suspended it, as deleting its VMs does."""


class Tpu:
    """A queued resource, which has one node for each slice. A node has one or more workers."""

    def __init__(self, options: Options) -> None:
        self.name = options.name
        self.nodes = [options.name]
        if options.slices > 1:
            self.nodes = [f"{options.name}-{number}" for number in range(options.slices)]
        self._options = options
        self._place = {"zone": options.zone, "project": options.project}
        self._environment = dict(os.environ)
        self._is_alpha = any(flag.startswith(_ALPHA_FLAGS) for flag in options.extra)

    def prepare(self) -> None:
        """Refuses now what would otherwise fail only after the wait in the queue."""
        if not shutil.which("gcloud"):
            raise Refusal("there is no gcloud here. Install the Google Cloud CLI.")
        self._fix_place()
        self._choose_ssh_agent()

    def _fix_place(self) -> None:
        """Looks up gcloud's zone and project once. If they changed later, the TPU would seem to be gone."""
        for name, setting in (("zone", "compute/zone"), ("project", "core/project")):
            if not self._place[name]:
                self._place[name] = self._run(["gcloud", "config", "get-value", setting]).output.decode().strip()
            if not self._place[name]:
                raise Refusal(f"gcloud has no default {name}. Give --{name}.")

    def _choose_ssh_agent(self) -> None:
        """gcloud copies nothing to several workers if an ssh agent holds keys, but not its own."""
        key = os.path.expanduser(_KEY)
        if not shutil.which("ssh-keygen") or not shutil.which("ssh-add"):
            raise Refusal("gcloud needs ssh to reach the TPU, and there is none here. Install OpenSSH's client.")
        if os.path.exists(key):
            description = self._run(["ssh-keygen", "-l", "-f", key]).output.split()
            if description[1:] and description[1] in self._run(["ssh-add", "-l"]).output:
                return
            if self._run(["ssh-keygen", "-y", "-P", "", "-f", key]).code:
                raise Refusal(f"gcloud's ssh key needs a passphrase, and no agent holds it. Run: ssh-add {_KEY}")
        self._environment.pop("SSH_AUTH_SOCK", None)  # ssh can read the key's file, so it needs no agent.

    def state(self) -> State:
        reply = self._run(self._command("queued-resources", "describe", self.name, "--format=json"))
        if reply.code:
            return State(GONE) if "NOT_FOUND" in reply.errors else State(UNKNOWN, reply.problem)
        try:
            state = json.loads(reply.output)["state"]
            problem = state.get("failedData", {}).get("error", {}).get("message", "")
            if state["state"] in (UNKNOWN, "STATE_UNSPECIFIED"):
                return State(UNKNOWN, f"Google gives its state as {state['state']}.")
            return State(state["state"], problem, state.get("stateInitiator") == "USER")
        except (ValueError, KeyError):
            return State(UNKNOWN, f"gcloud's answer has no state: {reply.output[:200]!r}")

    def has_dead_node(self) -> bool:
        """Returns whether a node has ended for good. The queued resource does not always show that."""
        commands = (self._command("tpu-vm", "describe", node, "--format=value(state)") for node in self.nodes)
        return any(self._run(command).output.decode().strip() in _DEAD_NODE_STATES for command in commands)

    def create(self) -> Reply:
        reply = self._run(self.create_command())
        if reply.code == 2 and self._options.extra and not self._is_alpha:  # The alpha command takes more flags.
            self._is_alpha = True
            reply = self._run(self.create_command())
        return reply

    def delete(self) -> Reply:
        return self._run(self.delete_command())

    def ssh(self, node: str, worker: int | str, script: str) -> Reply:
        """Runs a script on one of a node's workers, or on `all` at once. The output of those is mixed."""
        return self._run(self.ssh_command(node, worker, script))

    def copy(self, node: str, file: Path) -> Reply:
        """Copies a file to the home of each of a node's workers."""
        return self._run(self.copy_command(node, file))

    def create_command(self) -> list[str]:
        options = self._options
        flags = [f"--node-id={self.name}"]
        if options.slices > 1:
            flags = [f"--node-count={options.slices}", f"--node-prefix={self.name}"]
        flags += [f"--accelerator-type={options.accelerator_type}", f"--runtime-version={options.runtime_version}"]
        flags += options.extra
        if options.spot:
            flags.append("--spot")
        if options.spot and self._is_alpha and not any(flag.startswith("--provisioning-model") for flag in flags):
            flags.append("--provisioning-model=SPOT")  # That command would ask for STANDARD, which contradicts --spot.
        command = self._command("queued-resources", "create", self.name, *flags)
        if self._is_alpha:
            command.insert(1, "alpha")
        return command

    def delete_command(self) -> list[str]:
        return self._command("queued-resources", "delete", self.name, "--force")

    def ssh_command(self, node: str, worker: int | str, script: str) -> list[str]:
        flags = [f"--ssh-flag={option}" for option in _SSH_OPTIONS]
        return self._command("tpu-vm", "ssh", node, f"--worker={worker}", *flags, f"--command={script}")

    def copy_command(self, node: str, file: Path) -> list[str]:
        flags = [f"--scp-flag={option}" for option in _SSH_OPTIONS]
        return self._command("tpu-vm", "scp", str(file), f"{node}:", "--worker=all", *flags)

    def how_to_delete(self) -> str:
        return f"It costs money until you delete it:\n  {shlex.join(self.delete_command())}"

    def _command(self, *words: str) -> list[str]:
        place = [f"--{name}={value}" for name, value in self._place.items() if value]
        return ["gcloud", "compute", "tpus", *words, *place, "--quiet"]

    def _run(self, command: list[str]) -> Reply:
        # A session of its own keeps Ctrl-C from cutting off a request whose outcome would then be unknown.
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=self._environment,
            start_new_session=True,
        ) as process:
            try:
                output, errors = process.communicate()
            except BaseException:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        return Reply(process.returncode, output, errors.decode(errors="replace"))
