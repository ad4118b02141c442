import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import elf
from tests import runs, toys
from tests.toys import PHASES, Game

LOG = runs.log(1)
ROWS = toys.line(16)  # Every step has all of them, so their order does not matter.


def config(critic=None, generator=None, **keys):
    phases = [PHASES[0] | (critic or {}), PHASES[1] | (generator or {})]
    return runs.config(**{"steps": 6, "batch_size": 16, "phases": phases, "log": LOG} | keys)


def train(workdir, settings, task=None, stop=None, data=ROWS, eval_data=None):
    return runs.train(settings, workdir, stop, task or Game(), data, eval_data)


def alternate_by_hand(every, generator_optimizer):
    params = Game().init(None, ROWS)["params"]
    average = params
    optimizers = {
        "critic": lambda step: optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1 * (1 - step / 6), b1=0.5)),
        "generator": generator_optimizer,
    }
    states = {name: make(0).init(params[name]) for name, make in optimizers.items()}
    losses = []
    for step in range(6):
        losses.append({})
        for name in ["critic", "generator"] if (step + 1) % every == 0 else ["critic"]:

            def mean_loss(own, params=params, name=name):
                return Game.losses(params | {name: own}, ROWS, name).mean()

            losses[-1][name], grads = jax.value_and_grad(mean_loss)(params[name])
            updates, states[name] = optimizers[name](step).update(grads, states[name], params[name])
            params = params | {name: optax.apply_updates(params[name], updates)}
        average = optax.incremental_update(params, average, 0.5)
    return params, average, losses


@pytest.mark.parametrize(
    ("every", "keys"),
    [
        (2, {"accumulation": {"steps": 2, "mode": "fused"}, "mesh": {"data": 4}}),
        (3, {"accumulation": {"steps": 4, "mode": "whole"}, "mesh": {"data": 2, "fsdp": 2}}),
    ],
)
def test_two_phases_equal_an_alternating_loop(tmp_path, every, keys):
    optimizer = {"name": "adam", "b1": 0.5, "learning_rate": {"schedule": "linear", "base": 0.1}}
    generator = {"every": every, "optimizer": {"learning_rate": {"base": 0.3}, "clip": {"value": 0.1}}}
    settings = config(generator=generator, optimizer=optimizer, ema={"decay": 0.5, "warmup": False}, **keys)
    state = train(tmp_path, settings)
    params, average, losses = alternate_by_hand(
        every, lambda step: optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.3 * (1 - step / 6), b1=0.5))
    )
    for ours, theirs in ((state.params, params), (state.ema_params["ema"], average)):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)
    for record, expected in zip(runs.records(tmp_path), losses, strict=True):
        logged = {name: record[key] for name in ("critic", "generator") if (key := f"train/{name}/loss") in record}
        assert logged == pytest.approx(jax.tree.map(float, expected), abs=1e-5)
        assert record["train/loss"] == record["train/critic/loss"]
        assert record["train/generator/learning_rate"] == pytest.approx(3 * record["train/learning_rate"], rel=1e-5)


def test_another_optimizer_keeps_only_the_clip_and_the_rate(tmp_path):
    optimizer = {"name": "adam", "b1": 0.5, "learning_rate": {"schedule": "linear", "base": 0.1}}
    optimizer["weight_decay"] = [{"glob": "generator/*", "value": 0.5}, {"value": 0}]
    state = train(tmp_path, config(generator={"optimizer": {"name": "sgd"}}, optimizer=optimizer))
    params, _, _ = alternate_by_hand(
        1, lambda step: optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1 * (1 - step / 6)))
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), state.params, params)


def test_multisteps_clips_each_micro_gradient_of_each_phase(tmp_path):
    class TwoLines(elf.Task):
        def init(self, key, batch):
            return {"params": {"critic": {"w": jnp.zeros(1)}, "generator": {"w": jnp.zeros(1)}}}

        def loss(self, variables, batch, context):
            return elf.Output(batch["x"] @ variables["params"][context.phase]["w"])

    settings = config(generator={"optimizer": {"clip": {"value": 2}}}, optimizer={"name": "sgd", "learning_rate": 1})
    settings |= {"steps": 1, "batch_size": 2, "accumulation": {"steps": 2, "mode": "multisteps"}}
    params = train(tmp_path, settings, TwoLines(), data={"x": np.float32([[10], [-0.5]])}).params
    assert (params["critic"]["w"][0], params["generator"]["w"][0]) == pytest.approx((-0.25, -0.75))


