"""Chooses the loss that is watched for divergence, and decides when it has had long enough to recover."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from elf.monitor.divergence import Divergence

_REVIEW_EVERY = 100
_LEAST_STEPS_TO_RECOVER = 1000


class MainLoss:
    """It watches the source with the most weight, since a mixture's whole loss would also move with the weights."""

    def __init__(self, batch_size: int, *, may_rebound: bool) -> None:
        self.divergence = Divergence()
        self._batch_size = batch_size
        self._may_rebound = may_rebound
        self._source = ""
        """A lone source has the empty name."""
        self._leads: collections.Counter[str] = collections.Counter()
        """In how many steps since the last review each source had the most weight."""

    def state_dict(self) -> dict[str, Any]:
        return {"source": self._source, "leads": dict(self._leads), "divergence": self.divergence.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._source = state.get("source", "")
        self._leads = collections.Counter(state.get("leads", {}))
        self.divergence.load_state_dict(state.get("divergence") or {})

    @property
    def rise_step(self) -> int | None:
        """Where the loss began to be high, even if that is too recent for a verdict."""
        return self.divergence.diverged_at or self.divergence.rise_step

    def bad_since(self, **options: Any) -> int | None:
        """See `Divergence.bad_since`."""
        return self.divergence.bad_since(may_rebound=self._may_rebound, **options)

    def add(
        self, steps: np.ndarray, losses: Mapping[str, np.ndarray], weights: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[int, bool]]:
        """Takes in each source's loss and weight in these consecutive steps.

        It yields the step at each review and at the end, and whether to give up on the run there. The reviews are at
        fixed steps, so it makes no difference how many steps one call gets.
        """
        leaders = np.array(list(weights))[np.argmax(list(weights.values()), axis=0)].tolist()
        if self._source not in losses:
            self._watch(leaders[0])
        reviews = (np.flatnonzero(steps % _REVIEW_EVERY == 0) + 1).tolist()
        for first, end in itertools.pairwise(sorted({0, *reviews, len(steps)})):
            self._leads.update(leaders[first:end])
            watched = losses[self._source][first:end].tolist()
            self.divergence.add(int(steps[first]), watched, self._batch_size, may_rebound=self._may_rebound)
            step = int(steps[end - 1])
            yield step, end in reviews and self._review(step)

    def _review(self, step: int) -> bool:
        """Turns to any new main source, and returns whether the loss has been high for too long."""
        leads, self._leads = self._leads, collections.Counter()
        if max(leads.values()) > 2 * leads[self._source]:
            self._watch(max(sorted(leads), key=leads.__getitem__))
        since = self.bad_since()
        return since is not None and step - since >= max(_LEAST_STEPS_TO_RECOVER, since // 10)

    def _watch(self, source: str) -> None:
        self._source = source
        self.divergence = Divergence()
