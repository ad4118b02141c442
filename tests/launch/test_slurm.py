import json
import os
import re
import shutil
import signal
import sys

import pytest

import elf
from tests import isolated, needs, runs
from tests.data import slow_prepare
from tests.launch.programs import CONFIG, SLURM, fake_python, launch, program, stand_in_for_slurm, starts, wait_for


def under_slurm(folder, python, story):
    """Runs a shell text beside a real Slurm, and returns its output. `submit` gives train.py's flags to two tasks."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    if not shutil.which("slurmctld", path=path):
        needs.lacking("Slurm is not installed")
    job = "--gpus_per_node=0 --tasks_per_node=2 --cpus_per_task=1 --time=60"
    program("bin/submit", f"exec '{SLURM}' '--python={python}' {job} -- --workdir=run \"$@\"")
    code, output = isolated.run(runs.ROOT / "tests/launch/slurm.sh", folder, story, env={"PATH": path})
    assert code == 0, output
    return output


def endings(output):
    return re.findall(r"^Job \d+: JobState=(\w+) Restarts=(\d+)", output, re.M)


@pytest.mark.parametrize("limit", ["6", "05:59", "0:06:00", "0-0:06", "0-00:05:09"])
def test_a_time_limit_that_the_warning_signal_would_use_up_is_refused(limit):
    code, output = launch(SLURM, "--dry_run", f"--time={limit}", "--", "--workdir=run")
    assert code == 2 and "leaves no time to train" in output


@pytest.mark.parametrize("flags", ["7 --", "6:01 --", "08:00:00 --", "1-0 --", "0 --", "UNLIMITED --", "5 -- --check"])
def test_a_time_limit_that_leaves_time_is_taken(flags):
    code, output = launch(SLURM, "--dry_run", "--time", *flags.split(), "--workdir=run")
    assert code == 0 and f"--time={flags.split()[0]} " in output


def test_a_job_that_asks_for_no_cpus_gets_a_warning():
    flags = ["--nodes=1", "--cpus_per_task=8", "--extra=--cpus-per-gpu=8"]
    outputs = [launch(SLURM, "--dry_run", flag, "--", "--workdir=run")[1] for flag in flags]
    assert ["gets one CPU" in output for output in outputs] == [True, False, False]


def test_an_option_that_sbatch_refuses_exits_with_2():
    program("bin/sbatch", "echo 'sbatch: error: invalid partition specified' >&2; exit 1")
    code, output = launch(SLURM, "--partition=absent", "--", "--workdir=run")
    assert code == 2 and "invalid partition" in output


def test_a_signal_to_the_task_alone_reaches_the_run(tmp_path):
    """Slurm's proctrack/cgroup signals no child of a task. The real Slurm of these tests signals them all."""
    stand_in_for_slurm()
    process = runs.start_program(SLURM, f"--python={fake_python(tmp_path, 'idle')}", "--", "--workdir=run")
    wait_for((tmp_path / "idle0").exists, process)
    os.kill(int((tmp_path / "task").read_text()), signal.SIGUSR1)
    output = runs.finish(process)[1]
    assert "ended with 75" in output and "scontrol requeue" in output


@pytest.mark.parametrize(("count", "message"), [("3", "made no progress"), ("6", "--max_restarts=5 is used up")])
def test_the_rules_also_hold_when_slurm_requeues_by_itself(tmp_path, count, message):
    stand_in_for_slurm()
    command = [SLURM, f"--python={fake_python(tmp_path, '')}", "--max_restarts=5", "--", "--workdir=run"]
    outputs = [launch(*command, env={"SLURM_RESTART_COUNT": number})[1] for number in ("1", "2", count)]
    assert starts(tmp_path) == [2] and message in outputs[-1]


