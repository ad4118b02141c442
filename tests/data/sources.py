"""Opening a source as a run does, without training on it, and writing rows in each format."""

import contextlib
import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from tests import runs, toys


def inputs(train, task=None, **data):
    train = train if isinstance(train, list) else str(train)
    return runs.inputs({"steps": 1, "batch_size": 1, "data": {"train": train, **data}}, task or toys.Linear())


def column(train, name, task=None, **data):
    with contextlib.closing(inputs(train, task, **data)) as opened:
        return [np.asarray(example[name]).tolist() for example in opened.train.source]


def log_every(steps):
    return runs.config()["log"] | {"every": steps}


def write(path, rows):
    """Writes dicts in the format that the name ends with."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode() if ".json" in path.name else b""
    match path.suffix:
        case ".jsonl":
            path.write_bytes(lines)
        case ".gz":
            path.write_bytes(gzip.compress(lines))
        case ".zst":
            path.write_bytes(pyarrow.compress(lines, "zstd", asbytes=True))
        case ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=4)
        case ".npz":
            np.savez(path, **{name: [row[name] for row in rows] for name in rows[0]})
        case ".tar":
            write_tar(path, {f"{number:04}.json": json.dumps(row).encode() for number, row in enumerate(rows)})
    return path


def write_shards(pattern, rows, sizes):
    """`pattern` has {} for a shard's number."""
    ends = np.cumsum(sizes)
    for number, (size, end) in enumerate(zip(sizes, ends, strict=True)):
        write(str(pattern).format(f"{number:03}"), rows[end - size : end])
    return str(pattern).format("*")


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def png(shade, size=4):
    file = io.BytesIO()
    Image.new("RGB", (size, size), (shade,) * 3).save(file, "png")
    return file.getvalue()


def entries(cache):
    """When each entry of a cache was made, by its name."""
    return {path.parent.name: path.stat().st_mtime_ns for path in Path(cache).glob("*/index.json")}
