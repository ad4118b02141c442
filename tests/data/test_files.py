import shutil
import unicodedata

import numpy as np
import pyarrow
import pytest
from PIL import Image

import elf
from tests import runs
from tests.data.sources import column, inputs


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "rows"),
    [("", range(10)), ("[:90%]", range(9)), ("[-10%:]", [9]), ("[2:4]", [2, 3]), ("[ 25% : -6 ]", [2, 3])],
)
def test_a_slice_takes_rows(suffix, rows):
    np.savez("données d'été.npz", x=np.arange(10))
    assert column(f"données d'été.npz{suffix}", "x") == list(rows)


def test_an_npz_reads_alike_compressed_big_endian_or_named_on_a_mac():
    np.savez_compressed(unicodedata.normalize("NFD", "é.npz"), x=np.arange(3, dtype=">i4"), name=["a", "b", "c"])
    source = inputs(unicodedata.normalize("NFC", "é.npz")).train.source
    assert list(source) == [{"x": 0, "name": "a"}, {"x": 1, "name": "b"}, {"x": 2, "name": "c"}]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("dta.npz", "no file or folder 'dta.npz'. Did you mean 'data.npz'"),
        ("data.npz[5]", "A slice is written as in"),
        ("data.npz[:11]", "row 11, but there are only 10"),
        ("data.npz[5:5]", "no examples"),
        ("cut.npz", "not a whole .npz file"),
        ("uneven.npz", "x has 10, y has 3"),
        ("objects.npz", "Python objects"),
        ("table.csv", "A source is a .parquet"),
        ("python:tests.toys:blob", "Did you mean 'blobs'"),
        ("python:nowhere:data", "no module 'nowhere'"),
    ],
)
def test_a_bad_source_is_named_with_its_key(tmp_path, source, message):
    np.savez("data.npz", x=np.arange(10))
    np.savez("uneven.npz", x=np.arange(10), y=np.arange(3))
    np.savez("objects.npz", x=np.array([{}, {}]))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "data.npz").read_bytes()[:-30])
    (tmp_path / "table.csv").write_text("x\n1\n")
    with pytest.raises(elf.ConfigError, match=f"^data.train: .*{message}"):
        inputs(source)


def picture(path, value=0, mode="RGB", size=(4, 4), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, value).convert(mode).save(path, **options)


def shades(source):
    return sorted((source.classes[example["label"]], int(example["image"].max())) for example in source)


def test_an_image_folder_as_people_keep_it_reads_like_a_clean_one(tmp_path):
    root = tmp_path / "my photos"
    picture(root / "café" / "a.png", 10)
    picture(root / "café" / "more" / "B.PNG", 20, "RGBA")
    picture(root / "dog" / "c.gif", 30, "P")
    picture(root / "dog" / "d.bmp", 40, "L")
    Image.fromarray(np.full((4, 4), 50 * 257, np.uint16)).save(root / "dog" / "deep.png")
    for clutter in (".DS_Store", "dog/Thumbs.db", "dog/._d.bmp", "__MACOSX/dog/._c.gif", ".ipynb_checkpoints/a.png"):
        (root / clutter).parent.mkdir(parents=True, exist_ok=True)
        (root / clutter).write_bytes(b"\0")
    (root / "dog" / "notes.txt").write_text("good dogs")
    with pytest.warns(UserWarning, match=r"left out.*: dog/notes\.txt\.$"):
        source = inputs("my photos/").train.source
    assert shades(source) == [("café", 10), ("café", 20), ("dog", 30), ("dog", 40), ("dog", 50)]
    assert source.take(np.arange(5))["image"].shape == (5, 4, 4, 3)


