"""Values that the original implementations gave."""

import contextlib

import jax
import numpy as np
import pytest

import elf
from tests import runs
from tests.optim.stepping import run

pytestmark = pytest.mark.reference

RATE = {"schedule": "cosine", "base": 0.05, "end": 0.005}  # over 8 steps
OPTAX_MUON = {"matrices": {"ndim": 2}, "scale": "width", "adam_nesterov": True}


def rates(case):
    s = case["settings"]
    spec = {"base": s["peak"], "end": s.get("floor", 0), "warmup": s["warmup_steps"]}
    if "epochs" in s:
        spec["warmup_from"] = s["peak"] if s["warmup_start"] is None else s["warmup_start"]
    spec |= {
        "warmup_constant": {"schedule": "constant"},
        "warmup_cosine": {"schedule": "cosine"},
        "shifted_cosine": {"schedule": "cosine", "offset": 2},
        "epoch_step_decay": {"schedule": "step", "decay_rate": s.get("decay_rate")},
        "whole_run_cosine": {"schedule": "cosine", "from_start": True},
    }[case["kind"]]
    total = s.get("total_steps") or s["epochs"] * s["steps_per_epoch"]
    with pytest.warns(UserWarning) if spec["warmup"] > total else contextlib.nullcontext():
        schedule = elf.optim.schedule(spec, total_steps=total, steps_per_epoch=s.get("steps_per_epoch"))
    return np.array(jax.jit(schedule)(np.arange(len(case["values"]))))


def test_schedules_match_and_their_known_flaws_are_corrected(reference):
    for case in reference("optim/schedules.json")["cases"]:
        s, expected = case["settings"], np.array(case["values"])
        if case["kind"] == "shifted_cosine":  # it stays at the floor
            expected[s["total_steps"] - 2 :] = s["floor"]
        elif "caution" in case:  # the warm-up finishes
            expected[: s["warmup_steps"]] = s["peak"] * np.arange(s["warmup_steps"]) / s["warmup_steps"]
        np.testing.assert_allclose(rates(case), expected, rtol=0, atol=1e-6 * s["peak"], err_msg=case["name"])


def tree(flat):
    return runs.nest((name.split("/"), np.array(value, np.float32)) for name, value in flat.items())


def rules(given, default):
    listed = [
        {"value": {"schedule": "linear", "base": rule["start"], "end": rule["end"]}}
        | ({"glob": rule["patterns"]} if "patterns" in rule else {})
        for rule in given
    ]
    return listed + ([{"value": default}] if all("glob" in rule for rule in listed) else [])


def section(case):
    s = dict(case["settings"])
    if case["family"] == "configured":
        return elf.optim.from_scenic({"optimizer_configs": s}, learning_rate=RATE)
    if case["family"] == "decay_split":
        spared = {"any": [{"ndim": [0, 1]}, {"regex": "bias|ln|bn"}], "value": 0}
        return s | {"learning_rate": 0.02, "clip": None, "weight_decay": [spared, {"value": s["weight_decay"]}]}
    name = s.pop("optimizer")
    if case["family"] == "glob_groups":
        rate, decay = rules(case["rules"]["lr"], s.pop("lr")), rules(case["rules"]["weight_decay"], s["weight_decay"])
        return s | {"name": name, "learning_rate": rate, "weight_decay": decay, "clip": None}
    own = OPTAX_MUON if name == "muon" else {key: s[key] for key in ("b1", "b2", "eps", "weight_decay")}
    return own | {"name": name, "learning_rate": RATE, "clip": {"value": s["clip_norm"]}}


def assert_close(found, expected, name):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=1e-5, err_msg=name), found, expected)


@pytest.mark.slow
def test_updates_match(reference):
    data, checked = reference("optim/optimizers.json"), 0
    for case in data["cases"]:
        if "caution" in case and not case["name"].endswith("clip_each"):
            continue
        params, gradients = tree(data["params"]), [tree(g) for g in data["gradients"]]
        expected, parts = [tree(p) for p in case["params_after"]], case["settings"].get("accumulate", 1)
        if case["name"].endswith("clip_mean"):
            gradients = [jax.tree.map(lambda *g: np.mean(g, 0), *gradients[i : i + parts]) for i in (0, parts)]
            expected, parts = expected[parts - 1 :: parts], 1
        total = 6 if case["family"] == "glob_groups" else 8
        tx = elf.optim.build(section(case), params, total_steps=total, multisteps=parts)
        assert_close(run(tx, params, gradients), expected, case["name"])
        checked += 1
    assert checked == len(data["cases"]) - 2


@pytest.mark.parametrize("name", ["sgd_decay_then_clip", "freeze_with_clip"])
def test_only_the_loss_gradient_of_trainable_parameters_is_clipped(reference, name):
    data = reference("optim/optimizers.json")
    (case,) = (case for case in data["cases"] if case["name"] == name)
    with pytest.warns(UserWarning, match="Results will differ"):
        tx = elf.optim.build(section(case), tree(data["params"]), total_steps=8)
    p = {key: np.array(value) for key, value in data["params"].items()}
    m = {key: 0 for key in p if key not in case.get("frozen", ())}
    for g, rate in zip(data["gradients"], case["learning_rates"], strict=True):
        scale = min(1, 1 / np.sqrt(sum(np.square(g[key]).sum() for key in m)))
        for key in m:
            decay = case["settings"].get("weight_decay", 0) * p[key]
            m[key] = case["settings"].get("momentum", 0) * m[key] + scale * np.array(g[key]) + decay
            p[key] = p[key] - rate * m[key]
    assert_close(run(tx, tree(data["params"]), map(tree, data["gradients"]))[-1], tree(p), name)


def test_old_style_scenic_configs_give_what_their_new_style_gives(reference):
    for case in reference("optim/optimizers.json")["legacy_configs"]:
        if "error" in case:
            with pytest.raises(elf.ConfigError, match="Keep one"):
                elf.optim.from_scenic(case["input"])
            continue
        with pytest.warns(UserWarning) if "caution" in case else contextlib.nullcontext():
            found = elf.optim.from_scenic(case["input"])
            assert found == elf.optim.from_scenic({"optimizer_configs": case["output"]})
        assert found["name"] == case["output"]["optimizer"]
        for key in {"b1", "b2", "eps", "momentum", "nesterov"}:
            assert found.get(key) == case["output"].get(key)


@pytest.mark.parametrize("style", ["dotted", "slashed"])
def test_globs_match(reference, style):
    data = reference("optim/globs.json")
    params = dict.fromkeys(data[f"{style}_names"], np.zeros(1))
    for case in data[f"{style}_cases"]:
        if "error" in case:
            with pytest.raises(elf.ConfigError, match="matches no parameter"):
                elf.optim.select({"glob": case["patterns"]}, params)
        else:
            picked = elf.optim.select({"glob": case["patterns"]}, params)
            assert {name for name in picked if picked[name]} == set(case["matches"])
