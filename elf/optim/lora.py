"""The `lora` section: which weights get a low-rank adapter, which are frozen, and the adapters' first values."""

import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp

from elf import selectors, trees
from elf.adapters import FACTORS, Adapted
from elf.config.schema import Count, Positive, Section, show
from elf.errors import ConfigError, listing, under
from elf.selectors import Layout, Parameter, Selector, layouts
from elf.task import NewRows


class LoraConfig(Section):
    rank: Count = 8
    """The inner size of each adapter."""
    alpha: Positive = 16.0
    """A selected weight becomes W + (alpha / rank) A B."""
    params: Selector = {"role": "matrix"}
    """The weights that get an adapter."""
    train: Selector | None = None
    """Parameters that train in full and get no adapter, such as a new head. All others are frozen."""


class Lora:
    """A `lora` section, applied to one model's parameters."""

    def __init__(self, config: LoraConfig, parameters: list[Parameter], new_rows: NewRows) -> None:
        self._config = config
        with under("train"):
            in_full = _selected(config.train, parameters) if config.train else set()
        with under("params"):
            names = _selected(config.params, parameters) - in_full
            if not names:
                raise ConfigError(f"lora.train takes all that {show(config.params)} matches, so there is no adapter.")
            self.adapted = [p for p in parameters if p.name in names]
            _check_are_matrices(self.adapted)
        matrices = layouts(parameters)
        self._shapes = {p.name: _factor_shapes(p, matrices[p.name], config.rank) for p in self.adapted}
        self.frozen_weights = frozenset(p.name for p in parameters) - in_full
        self.new_rows = {name: rows for name, rows in new_rows.items() if name in self.frozen_weights - names}
        """Each such table gets an adapter in which one factor is fixed, and picks the rows."""
        for p in parameters:
            if p.name in self.new_rows:
                rank = len(self.new_rows[p.name][1])
                self._shapes[p.name] = (p.shape[0], rank), (rank, p.shape[1])
        self.frozen = self.frozen_weights | {f"{name}/{FACTORS[axis]}" for name, (axis, _) in self.new_rows.items()}
        self.parameters = [member for p in parameters for member in (p, *self._factors_of(p))]
        """The model's parameters, each followed by its adapter's."""

    def attach(self, params: trees.Tree, key: jax.Array) -> trees.Tree:
        """Returns the parameters with new adapters, which change nothing yet."""
        scale = self._config.alpha / self._config.rank

        def adapt(name: str, weight: jax.Array) -> Any:
            if name not in self._shapes:
                return weight
            a_shape, b_shape = self._shapes[name]
            if name in self.new_rows:
                axis, indices = self.new_rows[name]
                factors = [jnp.zeros(a_shape, weight.dtype), jnp.zeros(b_shape, weight.dtype)]
                picks = jax.nn.one_hot(jnp.array(indices), weight.shape[axis], dtype=weight.dtype, axis=axis)
                factors[axis] = picks / scale
                return Adapted(weight, factors[0], factors[1], scale)
            own_key = jax.random.fold_in(key, zlib.crc32(name.encode()))
            bound = 1 / math.sqrt(a_shape[-2])  # This is the range in the paper's code, and in peft.
            lora_a = jax.random.uniform(own_key, a_shape, weight.dtype, -bound, bound)
            return Adapted(weight, lora_a, jnp.zeros(b_shape, weight.dtype), scale)

        return trees.map_named(adapt, params)

    def _factors_of(self, weight: Parameter) -> list[Parameter]:
        shapes = zip(FACTORS, self._shapes.get(weight.name, ()), strict=False)
        role = weight.role if weight.name in self.new_rows else "matrix"
        return [Parameter(f"{weight.name}/{factor}", shape, weight.owner, role) for factor, shape in shapes]


def _selected(selector: Any, parameters: list[Parameter]) -> set[str]:
    names = selectors.matching(selector, parameters)
    if not names:
        raise ConfigError(f"{show(selector)} matches no parameter. They are {listing(p.name for p in parameters)}.")
    return names


def _check_are_matrices(parameters: list[Parameter]) -> None:
    # A scan gives a bias or a norm's scale a second axis, so the role counts too.
    if others := [p.name for p in parameters if len(p.shape) < 2 or p.role in ("bias", "norm")]:
        raise ConfigError(
            f"only a matrix can have an adapter, and this selects {listing(others, 3)}. "
            "Add `role: matrix`, or train those in full with lora.train."
        )


def _factor_shapes(weight: Parameter, layout: Layout, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    is_stack = layout.stack > 1 or weight.shape == (1, layout.inputs, layout.outputs)
    stack = (layout.stack,) if is_stack else ()
    return (*stack, layout.inputs, rank), (*stack, rank, layout.outputs)
