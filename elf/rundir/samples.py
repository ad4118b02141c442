"""Stores what a task's `sample` made, and reads it back: texts as a JSON list, and images as one PNG."""

import collections
import itertools
import json
import re
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from elf import pictures
from elf.errors import warn
from elf.pictures import Picture
from elf.storage import files

Samples = list[str] | Picture


def name_of(step: int, weights: str) -> str:
    """Returns the name under which a run stores these samples, such as `600-ema`."""
    return f"{step}-{weights}"


def write(folder: Path, name: str, samples: Samples) -> Path:
    """Writes the samples under a name such as `600-ema`, and returns their file."""
    if isinstance(samples, Picture):
        suffix, content = "png", samples.png
    else:
        suffix, content = "json", json.dumps(samples, indent=0).encode()
    path = folder / f"{name.replace(':', '-')}.{suffix}"
    with files.atomic_write(path) as unfinished:
        unfinished.write_bytes(content)
    return path


def find(folder: Path) -> dict[str, dict[int, Path]]:
    """Returns the files by the name of their weights, and then by step."""
    found: dict[str, dict[int, Path]] = collections.defaultdict(dict)
    for file in sorted(folder.glob("[0-9]*")):
        step, _, weights = file.stem.partition("-")
        if step.isdecimal():
            found[weights][int(step)] = file
    return found


def read(file: Path) -> list[str] | bytes | None:
    """Returns texts, or the bytes of a PNG. It warns of a file that cannot be read."""
    try:
        content = file.read_bytes()
        return content if file.suffix == ".png" else list(map(str, json.loads(content)))
    except (OSError, ValueError, TypeError):
        warn(f"{file} cannot be read, and is left out.")
        return None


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
            return picture.info.get("Software") == pictures.SOFTWARE
    except FileNotFoundError:
        return True
    except (UnidentifiedImageError, IsADirectoryError):
        return False
