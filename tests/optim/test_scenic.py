import jax
import ml_collections
import numpy as np
import optax
import pytest

import elf

WARM = {"learning_rate_schedule": "compound", "base_learning_rate": 2.0, "warmup_steps": 10, "steps_per_cycle": 100}


def test_a_whole_config_becomes_a_section_with_scenics_defaults_written_out():
    config = ml_collections.ConfigDict(
        {"optimizer": "adamw", "model": object(), "lr_configs": {"base_learning_rate": 2}}
    )
    assert elf.optim.from_scenic(config) == {"name": "adamw", "learning_rate": 2, "weight_decay": 1e-4, "clip": None}


def test_the_optimizers_own_settings_may_be_given_alone():
    settings = {"optimizer": "sgd", "momentum": 0.5, "freeze_params_reg_exp": "^stem"}
    assert elf.optim.from_scenic(settings) == elf.optim.from_scenic({"optimizer_configs": settings})
    assert elf.optim.from_scenic(settings)["freeze"] == {"regex": "^stem"}


@pytest.mark.parametrize(
    ("decay", "expected"),
    [("", [0, 1, 2, 2, 2]), ("* linear_decay", [0, 1, 2, 4 / 3, 0]), ("* cosine_decay", [0, 1, 2, 1.5, 0])],
)
def test_a_compound_rate_becomes_a_schedule(decay, expected):
    config = {"optimizer": "adam", "lr_configs": WARM | {"factors": f"constant * linear_warmup {decay}"}}
    rate = elf.optim.schedule(elf.optim.from_scenic(config)["learning_rate"], total_steps=100)
    assert [rate(step) for step in (0, 5, 10, 40, 100)] == pytest.approx(expected)


MOMENTUM = optax.sgd(0.1, momentum=0.9)
BY_NORM = {"clip_method": "clip_by_global_norm", "clip_value": 0.25}
DECAYED = {"optimizer": "momentum", "optimizer_configs": {"weight_decay": 0.2}, "l2_decay_factor": 0.3}


@pytest.mark.parametrize(
    ("config", "inner"),
    [
        ({"optimizer": "momentum", "max_grad_norm": 0.5, "l2_decay_factor": None}, MOMENTUM),
        ({"optimizer": "momentum", "max_grad_norm": None, "l2_decay_factor": 0.3}, MOMENTUM),
        ({"optimizer_configs": {"optimizer": "adam"}, "l2_decay_factor": 3}, optax.adam(0.1)),
        (
            {"optimizer": "momentum", "max_grad_norm": 0.5, "grad_clip_configs": BY_NORM},
            optax.chain(optax.clip_by_global_norm(0.25), MOMENTUM),
        ),
        (DECAYED, optax.chain(optax.add_decayed_weights(0.2), MOMENTUM)),
        (
            DECAYED | {"skip_scale_and_bias_regularization": True},
            optax.chain(optax.add_decayed_weights(0.2, {"kernel": True, "bias": False}), MOMENTUM),
        ),
    ],
)
def test_the_trainers_clipping_and_the_models_l2_penalty_give_the_updates_of_a_plain_loop(config, inner):
    params = {"kernel": np.float32([[1, -2], [3, 0.5]]), "bias": np.float32([1, -1])}
    gradient = jax.tree.map(np.cos, params)
    ours = elf.optim.build(elf.optim.from_scenic(config, learning_rate=0.1), params, total_steps=1)
    found, _ = ours.update(gradient, ours.init(params), params)

    penalised = gradient | {"kernel": gradient["kernel"] + (config.get("l2_decay_factor") or 0) * params["kernel"]}
    theirs = optax.chain(optax.clip_by_global_norm(config.get("max_grad_norm") or np.inf), inner)
    expected, _ = theirs.update(penalised, theirs.init(params), params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimizer": "nesterov"}, "plain SGD"),
        ({"optimizer": "adam", "grad_clip_configs": {"clip_value": 1}}, "neither Scenic nor elf clips"),
        ({"optimizer": "lion", "weight_decay": 1, "skip_scale_and_bias_regularization": True}, "Results will differ"),
        ({"optimizer_configs": {"optimizer": "adam"}, "grad_clip_configs": {}}, "Scenic ignores grad_clip_configs"),
        ({"optimizer": "adam", "weight_decay": 0.1, "batch_size": 8}, "ignores weight_decay outside optimizer_configs"),
        ({"optimizer": "adamw", "l2_decay_factor": 0.1}, "l2_decay_factor .* is left out"),
        ({"optimizer": "adam", "l2_decay_factor": 0.1, "max_grad_norm": 1}, "clips the gradient of l2_decay_factor"),
        ({"optimizer": "adam", "explicit_weight_decay": 0.1}, "explicit_weight_decay .* is left out"),
        (
            {"optimizer": "adam", "max_grad_norm": 1, "grad_clip_configs": {"clip_method": "clip", "clip_value": 1}},
            "max_grad_norm .* is left out",
        ),
    ],
)
def test_what_scenic_passes_over_in_silence_gets_a_warning(config, message):
    with pytest.warns(UserWarning, match=message):
        elf.optim.from_scenic(config)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"optimizer_configs": {"betta1": 0.9}}, "optimizer_configs.betta1: unknown option"),
        ({"grad_clip_configs": {"clip_method": "global_norm", "clip_value": 1}}, "Did you mean 'clip_by_global_norm'"),
        ({"lr_configs": WARM | {"factors": "constant * polynomial"}}, "Pass `learning_rate=`"),
    ],
)
def test_what_cannot_be_translated_is_an_error(more, message):
    with pytest.raises(elf.ConfigError, match=message):
        elf.optim.from_scenic({"optimizer": "adam"} | more)
