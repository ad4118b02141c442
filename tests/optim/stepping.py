"""A user's own optax loop."""

import jax
import optax

import elf


def run(tx, params, gradients):
    """The parameters after each gradient."""
    state, update, history = tx.init(params), jax.jit(tx.update), []
    for grads in gradients:
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
        history.append(params)
    return history


def first_update(section, params, grads=None, **options):
    """Of plain SGD at rate 1 unless the section says otherwise, and for gradients of 1."""
    tx = elf.optim.build({"name": "sgd", "learning_rate": 1, "clip": None} | section, params, total_steps=10, **options)
    return tx.update(optax.tree.ones_like(params) if grads is None else grads, tx.init(params), params)[0]
