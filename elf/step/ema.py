"""Exponential moving averages of the weights."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from pydantic import PlainValidator

from elf import trees
from elf.config.durations import Interval, Timeline
from elf.config.schema import Section
from elf.errors import ConfigError, suggest, under
from elf.optim import schedules

REFERENCE = "reference"
"""The name of a run's first weights, if its loss reads them."""
STATISTICS = ("batch_stats",)
"""The state that is averaged by default. Other state, such as a queue of unit vectors, would lose its meaning."""


def check_decay(decay: Any) -> Any:
    if isinstance(decay, list | tuple):
        if not decay:
            raise ConfigError("the list is empty. For no average, write `ema: null`.")
        checked = []
        for index, item in enumerate(decay):
            with under(index):
                checked.append(_check_one(item))
        return checked
    return _check_one(decay)


def _check_one(decay: Any) -> Any:
    decay = schedules.check_value(decay)
    for number in schedules.extremes(decay):
        if not 0 <= number <= 1:
            raise ConfigError(f"{number} is not valid: a decay should be between 0 and 1.")
    return decay


class EmaConfig(Section):
    decay: Annotated[Any, PlainValidator(check_decay)] = 0.999
    """A number or a schedule. A list of them keeps several averages: `ema`, `ema2`, ..."""
    warmup: bool = True
    """Caps the decay after step t at (1 + t) / (10 + t), so that the initial weights fade quickly."""
    collections: list[str] | None = list(STATISTICS)
    """The collections that are averaged beside `params`. Others are copied as they are. null averages all of them."""
    posthoc_every: Interval | None = None
    """How often to snapshot two more averages, from which `posthoc:SIGMA` makes any other after the run."""

    @property
    def decays(self) -> list[Any]:
        return self.decay if isinstance(self.decay, list) else [self.decay]

    def resolve(self, timeline: Timeline) -> list[schedules.Value]:
        with under("decay"):
            return [schedules.resolve(decay, timeline) for decay in self.decays]

    def check_collections(self, known: Collection[str]) -> None:
        for name in self.collections or ():
            if name not in (*known, *STATISTICS):
                raise ConfigError(f"the model has no collection {name!r}. {suggest(name, known)}", "collections")


def ema_names(count: int) -> list[str]:
    return ["ema" if number == 1 else f"ema{number}" for number in range(1, count + 1)]


@dataclasses.dataclass(frozen=True)
class Average:
    name: str
    decay: schedules.Value
    warmup: bool
    collections: tuple[str, ...] | None = None
    """The collections of the model's state that are averaged. None stands for all of them."""

    def covers(self, collection: str) -> bool:
        return self.collections is None or collection in self.collections

    def share(self, step: Any) -> Any:
        """Returns 1 - decay for update number `step`. A fixed decay is subtracted in float64, to keep its digits."""
        share = 1 - schedules.at(self.decay, step)
        return jnp.maximum(share, 9 / (11 + step)) if self.warmup else share

    def update(self, average: trees.Tree, current: trees.Tree, step: Any) -> trees.Tree:
        share = self.share(step)

        def move(old: Any, new: Any) -> Any:
            if old is None:  # The parameter is frozen.
                return None
            if not trees.is_inexact(old):
                return jnp.copy(new)
            return jnp.where(new == old, old, old + share * (new.astype(old.dtype) - old))  # inf - inf would be NaN.

        return jax.tree.map(move, average, current, is_leaf=lambda leaf: leaf is None)

    def update_state(self, average: Mapping[str, Any], current: Mapping[str, Any], step: Any) -> trees.Tree:
        """Returns the average of the collections that it covers, and a copy of the others."""
        if self.collections is None:
            return self.update(average, current, step)
        return {
            name: self.update(average[name], tree, step) if self.covers(name) else start(tree)
            for name, tree in current.items()
        }


class PowerAverage(Average):
    """An average that weighs step s by s^`decay`, so that its window grows with the run."""

    def share(self, step: Any) -> Any:
        return -jnp.expm1((self.decay + 1) * jnp.log1p(-1 / (step + jnp.float32(1))))  # type: ignore[operator]


class Reference(Average):
    """An average that never moves, so that it keeps the run's first weights."""

    def update(self, average: trees.Tree, current: trees.Tree, step: Any) -> trees.Tree:
        return average


def start(tree: trees.Tree) -> trees.Tree:
    """Returns a copy in float32 or wider. It is a real copy, since two leaves cannot donate one buffer."""

    def copy(leaf: Any) -> jax.Array:
        leaf = jnp.array(leaf)
        if not trees.is_inexact(leaf):
            return leaf
        return leaf.astype(leaf.dtype if leaf.dtype.itemsize > 4 else jnp.float32)

    return jax.tree.map(copy, tree)
