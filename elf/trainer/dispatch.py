"""Keeps the devices busy. It starts spans of steps, and reads each one's results only after it has started the next."""

import collections
import contextlib
import operator
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from elf import trees
from elf.cluster import hosts, sharding, stalls
from elf.cluster.signals import StopSignals
from elf.data.feed import Chunk
from elf.data.prefetch import Prefetcher
from elf.errors import during
from elf.meters import step_means
from elf.monitor.timing import Stopwatch
from elf.step import debugging
from elf.step.guard import GuardState, Verdict
from elf.step.state import TrainState
from elf.step.train import Carry, Statistics
from elf.task import Batch
from elf.trainer.learner import Learner
from elf.trainer.norms import Norms

_SPAN_SECONDS = 0.2  # Two spans are in flight, so this bounds how long a stop has to wait.
_LONGEST_SPAN = 2**20
_POLL_SECONDS = 0.002
_MOST_BYTES_TO_COPY = 2**28


class Span(NamedTuple):
    """Consecutive steps that have run."""

    last_step: int
    statistics: Statistics
    """They have a row for each step."""
    hyperparameters: dict[str, float]
    """The learning rate and the optimizer's other values in the last step, and any norms of that step."""

    @property
    def first_step(self) -> int:
        return self.last_step - len(self.is_accepted) + 1

    @property
    def is_accepted(self) -> np.ndarray:
        return self.statistics.verdict == Verdict.ACCEPTED

    @property
    def losses(self) -> np.ndarray:
        """The loss of each step, which is NaN for one that was skipped."""
        return np.where(self.is_accepted, step_means(self.statistics.meters["loss"]), np.nan)


class _InFlight(NamedTuple):
    """A span that has been started. It runs these `rows` of the chunk that begins after `chunk_start` steps."""

    rows: range
    chunk_start: int
    started_at: float
    statistics: Any
    hyperparameters: Any
    norms: Any
    """What `log.norms` has measured, or None if the span does not end at a log step."""
    agreement: Any
    """What the hosts settle with each span: whether to stop, the clock, and the length of a span."""


