"""The config's `optimizer` section as plain optax, for any training loop."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import optax

from elf import selectors, trees
from elf.config.schema import Count, Positive, Timeline, validate
from elf.config.syntax import plain
from elf.errors import under, warn
from elf.optim import schedules
from elf.optim.config import OptimizerConfig
from elf.optim.optimizer import make_optimizer
from elf.optim.scenic import from_scenic

__all__ = ["build", "from_scenic", "names", "schedule", "select"]


def build(
    config: Mapping[str, Any],
    params: trees.Tree,
    *,
    total_steps: int,
    steps_per_epoch: float | None = None,
    multisteps: int = 1,
    owners: Mapping[Any, type] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns the optax transformation that an `optimizer` section describes.

    - `config` is the section, as a mapping.
    - `params` is the tree of parameters that the transformation will update.
    - `total_steps` is the number of updates in the run. Schedules and durations such as `10%` refer to it.
    - `steps_per_epoch` is the number of updates in an epoch. Only durations that are given in epochs need it.
    - `multisteps` is the number of gradients to accumulate for each update. Above 1, the transformation clips each
      gradient and passes it to `optax.MultiSteps`.
    - `owners` maps a parameter's or a layer's name to the class of its module. The selector `module` needs it, and it
      helps to guess roles.

    The transformation's `update` takes `step=`, the number of updates made so far. Without that, it keeps its own
    count.
    """
    timeline = _timeline(total_steps, steps_per_epoch)
    with under("multisteps"):
        multisteps = validate(Count, multisteps)
    with under("optimizer"):
        section = validate(OptimizerConfig, plain(config))
        if section.freeze and config.get("freeze_statistics"):
            warn("optimizer.freeze_statistics has no effect here, since an optax transformation never sees that state.")
        parameters = selectors.describe_parameters(params, owners)
        return make_optimizer(section, params, parameters, timeline).transformation(multisteps)


def schedule(
    spec: float | Mapping[str, Any], *, total_steps: int, steps_per_epoch: float | None = None
) -> optax.Schedule:
    """Returns an optax schedule: a function from the number of updates made so far to a value.

    - `spec` is a number, or a schedule's mapping such as `{"schedule": "cosine", "base": 0.001}`.
    - `total_steps` is the number of updates in the run.
    - `steps_per_epoch` is the number of updates in an epoch. Only durations that are given in epochs need it.
    """
    checked = schedules.check_value(plain(spec))
    value = schedules.resolve(checked, _timeline(total_steps, steps_per_epoch))
    return value if callable(value) else optax.constant_schedule(value)


def select(selector: Mapping[str, Any], params: trees.Tree, *, owners: Mapping[Any, type] | None = None) -> trees.Tree:
    """Returns a tree like `params` that holds True for each parameter that the selector picks, and else False.

    - `selector` is a mapping such as `{"glob": "head/*"}` or `{"role": "bias"}`.
    - `params` is any tree of parameters.
    - `owners` maps a parameter's or a layer's name to the class of its module, as in `build`.
    """
    checked = selectors.check_selector(selector)
    picked = selectors.matching(checked, selectors.describe_parameters(params, owners))
    return trees.map_named(lambda name, _: name in picked, params)


def names(params: trees.Tree) -> trees.Tree:
    """Returns a tree like `params` that holds each parameter's name, such as `head/kernel`. Selectors match these."""
    return trees.map_named(lambda name, _: name, params)


def _timeline(total_steps: int, steps_per_epoch: float | None) -> Timeline:
    with under("total_steps"):
        total_steps = validate(Count, plain(total_steps))
    if steps_per_epoch is None:
        return Timeline(total_steps)
    with under("steps_per_epoch"):
        steps_per_epoch = validate(Positive, plain(steps_per_epoch))
    # Recover the exact ratio of examples to batch size. As a float, 3 epochs of 100/3 steps would round down to 99.
    return Timeline(total_steps, Fraction(steps_per_epoch).limit_denominator(10**7))
