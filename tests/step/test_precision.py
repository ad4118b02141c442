"""A number keeps its value on the device, or the run is refused."""

import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import elf
from elf.diagnostics.overview import describe_float32_matmuls
from tests import runs, toys

BFLOAT16 = runs.config(precision="bfloat16")
ONES = {"x": np.ones((8, 1), "f")}
WIDE = np.ones((8, 16), "f")


def first_warning(config, workdir, task, data=ONES):
    """Returns the text of a run's first warning, and ends the run there to save the time."""
    with warnings.catch_warnings(action="error", category=elf.ElfWarning), pytest.raises(elf.ElfWarning) as caught:
        elf.train(config, workdir, task=task, train_data=data)
    return str(caught.value)


def refusal(config, workdir, task, data=ONES):
    with pytest.raises(elf.ConfigError) as caught:
        elf.train(config, workdir, task=task, train_data=data)
    return str(caught.value)


def dense_task(**options):
    return elf.FlaxTask(nn.Dense(2), lambda outputs, batch: outputs**2, **options)


def late_timesteps(batch, context):
    return batch | {"time": 900 + 99 * jax.random.uniform(context.key, (len(batch["x"]), 1, 1, 16))}


@pytest.mark.parametrize(
    ("data", "preprocess"),
    [
        ({"time": np.linspace(900, 999, 8, dtype="f")[:, None] * WIDE}, None),
        ({"time": np.linspace(1, 1.01, 8, dtype="f")[:, None] * WIDE}, None),
        (ONES, late_timesteps),
    ],
    ids=["large", "close together", "made on the device"],
)
def test_an_input_that_bfloat16_blurs_is_refused(tmp_path, data, preprocess):
    message = refusal(BFLOAT16, tmp_path, dense_task(inputs="time", preprocess=preprocess), data)
    assert "rounds the model's input 'time'" in message and "call=" in message


class Conditioned(nn.Module):
    @nn.compact
    def __call__(self, image, time):
        assert self.is_initializing() or image.dtype == jnp.bfloat16
        return jnp.sin(1000 * time) + 0 * nn.Dense(16)(image).mean()


@pytest.mark.parametrize("shape", [(8,), (8, 1, 2, 4)])
def test_a_few_numbers_for_each_row_reach_the_model_unrounded(tmp_path, shape):
    data = {"image": WIDE, "time": np.random.default_rng(0).uniform(size=shape).astype("f")}
    task = elf.FlaxTask(Conditioned(), lambda seen, batch: abs(seen - jnp.sin(1000 * batch["time"])), inputs=list(data))
    elf.train(BFLOAT16 | {"steps": 1}, tmp_path, task=task, train_data=data)
    assert runs.records(tmp_path)[-1]["train/loss"] < 1e-3


def test_an_input_that_preprocess_rounds_itself_is_not_refused(tmp_path):
    task = dense_task(inputs="x", preprocess=lambda batch, context: {"x": batch["x"].astype(context.dtype)})
    runs.job(BFLOAT16, tmp_path, task, {"x": 999 * WIDE})


class Noising(elf.Task):
    """It holds a FlaxTask, and draws that task's input in its own `loss`."""

    def __init__(self):
        self.inner = elf.FlaxTask(Timed(), lambda outputs, batch: outputs**2, inputs="given")
        self.inner.outer = self

    def init(self, key, batch):
        return self.inner.init(key, {"given": {"time": batch["x"] * WIDE}})

    def loss(self, variables, batch, context):
        return self.inner.loss(variables, {"given": late_timesteps(batch, context)}, context)


class Timed(nn.Module):
    @nn.compact
    def __call__(self, given):
        return nn.Dense(2)(given["time"])


def test_a_blurred_input_is_refused_also_if_another_task_makes_it(tmp_path):
    assert "rounds the model's input 'given/time'" in refusal(BFLOAT16, tmp_path, Noising())


@pytest.mark.parametrize(
    "call",
    [lambda model, batch, train: model(batch["bytes"] / 255), lambda model, batch, train: model(batch["x"])],
    ids=["divided bytes", "an input that is not cast"],
)
def test_a_bfloat16_run_that_computes_in_float32_says_so(tmp_path, call):
    message = first_warning(BFLOAT16, tmp_path, dense_task(call=call), ONES | {"bytes": np.ones((8, 1), "uint8")})
    assert "100% of the model's matmuls are computed in float32" in message


def test_bytes_that_are_cast_first_compute_in_bfloat16_without_a_warning(tmp_path):
    def scale(batch, context):
        return {"image": batch["image"] / 255}

    data = {"image": np.arange(256, dtype="uint8").reshape(8, 32)}
    elf.train(BFLOAT16, tmp_path, task=dense_task(inputs="image", preprocess=scale), train_data=data)
    assert np.isfinite(runs.records(tmp_path)[-1]["train/loss"])