class Convolving(Game):
    """On a CPU, a step with a convolution in a branch is rewritten."""

    def loss(self, variables, batch, context):
        x = jax.lax.conv(batch["x"][:, None], jnp.ones((1, 1, 1)), (1,), "SAME")[:, 0]
        return super().loss(variables, batch | {"x": x}, context)


def poisoned(task_class, phase, steps):
    class Poisoned(task_class):
        def loss(self, variables, batch, context):
            output = super().loss(variables, batch, context)
            is_bad = jnp.isin(context.step + 1, jnp.array(steps)) & (context.phase == phase)
            return elf.Output(output.loss * jnp.where(is_bad, jnp.nan, 1), state=output.state)

    return Poisoned()


@pytest.mark.parametrize(("task_class", "phase"), [(Game, "critic"), (Convolving, "generator")])
def test_a_phase_that_is_not_finite_skips_the_whole_step_and_an_idle_one_does_not(tmp_path, task_class, phase):
    task = poisoned(task_class, phase, [4] if phase == "critic" else [3, 4])
    with (
        pytest.warns(elf.ElfWarning, match="step 4 was skipped"),
        elf.iterate(config(generator={"every": 2}), tmp_path, task=task, train_data=ROWS) as run,
    ):
        states = {record.step: jax.device_get(record.state.replace(step=None, dropout_rng=None)) for record in run}
    assert runs.bits(states[4]) == runs.bits(states[3]) != runs.bits(states[2])
    assert runs.records(tmp_path)[-1]["train/skipped"] == 1
    for part in (lambda state: state.params["generator"], lambda state: state.opt_state.groups["generator/b"]):
        assert runs.bits(part(states[2])) == runs.bits(part(states[5])) != runs.bits(part(states[6]))


def test_each_phase_has_its_own_keys_and_sees_the_state_of_the_one_before(tmp_path):
    class Drawing(Game):
        def loss(self, variables, batch, context):
            draws = {"key": jax.random.uniform(context.key), "row": jax.vmap(jax.random.uniform)(context.row_keys)}
            output = super().loss(variables, batch, context)
            return elf.Output(output.loss, metrics=draws | {"calls": variables["counts"]["calls"]}, state=output.state)

        def summarize(self, means):
            return {"twice": 2 * means["loss"]}

    train(tmp_path, config(steps=2), Drawing(), eval_data=ROWS)
    first, last = runs.records(tmp_path)
    assert [r[f"train/{phase}/calls"] for r in (first, last) for phase in ("critic", "generator")] == [0, 1, 2, 3]
    for prefix in ("train", "eval/raw", "eval/ema"):
        assert last[f"{prefix}/loss"] == last[f"{prefix}/critic/loss"] != last[f"{prefix}/generator/loss"]
        assert last[f"{prefix}/generator/twice"] == 2 * last[f"{prefix}/generator/loss"]
        assert all(last[f"{prefix}/critic/{draw}"] != last[f"{prefix}/generator/{draw}"] for draw in ("key", "row"))


def test_a_run_with_muon_lora_freezing_and_a_rare_first_phase_resumes_to_the_same_bits(tmp_path):
    settings = config(
        critic={"every": 3, "optimizer": {"name": "muon"}},
        optimizer={"freeze": {"glob": "critic/b"}, "learning_rate": 0.1},
        lora={"rank": 2, "params": {"glob": "generator/w"}, "train": {"regex": "critic/.|generator/b"}},
        log=runs.log(2),
    )
    whole = train(tmp_path / "whole", settings)
    train(tmp_path / "stopped", settings, stop=3)
    assert runs.bits(train(tmp_path / "stopped", settings)) == runs.bits(whole)
    assert runs.records(tmp_path / "stopped") == runs.records(tmp_path / "whole")
    assert ["train/loss" in record for record in runs.records(tmp_path / "whole")] == [False, True, True]
    start, end = (runs.flatten(p) for p in (Game().init(None, ROWS)["params"], elf.load(tmp_path / "whole")["params"]))
    assert [name for name in start if np.array_equal(start[name], end[name])] == ["critic/b"]


def test_a_resume_notices_a_change_in_a_later_phases_loss(tmp_path):
    class Doubled(Game):
        def loss(self, variables, batch, context):
            output = super().loss(variables, batch, context)
            return elf.Output(2 * output.loss if context.phase == "generator" else output.loss, state=output.state)

    train(tmp_path, config(generator={"every": 5}), stop=2)
    with pytest.raises(elf.ConfigError, match=r"the loss is not the one .* the loss goes from"):
        train(tmp_path, config(generator={"every": 5}), Doubled())


class LinenPair(linen.Module):
    def setup(self):
        self.critic, self.generator = linen.Dense(1), linen.Dense(1)


