import ml_collections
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


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimizer": "nesterov"}, "plain SGD"),
        ({"optimizer": "adam", "grad_clip_configs": {"clip_value": 1}}, "neither Scenic nor elf clips"),
        ({"optimizer": "lion", "weight_decay": 1, "skip_scale_and_bias_regularization": True}, "Results will differ"),
        ({"optimizer_configs": {"optimizer": "adam"}, "grad_clip_configs": {}}, "Scenic ignores grad_clip_configs"),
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
