"""Whether the memory of `elf predict` grows with the data. It needs Linux."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import elf
from scripts.bench._shared import reporting, spread

ROWS = 200_000
CLASSES = 100


def write_rows(path: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    pixels = pa.FixedSizeListArray.from_arrays(rng.normal(size=16 * count).astype(np.float32), 16)
    pq.write_table(pa.table({"image": pixels, "label": rng.integers(CLASSES, size=count)}), path, row_group_size=50_000)
    return path


def peak_memory(run: Path, data: Path) -> int:
    """Pages of mapped files do not count, since the system takes them back whenever it needs them."""
    command = [sys.executable, "-m", "elf", "predict", f"--workdir={run}", f"--data={data}", f"--out={run}/out.parquet"]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.02)
    assert process.returncode == 0
    return peak


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small, large = write_rows(folder / "small.parquet", ROWS), write_rows(folder / "large.parquet", 10 * ROWS)
        config = {
            "task": {"name": "classify", "model": "mlp", "widths": [32], "classes": CLASSES},
            "data": {"train": f"{small}[:1000]", "cache_dir": f"{folder}/cache"},
            "steps": 2,
            "batch_size": 512,
        }
        with reporting():
            elf.train(config, folder / "run")
        ratios = [peak_memory(folder / "run", large) / peak_memory(folder / "run", small) for _ in range(3)]
    print(f"Peak memory of elf predict on {10 * ROWS:,} rows / on {ROWS:,}: {spread(ratios)}")
