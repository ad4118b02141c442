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
# These are digests of the unpacked bytes, because Debian's copies differ from upstream's in their gzip headers.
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
        from sklearn.datasets import load_digits  # It is slow to import, and needed only once.

        digits = load_digits()
        images = np.round(digits.images * 255 / 16).astype(np.uint8)
        is_test = np.arange(len(images)) % 5 == 0
        return {
            "train": self._generate_examples(images[~is_test], digits.target[~is_test]),
            "test": self._generate_examples(images[is_test], digits.target[is_test]),
        }

    def _generate_examples(self, images: np.ndarray, labels: np.ndarray) -> Iterator[Any]:
        return _examples(images, labels)


class FashionMNIST(mnist.FashionMNIST, skip_registration=True):  # type: ignore[call-arg]
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), with the examples and the order that TFDS's builder gives."""

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        arrays = read_fashion_mnist(Path(self._data_dir_root))
        return {
            "train": _examples(arrays["train-images-idx3-ubyte"], arrays["train-labels-idx1-ubyte"]),
            "test": _examples(arrays["t10k-images-idx3-ubyte"], arrays["t10k-labels-idx1-ubyte"]),
        }


BUILDERS = {"digits": Digits, "fashion_mnist": FashionMNIST}


def read_fashion_mnist(root: Path) -> dict[str, np.ndarray]:
    """Returns the array in each of the data set's four files, by the file's name."""
    folders = [root, root / "downloads" / "manual", DEBIAN_FOLDER]
    return {name: _read_idx(name, folders, FashionMNIST.URL) for name in SHA256}


def _examples(images: np.ndarray, labels: np.ndarray) -> Iterator[Any]:
    # TFDS encodes a PIL image by itself, but hands an array to TensorFlow.
    for key, (image, label) in enumerate(zip(images, labels, strict=True)):
        yield key, {"image": Image.fromarray(image), "label": int(label)}


def _read_idx(name: str, folders: list[Path], url: str) -> np.ndarray:
    """Returns the array in one IDX file, from `folders` or else from `url`. $ELF_FASHION_MNIST overrides both."""
    override = os.environ.get("ELF_FASHION_MNIST", "")
    if "://" in override:
        path = None
        url = override
    elif override:
        path = _find_file(name, [Path(override).expanduser()])
        if not path:
            raise ConfigError(f"$ELF_FASHION_MNIST is {override!r}, which has no {name}.gz.")
    else:
        path = _find_file(name, folders)
    origin = str(path or f"{url.rstrip('/')}/{name}.gz")
    try:
        data = path.read_bytes() if path else _download(origin)
        if data.startswith(b"\x1f\x8b"):  # The name does not tell, since a browser may have unpacked the file.
            data = gzip.decompress(data)
        if hashlib.sha256(data).hexdigest() != SHA256[name]:
            raise ValueError("its checksum is wrong")
    except (OSError, ValueError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise ConfigError(
            f"cannot get Fashion-MNIST from {origin}: {error}. Install Debian's dataset-fashion-mnist, "
            "or set $ELF_FASHION_MNIST to a folder or an address that has its four files."
        ) from None
    # The header is four bytes, of which the last is the number of axes, and then the size of each axis.
    ndim = data[3]
    shape = np.frombuffer(data, ">u4", count=ndim, offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * ndim).reshape(shape)


def _find_file(name: str, folders: list[Path]) -> Path | None:
    for folder in folders:
        for path in (folder / f"{name}.gz", folder / name):
            if path.is_file():
                return path
    return None


def _download(url: str) -> bytes:
    print(f"Downloading {url}", file=sys.stderr)
    with urllib.request.urlopen(url, timeout=60) as response:
        return response.read()
