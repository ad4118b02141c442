"""The checks. Together they are a short run in a scratch folder, made of the same calls as any other run."""

import collections
import contextlib
import dataclasses
import hashlib
import math
import secrets
import statistics
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from elf import console
from elf.cli.check import STOPPED, Began, Failed, Finished, Host, Passed, Request, Scratch
from elf.cli.main import show_warning
from elf.cluster import children, compile_cache, distributed, sharding, stalls
from elf.cluster.signals import StopSignals
from elf.config import layers
from elf.config.schema import validate
from elf.errors import ConfigError, RunError, Stopped, activities, first_line, listing, on_all_hosts
from elf.monitor.progress import Stopwatch
from elf.rundir import directory
from elf.rundir.directory import RunDir
from elf.rundir.workdir import Workdir
from elf.step.state import TrainState
from elf.storage import access, paths
from elf.trainer import out_of_memory, state_arrays
from elf.trainer.build import Job, build
from elf.trainer.config import Config
from elf.trainer.inputs import Arguments
from elf.trainer.loop import Run, collect, save_last
from elf.trainer.resume import restore
from elf.trainer.start import start

_STEPS = 5
_COLLECTIVE_NUMBERS = 2**22
_LEAST_PATIENCE_SECONDS = 600
_STALL_LEAD_SECONDS = 30  # The run's own stall timer knows what a host waits for, so it gets to speak first.


def main(parent: children.Parent, request: Request) -> None:
    warnings.showwarning = show_warning
    signals = StopSignals()
    with children.catching(signals):
        try:
            _Checks(parent, request, signals).run()
        except BaseException as error:
            parent.send(Failed(_explain(error), hasattr(error, "is_on_all_hosts")))
            parent.wait_to_be_killed()  # If it exited now, other hosts would fail before they hear of the cause.


def _explain(error: BaseException) -> str:
    """Returns the cause in one line. An error that elf did not foresee also gets its traceback printed."""
    if isinstance(error, Stopped):
        return STOPPED
    text = str(error)
    if not isinstance(error, ConfigError | RunError):
        traceback.print_exception(error)
        cause = first_line(error) or "see the traceback on that host"
        text = f"{type(error).__name__}: {cause.rstrip('.')}."
    return " ".join([*text.split(), *activities(error)])


