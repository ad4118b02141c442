"""The cross-entropy of a linear layer's logits, which are often the largest array of a step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

from elf.kernels import sharding
from elf.kernels.matmul import float32_matmul, gradients, matmul
from elf.mesh import BATCH_AXES

Terms = tuple[jax.Array, jax.Array]
"""For each token, the log of the softmax's denominator, and the target's logit. That is 0 if it is out of range."""


def losses_and_normalizers(
    features: jax.Array, matrix: jax.Array, targets: jax.Array, chunk: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns each token's cross-entropy for the logits `features @ matrix`, and the log of its softmax's denominator.

    Both are `[B, T]`. With `chunk`, the logits of at most that many positions exist at once, in the backward pass too.
    """
    mesh = sharding.mesh_of(features)
    is_narrow = jnp.result_type(features, matrix) == jnp.bfloat16 and sharding.platform_of(mesh) == "gpu"
    terms = _terms_in_16_bits if is_narrow else _terms
    if not chunk or chunk >= targets.shape[1]:
        normalizers, target_logits = terms(features, matrix, targets)
    elif sharding.count(mesh, mesh.auto_axes) == 1:
        normalizers, target_logits = _in_chunks(terms, features, matrix, targets, chunk)
    else:
        normalizers, target_logits = _sharded_in_chunks(mesh, terms, features, matrix, targets, chunk)
    return normalizers - target_logits, normalizers


def _terms(features: jax.Array, matrix: jax.Array, targets: jax.Array) -> Terms:
    logits = float32_matmul(features, matrix)
    target_logits = jnp.where(_is_target(logits, targets), logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, -1), target_logits


def _is_target(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """A mask takes the place of a gather, which would bring a vocabulary that is sharded over devices onto one."""
    return jnp.arange(logits.shape[-1]) == targets[..., None]


@jax.custom_vjp
def _terms_in_16_bits(features: jax.Array, matrix: jax.Array, targets: jax.Array) -> Terms:
    """A GPU's time goes into moving the logits. So they have 16 bits, and each pass reads them only once."""
    return _forward(features, matrix, targets)[0]


def _forward(features: jax.Array, matrix: jax.Array, targets: jax.Array) -> tuple[Terms, Any]:
    # GPT-2's logits lie near -100, where bfloat16 has steps of 0.5. Those of float16 are 8 times as fine.
    logits = matmul(features.astype(jnp.float16), matrix.astype(jnp.float16))
    normalizers, target_logits = _in_one_pass(logits.astype(jnp.float32), targets)
    return (normalizers, target_logits), (features, matrix, targets, logits, normalizers)


def _backward(kept: Any, cotangents: Terms) -> Any:
    features, matrix, targets, logits, normalizers = kept
    of_normalizers, of_target_logits = (cotangent[..., None] for cotangent in cotangents)
    probabilities = jnp.exp(logits.astype(jnp.float32) - normalizers[..., None])
    of_logits = of_normalizers * probabilities + jnp.where(_is_target(logits, targets), of_target_logits, 0)
    return *gradients((features, matrix), of_logits), None


_terms_in_16_bits.defvjp(_forward, _backward)


def _in_one_pass(logits: jax.Array, targets: jax.Array) -> Terms:
    """Sums the exponentials while it looks for the largest logit, as in Milakov and Gimelshein's online softmax."""

    def merge(a: Any, b: Any) -> Any:
        (largest_a, sum_a, target_a), (largest_b, sum_b, target_b) = a, b
        shrink = jnp.exp(-abs(largest_a - largest_b))  # Each sum is relative to its own largest logit.
        total = jax.lax.select(largest_a > largest_b, sum_a + shrink * sum_b, sum_b + shrink * sum_a)
        return jnp.maximum(largest_a, largest_b), total, target_a + target_b

    each = logits, jnp.ones_like(logits), jnp.where(_is_target(logits, targets), logits, 0)
    nothing = jnp.finfo(jnp.float32).min, jnp.float32(0), jnp.float32(0)
    largest, total, target_logits = jax.lax.reduce(each, nothing, merge, [logits.ndim - 1])
    return largest + jnp.log(total), target_logits


def _in_chunks(
    terms: Callable[..., Terms], features: jax.Array, matrix: jax.Array, targets: jax.Array, chunk: int
) -> Terms:
    """Computes the terms for at most `chunk` positions at a time, and again in the backward pass."""
    rows, length = targets.shape
    chunk = next(size for size in range(chunk, 0, -1) if length % size == 0)

    def split(x: jax.Array) -> jax.Array:
        return x.reshape(rows, length // chunk, chunk, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def of_chunk(inputs: tuple[jax.Array, jax.Array]) -> Terms:
        features, targets = inputs
        return terms(features, matrix, targets)

    results = jax.lax.map(of_chunk, (split(features), split(targets)))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, length), results)


def _sharded_in_chunks(
    mesh: AbstractMesh,
    terms: Callable[..., Terms],
    features: jax.Array,
    matrix: jax.Array,
    targets: jax.Array,
    chunk: int,
) -> Terms:
    """Lets each device loop over its own rows and its own part of the vocabulary, without sending anything meanwhile.

    Left to itself, the compiler gathers the weights and sums their gradient again for every chunk.
    """
    rows = sharding.axes_that_split(mesh, len(features), BATCH_AXES)
    width = sharding.axes_that_split(mesh, matrix.shape[0], ("fsdp",))
    vocabulary = sharding.axes_that_split(mesh, matrix.shape[1], ("tensor",))

    def local_terms(features: jax.Array, table: jax.Array, targets: jax.Array) -> Any:
        matrix = jax.lax.all_gather(table.T, width, tiled=True)
        if vocabulary:
            targets -= jax.lax.axis_index(vocabulary) * matrix.shape[1]
        return [term[..., None] for term in _in_chunks(terms, features, matrix, targets, chunk)]

    # The matrix goes in laid out like an embedding table. XLA can then add a tied table's two gradients on each device,
    # and sum them between the devices once in a step.
    in_specs = PartitionSpec(rows), PartitionSpec(vocabulary, width), PartitionSpec(rows)
    by_part = PartitionSpec(rows, None, vocabulary)
    normalizers, target_logits = sharding.on_each(mesh, local_terms, in_specs, by_part)(features, matrix.T, targets)
    return jax.nn.logsumexp(normalizers, -1), target_logits.sum(-1)
