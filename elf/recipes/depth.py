"""The limit on a model's depth. Each layer is traced in Python, so without it a typo would fill the host's memory."""

from typing import Annotated

from pydantic import AfterValidator, PositiveInt

import elf

MOST_LAYERS = 2048


def _check(layers: int) -> int:
    if layers > MOST_LAYERS:
        raise elf.ConfigError(f"{layers:,} layers would take too much memory. A model has at most {MOST_LAYERS:,}.")
    return layers


Depth = Annotated[PositiveInt, AfterValidator(_check)]
