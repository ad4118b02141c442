"""Samples, images and the user's own values, in the run directory, TensorBoard, W&B and the report."""

import base64
import html
import io
import json
import re
import shutil
import signal
import time

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import elf
from tests import runs, toys

CONFIG = runs.config(
    steps=12, log={"every": 4, "report": False}, checkpoint={"every": 4}, sample={"every": 3, "num_samples": 2}
)
CONFIG |= {"optimizer": {"learning_rate": 0.1}, "eval": {"every": None, "task_every": 6, "weights": ["raw"]}}


class Painter(toys.Fit):
    """Its samples show its weights, and its evaluation shows the step."""

    def sample(self, variables, key, *, num_samples, prompt=None, height: int = 2):
        w = np.asarray(variables["params"]["w"])
        return [f"{prompt} {w[0]:.3f}"] * num_samples if prompt else np.tile(abs(w), (num_samples, height, 1))

    def evaluate(self, variables, batches, key, step):
        return {"picture": np.full((5, 6, 3), step, np.uint8)}


def own_values(step):
    return {"mine/number": step / 2, "note": f"<b>{step}</b>", "../odd name": np.full((2, 3), step / 255)}


def run(workdir, config=CONFIG, kill_at=None):
    with elf.iterate(config, workdir, task=Painter(), train_data=toys.line()) as records:
        for record in records:
            if record.step == kill_at:
                time.sleep(2)  # Any save that has begun gets to finish.
                signal.raise_signal(signal.SIGKILL)
            record.log(own_values(record.step))


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def shown_by_tensorboard(workdir):
    """The steps and the values of each tag, from the reader that TensorBoard's server uses."""
    reader = EventAccumulator(str(workdir / "tensorboard"), tensor_size_guidance={"images": 0, "text": 0}).Reload()
    tags = (tag for tag in reader.Tags()["tensors"] if not tag.startswith("perf/"))
    return {tag: [(e.step, make_ndarray(e.tensor_proto).flat[-1]) for e in reader.Tensors(tag)] for tag in tags}


def test_each_kind_of_value_reaches_the_directory_tensorboard_and_the_report(tmp_path):
    run(tmp_path, CONFIG | {"log": {"every": 4}})
    steps = [3, 4, 6, 8, 9, 12]
    records, board = {r["step"]: r for r in runs.records(tmp_path)}, shown_by_tensorboard(tmp_path)
    assert (
        board["mine/number"] == [(step, records[step]["mine/number"]) for step in steps] == [(s, s / 2) for s in steps]
    )
    assert board["note/text_summary"] == [(step, records[step]["note"].encode()) for step in steps]
    for name, logged in {"../odd name": steps, "eval/raw/picture": [6, 12]}.items():
        assert board[name] == [(step, (tmp_path / records[step][name]["image"]).read_bytes()) for step in logged]
        assert all((pixels(png) == step).all() for step, png in board[name])
    assert board["samples"] == [(step, (tmp_path / f"samples/{step}-ema.png").read_bytes()) for step in (3, 6, 9, 12)]
    assert len({png for _, png in board["samples"]}) == 4 and pixels(board["samples"][0][1]).shape == (4, 12)

    page = (tmp_path / "report.html").read_text()
    in_page = [base64.b64decode(text) for text in re.findall(r'base64,([^"]+)"', page)]
    assert sorted(in_page) == sorted(
        png for name in ("samples", "../odd name", "eval/raw/picture") for _, png in board[name]
    )
    assert "<b>mine/number</b>" in page and all(html.escape(f"<b>{step}</b>") in page for step in steps)


def wandb_rows(workdir):
    """The rows of all starts, from the files that `wandb sync` would send."""
    from wandb.proto import wandb_internal_pb2

    rows = []
    for file in sorted(workdir.glob("wandb/offline-run-*/*.wandb")):
        data, at, whole = file.read_bytes(), 7, b""
        while at + 7 <= len(data):  # This is LevelDB's log format: blocks of 32 KiB, in which a record may have parts.
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            whole += data[at + 7 : at + 7 + size]
            at += 7 + size
            at += -at % 2**15 if -at % 2**15 < 7 else 0
            if kind in (1, 4):
                record, whole = wandb_internal_pb2.Record.FromString(whole), b""
                if record.HasField("history"):
                    rows.append(
                        {".".join(i.nested_key) or i.key: json.loads(i.value_json) for i in record.history.item}
                    )
    return rows


