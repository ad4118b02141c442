"""Turns a TrainState into the named arrays of a checkpoint, and back.

The names are such as `raw/params/head/kernel`, `ema/params/head/kernel` and `optimizer/mu/head/kernel`. They do not
depend on the optimizer's groups, so the groups may change on a resume.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from elf import adapters, trees
from elf.errors import ConfigError, listing
from elf.optim.optimizer import Grouping, slot_names
from elf.rundir.manifest import Manifest, RunInfo, StoredParameter
from elf.rundir.weights import POSTHOC_AVERAGES
from elf.step.state import TrainState, average_names, variables


def to_arrays(state: TrainState, grouping: Grouping) -> dict[str, Any]:
    return {
        name: jax.random.key_data(leaf) if trees.is_key(leaf) else leaf
        for name, leaf in _by_name(state, grouping).items()
    }


def frozen_names(grouping: Grouping) -> list[str]:
    """Returns the names of the arrays that no step changes."""
    return [f"raw/params/{name}" for name in grouping.frozen]


def to_snapshot(state: TrainState) -> dict[str, Any]:
    """Returns the arrays of the two averages from which the post-hoc EMA is made."""
    return trees.flatten(
        {name: {"params": state.ema_params[name], **state.ema_state[name]} for name in POSTHOC_AVERAGES}
    )


def to_manifest(
    step: int,
    state: TrainState,
    grouping: Grouping,
    run: RunInfo,
    state_dicts: Mapping[str, Any],
    probe: list[float] | None = None,
) -> Manifest:
    """Returns what a checkpoint of this state stores beside its arrays."""
    raw = variables(state, "raw")
    first_of_group = {name: group.names[0] for group in grouping.groups for name in group.names}
    return Manifest(
        step=step,
        weights=["raw", *average_names(state)],
        variables=[path for path, _ in trees.paths(raw)],
        literal_keys=trees.literal_keys(raw),
        parameters={p.name: StoredParameter(p.role, first_of_group.get(p.name)) for p in grouping.parameters},
        run=run,
        state_dicts=state_dicts,
        probe=probe,
    )


def shardings_to_read(manifest: Manifest, abstract_state: TrainState, grouping: Grouping) -> dict[str, Any]:
    """Returns the sharding of each stored array that the state needs. It raises if the checkpoint does not fit."""
    wanted = _by_name(abstract_state, grouping)
    sources = {name: _stored_name(name, manifest) for name in wanted}

    problems = [f"it lacks {name}" for name in wanted if sources[name] not in manifest.arrays]
    for name, leaf in wanted.items():
        stored = manifest.arrays.get(sources[name])
        needed = jax.eval_shape(jax.random.key_data, leaf) if trees.is_key(leaf) else leaf
        if stored and _describe(stored) != _describe(needed):
            problems.append(f"{name} is {_describe(stored)} there and {_describe(needed)} here")
    expected = set(sources.values()) | {_stored_name(name, manifest) for name in _slots_of_members(wanted, grouping)}
    problems += [
        f"this config has no {name}"
        for name in manifest.arrays
        if name not in expected and not _is_averaged_state(name)
    ]
    if problems:
        is_about_adapters = any(factor in problem for problem in problems for factor in adapters.FACTORS)
        cause = "'s `lora` or model" if is_about_adapters else ""
        raise ConfigError(
            f"the checkpoint of step {manifest.step} does not fit this config{cause}: {listing(problems, 3)}."
        )
    return {source: wanted[name].sharding for name, source in sources.items()}


def from_arrays(
    arrays: Mapping[str, Any], manifest: Manifest, abstract_state: TrainState, grouping: Grouping
) -> TrainState:
    def leaf(name: str, like: Any) -> Any:
        # An array that several groups now start from is copied, since a buffer can be donated only once.
        array = arrays[name] if name in arrays else jnp.copy(arrays[_stored_name(name, manifest)])
        return jax.random.wrap_key_data(array, impl=_key_impl(like)) if trees.is_key(like) else array

    return jax.tree.map(leaf, names(abstract_state, grouping), abstract_state)


def names(state: TrainState, grouping: Grouping) -> TrainState:
    """Returns the same tree, with each array's name in its place."""

    def below(prefix: str, tree: trees.Tree) -> trees.Tree:
        return trees.map_named(lambda name, _: f"{prefix}/{name}", tree)

    return state.replace(
        step="step",
        dropout_rng="dropout_rng",
        params=below("raw/params", state.params),
        model_state=below("raw", state.model_state),
        ema_params={name: below(f"{name}/params", tree) for name, tree in state.ema_params.items()},
        ema_state={name: below(name, tree) for name, tree in state.ema_state.items()},
        opt_state=jax.tree.map("optimizer/{}".format, slot_names(state.opt_state, grouping.groups)),  # type: ignore[arg-type]
    )


def variable_of(name: str) -> str:
    """Returns the variable that an array belongs to: `params/w` for both `ema/params/w` and `optimizer/mu/w`."""
    if slot := _as_slot(name):
        return f"params/{slot[1]}"
    return name.partition("/")[2]


def _by_name(state: TrainState, grouping: Grouping) -> dict[str, Any]:
    return dict(zip(jax.tree.leaves(names(state, grouping)), jax.tree.leaves(state), strict=True))


def _is_averaged_state(name: str) -> bool:
    """Returns whether it is an average of a collection such as `batch_stats`, which a run can do without."""
    weights, _, variable = name.partition("/")
    return weights not in ("raw", "optimizer") and bool(variable) and not variable.startswith("params/")


def _as_slot(name: str) -> tuple[str, str] | None:
    """Returns `("mu", "w")` for `optimizer/mu/w`, and None for an array that is not the optimizer's."""
    kind, _, rest = name.partition("/")
    slot, _, parameter = rest.partition("/")
    return (slot, parameter) if kind == "optimizer" else None


def _stored_name(name: str, manifest: Manifest) -> str:
    """A slot that a whole group shares, such as a count, is stored under that group's first parameter."""
    slot = _as_slot(name)
    if name in manifest.arrays or not slot:
        return name
    stored = manifest.parameters.get(slot[1])
    return f"optimizer/{slot[0]}/{stored.group}" if stored and stored.group else name


def _slots_of_members(wanted: Mapping[str, Any], grouping: Grouping) -> list[str]:
    """Returns each slot of a group's first parameter under the names of all its members.

    Those may have led groups of their own when the checkpoint was saved, and their slots are now left over.
    """
    members = {group.names[0]: group.names for group in grouping.groups}
    slots = filter(None, map(_as_slot, wanted))
    return [f"optimizer/{slot}/{member}" for slot, parameter in slots for member in members.get(parameter, ())]


def _key_impl(like: Any) -> Any:
    """JAX tells the implementation of a key or a tracer, but not that of a shape."""
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), like)
    return found[0]


def _describe(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"
