"""A chunk is one compiled call: a loop of steps, mapped over trials and sharded over devices."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PRNGKeyArray

from jaxrl_offline.data.buffer import GrowingBuffer, ReplayBuffer
from jaxrl_offline.data.scaling import Scaling, with_scaling
from jaxrl_offline.data.spaces import HostOrDevice
from jaxrl_offline.draws import seed_key
from jaxrl_offline.learners.base import Learner, Metrics
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.trials.best import Best
from jaxrl_offline.trials.placement import Placement

Row = dict[str, Any]
"""One trial's metrics at one step, with the keys `step`, `trial` and `seed`."""


class Trials(PyTreeNode):
    """This holds what each trial reads and never changes. Every array has a leading trial axis."""

    learner: Learner
    seed: Int[Array, " trials"]
    inputs: Any
    scaling: Scaling | None = None
    """After a warm start, the scaling that the trial was trained with. It replaces that of the shared data."""


class TrainState(PyTreeNode):
    """The train state is what training changes and checkpoints hold. Every array has a leading trial axis."""

    state: Any
    failed_at: HostOrDevice
    """The step by which the trial had turned non-finite, or 0 while it is healthy. Its state then stays as it was
    before that chunk."""
    best: Best | None = None
    """Each trial's best state, once any trial has had a finite score. It stays on the host."""


class WarmStart(NamedTuple):
    """A warm start is what a run's trials begin with in place of the learner's `init`."""

    progress: TrainState
    scalings: list[Scaling]
    """For each group of the sweep, with a leading trial axis."""


def for_devices(data: Any) -> Any:
    """Return a learner's prepared data without what only describes a log's file, and would cause recompilations."""

    def is_log(part: Any) -> bool:
        return isinstance(part, ReplayBuffer)

    return jax.tree.map(lambda part: part.for_learners() if is_log(part) else part, data, is_leaf=is_log)


def init_key(seed: int | Array) -> PRNGKeyArray:
    """Return the key that training gives to `init` for this seed. The seed may be traced."""
    return jax.random.split(seed_key(seed))[0]


def step_key(seed: int | Array, step: int | Array) -> PRNGKeyArray:
    """Return the key that training gives to `step` for this seed and step, counting from 0. Both may be traced.

    It depends on nothing else, so neither the chunks nor the other trials change a trial's random numbers.
    """
    return jax.random.fold_in(jax.random.split(seed_key(seed))[1], step)


@partial(jax.jit, static_argnames="placement")
def init_trials(trials: Trials, buffer: Any, *, placement: Placement) -> TrainState:
    """Initialise every trial from its own seed."""
    return _over_trials(_init_trial, placement, (trials,), buffer)


@partial(jax.jit, static_argnames=("placement", "length"), donate_argnames="progress")
def train_chunk(
    progress: TrainState,
    trials: Trials,
    buffer: Any,
    start: Array,
    stop: Array,
    *,
    placement: Placement,
    length: int,
) -> tuple[TrainState, Metrics]:
    """Take steps `start` up to `stop`, at most `length` of them, in every trial."""
    return _over_trials(
        partial(_train_trial, length=length, placement=placement), placement, (progress, trials), buffer, start, stop
    )


@partial(jax.jit, static_argnames="placement", donate_argnames="progress")
def finish_trials(progress: TrainState, trials: Trials, buffer: Any, *, placement: Placement) -> TrainState:
    """Apply the learner's `finish` to every trial's state."""

    def finish(progress: TrainState, trial: Trials, buffer: Any) -> TrainState:
        return progress.replace(state=trial.learner.finish(progress.state, buffer, trial.inputs))

    return _over_trials(finish, placement, (progress, trials), buffer)


def _over_trials(
    function: Callable[..., Any], placement: Placement, stacked: tuple[Any, ...], buffer: Any, *shared: Any
) -> Any:
    """Call `function(*stacked, buffer, *shared)` for each trial, where `stacked` ends with the `Trials`.

    All trials share one copy of a log. Only a buffer that grows is each one's own.
    """
    own, common = (buffer.replace(log=None), buffer.log) if isinstance(buffer, GrowingBuffer) else (None, buffer)

    def with_its_data(stacked: tuple[Any, ...], own: GrowingBuffer | None, common: Any, *shared: Any) -> Any:
        data, scaling = common if own is None else own.replace(log=common), stacked[-1].scaling
        return function(*stacked, data if scaling is None else with_scaling(data, scaling), *shared)

    return placement.map_trials(with_its_data, (stacked, own), (common, *shared))


def _init_trial(trial: Trials, buffer: Any) -> TrainState:
    return TrainState(trial.learner.init(init_key(trial.seed), buffer, trial.inputs), failed_at=jnp.int32(0))


def _train_trial(
    progress: TrainState,
    trial: Trials,
    buffer: Any,
    start: Array,
    stop: Array,
    length: int,
    placement: Placement,
) -> tuple[TrainState, Metrics]:
    steps = start + jnp.arange(length, dtype=jnp.int32)
    keys = jax.vmap(partial(step_key, trial.seed))(steps)

    @jax.jit
    def step(key: PRNGKeyArray, state: Any) -> tuple[Any, Metrics]:
        return trial.learner.step(key, state, buffer, trial.inputs)

    def take_step(index: Array, carried: tuple[Any, Metrics]) -> tuple[Any, Metrics]:
        state, history = carried
        new_state, metrics = step(keys[index], state)
        if placement.accelerator:
            new_state = optax.tree.where(steps[index] < stop, new_state, state)
        return new_state, {name: values.at[index].set(metrics[name]) for name, values in history.items()}

    # An accelerator masks the rest of a short chunk, because a varying trip count makes it consult the host.
    trips = length if placement.accelerator else stop - start
    healthy = progress.failed_at == 0
    if not (placement.accelerator or placement.vectorized):  # Under vmap, all trials take the same trips.
        trips = jnp.where(healthy, trips, 0)
    blank = {name: jnp.zeros(length) for name in step.eval_shape(keys[0], progress.state)[1]}
    state, history = jax.lax.fori_loop(0, trips, take_step, (progress.state, blank))

    metrics = {name: values.mean(where=steps < stop) for name, values in history.items()}
    metrics |= trial.learner.measure(state, buffer, trial.inputs)
    finite = jnp.stack([jnp.isfinite(array).all() for array in jax.tree.leaves((state, metrics))]).all()
    state = optax.tree.where(healthy & finite, state, progress.state)
    return TrainState(state, jnp.where(healthy & ~finite, stop, progress.failed_at)), metrics
