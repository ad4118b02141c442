"""The config's `data` section."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from elf.config.schema import Natural, Section, natural_or, show
from elf.errors import ConfigError, under
from elf.storage import paths
from elf.storage.paths import user_cache


def _source(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ConfigError(f"expected one source, such as tfds:digits@train or data.npz, got {show(value)}.")
    return value.strip()


def _eval_sources(value: Any) -> str | dict[str, str]:
    if not isinstance(value, Mapping):
        return _source(value)
    sources = {}
    for name, source in value.items():
        with under(name):
            if not re.fullmatch(r"[\w.-]+", str(name)):
                raise ConfigError("a set's name goes into metric names, so use only letters, digits, '_', '.' and '-'.")
            if source is not None:  # A null drops a set that came from `extends`.
                sources[str(name)] = _source(source)
    return sources


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class DataConfig(Section):
    train: Annotated[Any, PlainValidator(_source)] | None = None
    """The training source."""
    eval: Annotated[Any, PlainValidator(_eval_sources)] | None = None
    """A source, or names -> sources, logged as `eval_<name>/...`."""
    tfds_dir: str | None = None
    """Where TFDS keeps prepared data sets. By default $TFDS_DATA_DIR, or ~/tensorflow_datasets."""
    cache_dir: str | None = None
    """Where decoded data is kept, locally or in a bucket. By default $XDG_CACHE_HOME/elf, or ~/.cache/elf."""
    workers: Annotated[Any, natural_or("auto", "a number of threads")] = "auto"
    """Threads that decode and transform examples. `auto` is one a core, up to 16."""
    prefetch: Natural = 2
    """How many chunks of batches wait on the devices. 0 loads them in the loop's own thread."""

    @property
    def eval_sources(self) -> dict[str, str]:
        """The source of each evaluation set, by the set's name. A single unnamed source has an empty name."""
        if isinstance(self.eval, str):
            return {"": self.eval}
        return self.eval or {}

    @property
    def threads(self) -> int:
        return min(_usable_cores(), 16) if self.workers == "auto" else self.workers

    @property
    def cache_root(self) -> Path:
        with under("data.cache_dir"):
            return paths.parse(self.cache_dir) if self.cache_dir else user_cache()

    @property
    def tfds_root(self) -> Path:
        with under("data.tfds_dir"):
            return paths.parse(self.tfds_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
