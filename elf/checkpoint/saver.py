"""Saving in the background, and rotating old checkpoints out once their successor is safe."""

import concurrent.futures
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from elf.checkpoint import best, form, store
from elf.checkpoint.checksums import not_finite
from elf.checkpoint.config import CheckpointConfig
from elf.checkpoint.noise import silence_orbax
from elf.config.durations import Timeline
from elf.errors import RunError, listing


class Saver:
    def __init__(self, workdir: Path, config: CheckpointConfig, timeline: Timeline, step: int = 0) -> None:
        self._workdir, self._config, self._is_first_host = workdir, config, jax.process_index() == 0
        self._milestones = timeline.interval(config.keep_every) if config.keep_every else None
        self.step = step
        """The last step that was handed over."""
        self._scores = best.logged_scores(workdir, config.best, store.steps(workdir)) if config.best else {}
        self._saved_at, self._has_failed = 0.0, False
        # If a folder cannot be made in the background, Orbax waits for it until its timeout.
        options = ocp.options.AsyncOptions(timeout_secs=3600, create_directories_asynchronously=False)
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "elf-save")
        self._landing: concurrent.futures.Future[None] | None = None

    def is_overdue(self, clock: float) -> bool:
        minutes = self._config.every_minutes
        return minutes is not None and clock - self._saved_at > 60 * minutes

    def consider(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Takes in the metrics of a step that can still be saved, and says whether it is the best so far."""
        value = best.score(metrics, self._config.best) if self._config.best else None
        if value is None or any(value <= other for other in self._scores.values()):
            return False
        self._scores = {step: value}
        return True

    def save(self, checkpoint: form.Checkpoint, clock: float = 0.0) -> None:
        """Returns once the arrays are copied to the host. After a failure it does nothing more."""
        self.wait()
        if self._has_failed:
            return
        self.step = step = checkpoint.step
        is_milestone = bool(self._milestones and step % self._milestones == 0)
        checkpoint = dataclasses.replace(checkpoint, facts={**checkpoint.facts, "milestone": is_milestone})
        if jax.process_count() == 1:
            with self._saving():
                checkpoint = dataclasses.replace(checkpoint, arrays=jax.device_get(checkpoint.arrays))
            self._landing = self._thread.submit(self._land, best.best_step(self._scores), checkpoint)
        else:  # no host has the whole, so the devices check it, which only this thread may ask of them
            self._begin(checkpoint)
            self._landing = self._thread.submit(self._land, best.best_step(self._scores))
        self._saved_at = clock

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        if self._landing and self._landing.done():
            self.wait()

    def wait(self) -> None:
        landing, self._landing = self._landing, None
        if landing:
            landing.result()

    def settle(self) -> None:
        """Waits, and does any rotation that an earlier process did not get to."""
        self.wait()
        if not self._has_failed and self._is_first_host:
            with self._saving():
                self._rotate(best.best_step(self._scores))

    def close(self) -> None:
        self._thread.shutdown(wait=not self._landing)

    def _begin(self, checkpoint: form.Checkpoint) -> None:
        with self._saving():
            # The step itself guards the model's other collections, where a mask may hold infinities.
            learned = {n: a for n, a in checkpoint.arrays.items() if n.startswith(("raw/params/", "optimizer/"))}
            if bad := not_finite(learned):
                raise ValueError(f"an update left values that are not finite in {listing(bad, 3)}. Lower the rate")
            self._orbax.save(store.folder(self._workdir, self.step), args=form.save_arguments(checkpoint))

    def _land(self, best_step: int | None, not_begun: form.Checkpoint | None = None) -> None:
        if not_begun:
            self._begin(not_begun)
        # Not in Orbax's post_finalization_callback, which runs before the folder gets its name.
        with self._saving():
            self._orbax.wait_until_finished()
            if self._is_first_host:
                store.sync(self._workdir, self.step)
                self._rotate(best_step)

    def _rotate(self, best_step: int | None) -> None:
        for step in store.steps(self._workdir)[: -self._config.keep] if self._config.keep else ():
            if step != best_step and not (self._milestones and step % self._milestones == 0):
                # Its own mark counts too, since `keep_every: 10%` moves when a run is made longer.
                with contextlib.suppress(form.Damaged):
                    if not form.read_manifest(store.folder(self._workdir, step))["facts"]["milestone"]:
                        store.remove(self._workdir, step)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        silence_orbax()
        try:
            yield
        except Exception as error:  # Orbax raises every kind
            self._has_failed = True
            last = "".join(f" The checkpoint of step {step} is kept." for step in store.steps(self._workdir)[-1:])
            # TensorStore buries the system's own words in a page of detail.
            system = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(system[1])) if system else str(error).partition(" [source locations")[0]
            raise RunError(
                f"Saving {store.folder(self._workdir, self.step)} failed: {cause}.{last} "
                "Mend that, and run again to resume."
            ) from None
