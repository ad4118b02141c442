"""Ties a mixture to its run: the weights from the config, and each source's progress from and to a checkpoint."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from elf.config.durations import Timeline
from elf.data.loader import DataLoader
from elf.data.mixture import MixtureSampler, Progress, Weights, seed_for
from elf.data.sampler import Samples
from elf.errors import ConfigError, under
from elf.optim import schedules
from elf.rundir.manifest import Manifest
from elf.trainer.config import Config

_MOST_STEPS_SUMMED = 2**20
_STEPS_AT_ONCE = 2**12


def continued(
    loader: DataLoader,
    config: Config,
    timeline: Timeline,
    manifest: Manifest | None,
    names: Collection[str],
    *,
    is_resume: bool,
) -> DataLoader:
    """Returns the loader with the order that goes on from this checkpoint, or from the start.

    `names` are the sources that go on from it. Any others start anew.
    """
    step = manifest.step if manifest else 0
    earlier = _earlier_progress(config, manifest, names, is_resume=is_resume) if manifest else {}
    # The first source of a new run has the run's own seed, so a mixture of one is the same run as that source alone.
    seeds = [
        seed_for(config.seed, name) if number or earlier else config.seed for number, name in enumerate(loader.names)
    ]
    start = [earlier.get(name, Progress(seed)) for name, seed in zip(loader.names, seeds, strict=True)]
    steps = range(step, max(step, timeline.total_steps))
    expected_counts(config, timeline, steps)  # This refuses bad weights now, and not at their step.
    sizes = [len(reader.source) for reader in loader.readers]
    sampler = MixtureSampler(sizes, start, _weights(config, timeline), steps, config.batch_size, config.seed)
    return dataclasses.replace(loader, sampler=sampler, seeds=tuple(progress.seed for progress in start))


def as_saved(loader: DataLoader, config: Config, manifest: Manifest, names: Collection[str]) -> DataLoader:
    """Returns a loader of just the checkpoint's last step. `names` are its sources, in the order that they had then."""
    start = list(_earlier_progress(config, manifest, names, is_resume=True).values())
    numbers = [loader.names.index(name) for name in names]
    sizes = [len(loader.readers[number].source) for number in numbers]
    no_steps = range(manifest.step, manifest.step)
    sampler = MixtureSampler(sizes, start, np.ones_like, no_steps, config.batch_size, config.seed)
    seeds = dict(zip(names, (source.seed for source in start), strict=True))
    return dataclasses.replace(
        loader,
        sampler=_OfSomeSources(sampler, np.array(numbers)),
        seeds=tuple(seeds.get(name, config.seed) for name in loader.names),
    )


class _OfSomeSources(NamedTuple):
    sampler: MixtureSampler
    numbers: np.ndarray
    """The loader's number for each of the sampler's sources."""

    def sample(self, positions: np.ndarray) -> Samples:
        samples = self.sampler.sample(positions)
        return samples._replace(sources=self.numbers[samples.sources])


def progress(loader: DataLoader, step: int) -> dict[str, Progress]:
    """Returns each source's progress once so many steps are done. It is empty unless the loader is a mixture's."""
    if not isinstance(loader.sampler, MixtureSampler):
        return {}
    return dict(zip(loader.names, loader.sampler.progress(step), strict=True))


def stored_progress(loader: DataLoader, step: int) -> dict[str, dict[str, int]] | None:
    return {name: source._asdict() for name, source in progress(loader, step).items()} or None


def epoch_metrics(loader: DataLoader, step: int) -> dict[str, float]:
    sources = zip(progress(loader, step).items(), loader.readers, strict=False)
    return {f"data/{name}/epoch": source.count / len(reader.source) for (name, source), reader in sources}


def expected_counts(config: Config, timeline: Timeline, steps: range) -> np.ndarray:
    """Returns how many examples each source gives in these steps, to within two. A very long run's are estimated."""
    summed = steps[:: 1 + len(steps) // _MOST_STEPS_SUMMED]
    weights_at = _weights(config, timeline)
    shares = np.zeros(len(config.data.mixture))
    for start in range(0, len(summed), _STEPS_AT_ONCE):
        weights = weights_at(np.array(summed[start : start + _STEPS_AT_ONCE], np.int64))
        shares += (weights / weights.sum(1, keepdims=True)).sum(0)
    return shares * config.batch_size * len(steps) / max(len(summed), 1)


def _weights(config: Config, timeline: Timeline) -> Weights:
    curves = []
    for number, source in enumerate(config.data.mixture):
        with under("data.train", number, "weight"):
            curves.append(schedules.on_host(schedules.check_value(source.weight), timeline))

    def weights(steps: np.ndarray) -> np.ndarray:
        values = np.stack([curve(steps) for curve in curves], 1).astype(np.float64)
        is_valid = np.isfinite(values) & (values >= 0)
        if not is_valid.all():
            row, number = np.argwhere(~is_valid)[0].tolist()
            problem = f"it is {values[row, number]:g} in step {steps[row] + 1}, and a weight must be 0 or more."
            raise ConfigError(problem, f"data.train.{number}.weight")
        if not values.any(1).all():
            step = steps[values.any(1).argmin()] + 1
            raise ConfigError(f"every weight is 0 in step {step}. Give at least one source more.", "data.train")
        return values / values.max(1, keepdims=True)  # Their sum then cannot overflow.

    return weights


def _earlier_progress(
    config: Config, manifest: Manifest, names: Collection[str], *, is_resume: bool
) -> dict[str, Progress]:
    then = manifest.run
    if manifest.mixture:
        earlier = {name: Progress(**manifest.mixture[name]) for name in names}
    else:
        batch_size = then.config["batch_size"]
        count = then.offset + manifest.step * batch_size
        earlier = dict.fromkeys(names, Progress(config.seed, count, last=batch_size))
    has_same_batches = then.config["batch_size"] == config.batch_size and len(earlier) == len(then.data)
    if is_resume or has_same_batches:  # Such a fork goes on exactly as its run did.
        return earlier
    return {name: Progress(source.seed, source.count) for name, source in earlier.items()}
