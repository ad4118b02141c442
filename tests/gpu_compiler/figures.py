"""Compiles two-layer models for 16 H100s, and prints their figures as JSON. It needs the extra `plan`."""

import json
import re

import numpy as np

from elf import mesh
from scripts.bench import _baseline
from scripts.bench._compiled import H100, elf_step, hand_written

DETERMINISTIC = re.compile(r'"force_deterministic": ?true')
CONTEXT = 1536  # No other axis has this length.
SIZES = {"layers": 2, "heads": 16, "width": 2048, "mlp_width": 5464, "context": CONTEXT}  # 16 does not divide 5,464.
TASK = SIZES | {"tokenizer": "distilbert/distilgpt2", "positions": "rope", "norm": "rms", "activation": "swiglu"}
KEYS = {
    "extends": "gpt2_small",
    "task": TASK | {"tied": False, "scan": True, "remat": True, "loss_chunk": 256},
    "batch_size": 32,
    "accumulation": {"steps": 1},
    "mesh": {"data": 1, "fsdp": 16},
}
VARIANTS = {
    "elf": [],
    "muon": ["optimizer.name=muon"],
    "dots": ["task.remat=dots", "task.kv_heads=4"],
    "float32": ["precision=float32"],
    "accumulating": [
        *("mesh.fsdp=1", "mesh.data=16", "accumulation.steps=2"),
        *("task.tied=true", "task.scan=false", "task.remat=false", "task.loss_chunk=null", "task.positions=learned"),
    ],
}
VARIANTS["accumulating in chunks"] = [*VARIANTS["accumulating"], "task.loss_chunk=256"]
VARIANTS["accumulating, untied"] = [*VARIANTS["accumulating in chunks"], "task.tied=false"]


def figures(step):
    kernels = step.program.total(lambda line: "__cudnn$fmha" in line.attributes)
    return {
        "memory": step.memory_bytes,
        "sent": step.program.sent_bytes(),
        "float32 products": len(step.float32_products()),
        "scores": len(step.scores(2, CONTEXT)),
        "kernel calls": kernels,
        "deterministic kernel calls": step.program.total(lambda line: bool(DETERMINISTIC.search(line.attributes))),
        "narrow sums": len(step.narrow_sums()),
        "host waits": step.host_waits(),
        "reductions": step.reductions() if step.parameters else None,
    }


if __name__ == "__main__":
    mesh.simulate(16)
    data = {"input_ids": np.ones((64, CONTEXT), np.int32)}
    steps = {name: elf_step(KEYS, data, *flags) for name, flags in VARIANTS.items()}
    by_hand = _baseline.lower_step(_baseline.Model(**SIZES, vocabulary=50_304), H100.devices(16), rows=32)
    steps["by hand"] = hand_written(*by_hand, 16)
    print(json.dumps({name: figures(step) for name, step in steps.items()}))
