"""What `elf.iterate` yields."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from elf.errors import ConfigError
from elf.meters import Metrics
from elf.step.state import TrainState
from elf.trainer import logged_values


@dataclasses.dataclass
class Additions:
    """The values that the user's loop adds to a record."""

    values: Metrics = dataclasses.field(default_factory=dict)
    is_open: bool = True


@dataclasses.dataclass(frozen=True)
class Record:
    """The state and the metrics of one step, as `elf.iterate` yields them."""

    step: int
    """How many steps are done."""
    state: TrainState
    """The state after that step. It is valid only until the next record, since training reuses its buffers."""
    metrics: Metrics
    """What the run logs at this step, by names such as `train/loss` and `eval/ema/loss`."""
    _additions: Additions = dataclasses.field(default_factory=Additions, repr=False)

    def log(self, values: Mapping[str, Any]) -> None:
        """Adds your own values to this step's logs, and returns nothing. Call it before you take the next record.

        `values` maps names to numbers, texts or images. A name must not be `step`, `samples` or one of the record's
        `metrics`, and must not start with `perf/`.
        """
        if not self._additions.is_open:
            raise ConfigError(f"the logs of step {self.step} are closed. Call `record.log` before the next record.")
        checked = logged_values.checked("the call of `record.log`", values)
        for name in checked:
            if not isinstance(name, str) or not name:
                raise ConfigError(f"`record.log` got the name {name!r}. A name must be text.")
            if name in ("step", "samples", *self.metrics) or name.startswith("perf/"):
                raise ConfigError(f"elf logs its own {name!r}. Give `record.log` another name.")
        self._additions.values |= checked
