"""Names for the leaves of any pytree: a leaf's path, joined by `/`."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core.meta import AxisMetadata

from elf.errors import ConfigError

Tree = Any
Path = tuple[str | int, ...]


def name_of(path: Iterable[object]) -> str:
    return "/".join(map(str, path))


def paths(tree: Tree) -> list[tuple[Path, Any]]:
    boxes = jax.tree.leaves_with_path(tree, is_leaf=_is_box)
    return [(_plain(path), leaf) for path, box in boxes for leaf in jax.tree.leaves(box)]


def flatten(tree: Tree) -> dict[str, Any]:
    flat = {}
    for path, leaf in paths(tree):
        if name_of(path) in flat:
            raise ConfigError(f"two arrays are both named {name_of(path)!r}. Rename one of them.")
        flat[name_of(path)] = leaf
    return flat


def boxes(tree: Tree) -> dict[str, Any]:
    """Like `flatten`, but with Flax's boxes, and their metadata, left on."""
    return {name_of(_plain(path)): box for path, box in jax.tree.leaves_with_path(tree, is_leaf=_is_box)}


def unbox(tree: Tree) -> Tree:
    """Flax's own `unbox` also applies the metadata, to whatever mesh is current."""
    return jax.tree.map(lambda box: jax.tree.leaves(box)[0], tree, is_leaf=_is_box)


def map_named(function: Callable[[str, Any], Any], tree: Tree) -> Tree:
    """Like `jax.tree.map`, but the function gets each leaf's name first."""

    def inside(path: Any, box: Any) -> Any:
        return jax.tree.map(lambda leaf: function(name_of(_plain(path)), leaf), box)

    return jax.tree.map_with_path(inside, tree, is_leaf=_is_box)


def nest(items: Iterable[tuple[Iterable[Any], Any]]) -> dict[Any, Any]:
    """Nested dicts, from paths and their values."""
    root: dict[Any, Any] = {}
    for (*parents, last), value in items:
        node = root
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = value
    return root


def without(tree: Tree, names: Collection[str]) -> Tree:
    """The tree with None for these leaves, which JAX then passes over."""
    return map_named(lambda name, leaf: None if name in names else leaf, tree)


def fill(part: Tree, whole: Tree) -> Tree:
    """`part`, with its None leaves taken from `whole`."""
    return jax.tree.map(lambda p, w: w if p is None else p, part, whole, is_leaf=lambda p: p is None)


def is_float(leaf: Any) -> bool:
    dtype = leaf.dtype if hasattr(leaf, "dtype") else type(leaf)
    return jnp.issubdtype(dtype, jnp.floating)


def cast_floats(tree: Tree, dtype: Any) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_float(leaf) else leaf, tree)


def _is_box(node: Any) -> bool:
    """Flax wraps some arrays in a box, which adds nothing to their name."""
    return isinstance(node, nnx.Variable | AxisMetadata)


def _plain(path: Iterable[Any]) -> Path:
    keys = (getattr(entry, "key", getattr(entry, "idx", getattr(entry, "name", entry))) for entry in path)
    return tuple(key if isinstance(key, int) else str(key) for key in keys)
