"""The host's side of classification: looking at the examples, and resizing them."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import elf

_SAMPLE = 256


def sample(source: Any, keys: tuple[str, str]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Images and labels from all over the source."""
    examples = [source[int(i)] for i in np.linspace(0, len(source) - 1, min(len(source), _SAMPLE))]
    for key, option in zip(keys, ("image_key", "label_key"), strict=True):
        if key not in examples[0]:
            raise elf.ConfigError(f"the examples have no {key!r}, only {list(examples[0])}. Set task.{option}.")
    pairs = [(np.asarray(example[keys[0]]), np.asarray(example[keys[1]])) for example in examples]
    for key, value in zip(keys, pairs[0], strict=True):
        if value.dtype.kind in "OSU":
            raise elf.ConfigError(f"{key!r} holds {value.dtype.name}, such as {value.flat[0]!r}. It must be numbers.")
    return pairs


def pixel_statistics(images: list[np.ndarray]) -> dict[str, float]:
    pixels = np.concatenate([image.reshape(-1)[:: 1 + image.size // 4096] for image in images]).astype(np.float64)
    pixels = pixels[np.isfinite(pixels)]
    # Rounded, so that every machine finds the same.
    return {"mean": float(f"{pixels.mean():.4g}"), "std": float(f"{pixels.std():.4g}") or 1.0}


def count_classes(source: Any, key: str) -> int:
    width = np.size(source[0][key])
    return width if width > 1 else int(max(np.max(example[key]) for example in source)) + 1


def check_labels(labels: list[np.ndarray], classes: int) -> None:
    for label in labels:
        if label.size != classes if label.size > 1 else label.item() not in range(classes):
            raise elf.ConfigError(
                f"the label {label.tolist()} is not one of {classes} classes. "
                "Labels count from 0; task.classes sets how many."
            )


@dataclasses.dataclass(frozen=True)
class Resized:
    """Each image scaled to cover a square, and cut to its centre."""

    source: Any
    key: str
    size: int

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        example = self.source[index]
        image = np.atleast_3d(example[self.key])
        image = image if image.dtype == np.uint8 else image.astype(np.float32)
        planes = [ImageOps.fit(Image.fromarray(plane), (self.size, self.size)) for plane in np.moveaxis(image, -1, 0)]
        return example | {self.key: np.stack([np.asarray(plane) for plane in planes], axis=-1)}
