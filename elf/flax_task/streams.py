"""Finds which of a model's named random streams need keys of their own.

Flax serves a stream that has no key from a default one. That is right until a transform such as `nn.scan` splits one
of the two and not the other. So a stream gets its own key only if it is drawn inside such a transform, and every other
model keeps the random numbers of its stored runs.
"""

import zlib
from collections.abc import Callable, Iterable
from typing import TypeVar

import flax.errors
import jax

T = TypeVar("T")


class Streams:
    """The streams of one call of a model."""

    def __init__(self, own: Iterable[str], *, cache_key: object) -> None:
        self.own = sorted(own)
        """The names of the streams that are given their own keys."""
        self.missing: set[str] = set()
        """The names of other streams that turned out to need a key. The code that watches the call adds them."""
        self.cache_key = cache_key
        """Flax's `jit` may reuse a trace only while this value is the same, since a reused call is not watched."""

    def keys(self, key: jax.Array) -> dict[str, jax.Array]:
        return {name: jax.random.fold_in(key, zlib.crc32(name.encode())) for name in self.own}


class StreamFinder:
    """Runs a model's calls, each with the streams that it needs."""

    def __init__(self) -> None:
        self._needs_probe = False

    def run(self, call: Callable[[Streams], T]) -> T:
        """Returns the result of `call`. Once a model has needed a stream, each call is first traced to find them."""
        if not self._needs_probe:
            streams = Streams((), cache_key=self)
            try:
                result = call(streams)
                if not streams.missing:
                    return result
            except flax.errors.InvalidRngError:
                if not streams.missing:
                    raise
            self._needs_probe = True
        names = _probe(call, known=set())
        return call(Streams(names, cache_key=self))


def _probe(call: Callable[[Streams], object], known: set[str]) -> set[str]:
    """Returns the streams that need their own keys. It computes nothing, and leaves nothing in a traced program."""
    streams = Streams(known, cache_key=object())

    def discard_result() -> None:
        call(streams)

    try:
        jax.eval_shape(discard_result)
    except flax.errors.InvalidRngError:
        if streams.missing <= known:
            raise
        return _probe(call, known | streams.missing)  # The error cut the call short, so there may be more.
    return known | streams.missing