class Dispatcher:
    """It owns the state. How steps are grouped into spans changes no result, so that may follow the clock."""

    def __init__(
        self,
        learner: Learner,
        program: Any,
        state: TrainState,
        guard_state: GuardState,
        chunks: Prefetcher[Chunk] | None,
        signals: StopSignals,
        stopwatch: Stopwatch,
        norms: Norms | None = None,
    ) -> None:
        """`program` is the compiled step. Without `chunks`, it can only measure."""
        self.first_step = int(sharding.to_host(state.step))
        self.step = self.first_step
        """How many steps have been dispatched, including those of earlier processes."""
        self.has_failed = False
        """Whether an error on the device took the state with it."""
        self.clock = 0.0
        """The seconds from the start to the last collected span. It is the same on all hosts."""
        self._learner = learner
        self._guard = learner.train_step.guard
        self._program = program
        self._carry = Carry(state, self._on_devices(guard_state))
        self._norms = norms
        self._chunks = chunks
        self._chunk = Chunk(range(self.step, self.step), {})
        self._signals = signals
        self._stopwatch = stopwatch
        self._in_flight: collections.deque[_InFlight] = collections.deque()
        self._has_collected = False
        self._span_length = 1
        self._proposed_length = 1
        """The span length that this host would like. The hosts use the smallest."""
        self._created_at = time.monotonic()
        self._last_finished_at = 0.0

    @property
    def state(self) -> TrainState:
        """The state after `step` steps. The next dispatch takes its buffers."""
        return self._carry.state

    @property
    def guard_state(self) -> GuardState:
        """The guard's state after `step` steps, on the host. Reading it waits for the devices."""
        return sharding.to_host(self._carry.guard)

    @property
    def last_batch(self) -> Batch:
        return jax.tree.map(lambda column: column[self.step - 1 - self._chunk.steps.start], self._chunk.batches)

    @property
    def steps_done(self) -> int:
        """How many steps the devices have finished, whether or not their results have been collected."""
        for span in self._in_flight:
            if not span.hyperparameters.is_ready():
                return span.chunk_start + span.rows.start
        return self.step

    def dispatch(self, until: int) -> None:
        """Starts one span, which goes no further than step `until`. It does not wait for the devices."""
        if until == self.step:
            return
        if self.step == self._chunk.steps.stop:
            with (
                stalls.waiting(f"the data loader's batches from step {self.step + 1} on"),
                self._signals.interruptible(),
            ):
                self._chunk = self._next_chunk()
        chunk_start = self._chunk.steps.start
        end = min(until, self._chunk.steps.stop, self.step + self._span_length)
        norms = self._norms if self._norms and end in self._norms.steps else None
        if norms and end > self.step + 1:  # That step runs alone, so that the weights before it can be kept.
            norms = None
            end -= 1
        rows = range(self.step - chunk_start, end - chunk_start)
        now = time.monotonic()
        with self._running(self.step, end):
            before = norms.copy(self.state) if norms else None
            self._carry, (statistics, hyperparameters) = self._run(self._program, self._carry, self._chunk, rows)
            measured = norms.measure(before, self.state) if norms else None
            # The length is negated, so that the maximum gives the shortest.
            proposal = [self._signals.is_requested, now - self._created_at, -self._proposed_length]
            agreement = hosts.all_reduce_max(proposal)
        self._in_flight.append(_InFlight(rows, chunk_start, now, statistics, hyperparameters, measured, agreement))
        self.step = end

    def collect(self, *, wait: bool) -> Iterator[Span]:
        """Yields the results of all spans but the newest, or with `wait` of all. It always waits for the first."""
        while len(self._in_flight) > (1 if self._has_collected and not wait else 0):
            rows, chunk_start, started_at, *on_device = self._in_flight[0]
            with self._running(chunk_start + rows.start, chunk_start + rows.stop):
                statistics, hyperparameters, norms, agreement = sharding.to_host(on_device)
            self._in_flight.popleft()
            self._has_collected = True
            self._propose_length(len(rows), started_at)
            self._adopt(agreement)

            halted_at = next((row for row in rows if self._guard.has_halted(statistics.streak[row])), None)
            if halted_at is not None:  # The device did nothing after that step.
                rows = range(rows.start, halted_at + 1)
                self.step = chunk_start + rows.stop
                self._in_flight.clear()
            statistics = jax.tree.map(operator.itemgetter(slice(rows.start, rows.stop)), statistics)
            # Going through its shortest text makes a float32 rate of 0.001 show as exactly that.
            values = (float(str(value)) for value in hyperparameters)
            named = dict(zip(self._learner.optimizer.logged, values, strict=True))
            if self._norms and norms is not None and halted_at is None:
                named |= self._norms.metrics(chunk_start + rows.stop, statistics.grad_norms[-1], norms)
            yield Span(chunk_start + rows.stop, statistics, named)

    def has_halted(self, span: Span) -> bool:
        return bool(self._guard.has_halted(span.statistics.streak[-1]))

    def probe(self, program: Any, chunk: Chunk | None = None, *, is_state_shared: bool = False) -> list[float] | None:
        """Returns each phase's loss and gradient norm on the last step's batch. `program` is `Job.compile_probe`'s."""
        statistics = self.measure(chunk or self._chunk, program, is_state_shared=is_state_shared)
        if not statistics:
            return None
        return [float(step_means(statistics.meters[name])) for name in self._learner.objective.losses_and_norms]

    def measure(self, chunk: Chunk, program: Any = None, *, is_state_shared: bool = False) -> Statistics | None:
        """Returns the statistics of the present state on the last step's batch, if the chunk has that.

        It uses the compiled step, which only measures once the guard has halted. That takes the state's buffers, so
        a small state is copied first. A large one is not measured if the caller may still hold it.
        """
        state, guard_state = self._carry
        is_small = sum(array.nbytes for array in jax.tree.leaves(state)) <= _MOST_BYTES_TO_COPY
        if self.step - 1 not in chunk.steps or (is_state_shared and not is_small) or debugging.is_eager():
            return None
        row = self.step - 1 - chunk.steps.start
        halted = Carry(jax.tree.map(_copy, state) if is_small else state, self._on_devices(self._guard.halted_state()))
        with self._running(self.step - 1, self.step):
            after, (statistics, _) = self._run(program or self._program, halted, chunk, range(row, row + 1))
            if not is_small:
                self._carry = Carry(after.state, guard_state)
            return jax.tree.map(operator.itemgetter(row), sharding.to_host(statistics))

    def _run(self, program: Any, carry: Carry, chunk: Chunk, rows: range) -> Any:
        bounds = np.array([rows.start, rows.stop], np.int32)
        with debugging.unchecked():
            return program(carry, self._learner.constants.arrays, chunk.batches, bounds)

    def _on_devices(self, state: GuardState) -> GuardState:
        return jax.tree.map(lambda x: sharding.place(x, sharding.replicated(self._learner.mesh)), state)

    def _next_chunk(self) -> Chunk:
        """The wait counts as time spent on data only once the devices are idle."""
        assert self._chunks
        while self._in_flight and not self._chunks.ready(_POLL_SECONDS):
            if self._in_flight[-1].hyperparameters.is_ready():
                break
        with self._stopwatch.timing("data") if self._has_collected else contextlib.nullcontext():
            return next(self._chunks)

    @contextlib.contextmanager
    def _running(self, start: int, end: int) -> Iterator[None]:
        """Watches for a stall or a failure of the devices, and names the steps in either message."""
        steps = f"step {end}" if end == start + 1 else f"steps {start + 1} to {end}"
        # A host whose loader is stuck holds up every device, and it should be the first to say so.
        who, extra_seconds = ("all hosts' devices", 10) if hosts.is_multihost() else ("the device", 0)
        # The first step may take any time, since on many devices it opens their connections.
        is_timed = self._has_collected and not debugging.is_eager()  # The user may be at a breakpoint.
        stall_watch = (
            stalls.waiting(f"{who} to finish {steps}", extra_seconds) if is_timed else contextlib.nullcontext()
        )
        try:
            with stall_watch, during(f"running {steps}"):
                yield
        except Exception:
            self.has_failed = True
            self._in_flight.clear()
            raise

    def _propose_length(self, steps: int, started_at: float) -> None:
        """Aims at spans of `_SPAN_SECONDS`, and at most doubles their length each time."""
        now = time.monotonic()
        seconds = max(now - max(started_at, self._last_finished_at), 1e-9)
        self._last_finished_at = now
        may_loop = self._learner.train_step.control_flow.loops_over_steps
        longest = min(2 * self._span_length, _LONGEST_SPAN) if may_loop else 1
        self._proposed_length = int(np.clip(_SPAN_SECONDS * steps / seconds, 1, longest))

    def _adopt(self, agreement: np.ndarray) -> None:
        is_stop_requested, clock, negative_length = agreement
        self._signals.agree(is_stop_requested)
        self.clock = float(clock)
        self._span_length = int(-negative_length) if hosts.is_multihost() else self._proposed_length


def _copy(array: jax.Array) -> jax.Array:
    """Unlike `jnp.copy`, this compiles nothing."""
    if trees.is_key(array):  # `device_put` would give a key's own buffer back.
        return jax.random.wrap_key_data(_copy(jax.random.key_data(array)), impl=jax.random.key_impl(array))
    copy: jax.Array = jax.device_put(array, array.sharding, may_alias=False)
    return copy
