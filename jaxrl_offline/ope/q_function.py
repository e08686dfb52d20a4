"""FQE by itself: `fit_q` gives a policy's Q function, and `fqe_inputs` lets `FQE` be stepped by hand."""

import logging
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from pydantic import InstanceOf, NonNegativeInt, SkipValidation

from jaxrl_offline.data.buffer import ReplayBuffer, unconfounded_part
from jaxrl_offline.data.episodes import time_limit
from jaxrl_offline.data.io.formats import is_table
from jaxrl_offline.data.io.loading import Data
from jaxrl_offline.data.names import listed, quoted
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import translation
from jaxrl_offline.data.spaces import ActionSpace, Discrete
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners.fqe import FQE, FQEInputs, FQEState
from jaxrl_offline.networks import Network
from jaxrl_offline.ope.dataset import OPEDataset, Signal
from jaxrl_offline.ope.estimators.fqe import FQEEstimator, FQESettings, FQETraining, fqe_for, training_log
from jaxrl_offline.ope.estimators.markov import history_refusal
from jaxrl_offline.ope.nuisance.behaviour import BehaviourModel
from jaxrl_offline.ope.problem import OPEProblem
from jaxrl_offline.ope.targets.subjects import Subject, data_for, policies_of, targets_of
from jaxrl_offline.policies import as_observed
from jaxrl_offline.pytree import PyTreeNode, annotation
from jaxrl_offline.runs.run import Objective, Run, one_policy, scaling_of
from jaxrl_offline.runs.view import PolicyView
from jaxrl_offline.settings import Count, Fraction, Seed, validated, validating
from jaxrl_offline.trials.config import RunSettings

logger = logging.getLogger(__name__)


class QFunction(PyTreeNode, repr=False):
    """A Q function gives the mean return of taking an action and following one policy from then on.

    Call it as `q(observations, actions)`. Both are given as in the log, and values have the units and the sign of its
    rewards. It is a pytree, and works inside `jit`, `vmap` and `grad`.
    """

    fqe: FQE
    """The learner that fitted it, whose `gamma` and `horizon` say which return this is."""
    network: Network
    scaling: Scaling
    inputs: FQEInputs
    value: float | None = annotation(default=None, kw_only=True)
    """From `fit_q`, the policy's mean return from the log's first states. None if a check failed."""
    warning: str | None = annotation(default=None, kw_only=True)
    """From `fit_q`, the reason why `evaluate` would refuse this fit, or None if it passed every check."""

    def __repr__(self) -> str:
        return f"QFunction(gamma {self.fqe.gamma}, horizon {self.fqe.horizon}, value {self.value})"

    @classmethod
    def of(cls, fqe: FQE, state: FQEState, data: ReplayBuffer, inputs: FQEInputs) -> Self:
        """Return the Q function of a state of `FQE`, given the arguments with which it was stepped."""
        # Only the units are kept of the inputs, as the actions are as large as the log.
        units = inputs.replace(next_actions=None, first_actions=None, bootstrap_counts=None)
        return cls(fqe, state.target_q, data.scaling, units)

    def __call__(self, observations: Any, actions: Any, time: ArrayLike = 0) -> Float[Array, "*batch"]:
        """Return the value of each action at its observation. A single one of either goes with all of the other.

        Args:
            observations: An array whose last axis holds the log's features, images, an environment's dictionary, or
                a table's rows with named columns.
            actions: The log's labels, or continuous actions in its units.
            time: How many steps of the episode have passed. It matters only under a finite horizon.
        """
        if (observed := as_observed(observations, self.scaling)) is None:
            if is_table(observations):
                from jaxrl_offline.data.io.tables.new_rows import observations_of

                observations = observations_of(observations, self.scaling)
            observed = _vectors(observations, self.scaling.width, "observations")
        features = self.scaling.standardize(observed)
        encoded, time = _encoded(actions, self.scaling.action_space), jnp.asarray(time, jnp.float32)
        shapes = features.shape[:-1], encoded.shape[:-1], time.shape
        if len(set(shapes) - {()}) > 1:
            raise InputError(
                "The observations, actions and times come in batches of the shapes {}, {} and {}. Give them one "
                "shape, or give a single one for the whole batch.".format(*shapes)
            )
        shape = max(shapes, key=len)
        features, encoded, steps_left = (
            jnp.broadcast_to(array, (*shape, array.shape[-1])).reshape(-1, array.shape[-1])
            for array in (features, encoded, jnp.maximum(self.fqe.full_horizon - time, 0)[..., None])
        )
        values = self.fqe.q_values(self.network, self.scaling, self.inputs, features, encoded, steps_left[:, 0])
        return (values * (steps_left[:, 0] > 0) * self.scaling.reward_unit).reshape(shape)


