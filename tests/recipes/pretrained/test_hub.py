"""Models by name, from a stand-in for the hub on loopback."""

import hashlib
import http.server
import shutil
import threading
import time
from pathlib import Path

import huggingface_hub.constants
import jax
import numpy as np
import pytest

import elf
from elf.recipes.lm import LanguageModel
from tests import runs
from tests.recipes.pretrained.models import arrays, command, config, write_model

OLD, NEW = "a" * 40, "b" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """It serves the folder of each commit's name."""

    def do_HEAD(self):
        *_, revision, name = self.path.split("/", 5)
        commit = self.server.branches.get(revision, revision)
        file = Path(commit, name)
        status, code = self.server.failing.get(name) or self.server.failing.get("*") or (200, "")
        if status == 200 and not file.is_file():
            status, code = 404, "EntryNotFound" if Path(commit).is_dir() else "RevisionNotFound"
        self.body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"ETag": hashlib.sha1(self.body).hexdigest(), "X-Repo-Commit": commit} if status == 200 else {}
        for key, value in (headers | {"Content-Length": len(self.body), "X-Error-Code": code}).items():
            self.send_header(key, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    write_model(OLD, rope_theta=100.0)
    write_model(NEW, {name: 2 * array for name, array in arrays().items()}, rope_theta=200.0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.branches, server.failing = {"main": OLD, "next": NEW}, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        constants = {"HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(Path("hub").resolve()), "HF_HUB_DISABLE_XET": True}
        constants |= {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        }
        constants |= {"HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        sleep = time.sleep
        monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.01)))  # The client waits to try again.
        yield server
        server.shutdown()


def base_and_scale(name):
    task = LanguageModel(pretrained=name)
    norm = task.init(jax.random.key(0), {})["params"]["final_norm"]["scale"]
    return task.rope_base, np.mean(norm / arrays()["model.norm.weight"])


def test_the_config_and_the_weights_come_from_one_commit_which_a_revision_chooses(hub):
    assert LanguageModel(pretrained="some/model").rope_base == 100
    hub.branches["main"] = NEW
    assert base_and_scale("some/model") == (100, 1)
    assert base_and_scale("some/model@next") == base_and_scale(f"some/model@{NEW}") == (200, 2)
    hub.failing["*"] = 503, ""
    assert base_and_scale("some/model") == (100, 1)


def test_a_run_goes_back_to_its_own_commit_on_a_machine_with_another_cache(hub):
    elf.train(config("some/model", steps=1), "run")
    assert [file.read_text() for file in Path("run/pretrained").glob("*/commit")] == [OLD]
    shutil.rmtree("hub")
    hub.branches["main"] = NEW
    assert runs.command("replay", "--workdir=run", "--step=1") == 0
    assert [folder.name for folder in Path("hub").glob("*/snapshots/*")] == [OLD]


@pytest.mark.parametrize(
    ("name", "file", "failure", "code", "message"),
    [
        ("some/model", "*", (503, ""), 1, "cannot give its config.json now (503)"),
        ("some/model", "chat_template.jinja", (503, ""), 1, "cannot give its chat_template.jinja"),
        ("some/model", "model.safetensors", (429, ""), 1, "cannot give its model.safetensors"),
        ("some/model", "*", (403, "GatedRepo"), 2, "gated. Accept its terms"),
        ("some/model", "*", (401, "RepoNotFound"), 2, "set HF_TOKEN"),
        ("some/model", "*", (404, ""), 2, "no such model"),
        ("some/model", "tokenizer.json", (404, ""), 2, "has no tokenizer.json"),
        ("some/model@nxet", "*", None, 2, "has no revision 'nxet'"),
    ],
)
def test_only_a_404_is_an_absence_and_an_outage_exits_with_1(hub, capsys, name, file, failure, code, message):
    hub.failing[file] = failure
    assert command("train", config(name), "--workdir=run") == code
    assert message in capsys.readouterr().err


def test_pytorchs_weights_by_name_tell_an_outage_too(hub):
    hub.failing["*"] = 503, ""
    with pytest.raises(elf.RunError, match="cannot give its"):
        elf.train(config(OLD, init={"from": "some/model", "layout": "torch"}), "run")
