import importlib.machinery
import json
import os
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import elf
from elf.diagnostics.programs import count_flops
from tests import runs, toys

DATA = {"train": "python:tests.toys:blobs"}
TOY = runs.config(task={"name": "tests.toys:linen_task"}, data=DATA, steps=40, batch_size=32)
TINY = TOY | {"task": {"name": "tests.toys:Linear"}}


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def output(config, *flags, code=0, command="plan"):
        (tmp_path / "a.yaml").write_text(runs.dump_yaml(config))
        capsys.readouterr()
        assert runs.command(command, "--config=a.yaml", *flags) == code
        return "".join(capsys.readouterr())

    return output


def number(pattern, text):
    return float(re.search(pattern + r" +([\d,.e+-]*\d)", text)[1].replace(",", ""))


def test_the_planned_bytes_are_those_of_the_real_run(plan, tmp_path):
    config = TOY | {"mesh": {"data": 2, "fsdp": 2}, "optimizer": {"name": "muon", "freeze": {"glob": "norm/*"}}}
    config |= {"ema": {"decay": [0.9, 0.99], "posthoc_every": 15}}
    text = plan(config, "--devices=4")
    assert [path.name for path in tmp_path.iterdir()] == ["a.yaml"]
    state = elf.train(config, "run")
    parts = {
        "weights": (state.params, state.model_state),
        "optimizer state": state.opt_state,
        "EMA": (state.ema_params, state.ema_state),
    }
    for name, tree in parts.items():
        assert number(f"\n{name}", text) == sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))
    assert number("snapshot takes", text) == 2 * 4 * (40 + 27 + 16) and "All 3 take" in text
    assert len(list(tmp_path.glob("run/posthoc/*"))) == 3
    assert "40 steps of 32 examples, 1,280 in all: 12.8 epochs" in text and "1 by (-, fsdp)" in text


def test_with_a_workdir_it_checks_the_resume(plan):
    elf.train(TINY, "run")
    assert "would resume from step 40" in plan(TINY, "--workdir=run")
    assert "started with 0, not 1" in plan(TINY | {"seed": 1}, "--workdir=run", code=2)


class Chain(elf.Task):
    """Five products of 64 x 64 in a scan."""

    def __init__(self, remat=False):
        self.remat = remat

    def init(self, key, batch):
        return {"params": {"kernel": jnp.ones((5, 64, 64))}}

    def loss(self, variables, batch, context):
        layer = (jax.checkpoint if self.remat else lambda f: f)(lambda x, kernel: (jnp.sin(x @ kernel), None))
        return elf.Output(jax.lax.scan(layer, jnp.tile(batch["x"], 16), variables["params"]["kernel"])[0])


def test_flops_count_scans_accumulation_recomputation_and_muon(plan):
    task = {"name": "tests.cli.test_plan:Chain", "remat": True}
    text = plan(TOY | {"task": task, "accumulation": {"steps": 4}, "optimizer": {"name": "muon"}})
    forward = 5 * 2 * 32 * 64 * 64
    found = [number(name, text) for name in ("the model", "rematerialisation", "the optimizer")]
    assert found == pytest.approx([3 * forward, forward, 5 * 5 * 3 * 2 * 64**3], rel=1e-3)


def test_flops_of_a_strided_convolution_and_its_gradients():
    def loss(x, kernel):
        return jax.lax.conv(x, kernel, (2, 2), "SAME").sum()

    jaxpr = jax.make_jaxpr(jax.grad(loss, (0, 1)))(np.ones((2, 3, 8, 8)), np.ones((5, 3, 3, 3)))
    assert count_flops(jaxpr).total() == 3 * 2 * (2 * 5 * 4 * 4) * 27


def test_the_accumulation_that_it_names_is_the_smallest_whose_total_fits(plan):
    config = TOY | {"task": {"name": "tests.cli.test_plan:Chain"}, "batch_size": 64}
    two, four = (number("total", plan(config | {"accumulation": {"steps": parts}})) for parts in (2, 4))
    assert two > four
    assert re.search(r"that fits .* is 4\.", plan(config, f"--device_memory={(two + four) / 2 / 900:.3f}kB"))
    assert "No accumulation fits 1 B" in plan(TINY | {"batch_size": 1}, "--device_memory=0.001kB")


def test_the_file_and_the_function_give_the_figures_that_it_prints_for_one_device(plan, tmp_path, capsys):
    config = TOY | {"task": {"name": "tests.cli.test_plan:Chain"}, "mesh": {"data": 4}}
    text = plan(config, "--out=plans/a.json", "--device_memory=1GB")
    figures = json.loads((tmp_path / "plans/a.json").read_text())
    assert figures == {
        "memory_bytes": number("total", text),
        "flops": 3 * 5 * 2 * 8 * 64 * 64,
        "sent_bytes": None,
        "smallest_accumulation": 1,
    }
    from_python = elf.plan(config | {"task": None, "data": {}}, task=Chain(), train_data=toys.blobs())
    assert from_python == figures | {"smallest_accumulation": None}
    assert number("total", capsys.readouterr().out) == figures["memory_bytes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": 0}, "devices: 0 is not valid"),
        ({"target": "h10"}, "target: .*Did you mean 'h100'"),
        ({"devices": 2, "train_data": (row for row in [])}, "go to another process, which failed: cannot pickle"),
    ],
)
def test_the_function_names_a_wrong_argument_before_it_starts_a_process(arguments, message):
    with pytest.raises(elf.ConfigError, match=message):
        elf.plan(TINY, **arguments)


