"""What the launcher does on the workers, over ssh. Each of them keeps the run's files in ~/elf-run."""

from __future__ import annotations

import hashlib
import json
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from scripts.tpu import bundle
from scripts.tpu.gcloud import Reply, Tpu

CALLS_AT_ONCE = 8
"""How many workers are called at a time where each needs a call of its own. One takes some seconds."""

RUNNING = "running"
IDLE = "idle"
"""Nothing runs, and there is no exit code. The run never started, or the machine has been restarted under it."""
FOREIGN = "foreign"
"""A run is live, but it is another user's or has other flags."""

# A process id may belong to another program after a reboot, so the command line counts too.
_DEFINE_IS_ALIVE = r"""is_alive() { grep -qsaE 'start\.sh|elf/train\.py' "/proc/$(cat "$1" 2>/dev/null)/cmdline"; }"""

# It prints one short line, since the output of all workers is mixed. A run that ends meanwhile must not seem idle,
# so the exit code is read after the processes are looked for.
_STATUS = r"""{define_is_alive}
mkdir -p elf-run && cd elf-run && touch log || exit
state=idle
if is_alive shell_pid || is_alive pid; then state=running; fi
if [ -s exit ]; then state=$(cat exit); fi
if [ $state = running ]; then
  if [ -s flags ] && [ "$(cat flags)" != {flags} ]; then state=foreign; fi
elif ps -eww -o uid=,args= | grep -v "^ *$(id -u) " | grep -q ' \.\./elf/train\.py'; then
  state=foreign
fi
echo "elf-status,$(cat number 2>/dev/null),$state,$(wc -c <log),$(cat installed 2>/dev/null)" """

_INSTALL = """cd elf-run || exit
rm -rf elf project installed exit
(tar -xzf ../{archive} && . ./variables.sh && bash install.sh && echo {launch} >installed) >>log 2>&1 </dev/null
true"""

# gcloud repeats a command whose connection broke, so each start has a name and happens only once.
_START = """cd elf-run || exit
[ "$(cat started 2>/dev/null)" != {start} ] || exit 0
echo {start} >started
echo {flags} >flags
rm -f exit pid
. ./variables.sh
setsid nohup bash start.sh >>log 2>&1 </dev/null &
echo $! >shell_pid"""

_SIGNAL = """{define_is_alive}
if is_alive elf-run/pid; then kill -s {name} "$(cat elf-run/pid)"; fi
true"""

_IS_WORTH_RESTARTING = """cd elf-run && . ./variables.sh || exit
bash is_worth_restarting.sh {number} >>log 2>&1 </dev/null
echo "elf-answer,$?" """


class Unreachable(Exception):
    """ssh failed. That says nothing about the run."""


class Worker(NamedTuple):
    node: str
    number: int
    """gcloud's number for it, which need not be JAX's."""


class Status(NamedTuple):
    worker: Worker
    state: str
    """RUNNING, IDLE, FOREIGN or the run's exit code."""
    log_size: int
    is_installed: bool
    """Whether it has the code of this launch."""


class Survey(NamedTuple):
    statuses: list[Status]
    problem: str
    """Why some workers have no status. It is empty if all of them answered."""

    @property
    def states(self) -> set[str]:
        return {status.state for status in self.statuses}


class Workers:
    """All workers of all of a TPU's nodes. A method raises Unreachable if ssh fails, and may then be called again."""

    def __init__(self, tpu: Tpu, train_flags: list[str]) -> None:
        self._tpu = tpu
        self._launch = secrets.token_hex(4)
        self._flags = hashlib.sha256(json.dumps(train_flags).encode()).hexdigest()[:16]

    def survey(self) -> Survey:
        """Returns the status of every worker that answers. It does not raise."""
        statuses: list[Status] = []
        problem = ""
        for node in self._tpu.nodes:
            reply, rows = self._ask_status(node)
            if not reply.code and any(not row[0] for row in rows):
                self._tell_numbers(node, len(rows))
                reply, rows = self._ask_status(node)
            if reply.code or not rows or any(not row[0] for row in rows):
                problem = reply.problem or f"The workers of {node} gave no status."
            for number, state, log_size, installed in rows:
                if number:
                    statuses.append(Status(Worker(node, int(number)), state, int(log_size), installed == self._launch))
        return Survey(sorted(statuses), problem)

    def _ask_status(self, node: str) -> tuple[Reply, list[tuple[str, str, str, str]]]:
        reply = self._tpu.ssh(node, "all", _STATUS.format(define_is_alive=_DEFINE_IS_ALIVE, flags=self._flags))
        return reply, re.findall(r"elf-status,(\d*),(\w+),(\d+),(\w*)\n", reply.output.decode(errors="replace"))

    def _tell_numbers(self, node: str, count: int) -> None:
        """Lets each worker know its number, so that it can sign its status. gcloud does not say who printed what."""
        with ThreadPoolExecutor(CALLS_AT_ONCE) as pool:
            list(pool.map(lambda number: self._tpu.ssh(node, number, f"echo {number} >elf-run/number"), range(count)))

    def install(self, archive: Path) -> None:
        """Replaces the code on every worker. The next survey shows where that worked, and the logs say why not."""
        for node in self._tpu.nodes:
            _checked(self._tpu.copy(node, archive))
        self._run_on_all(self.install_script())

    def install_script(self) -> str:
        return _INSTALL.format(archive=bundle.NAME, launch=self._launch)

    def start(self, number: int) -> None:
        """Starts the run apart from ssh, so that it outlives the launcher."""
        self._run_on_all(self.start_script(number))

    def start_script(self, number: int) -> str:
        return _START.format(start=f"{self._launch}-{number}", flags=self._flags)

    def send_signal(self, name: str) -> None:
        self._run_on_all(_SIGNAL.format(define_is_alive=_DEFINE_IS_ALIVE, name=name))

    def is_worth_restarting(self, number: int) -> bool:
        """Asks one worker whether the last restarts made progress. Only the workers can read the workdir."""
        reply = _checked(self._tpu.ssh(self._tpu.nodes[0], 0, _IS_WORTH_RESTARTING.format(number=number)))
        return b"elf-answer,0\n" in reply.output

    def read_log(self, worker: Worker, start: int, stop: int) -> bytes:
        """Returns these bytes of a worker's log."""
        script = f"tail -c +{start + 1} elf-run/log | head -c {stop - start}"
        reply = _checked(self._tpu.ssh(worker.node, worker.number, script))
        # A login script or an attempt that broke off may have printed something first.
        return reply.output[-(stop - start) :]

    def _run_on_all(self, script: str) -> None:
        replies = [self._tpu.ssh(node, "all", script) for node in self._tpu.nodes]
        for reply in replies:
            _checked(reply)


def _checked(reply: Reply) -> Reply:
    if reply.code:
        raise Unreachable(reply.problem)
    return reply