class NnxPair(nnx.Module):
    def __init__(self):
        self.critic, self.generator = (nnx.Linear(4, 1, rngs=nnx.Rngs(seed)) for seed in (0, 1))


@pytest.mark.parametrize("make_model", [LinenPair, NnxPair])
def test_a_flax_tasks_loss_and_call_get_the_phase_and_every_phases_layers_are_made(tmp_path, make_model):
    def call(model, batch, train, phase):
        return getattr(model, phase)(batch["x"])[:, 0]

    def loss(outputs, batch, phase):
        return (outputs - {"critic": 1, "generator": -1}[phase] * batch["y"]) ** 2

    settings = config(
        steps=100, optimizer={"name": "sgd", "learning_rate": 0.2}, log={"tensorboard": False, "report": False}
    )
    params = train(tmp_path, settings, elf.FlaxTask(make_model(), loss, call=call)).params
    np.testing.assert_allclose(params["critic"]["kernel"][:, 0], [1, -2, 3, 0.5], atol=0.01)
    np.testing.assert_allclose(params["generator"]["kernel"][:, 0], [-1, 2, -3, -0.5], atol=0.01)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"generator": {"params": {"glob": "*/w"}}}, r"phases.1.params: .* also matches critic/w, .* phase 'critic'"),
        ({"generator": {"params": {"glob": "generator/w"}}}, r"phases: no phase trains generator/b"),
        ({"optimizer": {"freeze": {"glob": "critic/*"}}}, r"phases.0.params: .* matches no trainable"),
        ({"generator": {"name": "critic"}}, r"phases.1.name: two phases are named 'critic'"),
        ({"generator": {"name": "a/b"}}, r"phases.1.name: 'a/b' cannot be part of a metric's name"),
        ({"generator": {"every": 0}}, r"phases.1.every: 0 is not valid"),
        ({"critic": {"optimizer": {"b3": 0.5}}}, r"phases.0.optimizer.b3: unknown option of adamw"),
        ({"critic": {"optimizer": {"freeze": {"glob": "*/b"}}}}, r"phases.0.optimizer.freeze: .* whole run"),
        (
            {"optimizer": {"weight_decay": [{"glob": "x", "value": 1}]}},
            r"^optimizer.weight_decay.0.glob: .* matches no",
        ),
    ],
)
def test_a_mistake_in_the_phases_is_refused_under_the_key_that_has_it(tmp_path, keys, message):
    with pytest.raises(elf.ConfigError, match=message):
        train(tmp_path, config(**keys))


def test_a_phase_that_would_never_run_gets_a_warning(tmp_path):
    with pytest.warns(elf.ElfWarning, match="phases.1.every is 7 and the run has 6 steps, so generator never runs"):
        runs.job(config(generator={"every": 7}), tmp_path, Game(), ROWS)


def test_plan_and_eval_know_the_phases(tmp_path, capsys):
    def plan(every):
        named = {
            "task": {"name": "tests.toys:Game"},
            "data": dict.fromkeys(("train", "eval"), "python:tests.toys:line"),
        }
        (tmp_path / "game.yaml").write_text(runs.dump_yaml(config(generator={"every": every}, **named)))
        assert runs.command("plan", f"--config={tmp_path}/game.yaml", f"--out={tmp_path}/plan.json") == 0
        return json.loads((tmp_path / "plan.json").read_text())["flops"]

    always, half, quarter = plan(1), plan(2), plan(4)
    assert always - half == 2 * (half - quarter) > 0
    assert runs.command("eval", f"--config={tmp_path}/game.yaml") == 0
    text = capsys.readouterr().out
    assert "Phase generator trains group 1 in one step out of 4." in text
    assert "generator/learning_rate" in text and "generator/loss" in text


@pytest.mark.parametrize(("rare", "metric"), [(1, "train/generator/loss"), (0, "train/loss")])
def test_the_best_checkpoint_may_follow_a_phase_that_some_records_lack(tmp_path, rare, metric):
    phases = [phase | {"every": 3 if number == rare else 1} for number, phase in enumerate(toys.PHASES)]
    checkpoint = {"every": 1, "best": {"metric": metric, "mode": "min"}}
    config = runs.config(steps=6, phases=phases, log=runs.log(1), checkpoint=checkpoint)
    elf.train(config, tmp_path, task=toys.Game(), train_data=toys.line())
    _, step = min((record[metric], record["step"]) for record in runs.records(tmp_path) if metric in record)
    assert runs.bits(elf.load(tmp_path, step="best")) == runs.bits(elf.load(tmp_path, step=step, weights="raw"))
