"""Stores what a task's `sample` made, and reads it back: texts as a JSON list, and images as one PNG."""

import io
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from elf.config.schema import show
from elf.errors import ConfigError, warn


def is_text(samples: Any) -> bool:
    return isinstance(samples, list | tuple) and all(isinstance(sample, str) for sample in samples)


def write(folder: Path, name: str, samples: Any) -> Path:
    """Writes the samples under a name such as `600-ema`, and returns their file."""
    path = folder / f"{name.replace(':', '-')}.{'json' if is_text(samples) else 'png'}"
    content = json.dumps(samples, indent=0).encode() if is_text(samples) else _png(_pixels(samples))
    folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def read_newest(folder: Path, count: int) -> dict[str, list[str] | bytes]:
    """Returns the samples of the latest steps by name, as texts or as the bytes of a PNG."""

    def newest_first(file: Path) -> tuple[int, str]:
        return -int(re.split(r"\D", file.name)[0]), file.name

    samples: dict[str, list[str] | bytes] = {}
    for file in sorted(folder.glob("[0-9]*"), key=newest_first)[:count]:
        try:
            content = file.read_bytes()
            samples[file.stem] = content if file.suffix == ".png" else list(map(str, json.loads(content)))
        except (OSError, ValueError, TypeError):
            warn(f"{file} cannot be read, and is left out.")
    return samples


def is_sample_name(name: str) -> bool:
    """Returns whether a run could write a file of this name."""
    return bool(re.fullmatch(r"\d+-(raw|ema\d*|posthoc-.*)\.(json|png)", name))


def free_name(folder: Path, name: str) -> str:
    """Returns a name for a picture in the user's own folder. It may replace a picture of elf's, and nothing else."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(name for name in names if _is_free(folder / f"{name}.png"))


def _is_free(path: Path) -> bool:
    try:
        with Image.open(path) as picture:
            return picture.info.get("Software") == "elf"
    except FileNotFoundError:
        return True
    except (UnidentifiedImageError, IsADirectoryError):
        return False


def _pixels(samples: Any) -> np.ndarray:
    """Returns the images in 8 bits. Floats are taken to lie in [0, 1], or in [-1, 1] if any is clearly negative."""
    try:
        images = np.asarray(samples)
    except ValueError:
        images = np.zeros(0)
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim != 4 or images.shape[-1] not in (1, 3, 4) or not images.size or images.dtype.kind in "OSU":
        raise ConfigError(
            f"the task's `sample` must return a list of strings, or images [N, height, width, channels], "
            f"not {show(samples)}."
        )
    if images.dtype.kind not in "iu":
        images = np.nan_to_num(images.astype(np.float32))
        images = 255 * ((images + 1) / 2 if images.min() < -0.5 else images) + 0.5
    return images.clip(0, 255).astype(np.uint8)


def _png(images: np.ndarray) -> bytes:
    """Returns the images as one grid, with a white border around each."""
    columns = min(len(images), max(8, math.isqrt(len(images))))
    cells = np.pad(images, ((0, -len(images) % columns), (1, 1), (1, 1), (0, 0)), constant_values=255)
    grid = np.concatenate([np.concatenate(row, 1) for row in cells.reshape(-1, columns, *cells.shape[1:])])
    file = io.BytesIO()
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", "elf")
    Image.fromarray(grid[..., 0] if grid.shape[-1] == 1 else grid).save(file, "png", pnginfo=signature)
    return file.getvalue()
