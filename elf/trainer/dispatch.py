"""Keeps the devices busy, and reads what their steps report: metrics, norms and the reasons for skips.

The dispatcher starts spans of steps, and reads each one's results only after it has started the next.
"""

import collections
import contextlib
import operator
import shlex
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from elf import selectors, trees
from elf.cluster import distributed, sharding, stalls
from elf.cluster.signals import StopSignals
from elf.config.schema import show
from elf.data.feed import Chunk, Chunks
from elf.errors import ConfigError, during, listing
from elf.metrics import step_means
from elf.monitor.progress import Stopwatch
from elf.step import debugging
from elf.step.guard import GuardState, Verdict
from elf.step.state import TrainState
from elf.step.train import Carry, Statistics
from elf.task import Batch
from elf.trainer.config import Every
from elf.trainer.learner import Learner
from elf.trainer.step_program import StepProgram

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
        state: TrainState,
        guard_state: GuardState,
        chunks: Chunks,
        signals: StopSignals,
        stopwatch: Stopwatch,
        norms: "Norms | None" = None,
    ) -> None:
        self.first_step = int(sharding.to_host(state.step))
        self.step = self.first_step
        """How many steps have been dispatched, including those of earlier processes."""
        self.has_failed = False
        """Whether an error on the device took the state with it."""
        self.clock = 0.0
        """The seconds from the start to the last collected span. It is the same on all hosts."""
        self.chunk = Chunk(range(self.step, self.step), {})
        """The chunk that has the batch of the last dispatched step."""
        self._learner = learner
        self._guard = learner.train_step.guard
        self._program: StepProgram  # It is that of the present chunk.
        self._carry = Carry(state, _on_devices(learner, guard_state))
        self._norms = norms
        self._chunks = chunks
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
        return jax.tree.map(lambda column: column[self.step - 1 - self.chunk.steps.start], self.chunk.batches)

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
        if self.step == self.chunk.steps.stop:
            with (
                stalls.waiting(f"the data loader's batches from step {self.step + 1} on"),
                self._signals.interruptible(),
            ):
                self.chunk = self._next_chunk()
            self._program = self._learner.program(self.chunk.batches)
            self._program.compile()  # For a new shape, this must not count as a stall.
        chunk_start = self.chunk.steps.start
        end = min(until, self.chunk.steps.stop, self.step + self._span_length)
        norms = self._norms if self._norms and end in self._norms.steps else None
        if norms and end > self.step + 1:  # That step runs alone, so that the weights before it can be kept.
            norms = None
            end -= 1
        rows = range(self.step - chunk_start, end - chunk_start)
        now = time.monotonic()
        with self._running(self.step, end):
            before = norms.copy(self.state) if norms else None
            self._carry, statistics, hyperparameters = self._program(self._carry, self.chunk.batches, rows)
            measured = norms.measure(before, self.state) if norms else None
            # The length is negated, so that the maximum gives the shortest.
            proposal = [self._signals.is_requested, now - self._created_at, -self._proposed_length]
            agreement = distributed.all_reduce_max(proposal)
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
            # Going through its shortest text makes a float32 learning rate of 0.001 show as exactly that.
            values = (float(str(value)) for value in hyperparameters)
            named = dict(zip(self._learner.optimizer.logged, values, strict=True))
            if self._norms and norms is not None and halted_at is None:
                named |= self._norms.metrics(chunk_start + rows.stop, statistics.grad_norms[-1], norms)
            yield Span(chunk_start + rows.stop, statistics, named)

    def has_halted(self, span: Span) -> bool:
        return bool(self._guard.has_halted(span.statistics.streak[-1]))

    def probe(self, *, is_state_shared: bool = False) -> list[float] | None:
        """Returns each phase's loss and gradient norm on the last step's batch, if they can be measured."""
        statistics = self.measure(self.chunk, is_state_shared=is_state_shared)
        return losses_and_norms(self._learner, statistics) if statistics else None

    def measure(self, chunk: Chunk, *, is_state_shared: bool = False) -> Statistics | None:
        """Returns the statistics of the present state on the last step's batch, if the chunk has that.

        A large state is not measured if the caller may still hold it, since that takes its buffers.
        """
        if self.step - 1 not in chunk.steps or (is_state_shared and not _is_small(self.state)):
            return None
        with self._running(self.step - 1, self.step):
            state, statistics = dry_run(self._learner, self.state, chunk, self.step)
        self._carry = self._carry._replace(state=state)
        return statistics

    def _next_chunk(self) -> Chunk:
        """The wait counts as time spent on data only once the devices are idle."""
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
        who, extra_seconds = ("all hosts' devices", 10) if distributed.is_multihost() else ("the device", 0)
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
        longest = min(2 * self._span_length, _LONGEST_SPAN) if self._program.loops_over_steps else 1
        self._proposed_length = int(np.clip(_SPAN_SECONDS * steps / seconds, 1, longest))

    def _adopt(self, agreement: np.ndarray) -> None:
        is_stop_requested, clock, negative_length = agreement
        self._signals.agree(is_stop_requested)
        self.clock = float(clock)
        self._span_length = int(-negative_length) if distributed.is_multihost() else self._proposed_length


