"""A folder of images, with one folder inside it for each class."""

import dataclasses
import hashlib
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from elf.data.source import Rows, Source
from elf.errors import ConfigError, listing, suggest, warn
from elf.storage import retries
from elf.task import Batch

_SUFFIXES = re.compile(r"\.(avif|bmp|gif|heic|jfif|jpe?g|p[gp]m|png|tiff?|webp)", re.IGNORECASE)
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


@dataclasses.dataclass(frozen=True)
class ImageFolder:
    classes: tuple[str, ...]
    files: list[tuple[Path, int]]

    def identity(self) -> object:
        """Returns a value that changes whenever a class or a file does."""
        stamps = []
        for path, label in self.files:
            stat = retries.retrying(path, path.stat)
            stamps.append((str(path), label, stat.st_size, stat.st_mtime_ns))
        return self.classes, stamps

    def read(self) -> Source:
        return Rows(self.files, _example, {"label": self.classes})


def scan(root: Path, classes: tuple[str, ...] | None) -> ImageFolder:
    """Lists the images under `root` with their labels.

    `classes` are those of the training data. With them, a folder that lacks a class still gives the others the same
    numbers as in training.
    """
    images = {}
    skipped = []
    for path in _files(root):
        name = unicodedata.normalize("NFC", path.relative_to(root).as_posix())
        if "/" in name and _SUFFIXES.fullmatch(path.suffix):
            images[name] = path
        else:
            skipped.append(name)
    if not images:
        raise ConfigError(
            f"{root} has no images in class folders. Lay them out as {root.name}/cat/1.jpg, {root.name}/dog/1.jpg."
        )
    if skipped:
        warn(f"{root}: left out files that are not images in a class folder: {listing(sorted(skipped))}.")
    folder_classes = sorted({name.partition("/")[0] for name in images})
    labels = {name: label for label, name in enumerate(classes or folder_classes)}
    for name in folder_classes:
        if name not in labels:
            raise ConfigError(f"{root} has a class {name!r} that the training data lacks. {suggest(name, labels)}")
    # Sorting by a hash of the name mixes the classes, so that a slice such as [:90%] holds all of them.
    order = sorted(images, key=lambda name: hashlib.sha256(os.fsencode(name)).digest())
    return ImageFolder(tuple(labels), [(images[name], labels[name.partition("/")[0]]) for name in order])


def _files(folder: Path, ancestors: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yields the files at any depth under a folder, except hidden ones and clutter. It follows links."""
    real_path = os.path.realpath(folder)
    if real_path in ancestors:  # A link to a folder above would loop forever.
        return
    try:
        entries = retries.retrying(folder, lambda: list(os.scandir(folder)))
    except OSError as error:
        raise ConfigError(f"cannot list {folder}: {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        if not retries.exists(entry.path):
            raise ConfigError(f"{entry.path} is a broken link. Fix or remove it.")
        if entry.is_dir():
            yield from _files(Path(entry.path), (*ancestors, real_path))
        else:
            yield Path(entry.path)


def _as_viewed(opened: Image.Image) -> Image.Image:
    """Returns the image as a viewer shows it: upright, in 8-bit RGB, and on a white background.

    Transparent pixels often store black, so dropping the alpha channel would hide a black drawing.
    """
    if opened.mode == "F" or (opened.mode == "I" and opened.format == "TIFF"):
        raise ValueError("its pixels have no fixed range; save it with 8 or 16 bits")
    image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):  # These pixels have 16 bits, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _pixels(path: Path) -> np.ndarray:
    # The file is read first, so that any error from Pillow is about the image and not about the disk.
    content = retries.retrying(path, path.read_bytes)
    try:
        with Image.open(io.BytesIO(content)) as opened:
            return np.asarray(_as_viewed(opened))
    except UnidentifiedImageError:
        raise ConfigError(
            f"cannot read the image {path} (Pillow does not know its format). Fix or remove it."
        ) from None
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(f"cannot read the image {path} ({error}). Fix or remove it.") from None


def _example(file: tuple[Path, int]) -> Batch:
    path, label = file
    try:
        return {"image": _pixels(path), "label": np.int64(label)}
    except FileNotFoundError:
        raise ConfigError(f"the image {path} was removed while elf was reading its folder. Start again.") from None