DRAWING = np.uint8([[0, 255], [255, 0]]).repeat(8, 0).repeat(8, 1)
INK = np.dstack([0 * DRAWING, 255 - DRAWING])  # all black, and transparent where it looks white


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("a.png", Image.fromarray(INK), {}),
        ("a.webp", Image.fromarray(INK).convert("RGBA"), {"lossless": True}),
        ("a.gif", Image.fromarray(DRAWING // 255).convert("P"), {"transparency": 1}),
        ("a.gif", Image.fromarray(DRAWING), {"save_all": True, "append_images": [Image.new("L", (16, 16))]}),
        ("a.JPEG", Image.fromarray(DRAWING).convert("CMYK"), {"quality": 100, "progressive": True}),
        ("a.jpg", Image.fromarray(DRAWING), {"format": "PNG"}),
        ("a.bmp", Image.fromarray(DRAWING > 0), {}),
        ("a.tif", Image.fromarray(257 * DRAWING.astype(np.uint16)), {"compression": "tiff_lzw"}),
        ("a.pgm", Image.fromarray(257 * DRAWING.astype(np.uint16)), {}),
    ],
)
def test_an_image_is_read_as_it_looks_however_it_was_saved(tmp_path, name, image, options):
    (tmp_path / "photos/a").mkdir(parents=True)
    image.save(tmp_path / "photos/a" / name, **options)
    np.testing.assert_allclose(inputs("photos").train.source[0]["image"], np.dstack([DRAWING] * 3), atol=1)


@pytest.mark.parametrize("mode", ["F", "I"])
def test_an_image_with_no_fixed_range_is_refused(tmp_path, mode):
    picture(tmp_path / "photos/a/1.tif", 1, mode)
    with pytest.raises(elf.ConfigError, match=r"1\.tif .*no fixed range"):
        inputs("photos")


def test_a_photo_is_turned_as_its_camera_says(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(tmp_path / "photos" / "a" / "1.jpg", size=(6, 2), exif=exif)
    assert inputs("photos").train.source[0]["image"].shape == (6, 2, 3)


def test_an_evaluation_folder_is_numbered_by_the_training_classes(tmp_path):
    for name in ("train/a", "train/b", "test/b", "odd/c"):
        picture(tmp_path / name / "1.png")
    assert inputs("train", eval="test").evals["eval"].source[0]["label"] == 1
    with pytest.raises(elf.ConfigError, match=r"data\.eval: .* class 'c' that the training data lacks"):
        inputs("train", eval="odd")


def test_a_broken_image_is_named(tmp_path):
    picture(tmp_path / "photos" / "a" / "1.png")
    (tmp_path / "photos" / "a" / "2.png").write_text("<html>404</html>")
    with pytest.raises(elf.ConfigError, match=r"cannot read the image .*2\.png"):
        inputs("photos")


def test_a_changed_image_is_never_read_from_the_cache(tmp_path):
    picture(tmp_path / "photos" / "a" / "1.png", 1)
    assert shades(inputs("photos").train.source) == [("a", 1)]
    picture(tmp_path / "photos" / "a" / "1.png", 2)
    assert shades(inputs("photos").train.source) == [("a", 2)]


def test_an_array_whose_name_is_damaged_is_not_left_out(tmp_path):
    np.savez("data.npz", x=[1], weight=[0])
    before, _, after = (tmp_path / "data.npz").read_bytes().rpartition(b"weight.npy")
    (tmp_path / "data.npz").write_bytes(before + b"weight.npx" + after)
    with pytest.raises(elf.ConfigError, match=r"not a whole \.npz file"):
        inputs("data.npz")


def test_a_table_with_an_offset_beyond_its_file_is_named(tmp_path):
    table = shutil.copytree(runs.ROOT / "tests/data/written_by_datasets/pairs/train", tmp_path / "pairs")
    rows = pyarrow.table({"text": ["a" * 77, "b", "c"]})
    shard = next(table.glob("*00000-of*"))
    with pyarrow.ipc.new_stream(str(shard), rows.schema) as stream:
        stream.write_table(rows)
    shard.write_bytes(shard.read_bytes().replace(np.int32([77, 78]).tobytes(), np.int32([2**30, 78]).tobytes()))
    with pytest.raises(elf.ConfigError, match=r"cannot read row 0 of .*pairs"):
        inputs(table)
