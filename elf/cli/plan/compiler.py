"""Asks a target's own compiler what the step needs on one device."""

import jax

from elf import console
from elf.cli.plan import memory
from elf.cli.plan.targets import Target
from elf.diagnostics import hlo
from elf.errors import first_line
from elf.trainer.build import Job
from elf.trainer.out_of_memory import is_out_of_memory


class DoesNotFit(Exception):
    """A TPU's compiler gives no program for a step that is too large for the chip. The message is the compiler's."""


class Compiler:
    """It compiles the step of a job that was built for the target's devices, once for each accumulation.steps."""

    def __init__(self, job: Job, target: Target) -> None:
        self._job = job
        self._target = target
        self._results: dict[int, jax.stages.Compiled | DoesNotFit] = {}

    def memory(self, micro_batches: int) -> dict[str, int]:
        """Returns the bytes of each thing that a device holds, at this accumulation.steps."""
        sizes = self.compiled(micro_batches).memory_analysis()
        assert sizes
        inputs_and_outputs = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        exact = memory.exact_bytes(self._job)
        return exact | {
            "batches and results (compiled)": max(0, inputs_and_outputs - sum(exact.values())),
            "temporaries (compiled)": sizes.temp_size_in_bytes,
        }

    def program(self, micro_batches: int) -> hlo.Program:
        return hlo.parse(self.compiled(micro_batches).as_text() or "", self._job.learner.mesh.size)

    def compiled(self, micro_batches: int) -> jax.stages.Compiled:
        if micro_batches not in self._results:
            self._results[micro_batches] = self._compile(micro_batches)
        result = self._results[micro_batches]
        if isinstance(result, DoesNotFit):
            raise result
        return result

    def _compile(self, micro_batches: int) -> jax.stages.Compiled | DoesNotFit:
        job = self._job
        console.say(f"Compiling the step with accumulation.steps {micro_batches}.")
        lowered = job.lowered_step
        if micro_batches != job.config.accumulation.steps:
            learner = job.learner.variant(job.learner.mesh, micro_batches)
            lowered = learner.lower(learner.trace(job.feed.chunk_shapes()))
        try:
            return lowered.compile(self._target.compiler_options())
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return DoesNotFit(first_line(error))