def dry_run(learner: Learner, state: TrainState, chunk: Chunk, step: int) -> tuple[TrainState, Statistics | None]:
    """Measures a state on the batch of this step. The statistics are None if the loss must not run without training.

    The program takes the state's buffers, so a small state is copied first. Go on with the state that this returns.
    """
    program = learner.program(chunk.batches)
    if not program.compile_probe():
        return state, None
    is_copied = _is_small(state)
    guard_state = _on_devices(learner, learner.train_step.guard.initial_state(0))
    carry = Carry(jax.tree.map(_copy, state) if is_copied else state, guard_state)
    row = step - 1 - chunk.steps.start
    carry, statistics, _ = program(carry, chunk.batches, range(row, row + 1), dry_run=True)
    return state if is_copied else carry.state, jax.tree.map(operator.itemgetter(row), sharding.to_host(statistics))


def losses_and_norms(learner: Learner, statistics: Statistics) -> list[float]:
    """Returns the numbers of a probe: each phase's loss and gradient norm."""
    return [float(step_means(statistics.meters[name])) for name in learner.objective.losses_and_norms]


def _is_small(state: TrainState) -> bool:
    return sum(array.nbytes for array in jax.tree.leaves(state)) <= _MOST_BYTES_TO_COPY


def _on_devices(learner: Learner, state: GuardState) -> GuardState:
    return jax.tree.map(lambda x: sharding.place(x, sharding.replicated(learner.mesh)), state)


def _copy(array: jax.Array) -> jax.Array:
    """Unlike `jnp.copy`, this compiles nothing."""
    if trees.is_key(array):  # `device_put` would give a key's own buffer back.
        return jax.random.wrap_key_data(_copy(jax.random.key_data(array)), impl=jax.random.key_impl(array))
    copy: jax.Array = jax.device_put(array, array.sharding, may_alias=False)
    return copy


class Norms:
    """`log.norms`: the norms of the selected parameters, of their gradients and of their updates, at these `steps`.

    Call `copy` before such a step, and `measure` after it. The step always gives the gradients' norms, so logging
    changes neither the compiled step nor any bit of the run.
    """

    def __init__(self, learner: Learner, selector: Any, steps: Every) -> None:
        """`selector` is True for all trainable parameters."""
        self.steps = steps
        self._places = {name: place for place, name in enumerate(learner.trainable_names)}
        """Where each parameter is among a step's gradient norms."""
        self._every = {name: phase.every for phase in learner.phases for name in phase.trainable_names}
        parameters = learner.optimizer.grouping.parameters
        selected = self._places if selector is True else selectors.matching(selector, parameters)
        self.names = [p.name for p in parameters if p.name in selected and p.name in self._places]
        if not self.names:
            raise ConfigError(f"{show(selector)} matches no trainable parameter.")
        self._copy = jax.jit(lambda arrays: jax.tree.map(jnp.copy, arrays))
        self._measure = jax.jit(_norms, out_shardings=sharding.replicated(learner.mesh))

    def copy(self, state: TrainState) -> list[jax.Array]:
        """Returns the selected parameters in buffers that the next step does not take."""
        return self._copy(self._selected(state))

    def measure(self, before: Any, state: TrainState) -> jax.Array:
        """Returns `[parameters, 2]`: the norm of each update, and of the parameter after it."""
        return self._measure(before, self._selected(state))

    def metrics(self, step: int, grad_norms: np.ndarray, measured: np.ndarray) -> Mapping[str, float]:
        """Returns the step's norms by name. A phase that was not due has neither a gradient nor an update."""
        metrics = {}
        for name, (update, param) in zip(self.names, measured.tolist(), strict=True):
            if step % self._every[name] == 0:
                metrics[f"norms/grad/{name}"] = float(grad_norms[self._places[name]])
                metrics[f"norms/update/{name}"] = update
            metrics[f"norms/param/{name}"] = param
        return metrics

    def _selected(self, state: TrainState) -> list[jax.Array]:
        params = trees.flatten(state.params)
        return [params[name] for name in self.names]


