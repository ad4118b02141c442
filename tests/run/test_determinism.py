"""What a GPU is asked for, and what the run says of it. CPU devices stand in, with the choices that a GPU gets."""

import json
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import elf
from elf.step import compiler
from elf.trainer import build
from tests import accelerators, runs, toys

TO_ROUNDING = "A resume of this run is the same only to rounding"
TEXT = [{"text": "words " * 2000}] * 8


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """The options and the text of each train step that is compiled."""
    accelerators.choose_as_on("gpu", monkeypatch)
    options, compile_here, found = compiler.options, jax.stages.Lowered.compile, []

    def note(lowered, chosen=None):
        if "@jit_span" in (text := lowered.as_text()):
            found.append(types.SimpleNamespace(options=chosen, text=text))
        return compile_here(lowered, chosen)

    monkeypatch.setattr(compiler, "options", lambda _, **wishes: options("gpu", **wishes))
    monkeypatch.setattr(jax.stages.Lowered, "compile", note)
    return found


class Graph(elf.Task):
    """Nearly all of its work is a scatter, as in a graph network."""

    def init(self, key, batch):
        return {"params": {"w": jnp.ones((16, 64))}}

    def loss(self, variables, batch, context):
        return elf.Output(jnp.square(variables["params"]["w"][batch["edges"]]).mean((1, 2)))


GRAPH = {"task": Graph(), "train_data": {"edges": np.random.default_rng(0).integers(16, size=(8, 4096))}}
BLOBS = {"task": toys.Linear(start=1.0), "train_data": toys.blobs()}


def is_deterministic(step):
    return step.options["xla_gpu_deterministic_ops"]


@pytest.mark.parametrize(
    ("given", "setting", "reason"),
    [
        (BLOBS, "auto", None),
        (BLOBS, False, "`deterministic` is false"),
        (GRAPH, "auto", r"would slow a step by about \d+%"),
        (GRAPH, True, None),
    ],
)
def test_a_run_is_deterministic_or_says_at_each_start_why_not(tmp_path, capsys, compiled, given, setting, reason):
    config = runs.config() if setting == "auto" else runs.config(deterministic=setting)
    for stop in (2, 4) if setting is False else (2,):
        runs.train(config, tmp_path, stop, **given)
        said = capsys.readouterr().out
        assert re.search(f"{TO_ROUNDING}.*{reason}", said) if reason else TO_ROUNDING not in said
        assert (
            is_deterministic(compiled[-1])
            == runs.manifest(tmp_path / f"checkpoints/{stop}")["facts"]["is_deterministic"]
        )
        assert is_deterministic(compiled[-1]) == (not reason)


@pytest.mark.parametrize(
    ("setting", "needs", "expected"),
    [("auto", [99, 90], False), ("auto", [99, 99], True), (True, [99], True)],
)
def test_determinism_is_given_up_if_only_that_makes_the_step_fit(
    tmp_path, monkeypatch, capsys, setting, needs, expected
):
    monkeypatch.setattr(build, "_device_bytes", lambda mesh: 100)
    sizes = iter(needs)
    monkeypatch.setattr(compiler, "memory_bytes", lambda program: next(sizes))
    elf.train(runs.config(deterministic=setting), tmp_path, **BLOBS)
    assert ("do not fit in the GPU's memory" not in capsys.readouterr().out) == expected
    assert runs.manifest(tmp_path / "checkpoints/4")["facts"]["is_deterministic"] == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--xla_gpu_deterministic_ops", True),
        ("--xla_gpu_exclude_nondeterministic_ops=true", True),
        ("--xla_gpu_deterministic_ops=false", False),
    ],
)
def test_the_users_own_flags_win(tmp_path, monkeypatch, capsys, compiled, flags, expected):
    jax.devices()  # XLA has read the variable by now, so only elf sees the change.
    monkeypatch.setenv("XLA_FLAGS", f"--xla_gpu_enable_triton_gemm=true {flags}")
    elf.train(runs.config(), tmp_path, **(GRAPH if expected else BLOBS))
    assert (TO_ROUNDING not in capsys.readouterr().out) == expected
    assert not compiled[-1].options.keys() & {"xla_gpu_enable_triton_gemm", flags[2:].partition("=")[0]}
    assert compiled[-1].options["xla_gpu_enable_latency_hiding_scheduler"]


