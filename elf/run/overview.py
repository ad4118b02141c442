"""What a run prints before its first step."""

import dataclasses
import math

import jax
import numpy as np
from clu import parameter_overview
from jax.sharding import Mesh

from elf import console
from elf.config.durations import Timeline
from elf.errors import warn
from elf.optim.chain import Optimizer
from elf.run.config import Config
from elf.step.state import TrainState

_MOST_ROWS = 400


@dataclasses.dataclass
class _ParameterRow:
    name: str
    shape: tuple[int, ...]
    size: int
    role: str
    group: str


def show(config: Config, timeline: Timeline, optimizer: Optimizer, mesh: Mesh) -> None:
    console.say(parameter_table(optimizer))
    assert timeline.steps_per_epoch
    examples, epochs = (
        timeline.steps_per_epoch * config.batch_size,
        float(timeline.total_steps / timeline.steps_per_epoch),
    )
    console.say(
        f"{timeline.total_steps:,} steps of {config.batch_size:,} examples: {epochs:.3g} epochs of {int(examples):,}. "
        f"{config.precision} on {mesh.size} x {mesh.devices.flat[0].device_kind}."
    )


def parameter_table(optimizer: Optimizer) -> str:
    plan = optimizer.plan
    place = {name: str(number) for number, group in enumerate(plan.groups) for name in group.names}
    place |= {name: f"{place[name]} (as {layout})" for name, layout in plan.matrices.items()}
    rows = [_ParameterRow(p.name, p.shape, p.size, p.role, place.get(p.name, "frozen")) for p in plan.parameters]
    lines = [parameter_overview.make_table(rows, max_lines=_MOST_ROWS)]
    sizes = {p.name: p.size for p in plan.parameters}
    for number, group in enumerate(plan.groups):
        values = ", ".join(
            f"{key} {value:g}" if isinstance(value, float) else f"{key} {value}"
            for key, value in group.options.items()
            if value is not None
        )
        arrays, size = len(group.names), sum(sizes[name] for name in group.names)
        lines.append(
            f"Group {number}: {arrays} array{'s' * (arrays > 1)}, {size:,} parameters. {group.algorithm}: {values}"
        )
    frozen = sum(sizes[name] for name in plan.frozen)
    lines.append(f"Parameters: {sum(sizes.values()) - frozen:,} trainable, {frozen:,} frozen.")
    return "\n".join(lines)


def warn_of_slow_averages(state: TrainState, total_steps: int) -> None:
    for average in state._averages:
        if average.warmup:
            continue
        steps = np.linspace(0, total_steps - 1, min(total_steps, 1000)).round().astype(np.int32)
        shares = jax.vmap(average.share)(steps) if callable(average.decay) else average.share(steps)
        initial = math.exp(total_steps * np.log(np.maximum(1 - np.asarray(shares, np.float64), 1e-300)).mean())
        if initial > 0.05:
            warn(
                f"after {total_steps} steps at decay {average.decay}, the weights `{average.name}` will still be "
                f"{initial:.0%} the initial ones. Lower ema.decay, or set ema.warmup to true."
            )