class Holding(toys.Linear):
    def __init__(self, variables=None, constants=None, state=None):
        super().__init__()
        self.variables, self.given, self.state = variables or {}, constants or {}, state

    def init(self, key, batch):
        return super().init(key, batch) | self.variables

    def constants(self):
        return self.given

    def loss(self, variables, batch, context):
        return elf.Output(super().loss(variables, batch, context).loss, state=self.state)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Holding({"clock": {"start": np.float64(1.7e9 + 30)}}), "'clock/start' in float64"),
        (Holding({"table": {"ids": np.array([2**31])}}), "'table/ids' in int64"),
        (Holding(constants={"ids": np.array([[2**31]])}), "the constant 'ids' is cast to int32"),
        (Holding(constants={"times": np.array([1.7e9 + 30])}), "the constant 'times' is cast to float32"),
        (Holding({"seen": {"mean": 0}}, state={"seen": {"mean": 0.5}}), "'seen/mean' is updated with float32"),
    ],
)
def test_a_variable_or_a_constant_that_loses_its_value_is_refused(tmp_path, task, message):
    assert message in refusal(runs.config(), tmp_path, task)


def test_a_complex_loss_is_refused(tmp_path):
    assert "Output.loss is complex64" in refusal(runs.config(), tmp_path, toys.Linear(), {"x": 1j * ONES["x"]})


def test_float64_parameters_are_named(tmp_path):
    with jax.enable_x64():
        message = first_warning(runs.config(), tmp_path, Holding({"params": {"w": jnp.ones(1, jnp.float64)}}))
    assert "params/w in float64" in message


def test_weights_to_start_from_that_lose_their_value_are_refused(tmp_path):
    np.savez(tmp_path / "start.npz", w=np.array([1.7e9 + 30]))
    config = runs.config(init={"from": str(tmp_path / "start.npz")})
    assert "'params/w' is float64" in refusal(config, tmp_path / "run", toys.Linear())


def test_sums_of_integers_are_exact_whatever_their_size_and_sign(tmp_path):
    values = {"int32": 2**31 - 1, "uint32": 2**32 - 1, "int16": -(2**15), "uint8": 255, "bool": 1}
    values = {dtype: np.array(value, dtype) for dtype, value in values.items()} | {"negative": np.int32(-3)}
    width = 2**18  # Both halves of a sum of this many numbers would overflow int32.

    class Sums(toys.Linear):
        def loss(self, variables, batch, context):
            sums = {name: elf.metrics.Sum(jnp.full((len(batch["x"]), width), v)) for name, v in values.items()}
            return elf.Output(super().loss(variables, batch, context).loss, metrics=sums)

    config = runs.config(steps=1, ema=None, accumulation={"steps": 2, "mode": "fused"})
    elf.train(config, tmp_path, task=Sums(), train_data=ONES, eval_data={"x": np.ones((5, 1), "f")})
    (record,) = runs.records(tmp_path)
    for name, value in values.items():
        assert (record[f"train/{name}"], record[f"eval/raw/{name}"]) == (8 * width * int(value), 5 * width * int(value))


@pytest.mark.parametrize("start", [np.complex64(1 + 1j), np.complex128(1 + 1j), np.float64(1 + 2**-40)])
def test_a_train_state_averages_complex_and_float64_parameters_in_their_own_type(start):
    with jax.enable_x64():
        state = elf.TrainState.create(params={"w": jnp.asarray(start)}, tx=optax.sgd(1.0), ema_decay=0.5)
        average = state.apply_gradients(grads=state.params).ema_params["ema"]["w"]
    assert (average.dtype, average.item()) == (start.dtype, start / 2)


class SeesPrecision(toys.Linear):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def loss(self, variables, batch, context):
        self.seen.add(("train" if context.train else "eval", jax.default_matmul_precision.value))
        return super().loss(variables, batch, context)

    def evaluate(self, variables, batches, key):
        self.seen.add(("evaluate", jax.default_matmul_precision.value))
        return {}

    def sample(self, variables, key, *, num_samples, prompt=None):
        self.seen.add(("sample", jax.default_matmul_precision.value))
        return ["text"]


@pytest.mark.parametrize(("setting", "expected"), [("highest", "highest"), (None, "high")])
def test_matmul_precision_holds_for_all_of_a_tasks_code_and_only_there(tmp_path, setting, expected):
    task = SeesPrecision()
    with jax.default_matmul_precision("high"):
        config = runs.config(matmul_precision=setting, accumulation={"steps": 2})
        elf.train(config, tmp_path, task=task, train_data=ONES, eval_data=ONES)
        assert jax.default_matmul_precision.value == "high"
    assert task.seen == {(code, expected) for code in ("train", "eval", "evaluate", "sample")}


@pytest.mark.parametrize(
    ("platform", "kind", "capability", "setting", "expected"),
    [
        ("gpu", "NVIDIA H100", "9.0", None, "use TensorFloat-32"),
        ("gpu", "NVIDIA H100", "9.0", "highest", "use float32"),
        ("gpu", "Tesla V100", "7.0", None, "use float32"),
        ("tpu", "TPU v5e", None, "default", "use bfloat16"),
        ("tpu", "TPU v5e", None, "tensorfloat32", "use three passes"),
    ],
)
def test_an_accelerators_float32_matmuls_are_described(platform, kind, capability, setting, expected):
    device = types.SimpleNamespace(platform=platform, device_kind=kind, compute_capability=capability)
    assert expected in describe_float32_matmuls(device, setting)
