"""Which checkpoint is best. The scores are those in metrics.jsonl, which a resume keeps true."""

import contextlib
import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from elf.checkpoint.config import BestConfig


def score(record: Mapping[str, Any], config: BestConfig) -> float | None:
    """Higher is better. None where the record has no finite number."""
    value = record.get(config.metric)
    if not isinstance(value, int | float) or not math.isfinite(value):
        return None
    return value if config.mode == "max" else -value


def logged_scores(workdir: Path, config: BestConfig, steps: Collection[int]) -> dict[int, float]:
    scores, name = {}, json.dumps(config.metric).encode()
    with contextlib.suppress(FileNotFoundError), (workdir / "metrics.jsonl").open("rb") as lines:
        for line in (line for line in lines if name in line):
            with contextlib.suppress(ValueError):  # a line that a live run is writing
                record = json.loads(line)
                if record["step"] in steps and (value := score(record, config)) is not None:
                    scores[record["step"]] = value
    return scores


def best_step(scores: Mapping[int, float]) -> int | None:
    """The earliest, among equals."""
    return max(sorted(scores), key=scores.__getitem__, default=None)
