"""A transformer's output layer: its logits, and their cross-entropy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

from elf.recipes.text import devices
from elf.recipes.text.dense import float32_product


def matrix_of(params: Any) -> jax.Array:
    return params["head"] if "head" in params else params["tokens"]["embedding"].T


def logits(params: Any, features: jax.Array) -> jax.Array:
    return float32_product(features, matrix_of(params))


def cross_entropy(params: Any, features: jax.Array, targets: jax.Array, chunk: int | None) -> jax.Array:
    return losses_and_normalizers(params, features, targets, chunk)[0]


def losses_and_normalizers(
    params: Any, features: jax.Array, targets: jax.Array, chunk: int | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the cross-entropy of each token, `[B, T]`, and the log of its softmax's denominator.

    With `chunk`, the logits of at most that many positions exist at once, in the backward pass too.
    """

    def losses(features: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        normalizer, target_score = _terms(logits(params, features), targets)
        return normalizer - target_score, normalizer

    if not chunk or chunk >= targets.shape[1]:
        return losses(features, targets)
    chunk = next(size for size in range(chunk, 0, -1) if targets.shape[1] % size == 0)
    mesh = devices.mesh_of(features)
    if devices.count(mesh, mesh.auto_axes) == 1:
        return _in_chunks(losses, features, targets, chunk)
    return _sharded_in_chunks(mesh, params, features, targets, chunk)


def _terms(scores: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the log of the softmax's denominator, and the target's score. That is 0 if it is out of range."""
    # This avoids a gather, which would bring a vocabulary that is sharded over devices onto one.
    is_target = jnp.arange(scores.shape[-1]) == targets[..., None]
    target_score = jnp.where(is_target, scores, 0).sum(-1)
    return jax.nn.logsumexp(scores, -1), target_score


def _in_chunks(function: Callable[..., Any], features: jax.Array, targets: jax.Array, chunk: int) -> Any:
    """Calls the function on so many positions at a time, and again in the backward pass. It joins the results."""
    rows, length = targets.shape

    def split(x: jax.Array) -> jax.Array:
        return x.reshape(rows, length // chunk, chunk, *x.shape[2:]).swapaxes(0, 1)

    results = jax.lax.map(jax.checkpoint(lambda inputs: function(*inputs)), (split(features), split(targets)))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, length), results)


def _sharded_in_chunks(
    mesh: AbstractMesh, params: Any, features: jax.Array, targets: jax.Array, chunk: int
) -> tuple[jax.Array, jax.Array]:
    """Lets each device loop over its own rows and its own part of the vocabulary, without sending anything meanwhile.

    Left to itself, the compiler gathers the weights and sums their gradient again for every chunk.
    """
    is_tied = "head" not in params
    weights = params["tokens"]["embedding"] if is_tied else params["head"]
    rows = devices.axes_that_split(mesh, len(features), devices.BATCH_AXES)
    width = devices.axes_that_split(mesh, features.shape[-1], ("fsdp",))
    vocabulary = devices.axes_that_split(mesh, weights.shape[0 if is_tied else 1], ("tensor",))

    def local_terms(weights: jax.Array, features: jax.Array, targets: jax.Array) -> Any:
        matrix = jax.lax.all_gather(weights.T if is_tied else weights, width, tiled=True)
        if vocabulary:
            targets -= jax.lax.axis_index(vocabulary) * matrix.shape[1]
        terms = _in_chunks(lambda x, ids: _terms(float32_product(x, matrix), ids), features, targets, chunk)
        return [term[..., None] for term in terms]

    weights_spec = PartitionSpec(vocabulary, width) if is_tied else PartitionSpec(width, vocabulary)
    in_specs = weights_spec, PartitionSpec(rows), PartitionSpec(rows)
    by_part = PartitionSpec(rows, None, vocabulary)
    normalizers, target_scores = devices.on_each(mesh, local_terms, in_specs, by_part)(weights, features, targets)
    normalizer = jax.nn.logsumexp(normalizers, -1)
    return normalizer - target_scores.sum(-1), normalizer