@pytest.mark.slow
def test_the_function_plans_for_other_devices_and_leaves_this_process_its_own(capsys):
    config = runs.config(batch_size=128, mesh={"data": -1})
    with pytest.warns(elf.ElfWarning, match="only 100 training examples"):
        figures = elf.plan(config, task=toys.nnx_task(), train_data=toys.blobs(), devices=16)
    assert "mesh of data 16" in capsys.readouterr().out and figures["memory_bytes"] > 0
    assert jax.device_count() == 4
    with pytest.raises(elf.ConfigError, match="batch_size: 128 is not a multiple of 3 devices"):
        elf.plan(config, task=toys.Linear(), train_data=toys.blobs(200), devices=3)


@pytest.mark.slow
def test_the_estimate_credits_fused_attention_and_the_tensor_axis(plan, tmp_path):
    (tmp_path / "a.txt").write_text("words " * 4000)

    def activations_at(context, precision="bfloat16", tensor=1):
        task = {"name": "lm", "tokenizer": "bytes", "context": context, "layers": 2, "width": 256}
        keys = {"task": task, "data": {"train": "a.txt"}, "precision": precision, "mesh": {"data": 1, "tensor": tensor}}
        return number(r"temporaries \(compiled\)", plan(runs.config(**keys)))

    short = activations_at(1024)
    assert activations_at(2048) == pytest.approx(2 * short, rel=0.1)
    assert activations_at(2048, "float32") > 3 * activations_at(1024, "float32")
    assert short / 4 < activations_at(1024, tensor=4) < 0.7 * short


def test_a_step_that_a_tpus_compiler_refuses_leads_to_the_accumulation_that_it_takes(plan, tmp_path, monkeypatch):
    """CPU devices stand in for the slice, and the first two compilations fail as a TPU's do."""
    asked, refusals, compile_here = [], iter(range(2)), jax.stages.Lowered.compile

    def topology(name, platform, **_):
        asked.append((name, platform, os.environ["TPU_SKIP_MDS_QUERY"]))
        return types.SimpleNamespace(devices=jax.devices())

    def compile_or_refuse(lowered, options):
        if next(refusals, None) is not None:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.\nMore lines.")
        return compile_here(lowered, options)

    libtpu = types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("libtpu", None))
    monkeypatch.setitem(sys.modules, "libtpu", libtpu)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", topology)
    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_or_refuse)
    text = plan(TINY | {"mesh": {"data": 4}}, "--target=v5e", "--devices=4", "--out=a.json")
    assert asked == [("v5e:2x2", "tpu", "1")]
    assert "refuses the step: RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.\n" in text
    figures = json.loads((tmp_path / "a.json").read_text())
    assert (figures["memory_bytes"], figures["smallest_accumulation"]) == (None, 8)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target=h10"], "Did you mean 'h100'"),
        (["--target=h100", "--devices=4"], "pip install '.[plan]'"),
        (["--target=v5e", "--devices=4"], "pip install '.[tpu]'"),
        (["--target=h100", "--devices=12"], "a host has 8 GPUs"),
        (["--target=v6e", "--devices=3"], "a v6e slice has 1, 4, 8, 16"),
        (["--out=a.yaml/plan.json"], "a.yaml/plan.json: "),
    ],
)
def test_a_mistake_in_the_flags_is_named(plan, monkeypatch, flags, message):
    for module in ("jax_cuda12_plugin", "jax_cuda13_plugin", "libtpu"):
        monkeypatch.setitem(sys.modules, module, None)
    assert message in plan(TINY, *flags, code=2)


@pytest.mark.parametrize(
    "keys",
    [
        {"batch_size": 30, "mesh": {"data": 4}},
        {"optimizer": {"freeze": {"glob": "bakbone/*"}}},
        {"optimizer": {"learning_rate": {"schedule": "cosine", "base": 1, "warmup": 50}}},
        {"data": DATA | {"eval": "gone.npz"}},
        {"checkpoint": {"best": {"metric": "eval/ema/acuracy", "mode": "max"}}},
        {"init": {"from": "runs/gone"}},
        {"mesh": {"data": 2, "tensor": 2}},
        {"log": {"profile": {"start": 40}}},
        {"task": {"name": "classify"}},
    ],
)
def test_it_refuses_what_a_run_refuses_in_the_same_words(plan, keys):
    assert plan(TINY | keys, code=2) == plan(TINY | keys, "--workdir=a", code=2, command="train")


@pytest.mark.slow
def test_it_plans_the_manuals_large_model_on_256_devices_that_are_not_here(tmp_path):
    (example,) = re.findall("```yaml\n(.*?)```", (runs.ROOT / "docs/lm.md").read_text(), re.S)
    (tmp_path / "a.yaml").write_text(example)
    (tmp_path / "a.txt").write_text("words " * 400_000)
    flags = ["--config=a.yaml", "--config.task.tokenizer=bytes", "--config.data={train: a.txt}", "--devices=256"]
    code, text = runs.finish(runs.start("-m", "elf", "plan", *flags, cwd=tmp_path))
    assert code == 0, text
    assert "data 4 x fsdp 64" in text and number("\nweights", text) == 4 * number("Parameters:", text) / 64 > 4e8


class Counted(toys.Linear):
    def cache_key(self):
        return 1

    def prepare(self, source, *, train):
        print("preparing")
        return list(source)[::2]


def test_prepare_leaves_a_run_nothing_to_prepare(plan):
    np.savez("a.npz", x=np.ones((80, 2)))
    np.savez("b.npz", x=np.ones((6, 2)))
    config = TOY | {"task": {"name": "tests.cli.test_plan:Counted"}, "data": {"train": "a.npz", "eval": "b.npz"}}
    assert "preparing\npreparing\ntrain: 40 examples.\neval: 3 examples." in plan(config, command="prepare")
    assert "preparing" not in plan(config, "--workdir=a", command="train")