@pytest.mark.slow
def test_wandb_gets_one_row_for_each_step_with_all_of_its_values(tmp_path):
    config = CONFIG | {
        "log": {"every": 4, "report": False, "wandb": {"project": "tries"}},
        "sample": {"every": 3, "prompt": "<i>"},
    }
    script = f"from tests.monitor.test_media import run; run({str(tmp_path / 'a')!r}, {config!r})"
    home = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    code, output = runs.finish(runs.start("-c", script, env={"WANDB_MODE": "offline", **home}))
    assert code == 0 and "Warning" not in output, output
    rows = wandb_rows(tmp_path / "a")
    assert [(row["_step"], row["mine/number"]) for row in rows] == [(step, step / 2) for step in (3, 4, 6, 8, 9, 12)]
    (files,) = tmp_path.glob("a/wandb/offline-run-*/files")
    assert "<pre>&lt;i&gt; " in (files / rows[0]["samples.path"]).read_text()
    for name in ("eval/raw/picture", "../odd name"):
        assert (pixels((files / rows[-1][f"{name}.path"]).read_bytes()) == 12).all()
    assert len(list(tmp_path.rglob("*odd name*"))) == len(list(files.rglob("*odd name*")))


@pytest.mark.slow
def test_kills_in_the_users_block_lose_nothing_and_repeat_nothing(tmp_path):
    run(tmp_path / "calm")
    for kill_at in (4, 9, 12):
        script = f"from tests.monitor.test_media import run; run({str(tmp_path / 'killed')!r}, kill_at={kill_at})"
        code, output = runs.finish(runs.start("-c", script))
        assert code == -signal.SIGKILL, output
    run(tmp_path / "killed")
    for read in (
        runs.records,
        shown_by_tensorboard,
        lambda w: runs.files(w / "images"),
        lambda w: runs.files(w / "samples"),
    ):
        assert read(tmp_path / "killed") == read(tmp_path / "calm")


def test_a_stop_while_sampling_or_at_a_step_with_only_samples_loses_none(tmp_path):
    class Interrupted(Painter):
        def sample(self, *arguments, **options):
            signal.raise_signal(signal.SIGTERM)
            return super().sample(*arguments, **options)

    with pytest.raises(elf.Stopped):
        elf.train(CONFIG, tmp_path, task=Interrupted(), train_data=toys.line())
    assert runs.saved(tmp_path) == [3] and not (tmp_path / "samples").exists()
    for stop in (9, None):
        runs.train(CONFIG, tmp_path, stop, Painter(), toys.line())
    assert [step for step, _ in shown_by_tensorboard(tmp_path)["samples"]] == [3, 6, 9, 12]


def test_a_kill_in_the_users_block_for_an_evaluation_that_a_stop_put_off_loses_nothing(tmp_path):
    class Interrupted(Painter):
        def evaluate(self, variables, batches, key, step):
            signal.raise_signal(signal.SIGTERM)

    run(tmp_path / "calm")
    stopped = elf.iterate(CONFIG, tmp_path / "stopped", task=Interrupted(), train_data=toys.line())
    with pytest.raises(elf.Stopped), stopped as records:
        for record in records:
            record.log(own_values(record.step))
    with elf.iterate(CONFIG, tmp_path / "stopped", task=Painter(), train_data=toys.line()) as records:
        assert next(records).step == runs.saved(tmp_path / "stopped")[-1] == 6
        shutil.copytree(tmp_path / "stopped", tmp_path / "killed")
    run(tmp_path / "killed")
    assert runs.records(tmp_path / "killed") == runs.records(tmp_path / "calm")