@validating
def fit_q(
    policy: Subject,
    data: SkipValidation[ReplayBuffer | Data],
    *,
    trial: NonNegativeInt | None = None,
    gamma: Fraction | None = None,
    horizon: SkipValidation[float | None] = None,
    signal: Signal = "reward",
    assume_unconfounded: bool = False,
    fqe: FQESettings = None,
    steps: Count | None = None,
    seed: Seed = 0,
    progress: bool = True,
) -> QFunction:
    """Fit a policy's Q function to a log, by fitted Q evaluation (Le, Voloshin and Yue, 2019).

    The fit goes through the checks of `evaluate`. If it fails one, the reason is logged and kept as `q.warning`.
    Like the estimate of `evaluate`, the values are shifted to make up for the mean Bellman error left on the log.

    Args:
        policy: Whatever `evaluate` takes: a run, a policy, a function, "uniform", or columns such as "pi_*".
        data: A log, or anything that `load_dataset` reads.
        trial: Which of a run's trials, if it has several.
        gamma: The discount. By default it is the run's, or else 0.99.
        horizon: The steps that a return covers, by default the log's time limit. `math.inf` asks for none.
        signal: Whether to add up the log's rewards or its costs.
        assume_unconfounded: Whether to use episodes whose regime is offline.
        fqe: How to fit: a learner such as `FQE(hidden=(256, 256))`, or a dictionary of its settings.
        steps: The budget. By default it follows the effective horizon.
        seed: Fixes the training and the policy's draws.
        progress: Whether to show progress bars.

    Returns:
        `q`, where `q(observations, actions)` is in the units and the sign of the log's rewards.
    """
    log = unconfounded_part(data_for(policy, data), assume_unconfounded)
    learner = fqe_for(policy, fqe, gamma, horizon, time_limit(log))
    problem = _problem(policy, trial, log, signal, learner, seed, progress)
    settings = RunSettings(first_seed=seed, steps=steps)
    training = FQETraining(learner, problem.data, settings, [problem], progress=progress).planned()
    if training.refused:
        raise InputError(training.refused)
    (fit,) = training.fits_of(problem)
    if fit.failed_at:
        raise InputError(str(fit.refusal(problem)))
    estimate = FQEEstimator(training).run(problem).estimate
    if estimate.refused:
        logger.warning("Do not rely on this Q function. %s", estimate.refused)
    # Q takes the estimate's correction for the mean Bellman error too, so that the two agree.
    correction = (fit.corrected_value(problem) - fit.readings[fit.step]) / fit.buffer.scaling.reward_unit
    inputs = fit.inputs.replace(value_offset=np.float32(fit.inputs.value_offset + correction))
    return QFunction.of(fit.fqe, fit.state, fit.buffer, inputs).replace(value=estimate.value, warning=estimate.refused)


@validating
def fqe_inputs(
    policy: Subject,
    data: InstanceOf[ReplayBuffer],
    fqe: InstanceOf[FQE],
    *,
    trial: NonNegativeInt | None = None,
    seed: Seed = 0,
) -> FQEInputs:
    """Call a policy over a log, and return the `inputs` that `init`, `step` and `measure` of `FQE` take.

    The inputs serve for any numeric settings of the learner, so those can be swept under `vmap`. The inputs of several
    policies can be stacked in the same way. `QFunction.of` makes a Q function of the state.

    Args:
        policy: Whatever `evaluate` takes: a run, a policy, a function, "uniform", or columns such as "pi_*".
        data: The log on which the learner will be stepped.
        fqe: The learner. It is checked against the log, and its discount and horizon set the network's units.
        trial: Which of a run's trials, if it has several.
        seed: Fixes the policy's draws.
    """
    fqe, log = validated(fqe, prefix="learner."), data_for(policy, data)
    fqe.check(log)
    problem = _problem(policy, trial, log, "reward", fqe, seed)
    if reason := history_refusal(problem):
        raise InputError(reason)
    if unknown := np.count_nonzero(training_log(problem).has_target != log.has_target):
        raise InputError(
            f"The columns do not give the policy's action after {unknown:,} time-out(s). Use fit_q, which leaves "
            "those transitions out."
        )
    return fqe.inputs(log, *problem.target.actions)


def _problem(
    subject: Subject, trial: int | None, log: ReplayBuffer, signal: Signal, fqe: FQE, seed: int, progress: bool = False
) -> OPEProblem:
    if trial and not isinstance(subject, Run):
        raise InputError(f"trial={trial} chooses among the trials of a run, but this is a single policy. Leave it out.")
    policy = one_policy(subject, trial) if isinstance(subject, Run) else policies_of(subject)[1][0]
    dataset = OPEDataset.of(log, signal, Objective(fqe.gamma, fqe.horizon), seed)
    (target,) = targets_of([policy], dataset, PolicyView.of(dataset.buffer, scaling_of(subject)), progress)
    return OPEProblem(BehaviourModel(dataset), target)


def _numbers(given: Any) -> Any:
    return given if isinstance(given, jax.Array) else np.asarray(given)


def _vectors(given: Any, size: int, what: str) -> Array:
    """Return vectors of `size` numbers. Where that is 1, their own axis may be left out."""
    array = _numbers(given)
    if array.dtype.kind in "OSU":
        raise InputError(f"The {what} hold text. Give numbers, or give observations as a table with named columns.")
    if size == 1 and array.shape[-1:] != (1,):
        array = array[..., None]
    if array.shape[-1:] != (size,):
        raise InputError(f"The {what} have the shape {array.shape}, but each of the log's holds {size} number(s).")
    return jnp.asarray(array, jnp.float32)


def _encoded(actions: Any, space: ActionSpace) -> Array:
    """Return actions as the network takes them. An unknown label is refused, or gives NaN while being traced."""
    if not isinstance(space, Discrete):
        return space.encode(_vectors(actions, space.size, "actions"))
    codes = labels = _numbers(actions)
    if labels.dtype.kind in "OSU":
        distinct, positions = np.unique(labels.astype(str), return_inverse=True)
        codes = translation(tuple(distinct), space.user_labels)[positions]
    one_hot = space.encode(jnp.asarray(codes))
    known = one_hot.any(axis=-1)
    if not isinstance(known, jax.core.Tracer) and not known.all():
        stray = np.asarray(labels)[~np.asarray(known)].tolist()[0]
        raise InputError(f"The action {quoted(stray)} is not among the log's: {listed(space.user_labels)}.")
    return jnp.where(known[..., None], one_hot, jnp.nan)
