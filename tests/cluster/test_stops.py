import concurrent.futures
import multiprocessing
import os
import signal
import termios
import time

import numpy as np
import pytest

import elf
from tests import runs, toys
from tests.cluster import trouble

CONFIG = runs.config(steps=30, eval={"every": 10, "task_every": 10}, checkpoint={"every": 15})
CONFIG["log"] = {"every": 4, "report": False}
SHORT = runs.config(steps=8, log={"every": 4, "tensorboard": False, "report": False})
DATA = {"x": np.arange(24.0)[:, None]}


class Signalling(toys.Linear):
    """Sends this process a signal, the first time that it gets to a place."""

    def __init__(self, place=None, number=signal.SIGTERM):
        super().__init__()
        self.place, self.number, self.rows = place, number, 0

    def at(self, place):
        if place == self.place:
            self.place = None
            os.kill(os.getpid(), self.number)
            time.sleep(600 if place in ("evaluating", "tracing") else 0.05)  # those two must be broken off

    def loss(self, variables, batch, context):
        self.at("tracing")
        return super().loss(variables, batch, context)

    def transform(self, example, rng, *, train):
        self.rows += train
        if self.rows == 100:
            self.at("loading")
        return example

    def summarize(self, means):
        self.at("logging")
        return {}

    def evaluate(self, variables, batches, key):
        self.at("evaluating")
        return {"w": variables["params"]["w"][0]}


def train(workdir, task):
    return elf.train(CONFIG, workdir, task=task, train_data=DATA, eval_data=DATA)


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("calm")
    return runs.bits(train(workdir, Signalling())), runs.records(workdir), runs.events(workdir)


@pytest.mark.parametrize(
    ("place", "number", "saved"),
    [
        ("tracing", signal.SIGTERM, [0]),
        ("loading", signal.SIGUSR1, range(30)),
        ("logging", signal.SIGINT, range(4, 9)),
        ("evaluating", signal.SIGHUP, [10]),
        ("saving", signal.SIGTERM, range(15, 31)),
    ],
)
def test_a_signal_anywhere_saves_and_the_resume_loses_no_step_and_no_record(
    tmp_path, monkeypatch, calm, place, number, saved
):
    task, before = Signalling(place, number), signal.getsignal(number)
    runs.before_each_save(monkeypatch, lambda: task.at("saving"))
    with pytest.raises(elf.Stopped) as caught:
        train(tmp_path, task)
    assert (caught.value.code, signal.getsignal(number)) == (75, before)
    assert max(runs.saved(tmp_path), default=0) in saved
    assert (runs.bits(train(tmp_path, task)), runs.records(tmp_path), runs.events(tmp_path)) == calm


def test_under_nohup_a_hangup_changes_nothing(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert elf.train(SHORT, tmp_path, task=Signalling("logging", signal.SIGHUP), train_data=DATA).step == 8
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_signal_in_the_callers_block_is_not_swallowed_by_a_break(tmp_path):
    with pytest.raises(elf.Stopped), elf.iterate(SHORT, tmp_path, task=toys.Linear(), train_data=DATA) as run:
        for _ in run:
            signal.raise_signal(signal.SIGTERM)
            break
    assert runs.saved(tmp_path) == [4]


def test_a_second_ctrl_c_raises_keyboard_interrupt_without_a_save(tmp_path):
    with pytest.raises(KeyboardInterrupt), elf.iterate(SHORT, tmp_path, task=toys.Linear(), train_data=DATA) as run:
        next(run)
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
    assert runs.saved(tmp_path) == []


def test_a_run_works_outside_the_main_thread(tmp_path, calm):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert runs.bits(pool.submit(train, tmp_path, Signalling()).result()) == calm[0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_still_ends_on_sigterm(tmp_path):
    context = multiprocessing.get_context("fork")
    started = context.Event()
    with elf.iterate(SHORT, tmp_path, task=toys.Linear(), train_data=DATA):
        worker = context.Process(target=lambda: started.set() or time.sleep(20))
        worker.start()
        started.wait(60)
        worker.terminate()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM


@pytest.mark.slow
def test_a_process_that_is_busy_in_native_code_before_its_first_step_exits_with_75(tmp_path):
    process, _ = trouble.start(tmp_path, "native start-up")
    time.sleep(0.5)
    process.terminate()
    code, output = runs.finish(process)
    assert code == 75 and "Traceback" not in output


@pytest.mark.slow
def test_a_second_ctrl_c_ends_a_process_that_waits_for_its_device(tmp_path):
    process, _ = trouble.start(tmp_path, "device")
    for _ in range(2):
        time.sleep(0.3)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
    code, output = runs.finish(process)
    assert code == 130 and "left at once" in output


def start_endless(workdir, **options):
    flags = ["--config=digits", "--config.task={name: 'tests.toys:Fit'}", "--config.steps=1000000000"]
    flags += ["--config.log.report=false"]
    flags += ["--config.data={train: 'python:tests.toys:line'}", "--config.batch_size=8", "--config.log.every=10"]
    return runs.start(runs.ROOT / "train.py", *flags, f"--workdir={workdir}", **options)


def wait_for_records(workdir, process, more):
    def count():
        return (workdir / "metrics.jsonl").read_text().count("\n") if (workdir / "metrics.jsonl").exists() else 0

    goal = count() + more
    while count() < goal:
        assert process.poll() is None
        time.sleep(0.05)


@pytest.mark.slow
def test_a_run_whose_stdout_is_closed_trains_on_and_stops_with_75(tmp_path):
    with open(tmp_path / "errors", "w") as errors:
        process = start_endless(tmp_path / "run", stderr=errors)
    try:
        process.stdout.close()
        wait_for_records(tmp_path / "run", process, 3)
        process.terminate()
        assert process.wait(200) == 75
    finally:
        process.kill()
    assert runs.saved(tmp_path / "run") and "Traceback" not in (tmp_path / "errors").read_text()


@pytest.mark.slow
def test_a_run_whose_terminal_is_closed_saves_and_stops_with_75(tmp_path):
    window, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))  # A terminal with no size shows no progress bar.
    process = start_endless(tmp_path, stdout=terminal, stderr=terminal)
    os.close(terminal)
    try:
        while b"train/loss" not in b"".join(path.read_bytes() for path in tmp_path.glob("metrics.jsonl")):
            os.read(window, 4096)
        os.close(window)
        process.send_signal(signal.SIGHUP)  # as the shell does when its terminal has gone
        assert process.wait(200) == 75
    finally:
        process.kill()
    assert runs.saved(tmp_path)