@pytest.mark.slow
def test_a_job_whose_task_is_killed_and_that_is_then_signalled_ends_as_a_calm_one(tmp_path, request):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    python = program(
        "python",
        f"""[[ $1 != *train.py ]] || echo $$ >pid$SLURM_PROCID
        HOLD=hold${{SLURM_RESTART_COUNT:-0}} ELF_HEARTBEAT_SECONDS=10 exec '{sys.executable}' "$@" """,
    )
    story = """
        touch hold0 hold1
        submit --config=config.json
        await test -d run/checkpoints/40
        kill -s KILL "$(cat pid1)"
        rm hold0
        release 1 1
        await grep -q 'Resuming from step 40' elf-1.log
        await grep -q '"step": 50' run/metrics.jsonl
        scancel --signal=USR1 1 # Slurm sends this before the time limit.
        await grep -q 'SIGUSR1: stopping' elf-1.log
        rm hold1
        release 1 2
        report 1 2
    """
    output = under_slurm(tmp_path, python, story)
    assert endings(output) == [("COMPLETED", "2")], output
    assert re.findall(r"ended with (\d+)", (tmp_path / "elf-1.log").read_text()) == ["137", "75"]
    assert (runs.bits(elf.load("run")), runs.records("run")) == request.getfixturevalue("calm")


@pytest.mark.slow
def test_a_job_is_not_requeued_after_a_hidden_exit_2_a_cancel_a_check_or_no_progress(tmp_path):
    run = """case ${@: -1} in
        --refused) exit $((host ? 2 : 134));;
        --idle) idle;;
        --check) echo "FAILED on host $host"; exit 1;;
        --broken) exit 1;;
    esac"""
    story = """
        submit --refused
        report 1
        submit --idle
        await test -e idle0 -a -e idle1
        scancel 2
        report 2
        submit --check >check 2>&1 || echo "The check exited with $?." >>check
        report 3
        submit --broken
        release 4 1
        release 4 2
        report 4 2
    """
    output = under_slurm(tmp_path, fake_python(tmp_path, run), story)
    assert endings(output) == [("FAILED", "0"), ("CANCELLED", "0"), ("FAILED", "0"), ("FAILED", "2")], output
    assert starts(tmp_path) == [6, 6]
    assert {"FAILED on host 0", "FAILED on host 1", "The check exited with 1."} <= set(
        (tmp_path / "check").read_text().splitlines()
    )


@pytest.mark.slow
def test_an_array_prepares_a_corpus_although_a_task_is_killed_and_the_run_is_that_of_one_machine(tmp_path):
    config = slow_prepare.config(slow_prepare.write_corpus(9), workers=0)
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = f"exec '{sys.executable}' -m elf prepare --config=config.json --part=$SLURM_ARRAY_TASK_ID/3"
    program("task", f"[[ $SLURM_ARRAY_JOB_ID.$SLURM_ARRAY_TASK_ID != 1.1 ]] || export HOLD_FROM=16\n{command}")
    story = """
        is_idle() { [[ -z $(squeue --noheader) ]]; }
        sbatch --array=0-2 --output=elf-%A_%a.log --wrap='exec ./task'
        await grep -qs '^16 ' log
        scancel --signal=KILL --batch 1_1
        await is_idle
        sbatch --array=1 --output=elf-%A_%a.log --wrap='exec ./task'
        await is_idle
    """
    under_slurm(tmp_path, sys.executable, story)
    logs = [path.read_text() for path in sorted(tmp_path.glob("elf-*.log"))]
    assert ["is ready, with 3 shards" in log for log in logs] == [True, False, True, True], logs
    assert "Preparing 2 of the 9 shards" in logs[-1]
    from_array = elf.train(config, "run")
    assert sorted(first for first, _ in slow_prepare.logged()) == [0, 4, 8, 12, 16, 16, 20, 24, 28, 32]
    alone = elf.train(config | {"data": config["data"] | {"cache_dir": "other"}}, "alone")
    assert (runs.bits(from_array), runs.records("run")) == (runs.bits(alone), runs.records("alone"))
