"""How the hosts of a run share the work of opening its data."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

import jax

from elf.cluster import distributed
from elf.cluster.signals import StopSignals
from elf.data.cache.catalog import Part

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class HostGroup:
    """Every host must make the same calls, in the same order. Each call waits for all, and raises any host's error."""

    signals: StopSignals | None
    """It is None for a command that works alone."""

    def in_turns(self, work: Callable[[], T]) -> T:
        """Does the work on the primary host and then on the others, which find what it has cached."""
        if not self.signals:
            return work()
        for is_my_turn in (distributed.is_primary(), not distributed.is_primary()):
            with distributed.barrier(self.signals):
                if is_my_turn:
                    result = work()
        return result

    def from_primary(self, work: Callable[[], T]) -> T:
        """Does the work on the primary host, and returns its result, a JSON value, on all."""
        if not self.signals:
            return work()
        with distributed.barrier(self.signals):
            result = work() if distributed.is_primary() else None
        return cast(T, distributed.broadcast(result))

    def together(self, work: Callable[[Part], object]) -> None:
        """Lets each host do its own part. A lone host does nothing here, since it will do everything in its turn."""
        if self.signals and distributed.is_multihost():
            with distributed.barrier(self.signals):
                work(Part(jax.process_index(), jax.process_count()))


ALONE = HostGroup(None)
