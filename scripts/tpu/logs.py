"""Follows every worker's log, and keeps a copy on this machine. JAX decides which worker prints the progress."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.tpu.console import say, show
from scripts.tpu.workers import CALLS_AT_ONCE, RUNNING, Status, Survey, Worker, Workers

_MOST_BYTES = 2**20  # Of a log that has grown by more than this, only the end is fetched.


class Logs:
    """The copies grow as the run goes, so that they are there even after a preemption."""

    def __init__(self, workers: Workers, name: str) -> None:
        self.folder = Path("runs", "tpu-logs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        self._workers = workers
        self._fetched: dict[Worker, int] = {}
        self._unfinished_lines: dict[Worker, bytes] = {}
        self._can_save = True

    def follow(self, survey: Survey) -> None:
        """Prints and saves what is new. It raises Unreachable if ssh fails."""
        is_anything_running = RUNNING in survey.states
        with ThreadPoolExecutor(CALLS_AT_ONCE) as pool:
            for status, news in pool.map(lambda status: (status, self._fetch(status)), survey.statuses):
                # What an earlier launch left on a kept TPU would pass for this one's output.
                is_old = status.worker not in self._fetched and not is_anything_running
                self._fetched[status.worker] = status.log_size
                self._save(status.worker, news)
                if not is_old:
                    self._print(status, news)

    def forget(self) -> None:
        """Starts over, for a new TPU."""
        self._fetched.clear()
        self._unfinished_lines.clear()

    def _fetch(self, status: Status) -> bytes:
        start = self._fetched.get(status.worker, 0)
        if start > status.log_size:  # A repair gave the worker a new disk.
            start = 0
        start = max(start, status.log_size - _MOST_BYTES)
        if start == status.log_size:
            return b""
        return self._workers.read_log(status.worker, start, status.log_size)

    def _save(self, worker: Worker, news: bytes) -> None:
        if not news or not self._can_save:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with open(self.folder / f"{worker.node}-worker-{worker.number}.log", "ab") as file:
                file.write(news)
        except OSError as error:
            self._can_save = False
            say(f"warning: the logs are only printed, since {self.folder} cannot be written: {error.strerror}.")

    def _print(self, status: Status, news: bytes) -> None:
        worker = status.worker
        *lines, rest = (self._unfinished_lines.pop(worker, b"") + news).split(b"\n")
        if status.state == RUNNING:
            self._unfinished_lines[worker] = rest
        elif rest:
            lines.append(rest)
        label = f"[{worker.node}/{worker.number}] ".encode()
        show(b"".join(label + line + b"\n" for line in lines))
