import pytest

import elf
from elf.config import layers
from elf.config.imports import typed
from elf.config.schema import validate
from elf.recipes.flow.task import Flow
from elf.trainer.config import Config

PUBLISHED = """
data_path: embedded-language-flows/openwebtext-t5
encoder_model_name: t5-small
encoder_checkpoint: embedded-language-flows/t5_small_encoder_jax/t5_small_encoder_jax.pkl
model: ELF-B
max_length: 1024
latent_std: 0.2
denoiser_p_mean: -1.5
denoiser_noise_scale: 2.0
decoder_prob: 0.2
decoder_noise_scale: 5.0
epochs: 5
blr: 1e-3
warmup_steps: -1
warmup_epochs: 0.5
seed: 42
num_samples: 1000
eval_ppl_batch_size: 32
sampling_configs_path: src/configs/sampling_configs/uncond_sampling_configs.yml
"""
WMT14 = """
data_path: embedded-language-flows/wmt14_de-en_train_t5
eval_data_path: embedded-language-flows/wmt14_de-en_validation_t5
max_length: 128
max_input_length: 64
pad_token: eos
decoder_noise_scale: 1.0
label_drop_prob: 0.1
epochs: 100
warmup_steps: 5000
num_samples: 3000
sampling_configs_path: configs/sampling_configs/cond_sampling_configs.yml
"""


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*texts):
    with open("old.yml", "w") as file:
        file.writelines({line.partition(":")[0]: line for text in texts for line in text.splitlines(True)}.values())
    return layers.read("old.yml")


def what_is_learnt(layered):
    config = validate(Config, layered.values)
    return Flow(**typed(Flow, config.task.model_extra)), config.plain() | dict.fromkeys(
        ("task", "eval", "checkpoint", "accumulation", "precision")
    )


@pytest.mark.parametrize(("preset", "texts"), [("flow_owt", [PUBLISHED]), ("flow_wmt14", [PUBLISHED, WMT14])])
def test_a_file_with_the_published_settings_gives_the_preset(preset, texts):
    with pytest.warns(UserWarning, match="the published samplers"):
        assert what_is_learnt(read(*texts)) == what_is_learnt(layers.read(preset))


def test_absent_keys_take_the_originals_defaults_and_accumulation_multiplies_the_batch():
    task, config = what_is_learnt(read("data_path: a\ngrad_accum_steps: 4\nglobal_batch_size: 12\n"))
    assert (task.denoiser_p_mean, task.latent_std, task.decoder_prob, task.row_group) == (0.8, 1, 0.5, 4)
    rate = config["optimizer"]["learning_rate"]
    assert (config["batch_size"], rate["base"], rate["warmup"]) == (48, 5e-5 * 48 / 256, 1250)


def test_a_file_of_samplers_gives_every_combination(tmp_path):
    (tmp_path / "s.yml").write_text(
        "- {num_sampling_steps: [4, 8], cfgs: [1, 2]}\n- {sampling_method: sde}\n", "utf-16"
    )
    samplers = what_is_learnt(read("data_path: a\nsampling_configs_path: s.yml\n"))[0].samplers
    assert [(s.method, s.steps, s.guidance) for s in samplers] == [("ode", n, g) for n in (4, 8) for g in (1, 2)] + [
        ("sde", 50, 1)
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_lenght: 4", "Did you mean 'max_length'"),
        ("warmup_epoch: null", "Did you mean 'warmup_epochs'"),
        ("zzz: 1", "zzz: elf does not read this key"),
        ("resume: old", "set init.from"),
    ],
)
def test_a_key_that_would_be_dropped_is_refused(line, message):
    with pytest.raises(elf.ConfigError, match=message):
        read(f"data_path: a\n{line}\n")


@pytest.mark.parametrize(
    ("line", "message"), [("hf_repo_id: a/b", "uploads nothing"), ("weight_decay: 0.1", "Muon ignores")]
)
def test_a_key_without_effect_gets_a_warning(line, message):
    with pytest.warns(UserWarning, match=message):
        read(f"data_path: a\n{line}\n")


@pytest.mark.parametrize(
    "line", ["optimizer: sgd", "global_batch_size: null", "pad_token: end", "sampling_configs_path: no.yml"]
)
def test_a_bad_value_is_named_by_its_line(line):
    read("data_path: a\n")
    with open("old.yml", "a") as file:
        file.write(line)
    with pytest.raises(elf.ConfigError, match=f"old.yml:2: (task.)?{line.partition(':')[0]}"):
        elf.train("old.yml", "run")
