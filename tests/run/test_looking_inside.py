"""Why a step was skipped, JAX's switches for debugging, and `log.norms`."""

import base64
import html
import io
import re
import shutil
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import elf
from tests import runs, toys
from tests.toys import line_of

ONES = {"x": np.ones((8, 2), np.float32)}


class Faulty(elf.Task):
    """Steps 2 to 5 each go wrong in another way."""

    def init(self, key, batch):
        params = {"calm": jnp.ones(2), "rooted": jnp.ones(2)}
        return {"params": params, "stats": {"count": jnp.int32(0), "mask": jnp.full(1, -jnp.inf), "mean": jnp.ones(1)}}

    def loss(self, variables, batch, context):
        params, step = variables["params"], context.step + 1
        losses = batch["x"] @ params["calm"] + jnp.sqrt(params["rooted"] ** 2 * (step != 3)).sum()
        stats = variables["stats"] | {"mean": jnp.ones(1) / (step != 4)}
        return elf.Output(losses / (step != 2), step != 5, state={"stats": stats})


def test_every_skipped_step_says_why_in_a_warning_and_in_the_report(tmp_path):
    workdir = tmp_path / "my run"
    with pytest.warns(elf.ElfWarning) as caught:
        elf.train(runs.config(steps=6, log=runs.log(6, report=True)), workdir, task=Faulty(), train_data=ONES)
    reasons = {
        2: "its loss is inf",
        3: "the gradient of rooted is not finite, though the loss is",
        4: "the model's state is not finite, in stats/mean",
        5: "its loss has no weight, in any row",
    }
    assert runs.skipped(workdir) == reasons
    assert [str(warning.message) for warning in caught if warning.category is elf.ElfWarning] == [
        f"step {step} was skipped: {reason}. To look at it, run: elf replay --workdir='{workdir}' --step={step}"
        for step, reason in reasons.items()
    ]
    page = html.unescape((workdir / "report.html").read_text())
    assert all(f"<td>{step}</td><td>{reason}</td>" in page for step, reason in reasons.items())
    assert 'class="skips"' in page


@pytest.mark.filterwarnings("ignore:step .* was skipped")
def test_a_step_that_is_made_again_after_a_kill_is_listed_once(tmp_path):
    for stop in (2, 4):
        runs.train(runs.config(steps=6), tmp_path, stop, Faulty(), ONES)
    shutil.rmtree(tmp_path / "checkpoints/4")
    runs.train(runs.config(steps=6), tmp_path, None, Faulty(), ONES)
    assert (tmp_path / "skipped.jsonl").read_text().count("\n") == 4


def test_nan_inputs_that_a_weight_of_zero_hides_are_named(tmp_path):
    data = {"x": np.float32([[np.nan], *[[1]] * 7]), "weight": np.float32([0, *[1] * 7])}
    with pytest.warns(elf.ElfWarning, match=r"gradient of w .* The batch has NaN in x. A weight of 0 hides those"):
        elf.train(runs.config(steps=1), tmp_path, task=toys.Linear(), train_data=data)


class Curious(toys.Game):
    """No trace could get past its `if`."""

    def __init__(self):
        self.seen = []

    def loss(self, variables, batch, context):
        def look(x):
            if x.sum() != 0:
                self.seen.append((int(context.step), context.train, np.asarray(x).shape))
            return x

        return super().loss(variables, {"x": context.in_parts(look, batch["x"])}, context)


@pytest.mark.slow
def test_under_disable_jit_the_loss_only_ever_sees_values_and_the_run_is_the_same(tmp_path):
    phases = [toys.PHASES[0], toys.PHASES[1] | {"every": 2}]
    config = runs.config(steps=2, phases=phases, accumulation={"steps": 2, "mode": "whole"}, guard={"spike": 6})
    config |= {"ema": None, "log": runs.log(2, norms=True)}
    data = {"train_data": toys.line(8), "eval_data": toys.line(8)}
    elf.train(config, tmp_path / "compiled", task=toys.Game(), **data)
    task = Curious()
    with jax.disable_jit():
        runs.train(config, tmp_path / "eager", 1, task, **data)
        elf.train(config, tmp_path / "eager", task=task, **data)
    assert set(task.seen) == {(0, True, (4, 4)), (1, True, (4, 4)), (2, False, (4, 4))}
    assert runs.records(tmp_path / "eager")[-1] == pytest.approx(runs.records(tmp_path / "compiled")[-1], rel=1e-3)


