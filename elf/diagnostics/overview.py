"""The parts of what a run prints before its first step. `elf plan` prints some of them too."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from clu import parameter_overview

from elf import console, trees
from elf.config.durations import Timeline
from elf.errors import listing, warn
from elf.optim.groups import Grouping
from elf.step.ema import Average, PowerAverage

_MOST_ROWS = 400
_OTHER_NAMES = {"bfloat16": "default", "tensorfloat32": "high", "float32": "highest"}
_ON_TPU = {"default": "bfloat16", "high": "three passes of bfloat16", "highest": "six passes of bfloat16"}
_FIRST_WITH_TENSORFLOAT = 8.0  # This is the compute capability of NVIDIA's Ampere.


@dataclasses.dataclass
class _ParameterRow:
    name: str
    shape: tuple[int, ...]
    size: int
    role: str
    group: str


def parameter_table(grouping: Grouping, params: trees.Tree, *, is_sharded: bool) -> str:
    """Returns a row for each parameter, and a line for each optimizer group. `params` are shapes with shardings."""
    group_of = {name: str(number) for number, group in enumerate(grouping.groups) for name in group.names}
    group_of |= {name: f"{group_of[name]} (as {layout})" for name, layout in grouping.matrices.items()}
    rows = [_ParameterRow(p.name, p.shape, p.size, p.role, group_of.get(p.name, "frozen")) for p in grouping.parameters]
    lines = [parameter_overview.make_table(rows, max_lines=_MOST_ROWS)]
    for number, group in enumerate(describe_groups(grouping, params)[: len(grouping.groups)]):
        arrays = console.count_text(group["arrays"], "array")
        line = f"Group {number}: {arrays}, {group['parameters']:,} parameters. {group['optimizer']}: {group['values']}"
        lines.append(f"{line}. Sharding: {group['sharding']}" if is_sharded else line)
    total = sum(p.size for p in grouping.parameters)
    frozen = sum(p.size for p in grouping.parameters if p.name in grouping.frozen)
    lines.append(f"Parameters: {total - frozen:,} trainable, {frozen:,} frozen.")
    return "\n".join(lines)


def describe_groups(grouping: Grouping, params: trees.Tree) -> list[dict[str, Any]]:
    """Returns the optimizer's groups as JSON, with the frozen parameters last."""
    shapes = trees.flatten(params)

    def describe(names: Sequence[str], optimizer: str, options: Mapping[str, Any]) -> dict[str, Any]:
        values = (f"{k} {v:g}" if isinstance(v, float) else f"{k} {v}" for k, v in options.items() if v is not None)
        shardings = collections.Counter(_describe_sharding(shapes[name]) for name in names)
        return {
            "names": listing(names, 4),
            "arrays": len(names),
            "parameters": sum(shapes[name].size for name in names),
            "optimizer": optimizer,
            "values": ", ".join(values),
            "sharding": ", ".join(f"{count} {sharding}" for sharding, count in shardings.items()),
        }

    groups = [describe(group.names, group.algorithm, group.options) for group in grouping.groups]
    if grouping.frozen:
        groups.append(describe(sorted(grouping.frozen), "frozen", {}))
    return groups


def describe_length(timeline: Timeline, batch_size: int, offset: int) -> str:
    """`offset` is how many more examples a fork has seen than its own batch size gives."""
    steps = timeline.total_steps
    seen = steps * batch_size + offset
    length = f"{console.count_text(steps, 'step')} of {console.count_text(batch_size, 'example')}, {seen:,} in all"
    if not timeline.steps_per_epoch:
        return f"{length}."
    examples = int(timeline.steps_per_epoch * batch_size)
    epochs = seen / examples
    shown = f"{epochs:.3g}"
    return f"{length}: {shown} {'epoch' if shown == '1' else 'epochs'} of {examples:,}."


def describe_float32_products(device: Any, setting: str | None) -> str | None:
    """Returns a sentence on what the device multiplies float32 matrices in, or None for a CPU, which uses float32.

    `setting` is the matmul precision in force, by any of JAX's names for it.
    """
    if device.platform == "cpu":
        return None
    level = _OTHER_NAMES.get(setting or "default", setting or "default")
    if level not in _ON_TPU:
        used = f"the algorithm {level}"
    elif device.platform == "tpu":
        used = _ON_TPU[level]
    elif level == "highest":
        used = "float32"
    elif "NVIDIA" in device.device_kind or "Tesla" in device.device_kind:
        has_tensorfloat = float(device.compute_capability) >= _FIRST_WITH_TENSORFLOAT
        used = "TensorFloat-32, with 10 bits of mantissa" if has_tensorfloat else "float32"
    else:
        used = "the device's default, which may be narrower than float32"
    advice = "" if level == "highest" or used == "float32" else " For full float32, set matmul_precision to highest."
    return f"Matrix products and convolutions use {used}.{advice}"


def warn_if_ema_is_slow(averages: Iterable[Average], total_steps: int) -> None:
    """Warns of an average that will still be much like the initial weights when the run ends."""
    for average in averages:
        if average.warmup or isinstance(average, PowerAverage):
            continue
        steps = np.linspace(0, total_steps - 1, min(total_steps, 1000)).round().astype(np.int32)
        shares = jax.vmap(average.share)(steps) if callable(average.decay) else average.share(steps)
        decays = np.maximum(1 - np.asarray(shares, np.float64), 1e-300)
        initial = math.exp(total_steps * np.log(decays).mean())
        if initial > 0.05:
            warn(
                f"after {console.count_text(total_steps, 'step')} at decay {average.decay}, "
                f"the weights `{average.name}` will still be "
                f"{initial:.0%} the initial ones. Lower ema.decay, or set ema.warmup to true."
            )


def _describe_sharding(shape: Any) -> str:
    if shape.sharding.is_fully_replicated:
        return "replicated"
    axes = ["+".join(jax.tree.leaves(entry)) or "-" for entry in shape.sharding.spec]
    axes += ["-"] * (shape.ndim - len(axes))
    return f"by ({', '.join(axes)})"
