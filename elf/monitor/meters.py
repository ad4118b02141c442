"""Meters: each step's sums are made on the device, and totalled on the host in float64."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from clu import metrics
from flax import struct

_LOW_BITS = 12


class Meter(metrics.Metric):
    def merge(self, other: Self) -> Self:
        """Adds `other`, or a stack of them, one at a time: how steps were grouped must not change a bit."""
        return jax.tree.map(lambda mine, theirs: float(np.append(np.float64(mine), theirs).cumsum()[-1]), self, other)

    @classmethod
    def empty(cls) -> Self:
        return cls(0.0, 0.0)  # type: ignore[call-arg]


@struct.dataclass
class Mean(Meter):
    """sum(values x weight) / sum(weight)."""

    total: Any
    weight: Any

    @classmethod
    def from_model_output(cls, values: jax.Array, weight: jax.Array) -> Self:  # type: ignore[override]
        values, weight = jnp.broadcast_arrays(values.astype(jnp.float32), weight.astype(jnp.float32))
        return cls((jnp.where(weight != 0, values, 0) * weight).sum(), weight.sum())

    def compute(self) -> float:  # type: ignore[override]
        return self.total / self.weight if self.weight else math.nan


@struct.dataclass
class Total(Meter):
    """A plain sum. Integers are summed in two parts, since one step's count can outgrow float32 and int32."""

    high: Any
    low: Any

    @classmethod
    def from_model_output(cls, values: jax.Array, mask: jax.Array) -> Self:  # type: ignore[override]
        if jnp.issubdtype(values.dtype, jnp.floating):
            return cls(jnp.float32(0), jnp.where(mask, values.astype(jnp.float32), 0).sum())
        counts = jnp.where(mask, values, 0).astype(jnp.uint32 if values.dtype == jnp.uint32 else jnp.int32)
        return cls((counts >> _LOW_BITS).sum(), (counts & (2**_LOW_BITS - 1)).sum())

    def compute(self) -> float:  # type: ignore[override]
        return self.high * 2**_LOW_BITS + self.low


Meters = dict[str, Meter]


def add(totals: Meters, more: Meters) -> Meters:
    return totals | {name: totals.get(name, meter.empty()).merge(meter) for name, meter in more.items()}


def compute(totals: Meters) -> dict[str, float]:
    return {name: float(totals[name].compute()) for name in sorted(totals, key=lambda name: name != "loss")}


def to_json(totals: Meters) -> dict[str, dict[str, float]]:
    return {name: dataclasses.asdict(meter) for name, meter in totals.items()}  # type: ignore[call-overload]


def from_json(stored: Mapping[str, Mapping[str, float]]) -> Meters:
    return {name: (Mean if "weight" in sums else Total)(**sums) for name, sums in stored.items()}
