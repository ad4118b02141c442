"""Compiles ELF-B's step for 32 devices, and plans ELF-L and a model of 7 billion parameters for 256."""

import os
import subprocess
import sys
import time
from pathlib import Path

from scripts.reproduce._shared import data, fresh_folder

SEVEN_BILLION = "{name: lm, tokenizer: google-t5/t5-small, context: 4096, layers: 32, heads: 32, width: 4096, "
SEVEN_BILLION += (
    "activation: swiglu, norm: rms, positions: rope, tied: false, scan: true, remat: true, loss_chunk: 512}"
)
PLANS = {
    "ELF-L": ["--config=flow_owt", "--config.task.model=ELF-L", "--config.task.row_group=2", "--config.mesh.fsdp=8"],
    "7B": [
        "--config=gpt2_small",
        f"--config.task={SEVEN_BILLION}",
        "--config.mesh.fsdp=64",
        "--config.batch_size=1024",
    ],
}


def compile_elf_b(text: Path, workdir: Path) -> None:
    from elf import mesh
    from elf.cluster.signals import StopSignals
    from elf.config import layers
    from elf.config.schema import validate
    from elf.rundir.directory import RunDir
    from elf.trainer.build import build
    from elf.trainer.config import Config
    from elf.trainer.inputs import Arguments

    mesh.simulate(32)
    config = validate(
        Config, layers.read({"extends": "flow_owt", "data": {"train": str(text)}, "steps": 95_000}).values
    )
    job, started = build(config, Arguments(), RunDir(workdir), StopSignals()), time.monotonic()
    program = job.program.lowered.compile()
    took, code = time.monotonic() - started, program.as_text()
    moves = {kind: code.count(f" {kind}(") for kind in ("all-reduce", "all-gather", "all-to-all", "collective-permute")}
    print(f"ELF-B's step compiles for {job.learner.mesh.size} devices in {took:.0f} s, with {moves}.")


def plan(name: str, text: Path) -> None:
    flags = [
        *PLANS[name],
        f"--config.data={{train: '{text}'}}",
        "--config.steps=50000",
        "--config.accumulation.steps=1",
    ]
    started = time.monotonic()
    command = [sys.executable, "-m", "elf", "plan", "--devices=256", "--device_memory=80GB", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and usage.ru_maxrss * 1024 < 8e9
    print(f"\nThe plan for {name} takes {time.monotonic() - started:.0f} s and {usage.ru_maxrss * 1024 / 1e9:.1f} GB.")
    print(output[output.index("Parameters:") :], flush=True)


if __name__ == "__main__":
    corpus = data("tinyshakespeare") / "input.txt"
    with fresh_folder() as folder:
        (folder / "a.txt").write_text(corpus.read_text() * 14)  # a batch of four million tokens
        for name in PLANS:
            plan(name, folder / "a.txt")
        compile_elf_b(folder / "a.txt", folder / "run")
