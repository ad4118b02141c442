"""The question that every launcher asks before a restart, and the GKE manifest that asks it too."""

import re

import pytest

from elf.cli import restart
from tests import runs
from tests.launch.programs import fake_python, launch, program, read_until, starts


@pytest.fixture
def ask(capsys):
    """Gives the exit code and the output. The launchers' tests ask in another process."""

    def ask(number, *flags):
        code = restart.main([str(number), "--config", "a.yaml", "--config.seed=1", "--workdir", "run", *flags])
        return code, capsys.readouterr().err

    return ask


def test_only_a_newer_committed_checkpoint_is_progress_and_a_new_launch_counts_anew(tmp_path, ask):
    (tmp_path / "run/checkpoints/10").mkdir(parents=True)
    assert [ask(number)[0] for number in (1, 2, 2)] == [0, 0, 0]
    (tmp_path / "run/checkpoints/20.orbax-checkpoint-tmp").mkdir()
    code, output = ask(3)
    assert code == 2 and "still end at step 10" in output
    assert ask(1)[0] == 0


def test_the_question_is_answered_without_importing_jax():
    program = "import sys, elf.cli.restart; assert 'jax' not in sys.modules"
    assert runs.finish(runs.start("-c", program)) == (0, "")


def test_a_check_is_not_restarted_even_from_a_file_of_flags(tmp_path, ask):
    (tmp_path / "flags").write_text("--check\n")
    code, output = ask(1, "--flagfile=flags")
    assert code == 2 and "it is a --check" in output and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_workdir_that_cannot_be_read_for_a_while_is_waited_for(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoints").symlink_to("checkpoints")  # Even root cannot read a link to itself.
    process = runs.start("-m", "elf.cli.restart", 1, "--workdir=run")
    read_until(process, "is out of reach")
    (tmp_path / "run/checkpoints").unlink()
    assert runs.finish(process)[0] == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::elf.errors.ElfWarning")
def test_a_run_that_has_failed_makes_no_progress_and_is_given_up(tmp_path, ask):
    config = runs.config(extends="digits", steps=100, optimizer={"name": "sgd", "learning_rate": 1e30})
    config |= {"task": {"model": "mlp", "widths": [8]}, "guard": {"max_skipped": 1}}
    (tmp_path / "a.yaml").write_text(runs.dump_yaml(config))
    answers, newest = [], set()
    for number in (1, 2, 3):
        assert runs.command("train", "--config=a.yaml", "--workdir=run") == 1
        newest.add(runs.saved("run")[-1])
        answers.append(ask(number)[0])
    assert len(newest) == 1 and answers == [0, 0, 2]


def run_manifest(folder, run):
    """Plays the JobSet of the docs with one pod, as the controllers of Job and JobSet would. Returns how it ended."""
    (text,) = re.findall(r"```yaml\n(apiVersion: jobset.*?)```", (runs.ROOT / "docs/clusters.md").read_text(), re.S)
    jobset = runs.parse_yaml(text)["spec"]
    job = jobset["replicatedJobs"][0]["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    assert job["backoffLimit"] == 0
    python = fake_python(folder, run)
    program("bin/python", f"exec '{python}' \"$@\"")
    program("bin/elf", f"exec '{python}' train.py \"$@\"")
    command = [re.sub("gs://.*", "run", word) for word in container["command"] + container.get("args", [])]
    for restarts in range(jobset["failurePolicy"]["maxRestarts"] + 1):
        fields = {"metadata.annotations['jobset.sigs.k8s.io/restart-attempt']": str(restarts)}
        env = {entry["name"]: fields[entry["valueFrom"]["fieldRef"]["fieldPath"]] for entry in container.get("env", [])}
        code, _ = launch(*command, env=env | {"JOB_COMPLETION_INDEX": "0"})
        if code == 0:
            return "Completed"
        if jobset_action(jobset, job_failure_reason(job, code)) == "FailJobSet":
            return "Failed"
    return "ReachedMaxRestarts"


def job_failure_reason(job, code):
    for rule in job["podFailurePolicy"]["rules"]:
        codes = rule.get("onExitCodes")
        if codes and (code in codes["values"]) == (codes["operator"] == "In") and rule["action"] == "FailJob":
            return "PodFailurePolicy"
    return "BackoffLimitExceeded"


def jobset_action(jobset, reason):
    for rule in jobset["failurePolicy"]["rules"]:
        if reason in rule.get("onJobFailureReasons", [reason]):
            return rule["action"]
    return "RestartJobSet"


@pytest.mark.parametrize(
    ("run", "end", "count"),
    [
        ("case $start in 1) exit 134;; 2) exit 75;; esac", "Completed", 3),
        ("exit 2", "Failed", 1),
        ("exit 1", "Failed", 3),
    ],
    ids=["after an abort and a stop", "not after exit 2", "not without progress"],
)
def test_when_the_gke_manifest_restarts_a_run(tmp_path, run, end, count):
    assert (run_manifest(tmp_path, run), starts(tmp_path)) == (end, [count])
