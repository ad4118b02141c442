"""JAX's own switches for debugging, which a run has to follow itself, since it compiles its programs in advance."""

import contextlib
from collections.abc import Iterator

import jax


def is_eager() -> bool:
    """Returns whether `jax.disable_jit` is on. The loss is then only ever called with values, and never traced."""
    return bool(jax.config.values["jax_disable_jit"])


def raises_on_nan() -> bool:
    return bool(jax.config.values["jax_debug_nans"] or jax.config.values["jax_debug_infs"])


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Switches JAX's checks off for a whole program, of which they could not name the line."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield
