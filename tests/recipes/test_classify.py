import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import elf
from elf.recipes.classify import augment
from tests import runs

KEYS = jax.random.split(jax.random.key(0), 200)
IMAGE = np.arange(1.0, 10).reshape(3, 3, 1)


def distinct(images):
    return {tuple(image.ravel().tolist()) for image in np.asarray(images)}


def test_a_flip_mirrors_some_images_left_to_right():
    assert distinct(augment.flip(KEYS, jnp.stack([IMAGE] * 200))) == distinct([IMAGE, IMAGE[:, ::-1]])


def test_a_crop_takes_every_shift_up_to_its_padding():
    padded = np.pad(IMAGE, ((1, 1), (1, 1), (0, 0)))
    shifts = [padded[top : top + 3, left : left + 3] for top in range(3) for left in range(3)]
    assert distinct(augment.crop(KEYS, jnp.stack([IMAGE] * 200), 1)) == distinct(shifts)


def test_mixup_blends_images_and_labels_by_the_same_shares():
    values = jnp.arange(200.0)
    images, labels = augment.mixup(KEYS, values.reshape(-1, 1, 1, 1), jnp.eye(200), alpha=1.0)
    np.testing.assert_allclose(labels @ values, images.ravel(), rtol=1e-5)
    np.testing.assert_allclose(labels.sum(1), 1, rtol=1e-6)
    assert 0.4 < jnp.diag(labels).mean() < 0.6


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({"model": "mlp", "widths": [8], "mixup": 0.2, "label_smoothing": 0.1}, "float32"),
        ({"model": "resnet", "widths": [4, 8], "depth": 1, "flip": "yes", "crop": 1}, "bfloat16"),
    ],
)
@pytest.mark.slow
def test_a_model_learns_a_folder_of_photos_of_any_size(tmp_path, options, precision):
    rng = np.random.default_rng(0)
    for number in range(24):
        colour = ("red", "green", "blue")[number % 3]
        (tmp_path / "photos" / colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", tuple(rng.integers(8, 20, 2)), colour).save(tmp_path / "photos" / colour / f"{number}.jpg")
    config = runs.config(
        task={"name": "classify", "image_size": 6, "top_k": [2], **options},
        data={"train": f"{tmp_path}/photos[:16]", "eval": f"{tmp_path}/photos[16:]"},
        steps=60,
        optimizer={"learning_rate": 0.03},
        precision=precision,
    )
    elf.train(config, tmp_path / "run")
    record = runs.records(tmp_path / "run")[-1]
    assert (record["eval/ema/accuracy"], record["eval/ema/top_2"], record["eval/examples"]) == (1, 1, 8)
    assert json.loads((tmp_path / "run" / "task.json").read_text())["class_names"] == ["blue", "green", "red"]


def test_label_smoothing_changes_the_training_loss_and_not_the_evaluation_loss(tmp_path):
    data = {"image": np.eye(8), "label": np.arange(8) % 2}
    config = runs.config(task={"name": "classify", "model": "mlp", "widths": [16], "label_smoothing": 0.4})
    config |= {"steps": 200, "optimizer": {"learning_rate": 0.01}}
    elf.train(config, tmp_path, train_data=data, eval_data=data)
    record = runs.records(tmp_path)[-1]
    assert record["train/loss"] == pytest.approx(-0.8 * np.log(0.8) - 0.2 * np.log(0.2), abs=0.01)
    assert record["eval/raw/loss"] == pytest.approx(-np.log(0.8), abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "resnt"}, "task.model: .*Did you mean 'resnet'"),
        ({"drop_out": 0.1}, "task.drop_out: .*Did you mean 'dropout'"),
        ({"dropout": 1.5}, "task.dropout: 1.5"),
        ({"name": "clasify"}, "task.name: .*Did you mean 'classify'"),
        ({"image_key": "pixels"}, "Set task.image_key"),
        ({"classes": 2}, "the label 2 is not one of 2 classes"),
        ({"model": "cnn"}, "Use task.model: mlp"),
    ],
)
def test_a_mistake_in_the_task_is_named(tmp_path, options, message):
    with pytest.raises(elf.ConfigError, match=message):
        config = runs.config(task={"name": "classify", **options})
        elf.train(config, tmp_path, train_data={"image": np.eye(8), "label": np.arange(8)})
