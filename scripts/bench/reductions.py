"""How often a step with accumulation sums gradients between 8 data-parallel devices, counted in the compiled program.

It compiles for CPUs, or for a target of `elf plan` that is given as the argument, such as `v5e`.
For `h100`, run it in the environment that has the extra `plan`.
"""

import sys

import jax

from elf import mesh
from elf.cluster import sharding
from elf.config import layers
from elf.config.schema import validate
from elf.data.feed import ElementSpec
from elf.diagnostics import programs
from elf.runs import plan
from elf.trainer.config import Config
from elf.trainer.learner import Learner
from scripts.bench import _loops, _works
from scripts.bench._compiled import summed_values

DEVICES, MICRO_BATCHES = 8, 4

if __name__ == "__main__":
    mesh.simulate(DEVICES)
    target = plan.find_target(sys.argv[1]) if sys.argv[1:] else None
    if target:
        target.check(DEVICES)
    devices = target.devices(DEVICES) if target else jax.devices()
    work = _works.transformer(2, 4, 256, 128, batch_size=64, accumulation=MICRO_BATCHES, devices=DEVICES)
    config = validate(Config, layers.read(_loops.settings(work)).values)
    grid, spec = mesh.make_mesh(config.mesh, devices), ElementSpec.of(work.data)
    batch = spec.shapes((work.batch_size,), sharding.rows_sharding(grid))
    learner = Learner(config, _loops.task(work), config.timeline(1), grid, batch, {}, {})
    step = learner.program(spec.shapes((2, work.batch_size), None))
    options = target.compiler_options() if target else {}
    compiled = step.compile_for_target(**options)
    program = programs.parse_hlo(compiled.as_text(), DEVICES)
    times = summed_values(program) / sum(x.size for x in jax.tree.leaves(learner.abstract_state.params))
    print(f"Gradient reductions in {MICRO_BATCHES} micro-batches, on {devices[0].device_kind} (1): {times:.2f}")