def test_what_is_logged_before_a_break_is_kept_and_a_closed_record_takes_no_more(tmp_path):
    with elf.iterate(CONFIG, tmp_path, task=Painter(), train_data=toys.line()) as records:
        first, second = next(records), next(records)
        assert runs.records(tmp_path)[-1]["step"] == 4
        second.log({"a": 1, "b": 1})
        second.log({"b": 2, "drawn": Image.new("P", (3, 2))})
        with pytest.raises(elf.ConfigError, match="the logs of step 3 are closed"):
            first.log({"a": 1})
        for values in ({"train/loss": 0}, {"step": 0}, {"perf/x": 0}):
            with pytest.raises(elf.ConfigError, match="elf logs its own"):
                second.log(values)
        for value in (np.ones(3), np.arange(9).reshape(3, 3), None, {"nested": 1}, np.ones((2, 2, 2, 2))):
            with pytest.raises(elf.ConfigError, match=r"for 'x'. Give one number, text, or images"):
                second.log({"x": value})
    assert runs.records(tmp_path)[-1].items() >= {"step": 4, "a": 1, "b": 2}.items()
    assert runs.events(tmp_path)["b"] == [(4, 2)] and runs.saved(tmp_path) == [4]


def test_the_sample_section_passes_options_switches_off_and_is_checked_before_training(tmp_path):
    def train(name, sample, task=Painter):
        elf.train(runs.config(sample=sample, ema=None), tmp_path / name, task=task(), train_data=toys.line())
        return sorted(tmp_path.glob(f"{name}/samples/*"))

    (file,) = train("tall", {"height": 5, "num_samples": 3})
    assert (file.name, Image.open(file).size) == ("4-raw.png", (18, 7))
    assert not train("none", None)
    with pytest.raises(elf.ConfigError, match=r"sample.hieght: unknown option .* 'height'"):
        train("typo", {"hieght": 5})
    with pytest.raises(elf.ConfigError, match="sample: the task Fit has no `sample`"):
        train("without", {"every": 2}, toys.Fit)
    assert not (tmp_path / "typo").exists()


def test_the_report_shows_the_first_and_the_last_samples_and_a_few_between(tmp_path):
    config = runs.config(steps=21, sample={"every": 1, "prompt": "Once"}, log={"tensorboard": False})
    elf.train(config, tmp_path, task=Painter(), train_data=toys.line())
    shown = re.findall(r">step (\d+)-ema<", (tmp_path / "report.html").read_text())
    assert shown == ["1", "5", "9", "13", "17", "21"]


class Named(toys.Fit):
    def evaluate(self, variables, batches, key, *, name, step):
        return {"told": f"{name} at {step}", "picture": np.zeros((2, 4, 4, 1))}


def test_evaluate_gets_the_step_and_the_sets_name_in_a_run_and_in_elf_eval(tmp_path, capsys):
    line = "python:tests.toys:line"
    config = runs.config(task={"name": f"{__name__}:Named"}, data={"train": line, "eval": {"a_b": line, "c": line}})
    elf.train(config, tmp_path)
    assert runs.records(tmp_path)[-1].items() >= {"eval_a_b/raw/told": "a_b at 4", "eval_c/ema/told": "c at 4"}.items()
    assert runs.command("eval", f"--workdir={tmp_path}", "--weights=raw", f"--config.data.eval={line}") == 0
    text = capsys.readouterr().out
    assert "raw told:\n at 4" in text and Image.open(re.search(r"Wrote (.*\.png)", text)[1]).size == (12, 6)


def test_the_post_hoc_plot_has_a_line_for_the_raw_weights_and_the_ema_only_on_the_same_data(tmp_path):
    def legend(*flags):
        assert runs.command("eval", f"--workdir={tmp_path}", *flags) == 0
        assert runs.command("report", f"--workdir={tmp_path}") == 0
        section = (tmp_path / "report.html").read_text().partition("Post-hoc EMA")[2].partition("</section>")[0]
        return re.findall(r"dashed [^>]*></i>([^<]*)", section), section.count("stroke-dasharray")

    line = "python:tests.toys:line"
    keys = {"task": {"name": "tests.toys:Fit"}, "data": {"train": line, "eval": line}, "ema": {"posthoc_every": 5}}
    elf.train(runs.config(steps=40, **keys), tmp_path)
    other_data = f"--config.data.eval={line}[:10]"
    assert legend("--weights=posthoc:0.05,posthoc:0.1", other_data) == ([], 0)
    assert legend("--weights=raw", other_data) == (["raw"], 1)
    for file in tmp_path.glob("evaluations/*"):
        file.unlink()
    assert legend("--weights=posthoc:0.05,posthoc:0.1") == (["raw", "ema"], 2)
