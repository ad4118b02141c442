"""TFDS builders for the two data sets that elf prepares by itself, without TensorFlow."""

import gzip
import hashlib
import http.client
import os
import sys
import urllib.request
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.image_classification import mnist

from elf.errors import ConfigError

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
# Of the unpacked bytes: Debian's copies differ from upstream's in their gzip headers.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


class Digits(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """scikit-learn's 1,797 handwritten digits of 8 x 8 pixels. Every fifth one is held out as `test`."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> Any:
        features = {"image": tfds.features.Image(shape=(8, 8, 1)), "label": tfds.features.ClassLabel(num_classes=10)}
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            citation="Alpaydin and Kaynak (1998), Optical Recognition of Handwritten Digits, "
            "UCI Machine Learning Repository.",
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        from sklearn.datasets import load_digits  # slow to import, and needed once

        digits = load_digits()
        images = np.round(digits.images * 255 / 16).astype(np.uint8)
        test = np.arange(len(images)) % 5 == 0
        return {
            name: self._generate_examples(images[rows], digits.target[rows])
            for name, rows in (("train", ~test), ("test", test))
        }

    def _generate_examples(self, images: np.ndarray, labels: np.ndarray) -> Iterator[Any]:
        return _examples(images, labels)


class FashionMNIST(mnist.FashionMNIST, skip_registration=True):  # type: ignore[call-arg]
    """TFDS's own data set, with the same examples in the same order (Xiao, Rasul and Vollgraf, 2017)."""

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        arrays = read_fashion_mnist(Path(self._data_dir_root))
        return {
            split: _examples(arrays[f"{stem}-images-idx3-ubyte"], arrays[f"{stem}-labels-idx1-ubyte"])
            for split, stem in (("train", "train"), ("test", "t10k"))
        }


BUILDERS = {"digits": Digits, "fashion_mnist": FashionMNIST}


def read_fashion_mnist(root: Path) -> dict[str, np.ndarray]:
    return {name: _idx(name, [root, root / "downloads" / "manual", DEBIAN_FOLDER], FashionMNIST.URL) for name in SHA256}


def _examples(images: np.ndarray, labels: np.ndarray) -> Iterator[Any]:
    # TFDS encodes a PIL image by itself, but hands an array to TensorFlow.
    for key, (image, label) in enumerate(zip(images, labels, strict=True)):
        yield key, {"image": Image.fromarray(image), "label": int(label)}


def _idx(name: str, folders: list[Path], url: str) -> np.ndarray:
    """One of the four files, from the folder or address in $ELF_FASHION_MNIST, a known folder, or its authors."""
    given = os.environ.get("ELF_FASHION_MNIST", "")
    if "://" in given:
        folders, url = [], given
    elif given:
        folders, url = [Path(given).expanduser()], ""
    path = next((p for folder in folders for p in (folder / f"{name}.gz", folder / name) if p.is_file()), None)
    if not path and not url:
        raise ConfigError(f"$ELF_FASHION_MNIST is {given!r}, which has no {name}.gz.")
    origin = str(path or f"{url.rstrip('/')}/{name}.gz")
    try:
        data = path.read_bytes() if path else _download(origin)
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data  # browsers unpack them
        if hashlib.sha256(data).hexdigest() != SHA256[name]:
            raise ValueError("its checksum is wrong")
    except (OSError, ValueError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise ConfigError(
            f"cannot get Fashion-MNIST from {origin}: {error}. Install Debian's dataset-fashion-mnist, "
            "or set $ELF_FASHION_MNIST to a folder or an address that has its four files."
        ) from None
    axes = data[3]
    return np.frombuffer(data, np.uint8, offset=4 + 4 * axes).reshape(np.frombuffer(data, ">u4", axes, 4))


def _download(url: str) -> bytes:
    print(f"Downloading {url}", file=sys.stderr)
    with urllib.request.urlopen(url, timeout=60) as response:
        return response.read()
