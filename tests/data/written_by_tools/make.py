"""Writes the files beside it with `datasets`, `webdataset`, and the programs zstd and gzip. The tests need none."""

import json
import os
import subprocess
from pathlib import Path

import datasets
import numpy as np
import webdataset
from PIL import Image

os.chdir(Path(__file__).parent)
rows = [{"text": f"Grüße {n} 語", "id": n, "x": [n, n + 0.5]} for n in range(6)]
for number in (0, 1):
    part = rows[3 * number : 3 * number + 3]
    datasets.Dataset.from_list(part).to_parquet(f"rows-{number}.parquet")
    lines = [json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in part]
    for program, suffix in (("zstd", "zst"), ("gzip", "gz")):
        # Each line is compressed by itself, as when compressed files are concatenated.
        frames = [subprocess.run([program], input=line, capture_output=True, check=True).stdout for line in lines]
        Path(f"rows-{number}.jsonl.{suffix}").write_bytes(b"".join(frames))

images = [Image.fromarray(np.full((4, 4, 3), 40 * n, np.uint8)) for n in range(6)]
images[1] = images[1].convert("L")
labels = [n % 2 for n in range(6)]
features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["dog", "cat"])})
table = datasets.Dataset.from_dict({"image": images, "label": labels}, features)
for number in (0, 1):
    table.shard(2, number).to_parquet(f"photos-{number}.parquet", batch_size=2)

with webdataset.ShardWriter("photos-%06d.tar", maxcount=3, user="", group="", mtime=0) as writer:
    for n, (image, label) in enumerate(zip(images, labels, strict=True)):
        sample = {
            "png": image,
            "cls": label,
            "txt": f"Grüße {n}",
            "json": {"score": n / 2},
            "depth.npy": np.ones(2) * n,
        }
        writer.write({"__key__": f"set.v1/{n:03}", **sample})
