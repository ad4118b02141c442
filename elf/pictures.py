"""Turns a task's images into one PNG, which is what the run directory, the dashboards and the report all take."""

import dataclasses
import io
import math
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

SOFTWARE = "elf"
"""Each PNG names this as its maker, so that elf can tell its own from a user's."""
_CHANNELS = (1, 3, 4)


@dataclasses.dataclass(frozen=True)
class Picture:
    png: bytes = dataclasses.field(repr=False)
    width: int
    height: int

    def _repr_png_(self) -> bytes:
        """Lets a notebook show it."""
        return self.png


def of_batch(images: Any) -> Picture | None:
    """Returns images `[N, height, width]` or `[N, height, width, channels]` as one grid, or None for anything else."""
    array = _as_array(images)
    array = array[..., None] if array.ndim == 3 else array
    if array.ndim != 4 or array.shape[-1] not in _CHANNELS or not array.size:
        return None
    return _encoded(_grid(_in_8_bits(array)))


def of_value(value: Any) -> Picture | None:
    """Returns a picture of one image or of a batch, or None if the value is neither."""
    if isinstance(value, Picture):
        return value
    array = _as_array(value.convert("RGBA") if isinstance(value, Image.Image) else value)
    if array.ndim == 2 and _has_pixel_range(array):  # Any other matrix, such as one of counts, would come out wrong.
        array = array[..., None]
    if array.ndim == 3 and array.shape[-1] in _CHANNELS and array.size:
        return _encoded(_in_8_bits(array))
    return of_batch(array)


def _as_array(value: Any) -> np.ndarray:
    """Returns the value as an array. If it is not real numbers of one shape, the array is empty."""
    try:
        array = np.asarray(value)
    except ValueError:
        return np.zeros(0)
    return np.zeros(0) if array.dtype.kind in "OSUc" else array


def _has_pixel_range(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 or (array.dtype.kind not in "iu" and not (abs(array) > 1).any())


def _in_8_bits(images: np.ndarray) -> np.ndarray:
    """Returns the images as uint8. Floats are taken to lie in [0, 1], or in [-1, 1] if any is clearly negative."""
    if images.dtype.kind not in "iu":
        images = np.nan_to_num(images.astype(np.float32))
        if images.min() < -0.5:
            images = (images + 1) / 2
        images = 255 * images + 0.5
    return images.clip(0, 255).astype(np.uint8)


def _grid(images: np.ndarray) -> np.ndarray:
    """Returns the images as one, with a white border around each."""
    columns = min(len(images), max(8, math.isqrt(len(images))))
    empty_cells = -len(images) % columns
    cells = np.pad(images, ((0, empty_cells), (1, 1), (1, 1), (0, 0)), constant_values=255)
    rows = cells.reshape(-1, columns, *cells.shape[1:])
    return np.concatenate([np.concatenate(row, axis=1) for row in rows])


def _encoded(pixels: np.ndarray) -> Picture:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", SOFTWARE)
    file = io.BytesIO()
    image.save(file, "png", pnginfo=signature)
    return Picture(file.getvalue(), *image.size)
