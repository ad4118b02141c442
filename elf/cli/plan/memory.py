"""What a run needs on one device: the exact bytes of its state, and an estimate of the rest."""

from typing import Any

import jax
from jax.sharding import AbstractDevice

from elf import trees
from elf.cli.plan import activations, splits
from elf.cluster.sharding import bytes_on_device, row_shards, rows_sharding
from elf.errors import ConfigError
from elf.recipes.flow.task import Flow
from elf.recipes.lm.task import LanguageModel
from elf.step.state import TrainState
from elf.trainer.build import Job

_PRIMES = (211, 223, 227, 229, 233, 239)
# Tracing a TPU's attention kernel needs no library, and a GPU's keeps the same arrays.
_DEVICE_THAT_FUSES = AbstractDevice(device_kind="TPU v5", num_cores=1, platform="tpu")


class Estimate:
    """A device's memory, from the traced program alone."""

    def __init__(self, job: Job) -> None:
        has_kernels = isinstance(job.task, LanguageModel | Flow)
        self.assumes_accelerator = has_kernels and job.config.precision == "bfloat16" and job.learner.platform == "cpu"
        """A run in bfloat16 is meant for an accelerator, so it is traced with the kernels that it would get there."""
        self._job = job
        self._row_bytes = _activation_bytes_per_row(job, _DEVICE_THAT_FUSES if self.assumes_accelerator else None)

    def memory(self, micro_batches: int) -> dict[str, int]:
        """Returns the bytes of each thing that a device holds, at this accumulation.steps."""
        job = self._job
        params = job.learner.abstract_state.params
        gradient_bytes = bytes_on_device(trees.without(params, job.learner.optimizer.grouping.frozen))
        rows = job.config.batch_size // row_shards(job.learner.mesh) // micro_batches
        return exact_bytes(job) | {
            "gradients (estimated)": gradient_bytes * min(micro_batches, 2),  # Accumulation holds the sum and one more.
            "bfloat16 weights (estimated)": bytes_on_device(params) // 2 if job.config.precision == "bfloat16" else 0,
            "activations (estimated)": round(self._row_bytes * rows),
        }


def exact_bytes(job: Job) -> dict[str, int]:
    """Returns the bytes of each thing that stays on a device between steps."""
    return state_bytes(job.learner.abstract_state) | {"constants": bytes_on_device(job.learner.constants.shapes)}


def state_bytes(state: TrainState) -> dict[str, int]:
    """Returns the bytes of each part of the state, on one device."""
    return {
        "weights": bytes_on_device((state.params, state.model_state)),
        "optimizer state": bytes_on_device(state.opt_state),
        "EMA": bytes_on_device((state.ema_params, state.ema_state)),
    }


def _activation_bytes_per_row(job: Job, device: AbstractDevice | None) -> float:
    """Traces the gradient on a prime number of rows. The arrays that grow with the batch are those that it divides."""
    learner, spec = job.learner, job.feed.spec
    fixed = jax.tree.leaves((learner.abstract_state, learner.constants.shapes, spec.shapes((1,), None)))
    prime = min(_PRIMES, key=lambda prime: sum(array.size % prime == 0 for array in fixed))
    rows = prime * row_shards(learner.mesh) * job.task.row_group
    real_rows = job.config.micro_batch_size
    try:
        jaxpr = learner.trace_gradient(spec.shapes((rows,), rows_sharding(learner.mesh)), device)
    except (TypeError, ValueError, AssertionError, ConfigError):  # The task is written for its own batch size.
        rows = prime = real_rows
        jaxpr = learner.trace_gradient(spec.shapes((rows,), rows_sharding(learner.mesh)), device)

    inputs = [splits.names_tensor(array.sharding.spec) for array in jax.tree.leaves(learner.abstract_state)]
    split = splits.split_by_tensor(jaxpr, inputs)

    def bytes_per_row(variable: Any, row_parts: int) -> float:
        size = getattr(variable.aval, "size", 0) * row_parts
        if size == 0 or size % prime:
            return 0
        is_quadratic = rows != real_rows and size % prime**2 == 0  # A contrastive loss has such arrays.
        scale = real_rows / rows if is_quadratic else 1
        tensor_parts = learner.mesh.shape["tensor"] if id(variable) in split else 1
        return size * variable.aval.dtype.itemsize * scale / rows / tensor_parts

    return activations.peak_bytes(jaxpr, bytes_per_row)
