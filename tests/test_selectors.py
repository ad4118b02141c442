import numpy as np
import pytest
from flax import linen

import elf
from tests import runs, toys
from tests.models import transformer


def picked(selector, params, owners=None):
    return {name for name, yes in runs.flatten(elf.optim.select(selector, params, owners=owners)).items() if yes}


@pytest.mark.parametrize("library", ["linen", "nnx"])
@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("with_owners", [False, True])
def test_roles_go_by_what_a_parameter_is_and_not_by_its_rank_or_by_letters_in_its_name(library, scanned, with_owners):
    task, params = transformer(library, scanned=scanned)
    names = set(runs.flatten(params))
    expected = {
        "embedding": {"lookup/embedding", "pos_embed"},
        "head": {"lm_head/kernel"},
        "norm": {"block/before/scale", "block/before/bias"},
        "bias": {name for name in names if name.endswith("bias")} - {"block/before/bias"},
        "matrix": {name for name in names if name.endswith("kernel")} - {"lm_head/kernel"},
    }
    owners = task.owners() if with_owners else None
    assert {role: picked({"role": role}, params, owners) for role in expected} == expected


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_a_module_is_selected_by_any_name_of_its_class(library):
    task, params = transformer(library, scanned=True)
    for name in (f"flax.{library}.LayerNorm", "LayerNorm"):
        assert picked({"module": name}, params, task.owners()) == {"block/before/scale", "block/before/bias"}
    with pytest.raises(elf.ConfigError, match="Did you mean 'LayerNorm'"):
        picked({"module": f"flax.{library}.LayerNrom"}, params, task.owners())


PARAMS = {"layers": [{"kernel": np.ones((2, 2)), "bias": np.ones(2)}], "7": np.ones(()), "8": {"w": np.ones((2, 2))}}


def test_a_name_is_the_path_in_any_tree():
    assert elf.optim.names({"a": [1, {2: 3}], "b": (4,)}) == {"a": ["a/0", {2: "a/1/2"}], "b": ("b/0",)}


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ({"glob": "layers/*", "ndim": 2}, {"layers/0/kernel"}),
        ({"glob": ["7", "*bias"]}, {"7", "layers/0/bias"}),
        ({"regex": "ern"}, {"layers/0/kernel"}),
        ({"any": [{"ndim": 0}, {"regex": "w$"}]}, {"7", "8/w"}),
        ({"not": {"glob": "layers/*"}, "ndim": [1, 2]}, {"8/w"}),
        ({"module": linen.Dense}, {"layers/0/kernel", "layers/0/bias"}),
    ],
)
def test_a_parameter_must_match_every_key_and_any_value(selector, expected):
    assert picked(selector, PARAMS, {("layers", 0): linen.Dense}) == expected


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ({"regex": "("}, "not a regular expression"),
        ({"not": {"regex": "layres"}}, "not.regex: .*Did you mean 'layers'"),
        ({"role": "biases"}, "Did you mean 'bias'"),
        ({"module": "flax.linen.Dense"}, "No owners are known"),
        ({}, "expected a selector"),
    ],
)
def test_a_selector_that_cannot_mean_anything_is_an_error(selector, message):
    with pytest.raises(elf.ConfigError, match=message):
        picked(selector, PARAMS)


def test_a_task_overrides_a_guessed_role(tmp_path):
    task = toys.linen_task()
    task.roles = {"hidden/*": "embedding"}
    config = runs.config(optimizer={"freeze": {"role": "embedding"}})
    frozen = runs.job(config, tmp_path, task, toys.blobs()).learner.optimizer.grouping.frozen
    assert frozen == {"hidden/bias", "hidden/kernel"}
