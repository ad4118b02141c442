import json
import shlex
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import elf
from tests import runs, toys
from tests.data.sources import write
from tests.toys import line_of

pytestmark = pytest.mark.filterwarnings("ignore:step .* was skipped")
EVERY_STEP = {"every": 1, "tensorboard": False, "report": False}


def logged(workdir):
    return {record["step"]: record for record in runs.records(workdir)}


def test_a_replayed_step_has_the_logged_loss_and_norms_from_the_seed_or_a_checkpoint(tmp_path):
    given = {"task": toys.linen_task(), "train_data": toys.blobs()}
    config = runs.config(steps=8, log=EVERY_STEP | {"norms": True}, checkpoint={"every": 5}, accumulation={"steps": 2})
    elf.train(config, tmp_path, **given)
    before = runs.files(tmp_path)
    for step in (1, 8):
        found, record = elf.replay(tmp_path, step, **given), logged(tmp_path)[step]
        assert found["loss"] == record["train/loss"] and found["not_finite"] is None
        losses = [row["loss"] for row in found["rows"]]
        assert losses == sorted(losses, reverse=True) and np.mean(losses) == pytest.approx(found["loss"], rel=1e-5)
        assert sorted(row["index"] for row in found["rows"]) == sorted(
            runs.order(range(8 * step - 8, 8 * step), 100, 0)
        )
        for name, norms in found["parameters"].items():
            assert [norms["grad_norm"], norms["update_norm"]] == [
                record[f"norms/{k}/{name}"] for k in ("grad", "update")
            ]
            assert step == 1 or norms["norm"] == pytest.approx(logged(tmp_path)[step - 1][f"norms/param/{name}"])
    assert runs.files(tmp_path) == before


def rows(name, count, seed, poisoned_line=None):
    data = toys.line(count, seed)
    if poisoned_line:
        data["y"][poisoned_line - 1] = 1e3
    write(name, [{"x": x.tolist(), "y": float(y)} for x, y in zip(*data.values(), strict=True)])
    return str(name)


@pytest.mark.slow
def test_each_step_is_replayed_under_the_config_that_trained_it(tmp_path):
    a, b = rows(tmp_path / "a.jsonl", 40, 0), rows(tmp_path / "b.jsonl", 24, 1, poisoned_line=7)
    mixture = [{"name": "a", "source": a}, {"name": "b", "source": b}]
    first = runs.config(steps=20, task={"name": "tests.toys:Fit"}, data={"train": a}, log=EVERY_STEP)
    first |= {"checkpoint": {"every": None, "keep": 1}, "optimizer": {"learning_rate": 0.1}}
    second = first | {"data": {"train": mixture}, "optimizer": {"learning_rate": 0.3, "b1": 0.5}, "mesh": {"data": 4}}
    third = second | {"data": {"train": [mixture[0], mixture[1] | {"weight": 3}]}, "accumulation": {"steps": 2}}
    runs.train(first, tmp_path / "run", 3)
    shutil.copytree(tmp_path / "run/checkpoints", tmp_path / "kept")
    runs.train(first | {"optimizer": {"learning_rate": 9}}, tmp_path / "run", 6)  # A kill takes these steps back.
    shutil.rmtree(tmp_path / "run/checkpoints")
    shutil.move(tmp_path / "kept", tmp_path / "run/checkpoints")
    runs.train(second, tmp_path / "run", 5)
    runs.train(third, tmp_path / "run", 12)

    step = max(range(6, 13), key=lambda step: logged(tmp_path / "run")[step]["train/loss"])
    found = elf.replay(tmp_path / "run", step)
    assert found["loss"] == logged(tmp_path / "run")[step]["train/loss"]
    assert found["rows"][0].items() >= {"source": "b", "index": 6, "where": f"{b}:7"}.items()

    lines = map(json.loads, (tmp_path / "run/history.jsonl").read_text().splitlines())
    as_in_0_1 = [{key: value for key, value in line.items() if key != "config"} for line in lines]
    write(tmp_path / "run/history.jsonl", as_in_0_1)
    assert elf.replay(tmp_path / "run", step) == found


@pytest.mark.slow
def test_the_printed_command_forks_the_run_without_the_step_and_the_fork_can_be_replayed(tmp_path, capsys):
    source = rows(tmp_path / "a b.jsonl", 80, 0, poisoned_line=1 + runs.order([50], 80, 0)[0])
    config = runs.config(steps=10, task={"name": "tests.toys:Fit"}, data={"train": source}, checkpoint={"every": 4})
    elf.train(config, tmp_path / "my run")
    assert logged(tmp_path / "my run")[10]["train/loss_max_step"] == 7
    assert runs.command("replay", f"--workdir={tmp_path}/my run", "--step=7", f"--out={tmp_path}/step.json") == 0
    text = capsys.readouterr().out
    assert json.loads((tmp_path / "step.json").read_text())["rows"][0]["where"] in text
    assert runs.command(*shlex.split(text.splitlines()[-1])[1:]) == 0
    fork = tmp_path / "my run-without-7"
    assert logged(fork)[10]["train/loss_max"] < 100 and logged(fork)[10]["train/skipped"] == 1
    elf.train(config | {"guard": {"skip_steps": [[7, 7]]}}, tmp_path / "whole")
    assert runs.bits(elf.load(fork)) == runs.bits(elf.load(tmp_path / "whole"))

    shutil.rmtree(fork / "checkpoints/4")
    assert elf.replay(fork, 7)["skipped"] == "guard.skip_steps passes over its data"
    for step, message in {
        4: "forked at step 4. Replay 4 in .*my run",
        11: "beyond the run's 10",
        0: "not valid",
    }.items():
        with pytest.raises(elf.ConfigError, match=f"step: .*{message}"):
            elf.replay(fork, step)


