import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import elf
from scripts.tpu import bundle, options, supervisor
from scripts.tpu.main import main
from tests import runs
from tests.cluster import pod
from tests.launch import gcloud
from tests.launch.programs import CONFIG, TPU, fake_python, launch, program, read_until, starts, wait_for

DELETE = "gcloud compute tpus queued-resources delete elf --force --zone=z --project=home-project --quiet"


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    """The launcher in a checkout that has only the scripts, which is quick to ship."""
    checkout = tmp_path_factory.mktemp("checkout")
    shutil.copytree(TPU.parent, checkout / "scripts", ignore=shutil.ignore_patterns("bench", "reproduce"))
    return checkout / "scripts" / TPU.name


@pytest.fixture
def on_tpu(tmp_path, cloud, launcher):
    """Starts the launcher with its own flags, and with a shell text that stands in for train.py."""
    processes = []

    def start(run, *flags, train=(), **options):
        own = ["--poll_seconds=0", "--spot", "--zone=z", install_flag(fake_python(tmp_path, run)), *flags]
        own.append(f"--on_workers={tmp_path}/run")
        command = [launcher, *own, "--", f"--workdir={tmp_path}/run", *train]
        processes.append(runs.start_program(*command, cwd="project", **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def install_flag(python):
    return f"--install=mkdir -p venv/bin && cp {shlex.quote(python)} venv/bin/python"


def calls(cloud):
    return gcloud.read(cloud / "calls").split()


def wait_until_live(folder, process):
    wait_for(lambda: len(list(folder.glob("idle*"))) == 2, process)


def is_live(cloud):
    return [bool(gcloud.processes(home)) for home in gcloud.homes(cloud)] == [True, True]


def test_every_workers_log_is_printed_and_saved_before_the_tpu_is_deleted(tmp_path, cloud, on_tpu):
    run = 'printf "last words of ${HOME##*/}"; [[ $HOME != *elf-1-w-1 ]] || exit 2; exit 134'
    code, output = runs.finish(on_tpu(run, "--slices=2"))
    assert (code, calls(cloud), starts(tmp_path)) == (2, ["create", "delete"], [2, 2]), output
    (folder,) = tmp_path.glob("project/runs/tpu-logs/*")
    for node, number in [("elf-0", 0), ("elf-0", 1), ("elf-1", 0), ("elf-1", 1)]:
        words = f"last words of {node}-w-{number}"
        assert f"[{node}/{number}] {words}\n" in output
        assert (folder / f"{node}-worker-{number}.log").read_text() == words
    assert "is not deleted" not in output


@pytest.mark.slow
def test_a_failing_run_is_restarted_until_two_restarts_made_no_progress(tmp_path, cloud, on_tpu):
    code, output = runs.finish(on_tpu("exit $((host ? 1 : 134))"))
    assert (code, calls(cloud), starts(tmp_path)) == (1, ["create", "delete"], [3, 3]), output
    assert "two restarts in a row made no progress" in output and output.count("installing") == 1


@pytest.mark.slow
def test_restarts_end_at_the_limit_and_a_kept_tpu_comes_with_its_delete_command(tmp_path, cloud, on_tpu):
    code, output = runs.finish(on_tpu("save; exit 75", "--max_restarts=1", "--keep"))
    assert (code, calls(cloud), starts(tmp_path)) == (75, ["create"], [2, 2]), output
    assert output.endswith(f"\n  {DELETE}\n")
    assert launch(*shlex.split(DELETE))[0] == 0 and calls(cloud) == ["create", "delete"]


def test_a_failed_check_is_shown_and_not_restarted(tmp_path, cloud, on_tpu):
    code, output = runs.finish(on_tpu("((host == 0)) || echo FAILED collective; exit 1", train=["--check"]))
    assert (code, calls(cloud), starts(tmp_path)) == (1, ["create", "delete"], [1, 1]), output
    assert "FAILED collective\n" in output


@pytest.mark.slow
def test_a_worker_that_rebooted_is_noticed_and_the_run_starts_again(tmp_path, cloud, on_tpu):
    process = on_tpu("((start > 1)) || idle")
    wait_until_live(tmp_path, process)
    gcloud.reboot(cloud / "elf-w-1")
    gcloud.write(cloud / "elf-w-1/elf-run/pid", "1")  # Another program has that id after the reboot.
    code, output = runs.finish(process)
    assert (code, calls(cloud), starts(tmp_path)) == (0, ["create", "delete"], [2, 2]), output


@pytest.mark.slow
def test_a_stop_is_passed_on_and_the_tpu_is_deleted_after_the_save_even_with_no_reader(tmp_path, cloud, on_tpu):
    process = on_tpu("idle", start_new_session=True)
    wait_until_live(tmp_path, process)
    process.stdout.close()  # Ctrl-C ends a `tee` too.
    os.killpg(process.pid, signal.SIGINT)
    assert (process.wait(200), calls(cloud), runs.saved("run")) == (75, ["create", "delete"], [1])
    assert [file.read_text() for file in tmp_path.glob("signals*")] == ["signal\n"] * 2


@pytest.mark.slow
def test_a_live_run_survives_a_hangup_a_bad_network_and_another_command_and_is_found_again(tmp_path, cloud, on_tpu):
    def assert_left_alone(process, expected_code, message):
        code, output = runs.finish(process)
        assert code == expected_code and message in output and DELETE in output, output
        assert is_live(cloud) and calls(cloud) == ["create"]

    process = on_tpu("idle")
    wait_until_live(tmp_path, process)
    process.send_signal(signal.SIGHUP)
    assert_left_alone(process, 129, "a run may be live there")
    assert_left_alone(on_tpu("idle", train=["--check"]), 2, "another run is live")
    (cloud / "offline").touch()
    assert_left_alone(on_tpu("idle"), 1, "gcloud keeps failing")
    (cloud / "offline").unlink()

    process = on_tpu("idle")
    read_until(process, "Following it")
    (tmp_path / "finish").touch()
    assert (runs.finish(process)[0], calls(cloud), starts(tmp_path)) == (0, ["create", "delete"], [1, 1])


def test_a_failure_of_ssh_never_deletes_the_tpu_under_a_live_run(tmp_path, cloud, on_tpu):
    first = on_tpu("idle")
    wait_until_live(tmp_path, first)
    first.kill()
    gcloud.write(cloud / "unreachable", "0 1")
    code, output = runs.finish(on_tpu("idle"))
    assert (code, calls(cloud)) == (1, ["create"]) and is_live(cloud), output
    assert "Connection timed out" in output and DELETE in output


@pytest.mark.slow
def test_a_worker_that_is_out_of_reach_is_waited_for_and_a_stop_then_leaves_the_tpu(tmp_path, cloud, on_tpu):
    process = on_tpu("idle")
    wait_until_live(tmp_path, process)
    gcloud.write(cloud / "unreachable", "1")
    read_until(process, "the wait goes on")
    process.terminate()
    code, output = runs.finish(process)
    assert (code, calls(cloud)) == (1, ["create"]) and is_live(cloud), output
    assert output.endswith(f"\n  {DELETE}\n")


def test_another_users_run_is_left_alone(tmp_path, cloud, on_tpu):
    program("bin/ps", f"echo ' {os.getuid() + 1} ../venv/bin/python ../elf/train.py --config=theirs'")
    code, output = runs.finish(on_tpu("exit 1"))
    assert (code, calls(cloud), starts(tmp_path)) == (2, ["create"], []), output


def test_a_stop_during_provisioning_waits_until_the_tpu_can_be_deleted(cloud, on_tpu):
    gcloud.write(cloud / "frozen", "PROVISIONING")
    process = on_tpu("idle")
    read_until(process, "is PROVISIONING")
    process.terminate()
    read_until(process, "cannot be deleted while it is PROVISIONING")
    (cloud / "frozen").unlink()
    assert (runs.finish(process)[0], calls(cloud)) == (75, ["create", "delete"])


def test_a_second_stop_leaves_the_tpu_and_prints_its_delete_command(cloud, on_tpu):
    gcloud.write(cloud / "frozen", "PROVISIONING")
    process = on_tpu("idle")
    for line in ("is PROVISIONING", "stopping"):
        read_until(process, line)
        process.send_signal(signal.SIGINT)
    code, output = runs.finish(process)
    assert (code, calls(cloud)) == (130, ["create"]) and DELETE in output


@pytest.mark.slow
def test_a_lack_of_capacity_is_tried_again_after_a_preemption(tmp_path, cloud, on_tpu):
    process = on_tpu("((start > 1)) || idle")
    wait_until_live(tmp_path, process)
    gcloud.write(cloud / "outcomes", "FAILED")
    gcloud.preempt(cloud)
    code, output = runs.finish(process)
    assert (code, calls(cloud)) == (0, ["create", "delete"] * 3) and "no more capacity" in output, output


def test_a_first_request_that_fails_is_explained_and_removed(cloud, on_tpu):
    gcloud.write(cloud / "outcomes", "FAILED")
    code, output = runs.finish(on_tpu("idle"))
    assert (code, calls(cloud)) == (1, ["create", "delete"]) and "no more capacity" in output


@pytest.mark.slow
def test_a_node_that_ended_under_an_active_queued_resource_is_replaced(tmp_path, cloud, on_tpu):
    process = on_tpu("((start > 1)) || idle")
    wait_until_live(tmp_path, process)
    gcloud.write(cloud / "node_state", "TERMINATED")
    code, output = runs.finish(process)
    assert (code, calls(cloud)) == (0, ["create", "delete"] * 2), output


@pytest.mark.slow
def test_a_tpu_that_its_user_deleted_is_not_created_again(tmp_path, cloud, on_tpu):
    process = on_tpu("((start > 1)) || idle")
    wait_until_live(tmp_path, process)
    assert launch(*shlex.split(DELETE))[0] == 0
    code, output = runs.finish(process)
    assert (code, calls(cloud)) == (1, ["create", "delete"]) and "somebody deleted elf" in output, output


@pytest.mark.slow
def test_a_failed_install_is_shown_and_its_tpu_deleted(tmp_path, cloud, on_tpu):
    code, output = runs.finish(on_tpu("idle", "--install=[ $WORKER = 0 ] || { echo no such package; exit 1; }"))
    assert (code, calls(cloud), starts(tmp_path)) == (1, ["create", "delete"], []), output
    assert "[elf/1] no such package" in output


@pytest.mark.slow
def test_variables_reach_the_workers_and_appear_in_no_output_or_command(tmp_path, cloud, on_tpu):
    secret = {"WANDB_API_KEY": "hush $(touch no) 'a\"\nb"}
    os.rename("bin/gcloud", "bin/quiet-gcloud")
    program("bin/gcloud", f'echo "$@" >>{tmp_path}/commands; exec quiet-gcloud "$@"')
    run = 'printf %s "$WANDB_API_KEY" >"$here/key$host"; stat -c %a $(grep -rl "hu[s]h" ~) ~/*.tgz >"$here/modes$host"'
    code, output = runs.finish(on_tpu(run, "--env=WANDB_API_KEY", env=secret))
    assert code == 0 and (tmp_path / "key1").read_text() == secret["WANDB_API_KEY"], output
    assert set((tmp_path / "modes1").read_text().split()) == {"600"}
    output += runs.finish(on_tpu(run, "--env=WANDB_API_KEY", "--dry_run", env=secret))[1]
    for flag in ("--env=WANDB_API_KEY=hush", "--env=hush"):
        code, refusal = runs.finish(on_tpu(run, flag))
        assert code == 2 and "hush" not in refusal
    assert "hush" not in output + (tmp_path / "commands").read_text()


def test_the_default_install_has_the_extras_of_the_presets_and_an_s3_workdir_is_taken(cloud):
    code, output = launch(TPU, "--dry_run", "--", "--workdir=s3://bucket/a")
    assert code == 0 and "disk is deleted" not in output and "--env=AWS_ACCESS_KEY_ID" in output
    (extras,) = re.findall(r"\./elf\[(.*?)\]", output)
    assert set(extras.split(",")) == {"tpu", "text", "flow", "s3", "wandb"}


@pytest.mark.parametrize("workdir", ["runs/a", "~/run", "/home/me/run", "/tmp/run", "/mnt/../tmp/run"])
def test_a_workdir_that_would_be_deleted_with_the_tpu_is_refused(cloud, workdir):
    code, output = launch(TPU, "--", "--config=digits", "--workdir", workdir)
    assert code == 2 and "Use gs://" in output and not list(cloud.iterdir())


def test_a_workdir_where_the_workers_have_mounted_nothing_is_refused_there(tmp_path, cloud, on_tpu):
    code, output = runs.finish(on_tpu("", train=["--workdir=/no-such-share/run"]))
    assert (code, calls(cloud), starts(tmp_path)) == (2, ["create", "delete"], []), output
    assert "nothing is mounted at /no-such-share/run" in output


def write_files(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("has_git", [True, False])
def test_secrets_runs_and_what_a_nested_repository_ignores_are_not_shipped(cloud, monkeypatch, capfd, has_git):
    monkeypatch.chdir("project")
    monkeypatch.setattr(bundle, "_ELF", cloud)
    shipped = ["data/keys.jsonl", "lib/code.py", "secrets.py", "task.py"]
    private = [".env", "deep/.env.local", "prod.env", "id_rsa", "deep/a.pem", "credentials.json", "runs/a/log"]
    private += ["out/history.jsonl", "out/config.yaml", "lib/big.bin", "lib/.env"]
    key = {"account.json": '{"private_key": "-----BEGIN PRIVATE KEY-----"}'}
    write_files(dict.fromkeys(shipped + private, "") | key | {"lib/.gitignore": "*.bin"})
    for folder in ["lib", "."][: 1 + has_git]:
        subprocess.check_call(["git", "init", "--quiet", folder])
    project = bundle.files_to_ship(Path.cwd())
    with tarfile.open(bundle.pack(options.Options([]), project, cloud.parent)) as archive:
        assert [name for name in archive.getnames() if name.startswith("project/")] == [f"project/{n}" for n in shipped]
    bundle.show(project)
    assert ", ".join(shipped) in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flags", "missing"),
    [
        (["--config=fine.yaml"], None),
        (["--config=block.yaml"], "big/a.jsonl"),
        (["--config=block.yaml", "--config.data.train=gs://bucket/a.jsonl"], None),
        (["--config=child.json"], "big/a.jsonl"),
        (["--config=code.py"], "big/a.jsonl"),
        (["--config=../outside.yaml"], "../outside.yaml"),
        (["--config=fine.yaml", "--config.data.eval={a: 'big/*.jsonl[:10%]'}"], "big/a.jsonl"),
        (["--config=fine.yaml", "--config.data.eval", "link.jsonl"], "link.jsonl"),
        (["--config=fine.yaml", "--config.data.eval=absent.jsonl"], "absent.jsonl"),
        (["--config=fine.yaml", "--config.data.eval=~/a.jsonl"], "~/a.jsonl"),
        (["--config=fine.yaml", "--config.data.eval=/mnt/share/a.jsonl"], None),
        (["--config=sft"], "data/chats.jsonl"),
        (["--config=digits", "--config.init.from=runs/base"], "runs/base/weights"),
    ],
)
def test_a_local_file_that_the_workers_would_lack_is_refused_before_the_tpu(cloud, monkeypatch, capfd, flags, missing):
    monkeypatch.chdir("project")
    configs = {
        "fine.yaml": "task: {pretrained: org/model}\ndata:\n  train: a.jsonl[:90%]  # eval: big\n  eval: null",
        "block.yaml": "data:\n  train:\n    - name: a\n      source: a.jsonl\n    - {name: b, source: big}\nsteps: 1",
        "child.json": '{"extends": "block.yaml", "data": {"eval": "a.jsonl"}}',
        "code.py": 'def get_config() -> dict:\n    return {"task": {"name": "a:b"}, "data": {"train": "big/a.jsonl"}}',
    }
    write_files(configs | dict.fromkeys(["a.jsonl", "big/a.jsonl", "runs/base/weights", "../outside.yaml"], ""))
    Path(".gitignore").write_text("big/")
    Path("link.jsonl").symlink_to("big/a.jsonl")
    subprocess.check_call(["git", "init", "--quiet"])
    train = ["--", "--workdir=gs://bucket/run", *flags]
    assert main(["--dry_run", *train]) == (2 if missing else 0)
    if missing:
        refusal = capfd.readouterr().err
        assert f"would not have {missing}." in refusal
        assert main(["--dry_run", re.search(r"--on_workers=.*(?=\.\n)", refusal)[0], *train]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("file", "text"), [("unreachable", "1"), ("offline", ""), ("state", "UNKNOWN")])
def test_the_wait_for_google_or_a_worker_ends_and_leaves_a_live_run_alone(
    tmp_path, cloud, launcher, on_tpu, file, text
):
    code_file = launcher.parent / "tpu/supervisor.py"
    code_file.write_text(code_file.read_text().replace(f"TRIES = {supervisor._PATIENT_TRIES}", "TRIES = 7"))
    try:
        process = on_tpu("idle")
        wait_until_live(tmp_path, process)
    finally:
        shutil.copy(supervisor.__file__, code_file)
    gcloud.write(cloud / file, text)
    code, output = runs.finish(process)
    assert (code, calls(cloud)) == (1, ["create"]) and is_live(cloud), output
    assert "keeps failing" in output and output.endswith(f"\n  {DELETE}\n")


@pytest.mark.slow
def test_an_extra_option_may_ask_for_autocheckpoint_and_an_unknown_one_exits_with_2(cloud, on_tpu):
    code, output = runs.finish(on_tpu("", "--extra=--unknown"))
    assert (code, calls(cloud)) == (2, []) and "is not deleted" not in output
    assert runs.finish(on_tpu("", "--extra=--autocheckpoint-enabled"))[0] == 0


def test_flex_start_goes_to_gclouds_alpha_command(cloud, capsys):
    flags = ["--extra=--provisioning-model=flex-start", "--extra=--max-run-duration=4h"]
    assert main(["--dry_run", *flags, "--", "--workdir=gs://bucket/run"]) == 0
    assert re.match("gcloud alpha .* create .* --provisioning-model=flex-start --max-run-d", capsys.readouterr().out)


@pytest.mark.skipif(not shutil.which("ssh-agent"), reason="OpenSSH is not installed")
@pytest.mark.parametrize(("passphrase", "code", "expected"), [("", 0, ["create", "delete"]), ("a phrase", 2, [])])
def test_an_ssh_agent_without_gclouds_key_never_costs_a_tpu(tmp_path, cloud, on_tpu, passphrase, code, expected):
    (tmp_path / "home/.ssh").mkdir()
    for key, phrase in [("home/.ssh/google_compute_engine", passphrase), ("other", "")]:
        subprocess.check_call(["ssh-keygen", "-q", "-t", "ed25519", "-a", "1", "-N", phrase, "-f", key])
    with subprocess.Popen(["ssh-agent", "-D"], stdout=subprocess.PIPE, text=True) as agent:
        try:
            env = {"SSH_AUTH_SOCK": re.search("SSH_AUTH_SOCK=(.*?);", agent.stdout.readline())[1]}
            assert launch("ssh-add", "other", env=env)[0] == 0
            found, output = runs.finish(on_tpu("", env=env))
        finally:
            agent.terminate()
    assert (found, calls(cloud)) == (code, expected), output
    assert ("Run: ssh-add" in output) == bool(passphrase)


@pytest.mark.slow
def test_a_preempted_tpu_is_made_again_and_its_run_ends_as_a_calm_one(tmp_path, cloud, calm):
    (tmp_path / "project" / "my config.json").write_text(json.dumps(CONFIG))
    joining = f"--coordinator=127.0.0.1:{pod.free_port()} --num_processes=2 --process_id=$((1 - WORKER))"
    (tmp_path / "hold").touch()
    python = program("python", f'HOLD={tmp_path}/hold exec {shlex.quote(sys.executable)} "$@" {joining}')
    variables = [f"--env={name}" for name in os.environ if name.startswith(("JAX_", "XLA_", "XDG_CACHE"))]
    own = ["--poll_seconds=1", "--spot", "--zone=z", install_flag(python), f"--on_workers={tmp_path}", *variables]
    process = runs.start_program(TPU, *own, "--", "--config=my config.json", f"--workdir={tmp_path}/run", cwd="project")
    try:
        wait_for(lambda: runs.saved(tmp_path / "run"), process)
        gcloud.preempt(cloud)
        (tmp_path / "hold").unlink()
    finally:
        code, output = runs.finish(process)
    assert code == 0 and re.search("was preempted.*Resuming from step.*Finished at step 120", output, re.S), output
    assert calls(cloud) == ["create", "delete"] * 2
    assert (runs.bits(elf.load(tmp_path / "run")), runs.records(tmp_path / "run")) == calm
