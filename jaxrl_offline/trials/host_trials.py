"""Each host trains its share of a run's trials, as one batch for each group that has devices on it."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.learners import Learner
from jaxrl_offline.trials import footprint
from jaxrl_offline.trials.batch import DataSource, FixedSource, TrialBatch
from jaxrl_offline.trials.best import Best, where_chosen
from jaxrl_offline.trials.chunk import Row, TrainState, Trials
from jaxrl_offline.trials.divergence import PossibleValues
from jaxrl_offline.trials.hosts import concatenate_over_hosts
from jaxrl_offline.trials.placement import Placement, allocate, equal_part
from jaxrl_offline.trials.sweep import Sweep

Result = TypeVar("Result")


class HostTrials:
    """This holds the trials that one host trains, advances them a chunk at a time and copies them for checkpoints.

    Trials are named by their number in the whole run. The arguments are those of `fit`.
    """

    def __init__(self, sweep: Sweep, data: Any, inputs: Any, finish: bool, log: ReplayBuffer | None = None) -> None:
        self._sweep, self._inputs, self._finish, self._log = sweep, inputs, finish, log
        self._sources: list[Any] = data if isinstance(data, list) else [data]
        self._shapes = [
            footprint.state_shapes(group[0], _one_trials_data(source), jax.tree.map(itemgetter(0), inputs))
            for group, source in zip(sweep.groups, self._sources, strict=True)
        ]
        footprint.check_states_fit_host(self.template)
        counts = [len(group) * len(sweep.seeds) for group in sweep.groups]
        # A step reads and writes its whole state, which makes the state's size a fair guide to its cost.
        self.allocations = allocate(counts, [1 + footprint.size_in_bytes(each) for each in self._shapes], jax.devices())
        self._numbers = [
            [first + position for position in allocation.local_trials]
            for first, allocation in zip(accumulate(counts, initial=0), self.allocations, strict=False)
        ]
        self._stacks: dict[int, TrialBatch] = {}
        self._copied: dict[int, TrainState] | None = None
        self._best = Best.blank(sum(counts))  # Of all trials, but without states: a host has only its own.
        self._best_states: dict[int, Any] = {}

    @property
    def template(self) -> TrainState:
        """Return the shapes of a checkpoint."""
        return self._sweep.template(self._shapes)

    @property
    def wave_count(self) -> int:
        """Return the most waves that any group's trials are split into, to fit the devices."""
        return max((stack.wave_count for stack in self._stacks.values()), default=1)

    def describe_devices(self) -> str:
        """Return the devices in use for a message, such as "2 x cpu"."""
        hosts = jax.process_count()
        # Waves may use fewer devices than they were given, but only this host's waves are known here.
        users = self.allocations if hosts > 1 else self._stacks.values()
        devices = {device for each in users for device in each.devices}
        return f"{len(devices)} x {devices.pop().device_kind}" + f" of {hosts} hosts" * (hosts > 1)

    def start(
        self, stored: TrainState | None, length: int, at_once: int | None, scalings: list[Scaling] | None = None
    ) -> None:
        """Put the trials on the devices, new or from the whole run's states.

        Args:
            stored: The states to go on from, if there are any.
            length: The steps in a chunk.
            at_once: The most trials that advance together.
            scalings: As in `WarmStart`.
        """
        self._length, placed = length, dict[Any, Any]()
        best_parts = None
        if stored and stored.best:
            best_parts = self._sweep.parts(TrainState(stored.best.state, stored.failed_at))
            self._best, stored = stored.best.replace(state=None), stored.replace(best=None)
        # Read before this run takes any, so that every group plans with the same figures.
        memory = {device: footprint.device_memory(device) for device in jax.local_devices()}
        for group, (source, allocation) in enumerate(zip(self._sources, self.allocations, strict=True)):
            if not (own := allocation.local_trials):
                continue
            own_rows = itemgetter(slice(own.start, own.stop))
            trials = self._sweep.stacked(group, self._inputs).replace(scaling=scalings[group] if scalings else None)
            trials = jax.tree.map(own_rows, trials)
            if not isinstance(source, DataSource):
                gammas = [learner.gamma for learner in self._sweep.groups[group] for _ in self._sweep.seeds]
                placement = self._placement(group, trials, at_once, memory)
                source = FixedSource(source, self._log, placement, own_rows(gammas), placed)
            self._stacks[group] = TrialBatch(trials, source)
            self._stacks[group].start(stored and jax.tree.map(own_rows, self._sweep.parts(stored)[group]))
            if best_parts:
                self._best_states[group] = jax.tree.map(own_rows, best_parts[group].state)

    def advance(self, start: int, stop: int) -> tuple[dict[int, int], dict[int, Row]]:
        """Take steps `start` up to `stop`, and return each trial's `failed_at` and metrics."""
        self._copied, failures, metrics = None, {}, {}
        results = _side_by_side(list(self._stacks.values()), lambda stack: stack.advance(start, stop, self._length))
        for group, (failed_at, by_name) in zip(self._stacks, results, strict=True):
            for position, trial in enumerate(self._numbers[group]):
                failures[trial] = int(failed_at[position])
                metrics[trial] = {name: float(values[position]) for name, values in by_name.items()}
        return failures, metrics

    def possible_values(self) -> dict[int, PossibleValues]:
        """Return the values that the rewards allow, for each of this host's trials that has such a range."""
        return {
            trial: values
            for group, stack in self._stacks.items()
            for trial, values in zip(self._numbers[group], stack.feed.possible_values(), strict=True)
            if values
        }

    def healthy_states(self) -> dict[int, tuple[Learner, Any]]:
        """Return the learner and state of each trial that has not turned non-finite. The states are on the host."""
        learners = [learner for learner, _ in self._sweep.trials]
        return {
            trial: (learners[trial], jax.tree.map(itemgetter(position), progress.state))
            for group, progress in self._on_host().items()
            for position, trial in enumerate(self._numbers[group])
            if not progress.failed_at[position]
        }

    def keep_best(self, step: int, merits: Mapping[int, float], by_score: bool) -> None:
        """Keep the present state of each trial that is at its best. `merits` covers the trials of every host."""
        self._best = self._best.updated(step, merits, by_score)
        for group, progress in self._on_host().items():
            if group not in self._best_states:
                self._best_states[group] = jax.tree.map(np.zeros_like, progress.state)
            if (chosen := self._best.step[self._numbers[group]] == step).any():
                self._best_states[group] = where_chosen(chosen, progress.state, self._best_states[group])

    def for_checkpoint(self, failed_at: np.ndarray) -> TrainState:
        """Return the whole run's arrays, of which this host holds only its own shards."""
        return self._joined(failed_at, lambda group, rows: self.allocations[group].as_shards(rows))

    def of_all_hosts(self, failed_at: np.ndarray) -> TrainState:
        """Return the whole run's arrays, with the other hosts' trials fetched from them."""
        return self._joined(
            failed_at,
            lambda group, rows: concatenate_over_hosts(rows, (self.allocations[group].trials, *rows.shape[1:])),
        )

    def _placement(self, group: int, trials: Trials, at_once: int | None, memory: dict[Any, int | None]) -> Placement:
        allocation, count = self.allocations[group], len(trials.seed)
        devices = allocation.local_devices
        free = [size for device in devices if (size := memory[device]) is not None]
        if free and not at_once:
            groups_on = Counter(device for each in self.allocations for device in each.devices)
            sharing = max(groups_on[device] for device in devices)
            return footprint.wave_placement(trials, self._sources[group], devices, self._length, min(free), sharing)
        most = max(1, at_once * len(devices) // len(allocation.devices)) if at_once else count
        tiny_steps = footprint.has_tiny_steps(trials.learner, self._shapes[group])
        placement = Placement.for_trials(equal_part(count, most), devices, tiny_steps)
        if not placement.accelerator:
            footprint.check_chunk_fits_host(trials, self._sources[group], placement, self._length)
        return placement

    def _on_host(self) -> dict[int, TrainState]:
        """Finish and copy the states, at most once a chunk."""
        if self._copied is None:
            for stack in self._stacks.values() if self._finish else ():
                stack.finish()
            self._copied = {group: stack.on_host() for group, stack in self._stacks.items()}
        return self._copied

    def _joined(self, failed_at: np.ndarray, whole: Callable[[int, np.ndarray], Any]) -> TrainState:
        """Apply `whole` to this host's rows of every array, which are none for a group that trains elsewhere."""

        def of_the_run(own: dict[int, Any]) -> Any:
            parts = []
            for group, shapes in enumerate(self._shapes):
                no_rows = jax.tree.map(lambda leaf: np.empty((0, *leaf.shape), leaf.dtype), shapes)
                parts.append(TrainState(jax.tree.map(partial(whole, group), own.get(group, no_rows)), failed_at[:0]))
            return self._sweep.joined(parts).state

        state = of_the_run({group: progress.state for group, progress in self._on_host().items()})
        best = self._best.replace(state=of_the_run(self._best_states)) if self._best.step.any() else None
        return TrainState(state, failed_at, best)


def _one_trials_data(source: Any) -> Any:
    return source.shapes_for_a_trial() if isinstance(source, DataSource) else source


def _side_by_side(stacks: list[TrialBatch], work: Callable[[TrialBatch], Result]) -> list[Result]:
    """Do the work on all stacks at the same time, except that those which share a device take turns.

    Each needs a thread: a GPU's loop is launched step by step from the thread that called it.
    """
    if len(stacks) <= 1:
        return [work(stack) for stack in stacks]
    precision = jax.config.values["jax_default_matmul_precision"]

    abandoned = threading.Event()

    def in_turn(stack: TrialBatch, earlier: list[Future[Result]]) -> Result:
        wait(earlier)
        if abandoned.is_set():
            raise CancelledError
        with jax.default_matmul_precision(precision):  # A caller's choice holds only in its own thread.
            return work(stack)

    latest: dict[jax.Device, Future[Result]] = {}
    futures = []
    with ThreadPoolExecutor(len(stacks)) as pool:
        for stack in stacks:
            futures.append(pool.submit(in_turn, stack, [latest[each] for each in stack.devices if each in latest]))
            latest |= dict.fromkeys(stack.devices, futures[-1])
        try:
            return [future.result() for future in futures]
        finally:
            abandoned.set()  # After an error or a second Ctrl-C, stacks that are still waiting do not start.
