import functools
import gzip
import hashlib
import http.server
import importlib.util
import os
import shutil
import sys
import threading

import numpy as np
import pytest
from sklearn.datasets import load_digits

import elf
from elf.data.formats import builders
from tests.data.sources import column, inputs


def test_digits_is_scikit_learns_set_with_every_fifth_image_held_out():
    found, digits = inputs("tfds:digits@train", eval="tfds:digits@test"), load_digits()
    test = [(int(e["label"]), *np.round(e["image"].ravel() / 255 * 16)) for e in found.evals["eval"].source]
    assert sorted(test) == sorted((y, *x) for x, y in zip(digits.data[::5], digits.target[::5], strict=True))
    assert (len(found.train.source), found.train.source.classes) == (1437, tuple("0123456789"))
    assert "tensorflow" not in sys.modules


def test_splits_take_tfds_own_slices_and_sums():
    labels = column("tfds:digits@test", "label")
    assert column("tfds:digits@test[:10%]+test[-3:]", "label") == labels[:36] + labels[-3:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("tfds:digits", "tfds:NAME@SPLIT"),
        ("tfds:digits@tset", "Did you mean 'test'"),
        ("tfds:digits@test[:200%]", "cannot take the split"),
        ("tfds:fashion_mnsit@train", "Did you mean 'fashion_mnist'"),
    ],
)
def test_a_wrong_name_or_split_gets_the_nearest_right_one(source, message):
    with pytest.raises(elf.ConfigError, match=message):
        inputs(source)


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="TensorFlow is installed")
def test_a_stock_set_that_needs_tensorflow_names_the_extra():
    with pytest.raises(elf.ConfigError, match=r"cifar10 is not prepared .*\[tfds-prepare\]"):
        inputs("tfds:cifar10@train")


@pytest.fixture
def tfrecords(tmp_path, request):
    """A directory that TensorFlow wrote: example i has the label i mod 3 and pixels of 10 i."""
    return shutil.copytree(request.config.rootpath / "tests/data/written_by_tensorflow", tmp_path / "tfds")


def test_tfrecords_are_read_without_tensorflow(tfrecords):
    source = inputs("tfds:squares@train", tfds_dir=str(tfrecords)).train.source
    found = [(e["name"], int(e["label"]), e["image"].shape, int(e["image"].max())) for e in source]
    assert sorted(found) == [(b"square %d" % i, i % 3, (2, 2, 1), 10 * i) for i in range(10)]
    assert column("tfds:squares@train[3:8]", "label", tfds_dir=str(tfrecords)) == [label for _, label, *_ in found[3:8]]


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data[:40] + b"?" + data[41:]])
def test_a_damaged_tfrecord_is_named(tfrecords, damage):
    file = sorted(tfrecords.glob("**/*.tfrecord*"))[-1]
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(elf.ConfigError, match=f"{file.name} is damaged"):
        inputs("tfds:squares@train", tfds_dir=str(tfrecords))


def test_a_damaged_array_record_is_named(tmp_path):
    inputs("tfds:digits@test[:1]")
    shutil.copytree(os.environ["TFDS_DATA_DIR"], tmp_path / "tfds")
    os.truncate(next(tmp_path.rglob("*test.array_record*")), 70_000)
    with pytest.raises(elf.ConfigError, match=r"cannot read the records in .*digits"):
        inputs("tfds:digits@test", tfds_dir=str(tmp_path / "tfds"))


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Four files in Fashion-MNIST's format, of five images each, on a loopback server."""
    folder, sums = tmp_path / "site", {}
    folder.mkdir()
    for name in builders.SHA256:
        array = np.arange(5, dtype=np.uint8)
        array = array.repeat(28 * 28).reshape(5, 28, 28) if "images" in name else array
        data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        (folder / f"{name}.gz").write_bytes(gzip.compress(data))
        sums[name] = hashlib.sha256(data).hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(builders, "SHA256", sums)
        monkeypatch.setattr(builders, "DEBIAN_FOLDER", tmp_path / "absent")
        monkeypatch.setattr(builders.FashionMNIST, "URL", f"http://127.0.0.1:{server.server_port}/")
        yield folder
        server.shutdown()


def test_fashion_mnist_is_downloaded_once_where_there_is_no_copy(tmp_path, served, capsys):
    for downloads in (4, 0):
        source = inputs("tfds:fashion_mnist@test", tfds_dir=str(tmp_path / "tfds")).train.source
        assert sorted((e["label"], e["image"].max()) for e in source) == [(i, i) for i in range(5)]
        assert capsys.readouterr().err.count("Downloading") == downloads


def test_a_given_folder_is_used_without_a_download(tmp_path, served, monkeypatch, capsys):
    monkeypatch.setenv("ELF_FASHION_MNIST", str(served))
    assert len(column("tfds:fashion_mnist@train", "label", tfds_dir=str(tmp_path / "tfds"))) == 5
    assert "Downloading" not in "".join(capsys.readouterr())


def test_a_bad_download_is_refused_and_the_next_try_works(tmp_path, served):
    file = served / "t10k-labels-idx1-ubyte.gz"
    good = file.read_bytes()
    file.write_text("<html>Please log in</html>")
    with pytest.raises(elf.ConfigError, match=f"{file.name}: its checksum is wrong"):
        inputs("tfds:fashion_mnist@test", tfds_dir=str(tmp_path / "tfds"))
    file.write_bytes(good)
    assert len(column("tfds:fashion_mnist@test", "label", tfds_dir=str(tmp_path / "tfds"))) == 5


@pytest.mark.skipif(not builders.DEBIAN_FOLDER.is_dir(), reason="Debian's dataset-fashion-mnist is not installed")
def test_debians_files_are_found_and_have_the_checksums_that_elf_expects(tmp_path):
    arrays = builders.read_fashion_mnist(tmp_path)
    assert arrays["train-images-idx3-ubyte"].shape == (60_000, 28, 28)
    assert np.bincount(arrays["t10k-labels-idx1-ubyte"]).tolist() == [1000] * 10
