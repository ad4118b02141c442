import json
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import elf
from tests import runs, toys

NASTY = "<img src=x onerror=\"document.title='run'\"></pre> $\\frac & 語"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run with a restart, skipped steps, samples and a sweep, under names that look like HTML."""
    workdir, data = tmp_path_factory.mktemp("runs") / "<b>a&b", toys.blobs(160)
    data["x"][0] = np.nan
    config = runs.config(steps=20, log={"every": 2, "tensorboard": False, "report": False}, eval={"every": 10})
    with pytest.warns(UserWarning, match="was skipped"):
        for stop in (10, 20):
            runs.train(config, workdir, stop, toys.linen_task(), data, toys.blobs())
    with (workdir / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 20, f"eval/ema/{NASTY}": 1, "eval/ema/text": NASTY}) + '\n{"step": 2')
    for folder in ("samples", "evaluations"):
        (workdir / folder).mkdir(exist_ok=True)
    (workdir / "samples/20-ema.json").write_text(json.dumps([NASTY]))
    Image.new("RGB", (10, 5)).save(workdir / "samples/20-raw.png")
    scores = {f"eval/posthoc:{sigma}/accuracy": sigma for sigma in (0.1, 0.05)}
    (workdir / "evaluations/20-a.json").write_text(json.dumps({"step": 20, **scores, "data": {"": NASTY}}))
    return workdir


@pytest.fixture
def opened():
    """Opens a file in Chromium, which may reach no host, and fails on any request or complaint."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page, trouble = browser.new_page(offline=True), []
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))
        yield lambda path: page.goto(path.as_uri()) and page
        browser.close()
    assert not trouble


def keys(page, title):
    return page.locator("figure", has=page.get_by_text(title, exact=True)).first.locator(".key").all_inner_texts()


@pytest.mark.slow
def test_a_browser_shows_one_run_and_three(opened, run, tmp_path):
    assert runs.command("report", f"--workdir={run}") == 0
    page = opened(run / "report.html")
    assert page.title() == page.inner_text("h1") == "<b>a&b"
    assert "20 steps, 1 skipped, 1 restart." in page.inner_text("body")
    titles = page.locator("figcaption b").all_inner_texts()
    assert {"loss", "accuracy", "learning rate", "gradient norm", NASTY} < set(titles) and titles.count("accuracy") == 2
    assert keys(page, "loss") == ["train", "worst step", "eval/raw", "eval/ema"]
    loss = page.locator("figure svg").first
    assert (
        loss.bounding_box()["width"] > 300
        and loss.locator(".restarts path").count() == loss.locator(".skips path").count() == 1
    )
    assert page.locator("pre").all_inner_texts() == [NASTY] * 2
    assert page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)") == [10]
    assert all(word in page.inner_text("body") for word in ("compiling", "adamw", f"{NASTY} at step 20"))

    for seed in (1, 2):
        shutil.copytree(run, tmp_path / str(seed))
        (tmp_path / f"{seed}/config.yaml").write_text(
            (run / "config.yaml").read_text().replace("seed: 0", f"seed: {seed}")
        )
    assert runs.command("report", f"--workdir={run},{tmp_path}/1,{tmp_path}/2", f"--out={tmp_path}/all.html") == 0
    page = opened(tmp_path / "all.html")
    assert len(set(keys(page, "loss"))) == 9
    assert page.locator("section", has_text="Config differences").locator("td").all_inner_texts() == [
        "seed",
        "0",
        "1",
        "2",
    ]


def test_a_long_runs_page_is_small_and_keeps_a_single_spike(tmp_path):
    (tmp_path / "config.yaml").write_text("steps: 1000000")
    lines = (
        {"step": 20 * n, "train/loss": 1e3 if n == 777 else 1 + n % 7, "train/skipped": n // 3}
        for n in range(1, 50_001)
    )
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert runs.command("report", f"--workdir={tmp_path}") == 0
    assert (tmp_path / "report.html").stat().st_size < 60_000
    assert ">1k</text>" in (tmp_path / "report.html").read_text()  # The axis reaches the spike.


@pytest.mark.filterwarnings("always::elf.ElfWarning")
def test_a_report_names_a_damaged_line(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("steps: 1")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "train/loss": null}\n\0\0\n')
    assert runs.command("report", f"--workdir={tmp_path}") == 0
    assert "metrics.jsonl:2 is not a record" in capsys.readouterr().err
    assert "not finite" in (tmp_path / "report.html").read_text()


class Broken(toys.Linear):
    def sample(self, variables, key, *, num_samples, prompt=None):
        return 1 / 0


def test_a_run_ends_with_a_report_even_if_sampling_fails_and_a_finished_one_changes_nothing(tmp_path):
    config, given = runs.config(log={"tensorboard": False}), {"task": Broken(), "train_data": toys.blobs()}
    with pytest.warns(UserWarning, match="goes on, but sampling failed: ZeroDivisionError"):
        elf.train(config, tmp_path, **given)
    before = runs.files(tmp_path)
    assert "4 steps" in (tmp_path / "report.html").read_text()
    elf.train(config, tmp_path, **given)
    assert runs.files(tmp_path) == before