@pytest.mark.slow
def test_a_live_run_with_phases_and_a_spike_is_replayed_beside_it(tmp_path):
    data = toys.line(400)
    data["x"][runs.order([8 * 29], 400, 0)[0]] = np.nan
    given = {"task": toys.Game(), "train_data": data}
    phases = [toys.PHASES[0], toys.PHASES[1] | {"every": 2}]
    config = runs.config(steps=40, phases=phases, guard={"spike": 1}, log=EVERY_STEP, checkpoint={"every": 15})
    with elf.iterate(config, tmp_path, **given) as run:
        next(record for record in run if record.step == 35)
        spike = next(step for step, reason in runs.skipped(tmp_path).items() if "spike" in reason and step > 16)
        assert elf.replay(tmp_path, spike, **given)["skipped"] == runs.skipped(tmp_path)[spike]
        found = elf.replay(tmp_path, 30, **given)
        assert next(run).step == 36
    assert np.isnan(found["rows"][0]["loss"]) and found["rows"][0]["index"] == runs.order([8 * 29], 400, 0)[0]
    assert found["not_finite"].items() >= {"operation": "input", "file": toys.__file__}.items()


@pytest.mark.slow
def test_a_run_is_replayed_on_other_devices(tmp_path):
    keys = {"task": {"name": "tests.toys:linen_task"}, "data": {"train": "python:tests.toys:blobs"}}
    elf.train(
        runs.config(steps=6, mesh={"data": 2, "fsdp": 2}, log=EVERY_STEP, checkpoint={"every": 3}, **keys), tmp_path
    )
    command = ["-m", "elf", "replay", f"--workdir={tmp_path}", "--step=6", f"--out={tmp_path}/step.json"]
    code, output = runs.finish(runs.start(*command, env={"JAX_NUM_CPU_DEVICES": "3"}))
    assert code == 0 and "warning" not in output, output
    assert json.loads((tmp_path / "step.json").read_text())["loss"] == pytest.approx(logged(tmp_path)[6]["train/loss"])


def test_another_task_or_other_data_than_the_run_had_gets_a_warning(tmp_path):
    class Doubled(toys.Fit):
        def loss(self, variables, batch, context):
            return elf.Output(2 * super().loss(variables, batch, context).loss)

    elf.train(runs.config(checkpoint={"every": 2}, log=EVERY_STEP), tmp_path, task=toys.Fit(), train_data=toys.line())
    for step, task, data, what in [
        (1, Doubled(), toys.line(), "the run logged a loss of"),
        (4, Doubled(), toys.line(), "the loss is not the one"),
        (4, toys.Fit(), toys.line(seed=1), "the training examples are not those"),
    ]:
        with pytest.warns(elf.ElfWarning) as caught:
            elf.replay(tmp_path, step, task=task, train_data=data)
        messages = [str(warning.message) for warning in caught if warning.category is elf.ElfWarning]
        assert what in messages[0] and "the run logged a loss of" in messages[-1]


@pytest.mark.parametrize(("keep", "steps"), [(1, [3, 11]), (None, [11])], ids=["seed", "checkpoint"])
def test_the_printed_commands_make_the_same_run_although_its_config_has_changed(tmp_path, capsys, keep, steps):
    sources = [{"name": f"s{weight}", "source": "python:tests.toys:line", "weight": weight} for weight in (1, 2)]
    keys = {"task": {"name": "tests.toys:Fit"}, "data": {"train": sources}, "log": EVERY_STEP}
    rate = {"schedule": "cosine", "base": 0.1}
    elf.train(runs.config(steps=7, optimizer={"learning_rate": rate}, **keys), tmp_path / "run")
    later = runs.config(steps=12, optimizer={"learning_rate": 0.01}, checkpoint={"every": None, "keep": keep}, **keys)
    elf.train(later, tmp_path / "run")
    for step in steps:
        capsys.readouterr()
        assert runs.command("replay", f"--workdir={tmp_path}/run", f"--step={step}") == 0
        for line in capsys.readouterr().out.splitlines():
            if line.startswith("elf train"):
                assert runs.command(*shlex.split(line)[1:]) == 0
        fork = tmp_path / f"run-without-{step}"
        assert logged(fork)[step - 1]["train/loss"] == logged(tmp_path / "run")[step - 1]["train/loss"]
        assert logged(fork)[step]["train/skipped"] == 1


