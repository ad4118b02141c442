import json
import os
import signal
import sys

import pytest

import elf
from tests import runs
from tests.cluster import pod
from tests.launch.programs import CONFIG, GPU, fake_python, launch, program, read_until, starts, wait_for


def on_two_machines(python, *train_flags, max_restarts=3):
    flags = [f"--python={python}", f"--coordinator=127.0.0.1:{pod.free_port()}", "--num_processes=2"]
    flags.append(f"--max_restarts={max_restarts}")
    return [
        runs.start_program(
            GPU, *flags, f"--process_id={n}", "--", "--workdir=run", *train_flags, env={"HOST_NUMBER": n}
        )
        for n in ("0", "1")
    ]


@pytest.mark.parametrize(
    ("run", "code", "count", "message"),
    [
        ("case $start in 1) exit 75;; 2) exit 1;; 3) save; kill -KILL $$;; esac", 0, 4, "ended with 137. Restart 3"),
        ("save; exit $start", 2, 2, "ended with 1. Restart 1"),
        ("exit 1", 1, 3, "two restarts in a row made no progress"),
        ("save; exit 75", 75, 4, "--max_restarts=3 is used up"),
    ],
    ids=["after a stop, a stall and a kill", "not after exit 2", "not without progress", "not beyond the limit"],
)
def test_when_a_run_is_restarted(tmp_path, run, code, count, message):
    found, output = launch(GPU, f"--python={fake_python(tmp_path, run)}", "--", "--workdir=run")
    assert (found, starts(tmp_path)) == (code, [count]) and message in output, output


def test_a_failed_check_is_shown_and_not_restarted(tmp_path):
    python = fake_python(tmp_path, "echo FAILED collective; exit 1")
    assert launch(GPU, f"--python={python}", "--", "--workdir=run", "--check") == (1, "FAILED collective\n")


@pytest.mark.parametrize(
    "flags",
    [
        "--python=absent",
        "--coordinator=a --num_processes=2 --process_id=0",
        "--coordinator=a:1 --num_processes=2 --process_id=2",
    ],
)
def test_a_flag_that_cannot_work_exits_with_2(tmp_path, flags):
    code, output = launch(GPU, f"--python={fake_python(tmp_path, '')}", *flags.split(), "--", "--workdir=run")
    assert code == 2 and "error: " in output and not starts(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_is_passed_on_once_and_the_save_is_waited_for(tmp_path, number):
    python = fake_python(tmp_path, "idle")
    process = runs.start_program(GPU, f"--python={python}", "--", "--workdir=run", start_new_session=True)
    wait_for((tmp_path / "idle0").exists, process)
    os.killpg(process.pid, number)  # as a terminal does
    assert (runs.finish(process)[0], (tmp_path / "signals0").read_text(), starts(tmp_path)) == (75, "signal\n", [1])


@pytest.mark.parametrize("early", [0, 1])
def test_a_machine_restarts_only_once_the_run_has_ended_on_the_other(tmp_path, early):
    run = f'if ((start > 1)); then test -e "$here/finish"; exit; fi; ((host == {early})) || idle; exit 1'
    processes = on_two_machines(fake_python(tmp_path, run))
    read_until(processes[early], "Waiting for the other machines")
    (tmp_path / "finish").touch()
    pod.assert_ends([runs.finish(process) for process in processes], 0, 0)
    assert starts(tmp_path) == [2, 2]


@pytest.mark.parametrize(
    ("run", "codes", "count"),
    [
        ("exit $((host == 1 ? 2 : 134))", (134, 2), 1),
        ("exit $((host == 0 ? 2 : 134))", (2, 134), 1),
        ("exit 1", (1, 1), 3),
    ],
)
def test_all_machines_give_up_together(tmp_path, run, codes, count):
    pod.assert_ends([runs.finish(process) for process in on_two_machines(fake_python(tmp_path, run))], *codes)
    assert starts(tmp_path) == [count, count]


def test_a_signal_to_one_machines_launcher_ends_them_all(tmp_path):
    run = "if ((host == 1)); then idle; fi; until [[ -e $here/signals1 ]]; do sleep 0.05; done; exit 75"
    first, second = on_two_machines(fake_python(tmp_path, run))
    wait_for((tmp_path / "idle1").exists, second)
    second.terminate()
    results = [runs.finish(first), runs.finish(second)]
    pod.assert_ends(results, 75, 75)
    assert starts(tmp_path) == [1, 1] and "machine 1 will not go on" in results[0][1]


def test_a_signal_ends_the_wait_for_a_machine_that_is_gone(tmp_path):
    flags = [f"--coordinator=127.0.0.1:{pod.free_port()}", "--num_processes=2", "--process_id=1"]
    process = runs.start_program(GPU, f"--python={fake_python(tmp_path, 'exit 1')}", *flags, "--", "--workdir=run")
    read_until(process, "Waiting for the other machines")
    process.terminate()
    assert (runs.finish(process)[0], starts(tmp_path)) == (1, [1])


@pytest.mark.slow
def test_two_machines_restart_after_one_is_killed_and_end_as_a_calm_run(tmp_path, calm):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    python = program(
        "python",
        f"""if [[ $1 == *train.py && $HOST_NUMBER == 1 ]] && mkdir once 2>/dev/null; then export EVENT='SIGKILL 7'; fi
        ELF_HEARTBEAT_SECONDS=10 exec '{sys.executable}' "$@" """,
    )
    results = [runs.finish(process) for process in on_two_machines(python, "--config=config.json")]
    pod.assert_ends(results, 0, 0)
    assert "ended with 137. Restart 1" in results[1][1] and "Restart 2" not in results[0][1]
    assert (runs.bits(elf.load("run")), runs.records("run")) == calm
