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
    step: int
    state: TrainState
    """It is valid until the next record."""
    metrics: Metrics
    _additions: Additions = dataclasses.field(default_factory=Additions, repr=False)

    def log(self, values: Mapping[str, Any]) -> None:
        """Adds numbers, texts or images to this step's logs, under the names that they are given."""
        if not self._additions.is_open:
            raise ConfigError(f"the logs of step {self.step} are closed. Call `record.log` before the next record.")
        checked = logged_values.checked("the call of `record.log`", values)
        for name in checked:
            if not isinstance(name, str) or not name:
                raise ConfigError(f"`record.log` got the name {name!r}. A name must be text.")
            if name in ("step", "samples", *self.metrics) or name.startswith("perf/"):
                raise ConfigError(f"elf logs its own {name!r}. Give `record.log` another name.")
        self._additions.values |= checked
