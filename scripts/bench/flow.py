"""What ELF-B's step costs, as traced and as compiled for this machine, in float32 like the original."""

import tempfile
from pathlib import Path

import numpy as np

from elf.cluster.signals import StopSignals
from elf.config import layers
from elf.config.schema import validate
from elf.diagnostics.programs import count_flops
from elf.rundir.directory import RunDir
from elf.trainer.build import Job, build
from elf.trainer.config import Config
from elf.trainer.inputs import Arguments


def job(rows: int, **task: object) -> Job:
    keys = {
        "extends": "flow_owt",
        "precision": "float32",
        "steps": 1000,
        "batch_size": rows,
        "task": {"num_samples": 0, **task},
    }
    with tempfile.TemporaryDirectory() as folder:
        config = validate(Config, layers.read(keys | {"mesh": {"data": 1}, "data": {"cache_dir": folder}}).values)
        return build(
            config, Arguments(train_data={"input_ids": np.full((8, 1024), 5)}), RunDir(Path(folder)), StopSignals()
        )


if __name__ == "__main__":
    flops = count_flops(job(8).program.traced.jaxpr)["model"]
    print(f"GFLOP a row (at most 830; the original takes 1072): {flops / 8e9:.0f}", flush=True)
    held = job(4, row_group=4, remat=True).program.lowered.compile().memory_analysis().temp_size_in_bytes
    print(f"GB of temporaries at 4 rows, rematerialised (at most 3; the original takes 9.6): {held / 1e9:.2f}")
