import inspect
import os
import pty
import re
import subprocess
import termios

import pytest

import elf
from elf.cli import commands
from elf.cli.main import COMMANDS
from tests import runs, toys

TOY = "task: {name: 'tests.toys:linen_task'}\ndata: {train: 'python:tests.toys:blobs'}\nsteps: 20\nbatch_size: 8\n"


def main(arguments):
    return runs.command(*arguments)


@pytest.fixture(autouse=True)
def toy(tmp_path, monkeypatch):
    (tmp_path / "toy.yaml").write_text(TOY + "checkpoint: {every: null}\nlog: {report: false, tensorboard: false}\n")
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_digits_preset_reaches_97_percent():
    code, output = runs.train_py(
        "--config=digits", "--workdir=runs/a", env={"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    )
    assert code == 0, output
    record = runs.records("runs/a")[-1]
    assert record["eval/ema/accuracy"] >= 0.97
    assert record["eval/examples"] == 360
    assert runs.events("runs/a")["eval/ema/accuracy"][-1] == (600, pytest.approx(record["eval/ema/accuracy"]))
    assert re.search(r"head/kernel .* 1,280 .*^step 50/600 .*ETA.*^Finished at step 600/600", output, re.S | re.M)
    assert "\r" not in output and "warning" not in output.lower()


def test_the_same_command_resumes_and_then_says_that_it_is_finished(capsys):
    command = ["train", "--config", "toy.yaml", "--workdir=my runs/é", "--config.task.name=tests.toys:Linear"]
    assert main([*command, "--stop_after_step=7"]) == 0
    assert (runs.saved("my runs/é"), runs.records("my runs/é")) == ([7], [])
    assert main(command) == 0
    assert "Resuming from step 7" in capsys.readouterr().out
    assert main(command) == 0
    assert "already finished" in capsys.readouterr().out
    assert [record["step"] for record in runs.records("my runs/é")] == [20]


@pytest.mark.slow
def test_the_stored_config_gives_the_same_run():
    assert main(["train", "--config=toy.yaml", "--workdir=a", "--config.optimizer.name", "muon"]) == 0
    assert main(["train", "--config=a/config.yaml", "--workdir=b"]) == 0
    assert runs.bits(elf.load("a")) == runs.bits(elf.load("b"))


def sized(widths=(4, 2), scale=1.0, loss=toys.cross_entropy):
    assert widths == (4, 2)
    return toys.Linear(scale)


def test_a_tasks_defaults_are_stored_and_come_back_as_they_were(tmp_path):
    assert main(["train", "--config=toy.yaml", "--workdir=a", "--config.task.name=tests.cli.test_train:sized"]) == 0
    stored = runs.parse_yaml((tmp_path / "a/config.yaml").read_text())["task"]
    assert stored == {"name": "tests.cli.test_train:sized", "widths": [4, 2], "scale": 1.0}
    assert main(["train", "--config=a/config.yaml", "--workdir=a", "--num_processes=1"]) == 0


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.optimiser.name=muon", "optimiser: unknown key .*'muon'.*Did you mean 'optimizer'"),
        ("--config.batch_size=many", "batch_size: 'many' is not valid"),
        ("--config.task.widht=4", "task.widht: .*Did you mean 'width'"),
        ("--config.steps", "has no value"),
        ("--config.mesh.data=64", "there are 4 devices"),
        ("--wrokdir=a", "Did you mean '--workdir'"),
        ("--steps=5", "write --config.steps=VALUE"),
        ("--stop_after_step=0", "stop_after_step"),
        ("--workdir=toy.yaml/a", "not a directory"),
        ("steps=5", "not a flag"),
        ("--num_processes=2", "Give all three"),
    ],
)
def test_a_mistake_exits_with_2_and_a_line_or_two_and_leaves_nothing(tmp_path, capsys, flag, message):
    assert main(["train", "--config=toy.yaml", "--workdir=a", flag]) == 2
    error = capsys.readouterr().err
    assert re.search(message, error) and error.count("\n") <= 2
    assert os.listdir(tmp_path) == ["toy.yaml"]


def test_a_folder_with_somebody_elses_files_is_not_written_over(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(TOY)
    assert main(["train", "--config=config.yaml", "--workdir=."]) == 2
    assert "would be written over" in capsys.readouterr().err


@pytest.mark.slow
def test_an_exception_in_the_users_code_exits_with_1_and_its_traceback(tmp_path):
    (tmp_path / "mine.py").write_text("def task():\n    return 1 / 0\n")
    command = ["-P", "-m", "elf", "train", "--config=toy.yaml", "--workdir=a", "--config.task.name=mine:task"]
    code, output = runs.finish(runs.start(*command))
    assert code == 1 and "return 1 / 0" in output


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_the_losses_the_rate_and_the_eta():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    flags = ["--config=toy.yaml", "--workdir=a"]
    process = runs.start(runs.ROOT / "train.py", *flags, stdout=subprocess.DEVNULL, stderr=terminal)
    assert runs.finish(process)[0] == 0
    os.set_blocking(screen, False)
    assert re.search(r"\r\d+/20 \|.*\| loss [\d.]+ \(mean [\d.]+\).* steps/s, ETA \d", os.read(screen, 2**16).decode())


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_lists_exactly_its_flags(capsys, name):
    assert main([name, "--help"]) == 0
    parameters = inspect.signature(getattr(commands, f"run_{name}")).parameters.values()
    flags = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    assert re.findall(r"^  --(\w+)", capsys.readouterr().out, re.M) == flags


def test_flags_are_read_and_a_check_is_supervised_without_jax():
    code = "import sys, elf.cli.commands, elf.cli.check, elf.cli.restart; print('jax' in sys.modules)"
    assert runs.finish(runs.start("-c", code)) == (0, "False\n")


@pytest.mark.slow
def test_importing_elf_starts_no_backend_and_no_thread():
    code = """
import threading, elf, jax
for name in elf.__all__:
    getattr(elf, name)
jax.config.update("jax_num_cpu_devices", 3)  # which raises once a backend has started
print(threading.active_count(), jax.device_count())
"""
    assert runs.finish(runs.start("-c", code)) == (0, "1 3\n")
