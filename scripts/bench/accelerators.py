"""What one H100 holds, computes and sends in a step, by XLA's GPU compiler. Nothing runs, and nothing is timed.

It needs the extra `plan`, and GPT-2's tokenizer. Words as arguments choose the lines whose names have them.
"""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable

import numpy as np

import elf
from elf import mesh
from scripts.bench import _baseline
from scripts.bench._compiled import H100, Step, elf_step, estimated_bytes, hand_written
from scripts.bench._gpu_works import GPT2_SMALL, LLAMA_1B, Decoder
from scripts.bench._shared import reporting

IDS = {"input_ids": np.random.default_rng(0).integers(2, 32_000, size=(4096, 1024), dtype=np.int32)}
# The model in docs/lm.md, with two rows for each device.
LARGE = {
    "extends": "gpt2_small",
    "task": {"layers": 32, "heads": 32, "width": 4096, "context": 4096, "positions": "rope", "norm": "rms"}
    | {"activation": "swiglu", "tied": False, "scan": True, "remat": True, "loss_chunk": 512},
    "batch_size": 128,
    "accumulation": {"steps": 1},
    "mesh": {"data": 1, "fsdp": 64},
}
PRESETS = {
    "gpt2_small": {"extends": "gpt2_small", "mesh": {"data": 8}},
    "flow_owt": {"extends": "flow_owt", "steps": 95_000, "mesh": {"data": 32}},
}
MESHES = {
    "fsdp 64": (),
    "fsdp 128": ("mesh.fsdp=128", "batch_size=256"),
    "fsdp 64 x tensor 4": ("mesh.tensor=4", "batch_size=512"),
    "data 4 x fsdp 64": ("mesh.data=4", "batch_size=512"),
}


@functools.cache
def large(*flags: str) -> Step:
    return elf_step(LARGE, IDS, *flags)


@functools.cache
def preset(name: str) -> Step:
    return elf_step(PRESETS[name], IDS)


def baseline(context: int = 4096, *, keeps_products: bool = False) -> Step:
    sizes = {"layers": 32, "heads": 32, "width": 4096, "mlp_width": 10_944, "vocabulary": 50_304}
    model = _baseline.Model(**sizes, context=context, keeps_products=keeps_products)
    return hand_written(*_baseline.lower_step(model, H100.devices(64), rows=128), 64)


def muon_against_adamw(*flags: str) -> str:
    adamw, muon = large(*flags), large(*flags, "optimizer.name=muon")
    more_memory = (muon.memory_bytes - adamw.memory_bytes) / 1e9
    more_sent = muon.program.sent_bytes() / adamw.program.sent_bytes() - 1
    return f"{more_memory:+.2f} GB and {more_sent:+.1%} sent. AdamW: {adamw}. Muon: {muon}"


def waste(step: Step, rows: int, *lengths: int) -> str:
    scores = sum(len(step.scores(rows, length)) for length in lengths)
    return (
        f"{step}; {len(step.float32_products())} of {len(step.products())} products in float32, {scores} arrays of "
        f"scores, {step.host_waits()} waits for the host, {step.copied_bytes() / 1e9:.2f} GB copied"
    )


def gpt2_small() -> str:
    step = preset("gpt2_small")
    return f"{step.reductions():.2f} reductions; {waste(step, 4, 1024)}"


def flow_owt() -> str:
    step = preset("flow_owt")
    return waste(step, 16, 1024, 1036)  # The encoder's length, and the network's with its prefix.


def moved(decoder: Decoder) -> str:
    step = elf_step(decoder.config(), {"input_ids": IDS["input_ids"] % 256})
    return f"{step.moved_bytes() / 1e9:,.0f} GB, with {len(step.narrow_sums())} sums in 16 bits; {step}"


def estimates() -> str:
    ratios = {}
    for flags in [(), ("task.context=8192",), ("task.remat=dots",), MESHES["fsdp 64 x tensor 4"]]:
        ratios[" ".join(["7B", *flags])] = estimated_bytes(LARGE, IDS, *flags) / large(*flags).memory_bytes
    for name, keys in PRESETS.items():
        ratios[name] = estimated_bytes(keys, IDS) / preset(name).memory_bytes
    return "; ".join(f"{ratio:.2f} for {name}" for name, ratio in ratios.items())


LINES: dict[str, Callable[[], object]] = {
    "7B (at most 7.5 GB, sends at most 41)": large,
    "7B, hand-written": baseline,
    "7B, no loss_chunk (sends at most 41)": lambda: large("task.loss_chunk=null"),
    "7B, loss_chunk 128 (sends at most 41)": lambda: large("task.loss_chunk=128"),
    "7B, context 8,192 (sends at most 41, no waste)": lambda: waste(large("task.context=8192"), 2, 8192),
    "7B, context 8,192, hand-written": lambda: baseline(8192),
    "7B, remat attention": lambda: large("task.remat=attention"),
    "7B, remat dots (at most 30 GB and 360 TFLOP)": lambda: large("task.remat=dots"),
    "7B, remat dots, hand-written": lambda: baseline(keeps_products=True),
    **{
        f"7B, Muon against AdamW on {name} (within 1 GB and 5%)": functools.partial(muon_against_adamw, *flags)
        for name, flags in MESHES.items()
    },
    "gpt2_small on 8 (one reduction, no waste)": gpt2_small,
    "flow_owt on 32 (no waste)": flow_owt,
    "gpt2_small on 1, moved outside matmuls and attention (at most 650 GB)": lambda: moved(GPT2_SMALL),
    "1B Llama with Llama 3's vocabulary, moved outside matmuls and attention (at most 430 GB)": lambda: moved(
        dataclasses.replace(LLAMA_1B, table_rows=128_256, micro_batches=4)
    ),
    "A plan's estimate of the memory / the compiler's": estimates,
}

if __name__ == "__main__":
    python = os.environ.pop("ELF_PLAN_PYTHON", None)  # `make bench` keeps the GPU compiler in another environment.
    if python and os.path.exists(python):
        os.execv(python, [python, "-m", __spec__.name, *sys.argv[1:]])
    try:
        H100.check(64)
    except elf.ConfigError as error:
        print(f"Skipped: {error}")
        raise SystemExit(0) from None
    mesh.simulate(256)
    with reporting() as report:
        for name, line in LINES.items():
            if all(word in name for word in sys.argv[1:]):
                report(f"{name}: {line()}")