@pytest.mark.slow
def test_a_flax_model_trains_under_disable_jit_on_four_devices_and_resumes_compiled(tmp_path, capsys):
    def loss(logits, batch):
        print("labels", batch["label"])
        return toys.cross_entropy(logits, batch)

    config = runs.config(steps=2, mesh={"data": 4}, accumulation={"steps": 2})
    with jax.disable_jit():
        runs.train(config, tmp_path, 1, elf.FlaxTask(toys.LinenNet(), loss, inputs="x"), toys.blobs())
    assert len(re.findall(r"^labels \[\d \d \d \d\]$", capsys.readouterr().out, re.M)) == 2
    assert elf.train(config, tmp_path, task=toys.linen_task(), train_data=toys.blobs()).step == 2


class Rooted(toys.Linear):
    def loss(self, variables, batch, context):
        harmless = jnp.where(batch["x"] > 5, jnp.log(-batch["x"]), 0).sum(-1)
        root = jnp.sqrt(2.5 - context.step + variables["params"]["w"].sum())  # the root
        return elf.Output(harmless + root)


@pytest.mark.parametrize("steps", [9, 3])
def test_with_debug_nans_a_nan_raises_at_its_line_in_training_or_in_evaluation(tmp_path, steps):
    config = runs.config(steps=steps, guard={"spike": 6}, log=runs.log(1, norms=True))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="`sqrt` makes") as raised:
        elf.train(config, tmp_path, task=Rooted(), train_data=ONES, eval_data=ONES)
    last = traceback.extract_tb(raised.value.__traceback__)[-1]
    assert (last.filename, last.lineno) == (__file__, line_of(__file__, "the root"))
    assert runs.saved(tmp_path) == [min(steps, 4)]


def test_norms_are_those_of_the_logged_step_and_change_no_bit(tmp_path):
    def train(name, stop=None, **log):
        optimizer = {"name": "sgd", "learning_rate": 0.1, "clip": {"value": 0.5}}
        config = runs.config(
            steps=7, batch_size=64, optimizer=optimizer, log=runs.log(3, **log), mesh={"fsdp": 4, "data": 1}
        )
        return runs.train(config, tmp_path / name, stop, toys.Fit(), toys.line())

    train("with", 2, norms=True)
    assert runs.bits(train("with", norms=True)) == runs.bits(train("without"))
    x, y = toys.line().values()
    w, expected = np.zeros(4), {}
    for step in range(1, 8):
        gradient = 2 * (x @ w - y) @ x / 64
        w = w - 0.1 * 0.5 * gradient / np.linalg.norm(gradient)
        expected[step] = [np.linalg.norm(gradient), 0.05, np.linalg.norm(w)]
    for record in runs.records(tmp_path / "with"):
        logged = [record[f"norms/{kind}/w"] for kind in ("grad", "update", "param")]
        assert logged == pytest.approx(expected[record["step"]], rel=1e-4)


def test_a_selector_picks_the_norms_and_the_report_has_a_row_of_a_heat_map_for_each(tmp_path):
    def train(name, norms):
        config = runs.config(
            steps=10, log=runs.log(2, norms=norms, report=True), optimizer={"freeze": {"glob": "norm/*"}}
        )
        elf.train(config, tmp_path / name, task=toys.linen_task(), train_data=toys.blobs())

    train("a", {"glob": "*/kernel"})
    names = [name for name in runs.records(tmp_path / "a")[-1] if name.startswith("norms/grad/")]
    assert names == ["norms/grad/head/kernel", "norms/grad/hidden/kernel"]
    page = (tmp_path / "a/report.html").read_text()
    maps = [Image.open(io.BytesIO(base64.b64decode(text))) for text in re.findall(r'base64,([^"]+)"', page)]
    assert [picture.size for picture in maps] == [(5, 2)] * 3
    assert page.count("<div>head/kernel</div><div>hidden/kernel</div>") == 3
    with pytest.raises(elf.ConfigError, match=r"log.norms: .* matches no trainable parameter"):
        train("b", {"glob": "norm/*"})
