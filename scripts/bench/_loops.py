"""elf, and the two loops that people write by hand. `python -m scripts.bench._loops LOOP WORK FOLDER` runs one."""

import functools
import itertools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import elf
from scripts.bench._works import CLIP, DECAY, STEPS, WORKS, Work


def settings(work: Work) -> dict[str, Any]:
    return {
        "steps": STEPS,
        "batch_size": work.batch_size,
        "accumulation": {"steps": work.accumulation},
        "optimizer": {"name": work.optimizer},
        "precision": work.precision,
        "mesh": {"data": work.devices},
        "checkpoint": {"every": work.save_every},
        "log": {"every": work.log_every},
    }


def task(work: Work) -> Any:
    class Task(elf.Task):
        def init(self, key: Any, batch: Any) -> Any:
            return {"params": work.init(key, batch)}

        def loss(self, variables: Any, batch: Any, context: Any) -> Any:
            return elf.Output(work.losses(variables["params"], batch))

    return Task()


def harness(work: Work, folder: str) -> None:
    if not work.is_iterated:
        elf.train(settings(work), folder, task=task(work), train_data=work.data)
        return
    with elf.iterate(settings(work), folder, task=task(work), train_data=work.data) as records:
        for _ in records:
            pass


def bare(work: Work, _folder: str) -> None:
    """A donated step, with an average, over batches that are already on the device."""
    tx = optax.chain(optax.clip_by_global_norm(CLIP), _optimizer(work))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, batch: Any) -> Any:
        params, opt_state, ema = state
        loss, grads = _loss_and_grads(work, params, batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        return (params, opt_state, optax.incremental_update(params, ema, 1 - DECAY)), loss

    rows = np.arange(len(next(iter(work.data.values()))))[: 100 * work.batch_size]
    parts = rows[: len(rows) - len(rows) % work.batch_size].reshape(-1, work.batch_size)
    batches = [jax.device_put(_take(work, part)) for part in parts]
    state = _start(work, tx)
    for number, batch in enumerate(itertools.cycle(batches), 1):
        state, loss = step(state, batch)
        if number % work.log_every == 0:
            print(f"step {number} loss {loss:.4g}")


def classic(work: Work, _folder: str) -> None:
    """pmap over host batches, with optax's own accumulation. The average moves once for each update."""
    inner = optax.MultiSteps(_optimizer(work), work.accumulation) if work.accumulation > 1 else _optimizer(work)
    tx = optax.chain(optax.clip_by_global_norm(CLIP), inner)

    @functools.partial(jax.pmap, axis_name="data", donate_argnums=0)
    def step(state: Any, batch: Any) -> Any:
        params, opt_state, ema = state
        loss, grads = jax.lax.pmean(_loss_and_grads(work, params, batch), "data")
        updates, opt_state = tx.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        moved = inner.has_updated(opt_state[1]) if work.accumulation > 1 else 1
        return (params, opt_state, optax.incremental_update(params, ema, (1 - DECAY) * moved)), loss

    state = jax.pmap(lambda _, state: state, in_axes=(0, None))(np.arange(work.devices), _start(work, tx))
    rng, size = np.random.default_rng(0), len(next(iter(work.data.values())))
    shape, previous = (work.devices, work.batch_size // work.accumulation // work.devices), None
    for number in itertools.count():
        for _ in range(work.accumulation):
            state, loss = step(state, _take(work, rng.integers(size, size=shape)))
        if number and number % work.log_every == 0:  # one step late, so that the devices keep working
            print(f"step {number} loss {np.asarray(previous)[0]:.4g}")
        previous = loss


def _optimizer(work: Work) -> optax.GradientTransformation:
    if work.optimizer == "adamw":
        return optax.adamw(1e-3, weight_decay=0)

    def matrices(params: Any) -> Any:
        whole = optax.contrib.MuonDimensionNumbers()
        return jax.tree.map_with_path(lambda path, _: whole if path[-1].key == "kernel" else None, params)

    return optax.contrib.muon(1e-3, muon_weight_dimension_numbers=matrices, consistent_rms=0.2)


def _start(work: Work, tx: optax.GradientTransformation) -> Any:
    params = jax.jit(work.init)(jax.random.key(0), _take(work, np.arange(1)))
    return params, tx.init(params), jax.tree.map(jnp.copy, params)


def _loss_and_grads(work: Work, params: Any, batch: Any) -> Any:
    return jax.value_and_grad(lambda p: work.losses(optax.tree.cast(p, work.precision), batch).mean())(params)


def _take(work: Work, rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: column[rows] for name, column in work.data.items()}


def command(loop: str, work: str, folder: str) -> list[str]:
    return [sys.executable, "-m", __spec__.name, loop, work, f"{folder}/{loop}-{work}"]


if __name__ == "__main__":
    chosen = WORKS[sys.argv[2]]()
    jax.config.update("jax_num_cpu_devices", chosen.devices)
    {"elf": harness, "bare": bare, "classic": classic}[sys.argv[1]](chosen, sys.argv[3])