class _Checks:
    """Every host makes the same checks, in the same order. The first one that fails raises."""

    def __init__(self, parent: children.Parent, request: Request, signals: StopSignals) -> None:
        self._parent = parent
        self._request = request
        self._signals = signals
        self._seconds: float | None = None
        # It is closed only after a success. Closing it may wait for other hosts, and the process ends anyway.
        self._stack = contextlib.ExitStack()

    def run(self) -> None:
        config_layers = self._read_config()
        self._join()
        self._count_devices()
        cache_note = self._run_collective()
        workdir = self._open_scratch()

        self._begin("config")
        with distributed.barrier(self._signals):
            if isinstance(config_layers, Exception):
                raise config_layers
        with config_layers.in_use():
            config = self._validate(config_layers)
            job = self._read_batch(config, workdir)
            with out_of_memory.explained(job.learner, out_of_memory.for_training):
                job, runtime = self._compile(job, workdir, cache_note)
                self._make_steps(job, runtime)
                self._save(runtime)
                self._restore(job, runtime)

        self._begin("cleanup")
        self._stack.close()
        jax.distributed.shutdown()  # This waits for all hosts.
        self._parent.send(Finished())

    def _read_config(self) -> layers.Layers | Exception:
        """A run reads it before joining. A mistake waits until after that, so that the other hosts hear of it."""
        try:
            return layers.read(self._request.config).overridden(self._request.overrides)
        except Exception as error:  # A config in Python may raise anything.
            return error

    def _join(self) -> None:
        distributed.join(self._request.rendezvous, self._signals)
        self._parent.send(Host(distributed.name(), distributed.is_primary(), distributed.is_multihost()))
        self._parent.send(Passed(f"{console.count_text(jax.process_count(), 'host')}, with jax {jax.__version__}"))

    def _count_devices(self) -> None:
        self._begin("devices")
        kinds_by_host: dict[int, list[str]] = collections.defaultdict(list)
        for device in jax.devices():
            kinds_by_host[device.process_index].append(device.device_kind)
        first = kinds_by_host[0]
        for host, kinds in kinds_by_host.items():
            if len(kinds) != len(first):
                problem = f"host {host} has {_describe(kinds)}, and host 0 has {_describe(first)}."
                raise on_all_hosts(RunError(f"{problem} Give all hosts the same number of devices."))
        finding = _describe([device.device_kind for device in jax.devices()])
        if distributed.is_multihost():
            finding += f", {len(first)} on each host"
        if memory := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
            finding += f", with {console.bytes_text(memory)} each"
        self._parent.send(Passed(finding))

    def _run_collective(self) -> str | None:
        """Returns why the compilation cache is off, if it is. The hosts settle that before they compile anything."""
        self._begin("collective")
        cache_note = self._stack.enter_context(compile_cache.enabled())
        mesh = distributed.flat_mesh()
        add_up = jax.jit(lambda rows: rows.sum(0), out_shardings=sharding.replicated(mesh))
        ones = np.ones((jax.local_device_count(), _COLLECTIVE_NUMBERS), np.float32)
        rows = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("all")), ones)
        add_up(rows).block_until_ready()  # The first call compiles, and opens the connections.
        started = time.monotonic()
        total = add_up(rows).block_until_ready()
        seconds = time.monotonic() - started
        for shard in total.addressable_shards:
            if (np.asarray(shard.data) != mesh.size).any():
                raise RunError(f"{shard.device} got a wrong sum. Have that device and its network tested.")
        size = console.bytes_text(total.nbytes)
        self._pass(f"summed {size} over {console.count_text(mesh.size, 'device')} in {_duration(seconds)}")
        return cache_note

    def _open_scratch(self) -> Workdir:
        self._begin("workdir")
        name = distributed.broadcast(f"check-{secrets.token_hex(4)}")
        with distributed.barrier(self._signals):
            given = paths.parse(self._request.workdir)
            with access.accessing(given):
                has_run = distributed.is_primary() and directory.is_run(RunDir(given))
            scratch = Scratch(given / name)
        self._parent.clean_up = scratch.remove  # `mpirun` kills all supervisors once one has failed.
        self._parent.send(scratch)
        workdir = Workdir(scratch.path / "run", self._signals, self._stack)
        scratch.write("written", "")
        who = "all hosts share and can write" if distributed.is_multihost() else "can write"
        self._pass(f"{who} {given}" + (", and the run there is left alone" if has_run else ""))
        return workdir

    def _validate(self, config_layers: layers.Layers) -> Config:
        with distributed.barrier(self._signals):
            config = validate(Config, config_layers.values)
        stall_seconds = config.guard.stall_seconds
        self._stack.enter_context(stalls.timed(stall_seconds, self._signals))
        self._seconds = max(stall_seconds or math.inf, _LEAST_PATIENCE_SECONDS) + _STALL_LEAD_SECONDS
        self._pass(f"{self._request.config} is valid")
        return config

    def _read_batch(self, config: Config, workdir: Workdir) -> Job:
        self._begin("batch")
        with self._signals.interruptible():
            job = build(config, Arguments(), workdir.rundir, self._signals)
        self._pass(f"read {config.batch_size:,} of {len(job.feed.loader.source):,} examples")
        return _as_trial(job)

    def _compile(self, job: Job, workdir: Workdir, cache_note: str | None) -> tuple[Job, Run]:
        self._begin("compile")
        console.mute()  # A run would describe itself now.
        runtime = start(job, workdir, self._signals, Stopwatch(), self._stack)
        job = runtime.job
        axes = ", ".join(f"{axis}={size}" for axis, size in job.learner.mesh.shape.items())
        finding = f"{job.config.precision} on the mesh {axes}"
        self._pass(f"{finding}. {cache_note}" if cache_note else finding)
        return job, runtime

    def _make_steps(self, job: Job, runtime: Run) -> None:
        self._begin("steps")
        dispatcher = runtime.dispatcher
        before = runtime.logger.accumulator
        seconds = []
        while dispatcher.step < job.triggers.stop:
            started = time.monotonic()
            dispatcher.dispatch(dispatcher.step + 1)
            collect(runtime, wait=True)
            seconds.append(time.monotonic() - started)
        if not seconds:
            raise on_all_hosts(ConfigError("the run starts at its last step, so there is none to try.", "steps"))
        after = runtime.logger.accumulator
        are_all_skipped = after.skipped - before.skipped == len(seconds)
        if are_all_skipped and after.streak > before.streak:  # guard.skip_steps and spikes do not add to the streak.
            problem = "every step was skipped, since its loss or gradient is not finite, or it has no weight."
            raise on_all_hosts(RunError(f"{problem} Lower the learning rate, or look for NaN in the data."))
        first, *later = seconds
        finding = f"{console.count_text(len(seconds), 'step')}: {_duration(first)} for the first"
        self._pass(f"{finding}, then {_duration(statistics.median(later))} each" if later else finding)

    def _save(self, runtime: Run) -> None:
        self._begin("save")
        save_last(runtime, is_state_shared=False)
        size = sum(array.nbytes for array in jax.tree.leaves(runtime.dispatcher.state))
        self._pass(f"wrote {console.bytes_text(size)}")

    def _restore(self, job: Job, runtime: Run) -> None:
        self._begin("restore")
        saved = dict(_digest_and_free(job, runtime.dispatcher.state))
        state = restore(job, runtime.workdir.rundir, runtime.dispatcher.step).state
        if changed := [name for name, digest in _digest_and_free(job, state) if digest != saved[name]]:
            raise RunError(f"{listing(changed, 3)} came back with other bits. Have the devices and the disk tested.")
        self._pass("every array came back with the same bits")

    def _begin(self, check: str) -> None:
        self._parent.send(Began(check, self._seconds))

    def _pass(self, finding: str) -> None:
        distributed.check_signals(self._signals)  # This waits until the other hosts have passed too.
        self._parent.send(Passed(finding))


def _as_trial(job: Job) -> Job:
    """Returns the job cut to a few steps, and without Weights & Biases. Its compiled programs stay the run's own."""
    log = job.config.log.model_copy(update={"wandb": None})
    triggers = dataclasses.replace(job.triggers, stop=min(job.triggers.stop, job.expected_step + _STEPS))
    return dataclasses.replace(job, config=job.config.model_copy(update={"log": log}), triggers=triggers)


def _digest_and_free(job: Job, state: TrainState) -> Iterator[tuple[str, bytes]]:
    """Yields a digest of this host's part of each array. It deletes the state, since two may not fit the devices."""
    arrays: dict[str, Any] = state_arrays.to_arrays(state, job.learner.optimizer.grouping)
    for name, array in arrays.items():
        if array.size:
            digest = hashlib.sha256()
            for shard in sorted(array.addressable_shards, key=lambda shard: shard.device.id):
                digest.update(np.asarray(shard.data).tobytes())
            array.delete()
            yield name, digest.digest()


def _describe(kinds: list[str]) -> str:
    return " and ".join(f"{count} x {kind}" for kind, count in collections.Counter(kinds).items())


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
