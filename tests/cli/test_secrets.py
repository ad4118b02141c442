"""A password or a signature in an address is never stored, shown or sent."""

import functools
import http.server
import json
import sys
import threading
from pathlib import Path

import pytest

import elf
from elf.redaction import redacted
from tests import runs, toys


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://me:p@ss@host:80/a.jsonl[:90%]", "http://<redacted>@host:80/a.jsonl[:90%]"),
        ("s3://KEY:sec/ret@bucket/a", "s3://<redacted>@bucket/a"),
        ("https://token@host/a", "https://<redacted>@host/a"),
        ("zip://*.jsonl::sftp://me@corp.com:pw@host/a.zip", "zip://*.jsonl::sftp://<redacted>@host/a.zip"),
        ("https://host/a.jsonl?X-Amz-Date=1&X-Amz-Signature=a%2Fb[:5]", "https://host/a.jsonl?<redacted>[:5]"),
        ("see 'https://host/a?se=T00:00:00Z&sig=a=', then", "see 'https://host/a?<redacted>', then"),
        ("https://host/a.jsonl?t=0123456789abcdef01234:7 is bad.", "https://host/a.jsonl?<redacted>:7 is bad."),
        ("https://host:8080/a@main/b.jsonl?download=true", None),
        ("hf://datasets/org/name@main/shard-?.parquet", None),
        ("abfs://container@account.net/a", None),
        ("tfds:digits@train", None),
    ],
)
def test_only_the_secrets_of_an_address_are_taken_out(text, expected):
    assert redacted({"a": [text]}) == {"a": [expected or text]} == redacted(redacted({"a": [text]}))


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


class Fit(toys.Fit):
    def __init__(self, notes=None):
        self.notes = notes

    def predict(self, variables, batch, context):
        return {"y": batch["y"]}


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for seed, name in enumerate("ab"):
        rows = zip(*(column.tolist() for column in toys.line(16, seed).values()), strict=True)
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"x": x, "y": y}) + "\n" for x, y in rows))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def leaks(capsys):
    files = [str(name) for name, content in runs.files(Path()).items() if b"hush" in content + bytes(name)]
    return files + [line for line in "".join(capsys.readouterr()).splitlines() if "hush" in line]


def test_a_run_keeps_no_secret_and_goes_on_with_a_renewed_one(host, capsys):
    def config(secret):
        train = [{"name": "a", "source": f"http://me:{secret}@{host}/a.jsonl"}]
        data = {"train": train, "eval": {"b": f"http://{host}/b.jsonl?Expires={len(secret)}&Signature={secret}"}}
        return runs.config(task={"name": f"{__name__}:Fit", "notes": f"ftp://me:{secret}@{host}"}, data=data)

    runs.train(config("hush"), "run", 2)
    renewed = config("hush-hush")
    assert elf.train(renewed, "run").step == 4
    assert runs.history("run") == [(0, {}), (2, {})]

    notes = f"--config.task.notes={renewed['task']['notes']}"
    train, scored = renewed["data"]["train"][0]["source"], renewed["data"]["eval"]["b"]
    for command, flag, address in [
        (["predict", f"--data={scored}", "--out=a.parquet"], "--config.task.notes", renewed["task"]["notes"]),
        (["eval", notes], "--config.data.eval.b", scored),
        (
            ["replay", "--step=3", "--out=a.json", notes, f"--config.data.eval.b={scored}"],
            "--config.data.train.0.source",
            train,
        ),
    ]:
        assert not leaks(capsys) and runs.command(*command, "--workdir=run") == 2
        assert f"{flag}=ADDRESS" in capsys.readouterr().err
        assert runs.command(*command, "--workdir=run", f"{flag}={address}") == 0
    assert runs.command("replay", "--workdir=run", "--step=3", "--config.seed=1") == 2
    assert not leaks(capsys)


@pytest.mark.parametrize(
    "source", ["http://me:hush@{}/absent.jsonl", "http://{}/absent.jsonl?token=hush", "no://a:hush@{}"]
)
def test_a_refusal_shows_no_secret(host, source):
    with pytest.raises(elf.ConfigError, match="<redacted>") as refusal:
        elf.train(runs.config(data={"train": source.format(host)}), "run", task=toys.Fit())
    assert "hush" not in f"{refusal.value} {refusal.value!r}"


def test_the_cache_names_an_unreadable_line_without_the_secret(host, capsys):
    Path("texts.jsonl").write_text('{"text": "some words"}\n' * 9 + "{bad\n")
    task = {"name": "lm", "tokenizer": "bytes", "context": 8, "layers": 1, "heads": 1, "width": 8}
    data = {"train": f"http://me:hush@{host}/texts.jsonl", "max_bad_examples": 1}
    with pytest.warns(elf.ElfWarning, match="texts.jsonl:10"):
        runs.inputs(runs.config(task=task, data=data)).close()
    assert list(Path("cache").rglob("index.json")) and not leaks(capsys)


@pytest.mark.slow
@pytest.mark.usefixtures("inline_trials")
def test_a_sweep_over_addresses_trains_on_them_and_keeps_no_secret(host, capsys):
    Path("a.json").write_text(json.dumps(runs.config(task={"name": "tests.toys:Fit"})))
    vary = {"data.train": [f"http://me:hush@{host}/{name}.jsonl" for name in "ab"]}
    Path("sweep.json").write_text(json.dumps({"metric": "train/loss", "mode": "min", "vary": vary}))
    for _ in range(2):
        assert runs.command("sweep", "--config=a.json", "--sweep=sweep.json", "--workdir=s") == 0
    assert leaks(capsys) == ["sweep.json"] and "failed" not in Path("s/trials.jsonl").read_text()


@pytest.mark.slow
def test_wandb_gets_the_name_and_tags_of_its_variables_and_no_secret(host, monkeypatch, capsys):
    variables = dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(Path("home").absolute()))
    for name, value in (variables | {"MODE": "offline", "NAME": "own-name", "TAGS": "own-tag"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    config = runs.config(task={"name": "tests.toys:Fit"}, log={"wandb": {}, "report": False})
    Path("config.json").write_text(json.dumps(config))
    flags = ["--config=config.json", "--workdir=run", f"--config.data.train=http://me:hush@{host}/a.jsonl"]
    code, output = runs.finish(runs.start_program(sys.executable, "-m", "elf", "train", *flags))
    assert code == 0 and "hush" not in output and not leaks(capsys), output
    sent = next(Path("run/wandb").glob("offline*/*.wandb")).read_bytes()
    assert b"own-name" in sent and b"own-tag" in sent and b"<redacted>" in sent
