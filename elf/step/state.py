"""The train state, which holds everything that a step reads and writes."""

from collections.abc import Callable, Collection
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.training import train_state

from elf import trees
from elf.errors import under
from elf.step import ema
from elf.task import Variables


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, extended with the model's state, moving averages and a random key.

    `step`, `params`, `opt_state`, `tx` and `apply_fn` are as in Flax.
    """

    model_state: dict[str, Any]
    """The model's collections other than `params`, such as `batch_stats`."""
    ema_params: dict[str, Any]
    """The averages of `params`, by name: `ema`, `ema2`, ... A frozen parameter is None there."""
    ema_state: dict[str, Any]
    """`model_state` for each average, under the same names. `batch_stats` is averaged, and the rest is copied."""
    dropout_rng: jax.Array
    """The root of all random keys. It never changes, so fold the step into it to get a step's key."""
    _averages: tuple[ema.Average, ...] = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        *,
        params: trees.Tree,
        tx: optax.GradientTransformation,
        apply_fn: Callable[..., Any] | None = None,
        model_state: dict[str, Any] | None = None,
        dropout_rng: jax.Array | None = None,
        ema_decay: Any = None,
        ema_warmup: bool = False,
        _frozen: Collection[str] = (),
        _collections: tuple[str, ...] | None = ema.STATISTICS,
        _extra_averages: tuple[ema.Average, ...] = (),
        **fields: Any,
    ) -> Self:
        """Returns the state at step 0.

        `params` are the initial parameters, and `tx` is the optax transformation that updates them. `apply_fn` is
        only kept for your own use. `model_state` holds the model's other collections. `dropout_rng` is the root key,
        by default `jax.random.key(0)`. `fields` are those that a subclass adds.

        `ema_decay` is a number or an optax schedule. A list of them keeps several averages, and None keeps none.
        With `ema_warmup`, the decay after step t is at most (1 + t) / (10 + t). An average is float32, or has its
        parameter's own type if that is wider or complex.
        """
        if ema_decay is None:
            ema_decay = []
        decays = ema_decay if isinstance(ema_decay, list | tuple) else [ema_decay]
        with under("ema_decay"):
            decays = [decay if callable(decay) else ema.check_decay(decay) for decay in decays]
        named = zip(ema.ema_names(len(decays)), decays, strict=True)
        averages = (*(ema.Average(name, decay, ema_warmup, _collections) for name, decay in named), *_extra_averages)
        names = [average.name for average in averages]
        model_state = {} if model_state is None else model_state
        return cls(
            step=jnp.zeros((), jnp.int32),
            apply_fn=apply_fn,  # type: ignore[arg-type]
            params=params,
            tx=tx,
            opt_state=tx.init(params),
            model_state=model_state,
            ema_params={name: ema.start(trees.without(params, _frozen)) for name in names},
            ema_state={name: ema.start(model_state) for name in names},
            dropout_rng=jax.random.key(0) if dropout_rng is None else dropout_rng,
            _averages=averages,
            **fields,
        )

    def apply_gradients(self, *, grads: trees.Tree, **fields: Any) -> Self:
        """Returns the state one step later, with updated parameters and averages.

        `grads` are the gradients of `params`. `fields` are new values for other fields, such as `model_state`.
        """
        updates, opt_state = self.tx.update(grads, self.opt_state, self.params)
        state = self.replace(opt_state=opt_state, **fields)
        return end_step(state.replace(params=add_updates(state.params, updates)))


def add_updates(params: trees.Tree, updates: trees.Tree) -> trees.Tree:
    """Returns the new parameters. The update of a frozen one is None."""

    def add(update: Any, parameter: jax.Array) -> jax.Array:
        return parameter if update is None else (parameter + update).astype(parameter.dtype)

    return jax.tree.map(add, updates, params, is_leaf=lambda update: update is None)


def end_step(state: Any) -> Any:
    """Moves the averages towards the updated weights, and counts the step."""
    return state.replace(
        step=state.step + 1,
        ema_params={a.name: a.update(state.ema_params[a.name], state.params, state.step) for a in state._averages},
        ema_state={
            a.name: a.update_state(state.ema_state[a.name], state.model_state, state.step) for a in state._averages
        },
    )


def variables(state: TrainState, weights: str) -> Variables:
    """Returns the whole variables of `raw`, `ema`, `ema2`, ..."""
    if weights == "raw":
        return {"params": state.params, **state.model_state}
    return {"params": trees.fill(state.ema_params[weights], state.params), **state.ema_state[weights]}


def average_names(state: TrainState) -> list[str]:
    """Returns the names of the averages that a user has asked for, without those that serve the post-hoc EMA."""
    hidden = {average.name for average in state._averages if isinstance(average, ema.PowerAverage)}
    return [name for name in state.ema_params if name not in hidden]
