"""Names for the optimizer's arrays that do not depend on groups, or on places in an optax chain."""

from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey, keystr

from elf.optim.chain import OptimizerState
from elf.optim.groups import Group


def slot_names(state: OptimizerState, groups: list[Group]) -> OptimizerState:
    """The same tree, of names `SLOT/PARAMETER`, such as `mu/head/kernel`.

    What a whole group shares, such as `count`, goes under the group's first parameter.
    """
    named = {group.names[0]: _group_names(state.groups[group.names[0]], group) for group in groups}
    return OptimizerState("step", named)  # type: ignore[arg-type]


def _group_names(state: Any, group: Group) -> Any:
    members = set(group.names)
    places: dict[str, list[Any]] = {}  # a chain may hold the same slot twice

    def name(path: Any, _: Any) -> str:
        at = next((i for i, key in enumerate(path) if isinstance(key, DictKey) and key.key in members), len(path))
        fields = [key.name for key in path[:at] if isinstance(key, GetAttrKey)]
        slot = fields[-1] if fields else "state"
        seen = places.setdefault(slot, [])
        if path[:at] not in seen:
            seen.append(path[:at])
        repeat = f"_{seen.index(path[:at]) + 1}" if seen.index(path[:at]) else ""
        part = "".join(f"_{keystr((key,), simple=True)}" for key in path[at + 1 :])
        return f"{slot}{repeat}{part}/{path[at].key if at < len(path) else group.names[0]}"

    return jax.tree.map_with_path(name, state)
