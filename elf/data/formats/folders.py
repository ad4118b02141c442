"""A folder of images, with one folder inside it for each class, or without classes."""

import dataclasses
import hashlib
import os
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from elf.data.formats import images
from elf.data.source import Rows, Source
from elf.errors import ConfigError, listing, suggest, warn
from elf.storage import retries
from elf.task import Batch


@dataclasses.dataclass(frozen=True)
class ImageFolder:
    classes: tuple[str, ...]
    files: list[tuple[str, int | None]]
    """Each image's relative name and its label, in the order of the rows."""

    def read(self, root: Path) -> Source:
        class_names = {"label": self.classes} if self.classes else {}
        return Rows(self.files, lambda file: _example(root / file[0], file[1]), class_names, self.namer(root))

    def namer(self, root: object) -> "_Namer":
        return _Namer(str(root), self.files)


@dataclasses.dataclass(frozen=True)
class _Namer:
    root: str
    files: list[tuple[str, int | None]]

    def __call__(self, index: int) -> str:
        return f"{self.root}/{self.files[index][0]}"


def arrange(root: object, names: Collection[str], classes: tuple[str, ...] | None) -> ImageFolder:
    """Returns the images among these relative names, with their labels.

    `classes` are those of the training data. With them, a folder that lacks a class still gives the others the same
    numbers as in training.
    """
    has_classes = any("/" in name and images.is_image(name) for name in names)
    found = {}
    skipped = []
    for name in names:
        normal = unicodedata.normalize("NFC", name)
        if images.is_image(name) and ("/" in name) == has_classes:
            found[normal] = name
        else:
            skipped.append(normal)
    if skipped:
        wanted = "images in a class folder" if has_classes else "images"
        warn(f"{root}: left out files that are not {wanted}: {listing(sorted(skipped))}.")
    labels = _labels(root, found, classes) if has_classes else {}
    # Sorting by a hash of the name mixes the classes, so that a slice such as [:90%] holds all of them.
    order = sorted(found, key=lambda name: hashlib.sha256(os.fsencode(name)).digest())
    return ImageFolder(tuple(labels), [(found[name], labels.get(name.partition("/")[0])) for name in order])


def refuse_loose_images(root: object, image_names: Collection[str]) -> None:
    """Refuses a folder whose images lie mostly beside its class folders. Only the few inside those would be read."""
    inside = [name for name in image_names if "/" in name]
    if 0 < len(inside) < len(image_names) / 2:
        raise ConfigError(
            f"{root} has {len(image_names) - len(inside):,} images outside any class folder, which would be left out "
            f"for the sake of {listing(sorted(inside), 3)}. Put each image in a class folder, or none."
        )


def _labels(root: object, found: Mapping[str, str], classes: tuple[str, ...] | None) -> dict[str, int]:
    folder_classes = sorted({name.partition("/")[0] for name in found})
    labels = {name: label for label, name in enumerate(classes or folder_classes)}
    for name in folder_classes:
        if name not in labels:
            raise ConfigError(f"{root} has a class {name!r} that the training data lacks. {suggest(name, labels)}")
    return labels


def _example(path: Path, label: int | None) -> Batch:
    try:
        # The file is read first, so that any error from Pillow is about the image and not about the disk.
        content = retries.retrying(path, path.read_bytes)
    except FileNotFoundError:
        raise ConfigError(f"the image {path} was removed while elf was reading its folder. Start again.") from None
    example = {"image": images.decode(content, str(path))}
    return example if label is None else example | {"label": np.int64(label)}