def test_a_damaged_checkpoint_is_skipped(tmp_path):
    given = {"task": toys.Fit(), "train_data": toys.line()}
    elf.train(runs.config(steps=6, checkpoint={"every": 2}, log=EVERY_STEP), tmp_path, **given)
    shutil.rmtree(tmp_path / "checkpoints/4/arrays")
    with pytest.warns(elf.ElfWarning, match="4 is damaged, so the replay does without it"):
        assert elf.replay(tmp_path, 6, **given)["loss"] == logged(tmp_path)[6]["train/loss"]


@pytest.mark.parametrize("packing", ["documents", "stream"])
@pytest.mark.slow
def test_the_worst_row_of_a_language_model_is_traced_to_its_document(tmp_path, capsys, packing):
    documents = [{"text": "abcabc" + "abc" * (number % 3)} for number in range(300)]
    documents[122] = {"text": "z\x1bq#zzq\x1b#qz"}
    write(tmp_path / "texts.jsonl", documents)
    task = {"name": "lm", "layers": 1, "heads": 1, "width": 16, "context": 48, "packing": packing}
    config = runs.config(steps=100, batch_size=4, task=task, data={"train": f"{tmp_path}/texts.jsonl"}, sample=None)
    elf.train(config | {"optimizer": {"learning_rate": 0.02}, "log": {"every": 50}}, tmp_path / "run")
    step = logged(tmp_path / "run")[100]["train/loss_max_step"]
    assert runs.command("replay", f"--workdir={tmp_path}/run", f"--step={step}") == 0
    where, text = capsys.readouterr().out.partition("The worst of")[2].splitlines()[1:3]
    assert where.endswith("texts.jsonl:123") and r"zzq\x1b" in text


def overflow(x, w):
    large = jnp.exp(100 * x * w)  # overflow
    return large / large


def masked_first(x, w):
    harmless = jnp.where(x > 5, jnp.log(-x), 0)
    weights = jax.nn.softmax(jnp.where(jnp.arange(2) > 0, x * w, -jnp.inf))
    return harmless + weights + jnp.log(x - 2 * w)  # masked_first


def beside_a_harmless_one(x, w):
    partly = jnp.log(x * jnp.array([-1, 1]))
    both = jnp.sqrt(partly - 1)  # beside_a_harmless_one
    return w * both[:, 1:]


def beside_a_mask(x, w):
    mask = jnp.log(jnp.array([0.0, 1.0]))
    return jax.nn.logsumexp(mask + jnp.arccos(2 * x * w), -1)  # beside_a_mask


def norm_of_zero(x, w):
    jnp.linalg.norm(x * w, axis=-1)
    return jnp.linalg.norm(x * w - 1, axis=-1)  # norm_of_zero


def hidden_from_the_loss(x, w):
    return jnp.where(x > 5, jnp.log(x * w - 1), 0)  # hidden_from_the_loss


def planted(x, w):
    return x * w * jnp.where(x > 0, jnp.nan, 1)  # planted


def in_a_loop(x, w):
    @jax.checkpoint
    def body(carry, scale):
        carry = jax.lax.cond(scale > 0, lambda: carry * w, lambda: carry)
        return jax.jit(jnp.log)(carry * scale), None  # in_a_loop

    return jax.lax.scan(body, x, jnp.array([9.0, 0.1, 1.0, 1.0]))[0]


def in_a_while(x, w):
    def body(carry):
        return carry[0] + 1, carry[1] ** 9  # in_a_while

    return w * jax.lax.while_loop(lambda carry: carry[0] < 4, body, (0, 2 * x))[1]


class Computing(toys.Linear):
    def __init__(self, function):
        super().__init__(start=1.0)
        self.function = function

    def loss(self, variables, batch, context):
        return elf.Output(self.function(batch["x"], variables["params"]["w"]))


@pytest.mark.parametrize(
    ("function", "operation", "backward", "keys"),
    [
        (overflow, "exp", False, {"accumulation": {"steps": 2}, "mesh": {"data": 4}}),
        (masked_first, "log", False, {}),
        (beside_a_harmless_one, "sqrt", False, {}),
        (beside_a_mask, "acos", False, {}),
        (norm_of_zero, "div", True, {}),
        (hidden_from_the_loss, "div", True, {"precision": "bfloat16"}),
        (planted, "select_n", False, {}),
        (in_a_loop, "log", False, {}),
        (in_a_while, "integer_pow", False, {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_first_value_that_is_not_finite_and_counts_is_traced_to_its_line(
    tmp_path, function, operation, backward, keys
):
    given = {"task": Computing(function), "train_data": {"x": np.ones((8, 2), np.float32)}}
    # The first step is replayed from the seed, so the config is all that the run needs.
    (tmp_path / "config.yaml").write_text(runs.dump_yaml(runs.checked(runs.config(steps=1, ema=None, **keys)).plain()))
    line = line_of(__file__, function.__name__)
    found = elf.replay(tmp_path, 1, **given)["not_finite"]
    assert found == {"operation": operation, "file": __file__, "line": line, "backward": backward}