def test_determinism_is_given_up_if_the_compiler_has_no_kernel_for_it_unless_it_was_asked_for(
    tmp_path, monkeypatch, capsys
):
    compile_here = jax.stages.Lowered.compile

    def refuse(lowered, options=None):
        if "@jit_span" in lowered.as_text() and options["xla_gpu_deterministic_ops"]:
            raise jax.errors.JaxRuntimeError("NOT_FOUND: no supported engine")
        return compile_here(lowered, options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    assert elf.train(runs.config(), tmp_path / "auto", **BLOBS).step == 4
    assert re.search(f"{TO_ROUNDING}.*no supported engine", capsys.readouterr().out)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no supported engine"):
        elf.train(runs.config(deterministic=True), tmp_path / "asked", **BLOBS)


def test_a_flag_that_contradicts_the_config_is_refused(tmp_path, monkeypatch):
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=false")
    with pytest.raises(elf.ConfigError, match="deterministic: it is true, but XLA_FLAGS"):
        elf.train(runs.config(deterministic=True), tmp_path, **BLOBS)


def lowered_with_cudnn(config, workdir, monkeypatch, **given):
    """The text that a GPU's compiler would get."""
    accelerators.trace_real_cudnn(monkeypatch)
    runs.lower_for("cuda", monkeypatch)
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda lowered, _: lowered.as_text())
    text = runs.job(config, workdir, **given).program.compile()
    return text.replace("\\22", '"')


@pytest.mark.parametrize(("setting", "sizes"), [("auto", {"data": 2, "tensor": 2}), (False, {})])
def test_every_layers_call_of_cudnn_is_told_whether_to_be_deterministic(tmp_path, monkeypatch, setting, sizes):
    task = {"name": "lm", "tokenizer": "bytes", "layers": 2, "heads": 2, "width": 32, "context": 64}
    config = runs.config(task=task, precision="bfloat16", deterministic=setting, mesh=sizes)
    calls = re.findall(r"fmha\w*Backward.*", lowered_with_cudnn(config, tmp_path, monkeypatch, train_data=TEXT))
    assert calls and all(f'"force_deterministic": {json.dumps(bool(setting))}' in call for call in calls)


class OwnAttention(elf.Task):
    def init(self, key, batch):
        return {"params": {"w": jnp.ones((1, 16, 2, 8))}}

    def loss(self, variables, batch, context):
        x = jnp.tile(variables["params"]["w"], (len(batch["x"]), 1, 1, 1))
        for _ in range(2):
            x = jax.nn.dot_product_attention(x, x, x, implementation="cudnn")
        return elf.Output(x.astype(jnp.float32).sum((1, 2, 3)))


def test_calls_of_cudnn_that_xla_splits_itself_are_never_compiled_to_crash(tmp_path, monkeypatch):
    given = {"task": OwnAttention(), "train_data": toys.blobs()}
    config = runs.config(precision="bfloat16")
    assert '"force_deterministic": true' in lowered_with_cudnn(config, tmp_path, monkeypatch, **given)
    config |= {"mesh": {"data": 2}}
    assert "outside `jax.shard_map`" in runs.job(config, tmp_path, **given).program.determinism.describe()
    with pytest.raises(elf.ConfigError, match=r"outside `jax\.shard_map`"):
        runs.job(config | {"deterministic": True}, tmp_path, **given)


def log_another_loss(workdir, step, factor):
    """As a GPU's rounding would have made it."""
    records = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    records[step - 1]["train/loss_max"] *= factor
    (workdir / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize(
    ("setting", "step", "factor", "outcome"),
    [(False, 1, 1.001, "quiet"), (False, 3, 1.5, "drift"), (False, 1, 1.5, "changed"), ("auto", 3, 1.001, "changed")],
)
def test_a_replay_allows_for_rounding_only_where_there_was_some(tmp_path, capsys, setting, step, factor, outcome):
    elf.train(runs.config(deterministic=setting, log=runs.log(1)), tmp_path, **BLOBS)
    log_another_loss(tmp_path, step, factor)
    if outcome == "changed":
        with pytest.warns(elf.ElfWarning, match="no longer what the run had"):
            elf.replay(tmp_path, 3, **BLOBS)
    else:
        elf.replay(tmp_path, 3, **BLOBS)
    assert ("rounding has added up on the way" in capsys.readouterr().out) == (outcome == "drift")