def _norms(before: list[jax.Array], after: list[jax.Array]) -> jax.Array:
    pairs = zip(before, after, strict=True)
    return jnp.sqrt(jnp.array([[((new - old) ** 2).sum(), (new**2).sum()] for old, new in pairs]))


class Skip(NamedTuple):
    step: int
    verdict: Verdict
    reason: str


def skipped_steps(learner: Learner, span: Span) -> Iterator[Skip]:
    """Yields the span's skipped steps in order, each with the reason in words."""
    for row in np.flatnonzero(~span.is_accepted).tolist():
        statistics = jax.tree.map(operator.itemgetter(row), span.statistics)
        verdict = Verdict(int(statistics.verdict))
        yield Skip(span.first_step + row, verdict, _reason(learner, verdict, statistics))


def replay_command(workdir: object, step: int) -> str:
    return f"elf replay --workdir={shlex.quote(str(workdir))} --step={step}"


def _reason(learner: Learner, verdict: Verdict, statistics: Statistics) -> str:
    if verdict is Verdict.PASSED_OVER:
        return "guard.skip_steps passes over its data"
    if verdict is Verdict.SPIKE:
        return f"it is a spike, with {' and '.join(_measurements(learner, statistics))}"
    if verdict is Verdict.NO_WEIGHT:
        names = [name for name, loss, norm in _by_phase(learner, statistics) if norm.weight and not loss.weight > 0]
        return f"its {names[0]}loss has no weight, in any row"

    nan_fields = listing(_names_of(learner.first_batch, statistics.has_nan), 3)
    nan_note = f". The batch has NaN in {nan_fields}" if nan_fields else ""
    if verdict is Verdict.LOSS:
        losses = ((name, loss) for name, loss, _ in _by_phase(learner, statistics))
        name, loss = next((name, loss) for name, loss in losses if not np.isfinite(loss.total + loss.weight))
        value = loss.total if np.isfinite(loss.weight) else np.nan
        return f"its {name}loss is {value}{nan_note}"
    if verdict is Verdict.STATE:
        arrays = _names_of(learner.abstract_state.model_state, ~statistics.is_state_finite)
        return f"the model's state is not finite, in {listing(arrays, 3)}{nan_note}"

    norms = zip(learner.trainable_names, statistics.grad_norms, strict=True)
    parameters = listing((name for name, norm in norms if not np.isfinite(norm)), 3)
    reason = f"the gradient of {parameters} is not finite" if parameters else "the norm of its gradient overflows"
    if not nan_fields:
        return f"{reason}, though the loss is"
    return (
        f"{reason}, though the loss is{nan_note}. A weight of 0 hides those from the loss, but not from the "
        "gradient, where 0 x NaN is NaN. Replace them before the model sees them, as with jnp.nan_to_num"
    )


def _by_phase(learner: Learner, statistics: Statistics) -> Iterator[tuple[str, Any, Any]]:
    """Yields each phase's name for a message, and the meters of its loss and its gradient's norm."""
    for prefix in learner.objective.prefixes:
        yield prefix.replace("/", " "), statistics.meters[f"{prefix}loss"], statistics.meters[f"{prefix}grad_norm"]


def _measurements(learner: Learner, statistics: Statistics) -> Iterator[str]:
    """Yields the loss and the gradient norm of each phase that ran, as text."""
    for name, loss, norm in _by_phase(learner, statistics):
        if norm.weight:
            yield f"a {name}loss of {step_means(loss):.4g} and a {name}gradient norm of {step_means(norm):.4g}"


def _names_of(tree: trees.Tree, is_marked: np.ndarray) -> list[str]:
    """Returns the names of the marked arrays. `is_marked` has a value for each of the tree's arrays of floats."""
    names = [name for name, leaf in trees.flatten(tree).items() if trees.is_inexact(leaf)]
    return [name for name, mark in zip(names, is_marked, strict=True) if mark]
