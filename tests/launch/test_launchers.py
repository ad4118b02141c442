"""What all three launchers promise alike."""

import os

import pytest

from tests.launch.programs import GPU, LAUNCHERS, SLURM, TPU, fake_python, launch, program, stand_in_for_slurm

AWKWARD = ["--a=two words", "--b='single' \"double\"", "--c=$HOME $(touch no) `touch no` \\ & *", "--d=é\nEND", ""]


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=lambda path: path.stem)
def test_help_a_dry_run_and_a_wrong_flag_start_nothing(launcher):
    for name in ("sbatch", "gcloud", "python"):
        program(f"bin/{name}", "touch started")
    code, output = launch(launcher, "--help")
    assert code == 0 and output.startswith("Usage: ") and "--dry_run" in output
    code, output = launch(launcher, "--dry_run", "--", "--workdir=gs://bucket/a", "--config.a=b c")
    assert code == 0 and "train.py --workdir=gs://bucket/a '--config.a=b c'" in output
    for flags, message in [(["--config=digits"], "go after --"), (["--max_restarts=x", "--", "a"], "whole number")]:
        code, output = launch(launcher, *flags)
        assert code == 2 and message in output
    assert os.listdir() == ["bin"]


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=lambda path: path.stem)
def test_arguments_arrive_intact_at_the_run_and_at_the_question_of_a_restart(tmp_path, cloud, launcher):
    python = program(
        "my python",
        f"""if [[ $1 == -m ]]; then printf '%s\\0' "${{@:4}}" >{tmp_path}/asked; exit 2; fi
        printf '%s\\0' "${{@:2}}" >{tmp_path}/trained${{WORKER:-0}}; exit 1""",
    )
    stand_in_for_slurm()
    own = ["--python", python]
    if launcher == TPU:
        own = ["--poll_seconds=0", f"--install=mkdir -p venv/bin && cp '{python}' venv/bin/python"]
        own.append(f"--on_workers={tmp_path}")
    flags = [*AWKWARD, f"--workdir={tmp_path}/run"]
    _, output = launch(launcher, *own, "--", *flags, cwd="project")
    for name in ("trained0", "asked"):
        assert (tmp_path / name).read_text().split("\0")[:-1] == flags, output
    assert not list(tmp_path.rglob("no"))


@pytest.mark.parametrize("launcher", [GPU, SLURM], ids=lambda path: path.stem)
@pytest.mark.parametrize(
    ("given", "seen"),
    [({}, "/0.9"), ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, "0.5/"), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.6"}, "/0.6")],
)
def test_jax_gets_only_one_name_for_its_share_of_memory_and_the_users_wins(tmp_path, launcher, given, seen):
    stand_in_for_slurm()
    python = fake_python(tmp_path, 'echo "seen: $XLA_CLIENT_MEM_FRACTION/$XLA_PYTHON_CLIENT_MEM_FRACTION."')
    code, output = launch(launcher, f"--python={python}", "--", "--workdir=run", env=given)
    assert code == 0 and f"seen: {seen}." in output
