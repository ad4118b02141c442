"""A hand-written FSDP training step for a Llama-style model, which shares no code with elf.

It does what elf's step does by default: bfloat16 products, clipping, AdamW and an EMA. It has no guard and no metrics.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

BY_ROWS = PartitionSpec("fsdp")


@dataclasses.dataclass(frozen=True)
class Model:
    layers: int
    heads: int
    width: int
    mlp_width: int
    vocabulary: int
    context: int
    keeps_products: bool = False

    def weights(self) -> dict[str, tuple[tuple[int, ...], PartitionSpec]]:
        """Each weight's shape, and how it is split: always along the model's width."""
        layers, width, mlp_width = self.layers, self.width, self.mlp_width
        reads, writes = PartitionSpec(None, "fsdp", None), PartitionSpec(None, None, "fsdp")
        return {
            "embedding": ((self.vocabulary, width), PartitionSpec(None, "fsdp")),
            "head": ((width, self.vocabulary), PartitionSpec("fsdp", None)),
            "final_norm": ((width,), PartitionSpec()),
            **{f"block/{name}": ((layers, width), PartitionSpec()) for name in ("attention_norm", "mlp_norm")},
            **{f"block/{name}": ((layers, width, width), reads) for name in ("query", "key", "value")},
            **{f"block/{name}": ((layers, width, mlp_width), reads) for name in ("gate", "up")},
            "block/out": ((layers, width, width), writes),
            "block/down": ((layers, mlp_width, width), writes),
        }

    def block(self, x: jax.Array, weights: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        y = _rms_norm(x, weights["attention_norm"])
        q, k, v = ((y @ weights[name]).reshape(*x.shape[:2], self.heads, -1) for name in ("query", "key", "value"))
        kernel = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
        attended = jax.shard_map(kernel, in_specs=BY_ROWS, out_specs=BY_ROWS, check_vma=False)(_rope(q), _rope(k), v)
        x += attended.reshape(x.shape) @ weights["out"]
        y = _rms_norm(x, weights["mlp_norm"])
        x += (jax.nn.silu(y @ weights["gate"]) * (y @ weights["up"])) @ weights["down"]
        return jax.lax.with_sharding_constraint(x, BY_ROWS), None

    def loss(self, params: dict[str, jax.Array], ids: jax.Array) -> jax.Array:
        params = optax.tree.cast(params, jnp.bfloat16)
        blocks = {name.removeprefix("block/"): array for name, array in params.items() if name.startswith("block/")}
        block = jax.checkpoint(self.block, prevent_cse=False, policy=_is_product if self.keeps_products else None)
        x = jax.lax.with_sharding_constraint(params["embedding"][ids[:, :-1]], BY_ROWS)
        x, _ = jax.lax.scan(block, x, blocks)
        logits = jax.lax.with_sharding_constraint(_rms_norm(x, params["final_norm"]) @ params["head"], BY_ROWS)
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), ids[:, 1:]).mean()


def lower_step(model: Model, devices: list[Any], rows: int) -> tuple[jax.stages.Traced, jax.stages.Lowered]:
    mesh = Mesh(np.array(devices), ("fsdp",))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))

    def array(shape: tuple[int, ...], spec: PartitionSpec, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def step(state: Any, ids: jax.Array) -> tuple[Any, jax.Array]:
        params, opt_state, ema = state
        loss, grads = jax.value_and_grad(model.loss)(params, ids)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        return (params, opt_state, optax.incremental_update(params, ema, 1e-3)), loss

    params = {name: array(*layout) for name, layout in model.weights().items()}
    opt_state = optax.tree.map_params(
        optimizer,
        lambda _, like: like,
        jax.eval_shape(optimizer.init, params),
        params,
        transform_non_params=lambda count: array((), PartitionSpec(), count.dtype),
    )
    state = params, opt_state, params
    shardings = jax.tree.map(lambda x: x.sharding, state)
    with jax.set_mesh(mesh):
        program = jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))
        traced = program.trace(state, array((rows, model.context + 1), BY_ROWS, jnp.int32))
        return traced, traced.lower()


def _is_product(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name == "dot_general" or primitive.name.startswith("dot_product_attention_fwd")


def _rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + 1e-5)).astype(x.dtype) * scale


def _rope(x: jax.Array) -> jax.Array:
    _, length, _, width = x.shape
    angles = jnp.outer(jnp.arange(length), 10_000.0 ** (-jnp.arange(0, width, 2) / width))[:, None]
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
