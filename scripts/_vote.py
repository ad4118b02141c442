"""Lets the machines that each run launch_gpu.sh agree on whether to restart.

    python _vote.py HOST:PORT NUM_PROCESSES PROCESS_ID yes|no

It exits with 0 only if every machine votes yes. They meet on the coordinator's port, which is free between two starts.
The vote also makes them restart together. Otherwise an early machine would join what is left of the old run.
"""

from __future__ import annotations

import contextlib
import ipaddress
import re
import signal
import socket
import sys
import time

# A yes waits for a machine to reboot, and for its first start to give up joining, which takes five minutes.
# A no waits only for the others to notice that the run is over.
_WAIT_SECONDS = {"yes": 1200, "no": 150}
_MESSAGE_SECONDS = 10
_RESTART = "restart"


def main(coordinator: str, num_processes: str, process_id: str, vote: str) -> int:
    host, _, port = coordinator.rpartition(":")
    address = (host.strip("[]"), int(port))
    deadline = time.monotonic() + _WAIT_SECONDS[vote]
    if process_id == "0":
        verdict = _count_votes(address, int(num_processes), vote, deadline)
    else:
        verdict = _send_vote(address, int(process_id), vote, deadline)
    if verdict == _RESTART:
        return 0
    if vote == "yes":
        print(f"launch_gpu.sh: the run is not restarted, because {verdict}", file=sys.stderr)
    return 1


def _count_votes(address: tuple[str, int], machines: int, own_vote: str, deadline: float) -> str:
    """Collects the votes on the first machine, sends the verdict to every voter, and returns it."""
    try:
        server = _listen(address)
    except OSError as error:
        return f"port {address[1]} cannot be used ({error}). Free it, and run the launcher again on every machine."
    votes = {0: own_vote}
    voters = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(server)
        server.settimeout(1)
        while len(votes) < machines and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                connection = stack.enter_context(server.accept()[0])
                connection.settimeout(_MESSAGE_SECONDS)
                message = re.fullmatch(r"elf vote (\d+) (yes|no)\n", _read_line(connection))
                if message and 0 < int(message[1]) < machines:
                    votes[int(message[1])] = message[2]
                    voters.append(connection)
                else:
                    connection.close()  # It may be a run that looks for its coordinator.
        server.close()  # The port must be free before any machine starts again.
        verdict = _verdict(votes, machines)
        for connection in voters:
            with contextlib.suppress(OSError):
                connection.sendall(f"elf verdict {verdict}\n".encode())
    return verdict


def _verdict(votes: dict[int, str], machines: int) -> str:
    for machine, vote in sorted(votes.items()):
        if vote == "no":
            return f"machine {machine} will not go on. Its output says why."
    for machine in range(machines):
        if machine not in votes:
            return _absence(machine)
    return _RESTART


def _send_vote(address: tuple[str, int], machine: int, vote: str, deadline: float) -> str:
    """Returns the first machine's verdict. Until its run has ended, the port is closed or answers something else."""
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(address, _MESSAGE_SECONDS) as connection:
            connection.sendall(f"elf vote {machine} {vote}\n".encode())
            # Outwait the first machine, so that it never counts the vote of a machine that has left.
            connection.settimeout(_WAIT_SECONDS["yes"] + _MESSAGE_SECONDS)
            answer = re.fullmatch(r"elf verdict (.*)\n", _read_line(connection))
            if answer:
                return answer[1]
        time.sleep(0.5)
    return _absence(0)


def _absence(machine: int) -> str:
    return f"machine {machine} did not answer. Once it is back, run the launcher again on every machine."


def _listen(address: tuple[str, int]) -> socket.socket:
    """Listens where the run's coordinator does: on every interface, unless the address is a loopback one."""
    host, port = address
    if _is_loopback(host):
        return socket.create_server(address, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _read_line(connection: socket.socket) -> str:
    with connection.makefile("rb") as stream:
        return stream.readline(1000).decode(errors="replace")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback.
    sys.exit(main(*sys.argv[1:]))
