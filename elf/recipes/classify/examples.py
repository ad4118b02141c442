"""Inspects and resizes the examples of a classification task, on the host."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import elf

_SAMPLE_SIZE = 256


def check_field(example: dict[str, Any], key: str, option: str) -> None:
    """Checks that an example holds numbers under the key that this option of the task names."""
    check_present(example, key, option)
    value = np.asarray(example[key])
    if value.dtype.kind in "OSU":
        raise elf.ConfigError(f"{key!r} holds {value.dtype.name}, such as {value.flat[0]!r}. It must be numbers.")


def check_present(example: dict[str, Any], key: str, option: str) -> None:
    if key not in example:
        raise elf.ConfigError(f"the examples have no {key!r}, only {list(example)}. Set task.{option}.")


def field_of(source: Any, index: int, example: dict[str, Any], key: str) -> np.ndarray:
    """Returns a field of the source's example at this index. The first example may have what a later one lacks."""
    if key not in example:
        raise elf.ConfigError(f"{source.where(index)} has no {key!r}, only {list(example)}. Correct or remove it.")
    return np.asarray(example[key])


def sample(source: Any, key: str) -> list[np.ndarray]:
    """Returns some of the source's images, evenly spaced over it."""
    indices = np.linspace(0, len(source) - 1, min(len(source), _SAMPLE_SIZE))
    return [field_of(source, index, source[index], key) for index in indices.astype(int).tolist()]


def pixel_statistics(images: list[np.ndarray]) -> dict[str, float]:
    """Returns the mean and standard deviation of the finite pixels, from up to 4096 values of each image."""
    subsampled = [image.reshape(-1)[:: 1 + image.size // 4096] for image in images]
    pixels = np.concatenate(subsampled).astype(np.float64)
    pixels = pixels[np.isfinite(pixels)]
    # They are rounded so that every machine gets the same values.
    mean = float(f"{pixels.mean():.4g}")
    std = float(f"{pixels.std():.4g}")
    return {"mean": mean, "std": std or 1.0}


def count_classes(source: Any, key: str) -> int:
    """Returns the length of a soft label, or else one more than the largest label. Bad labels are reported later."""
    if (width := np.size(source[0][key])) > 1:
        return width
    labels = source.column(key)
    if labels is None:
        values = (field_of(source, index, example, key) for index, example in source.numbered())
        labels = np.array([value.item() for value in values if value.size == 1 and value.dtype.kind in "biuf"])
    return int(labels[np.isfinite(labels)].max(initial=0)) + 1


@dataclasses.dataclass(frozen=True)
class Resized:
    """A source whose images are scaled to cover a square, and then cropped to its centre."""

    source: Any
    key: str
    size: int

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        example = self.source[index]
        image = np.atleast_3d(field_of(self.source, index, example, self.key))
        if image.dtype != np.uint8:
            image = image.astype(np.float32)
        planes = [ImageOps.fit(Image.fromarray(plane), (self.size, self.size)) for plane in np.moveaxis(image, -1, 0)]
        return example | {self.key: np.stack([np.asarray(plane) for plane in planes], axis=-1)}
