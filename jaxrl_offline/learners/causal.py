"""The causal learner fits the augmented transition model, for logs whose agent saw more than they hold."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Annotated, ClassVar, Literal, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from pydantic import Field

from jaxrl_offline.causal.fitting import EM, Gradient, log_prior
from jaxrl_offline.causal.identification import check_has_online, check_overlap
from jaxrl_offline.causal.inference import log_likelihood
from jaxrl_offline.causal.model import CausalModel, POMDPParameters
from jaxrl_offline.causal.packing import PackedSequences, Packer, SymbolSequences
from jaxrl_offline.causal.planning import ACTOR_CRITIC_UPDATES, BELIEFS, Plan, Planner, PlanningHorizon, make_plan
from jaxrl_offline.causal.policy import BeliefPolicy
from jaxrl_offline.causal.sizing import MAX_STATES, choose_states, fewest_states
from jaxrl_offline.causal.vocabulary import CodedLog
from jaxrl_offline.data import episodes
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.draws import seed_key
from jaxrl_offline.learners.base import Learner, Metrics
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Count, Positive, Size, static

logger = logging.getLogger(__name__)

WARM_UP_STEPS = 30
WARM_UP_NOISE_WEIGHT = 50
"""Random parameters are blended into the online fit with the weight of this many positions."""
MIN_WARM_UP_NOISE = 0.02
"""The least share that random parameters have in that blend."""
KEPT_GAP = 0.025
"""Restarts are left out if they trail the best by more than this many nats a position, and 10 in all."""
SIZING_RESTARTS = 4
_OPEN_SETTINGS = ("latent_states", "horizon", "lookahead")


class CausalState(PyTreeNode):
    """The causal learner's state holds each restart's fit, and the model and plan that follow from them."""

    restarts: EM | Gradient
    model: CausalModel
    """The restarts' mixture. `finish` brings it and the plan up to date."""
    plan: Plan


FitEach: TypeAlias = Callable[["Causal", SymbolSequences], list[CausalState]]
"""Trains a learner on each of some stacked logs, and returns their unfinished states."""


class Causal(Learner[CausalState]):
    """The causal learner fits one latent POMDP to both offline and online episodes, and plans in it.

    It follows Gasse, Grasset, Gaudron and Oudeyer (2021 and 2023). A step improves every restart's fit, and `finish`
    mixes the good ones and plans. A trial's `inputs` may hold its own `SymbolSequences`, in place of the shared ones.
    """

    name: ClassVar[str] = "causal"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete",)
    chunk_steps: ClassVar[int] = 25
    deconfounds: ClassVar[bool] = True
    needs_whole_log: ClassVar[bool] = True
    kept_on_resume: ClassVar[tuple[str, ...]] = ("latent_states",)

    estimator: Literal["augmented", "naive", "no_obs"] = static("augmented")
    """How offline episodes are used. `naive` takes them for online ones, and `no_obs` leaves them out."""
    method: Literal["em", "gradient"] = static("em")
    """How the model is fitted: by expectation-maximisation, or by Adam as in the papers."""
    latent_states: Annotated[Size, Field(le=MAX_STATES)] | None = static(None)
    """The number of hidden states. By default it is chosen by held-out likelihood."""
    restarts: Annotated[Size, Field(le=64)] = static(8)
    """How many fits start from random parameters. The good ones are mixed."""
    smoothing: Positive = 0.1
    """The pseudo-count of each row of the model's tables."""
    learning_rate: Positive = 0.05
    """Adam's step size, for the method `gradient`."""
    horizon: Count | Literal["inf"] | None = static(None)
    """The episode length that the policy plans for. By default the log's time limit, or else the environment's."""
    lookahead: Annotated[Size, Field(le=10_000)] | None = static(None)
    """The most steps that a decision accounts for. By default as many as keep the discount above 1%."""
    planner: Planner = static("auto")
    """How the policy is found. `auto` takes point-based value iteration where that is affordable."""
    actor_critic_updates: Annotated[Count, Field(le=10**7)] = static(ACTOR_CRITIC_UPDATES)
    """The number of updates that the planner `actor_critic` makes."""

    def default_steps(self) -> int:
        """Return the method's usual budget."""
        return 150 if self.method == "em" else 2000

    def check(self, buffer: ReplayBuffer) -> None:
        """Refuse a log that is not categorical, or whose online episodes cannot correct its offline ones."""
        check_overlap(self.coded(buffer), buffer.name, buffer.action_space.describe()["labels"])
        episodes.check_first_states(buffer)
        if self.estimator == "naive" and np.any(buffer.offline):
            logger.warning("The naive estimator takes offline episodes at face value, confounded or not.")

    def resolved(self, buffer: ReplayBuffer, time_limit: int | None = None) -> Self:
        """Return the learner with its horizon, lookahead and number of latent states chosen, where they were None."""
        learner = self.with_horizon(buffer, time_limit)
        coded = learner.coded(buffer)
        states = self.latent_states
        if states is None:
            (states,) = learner.chosen_states(Packer(coded), buffer.scaling, [np.arange(buffer.episodes)])
        if states < (fewest := fewest_states(coded.vocabulary)):
            logger.warning("With fewer than %d latent states, the model may have no room for a confounder.", fewest)
        logger.info("Using %d latent states, and planning for the horizon %s.", states, learner.horizon)
        return learner.replace(latent_states=states)

    def prepared(self, buffer: ReplayBuffer) -> SymbolSequences:
        """Return the log as sequences of symbols. They carry a value for any setting that is still open."""
        open_settings = [name for name in _OPEN_SETTINGS if getattr(self, name) is None]
        learner = self.resolved(buffer) if open_settings else self
        stacked = learner.sequences(Packer(learner.coded(buffer)), buffer.scaling, [np.arange(buffer.episodes)])
        chosen = tuple((name, getattr(learner, name)) for name in open_settings)
        return jax.tree.map(itemgetter(0), stacked).replace(chosen_settings=chosen)

    def init(self, key: PRNGKeyArray, buffer: SymbolSequences, inputs: SymbolSequences | None = None) -> CausalState:
        """Start each restart from a short fit to the online episodes alone."""
        data = inputs or buffer
        learner = self._with_chosen_settings(data)
        assert learner.latent_states
        shape = (learner.latent_states, data.scaling.action_space.size, data.vocabulary.sizes)

        def restart(keys: PRNGKeyArray) -> EM | Gradient:
            parameters, noise = (POMDPParameters.random(key, *shape) for key in keys)
            # From random parameters, long offline episodes lead into bad local optima.
            warm = jax.lax.fori_loop(
                0, WARM_UP_STEPS, lambda _, em: em.step(data.online, self.smoothing), EM.starting_at(parameters)
            )
            share = WARM_UP_NOISE_WEIGHT / (WARM_UP_NOISE_WEIGHT + data.online.weight.sum())
            blended = optax.incremental_update(noise, warm.tables, jnp.maximum(share, MIN_WARM_UP_NOISE))
            # Online episodes leave the expert uniform, which is the naive answer and hard to leave.
            parameters = blended.replace(expert=noise.expert)
            return EM.starting_at(parameters) if self.method == "em" else Gradient.starting_at(parameters)

        restarts = jax.vmap(restart)(jax.random.split(key, (self.restarts, 2)))
        model = CausalModel(restarts.tables, data.vocabulary, data.scaling, data.has_first_rewards, data.tried)
        return CausalState(restarts, model, optax.tree.zeros_like(jax.eval_shape(learner._plan, model)))

    def step(
        self, key: PRNGKeyArray, state: CausalState, buffer: SymbolSequences, inputs: SymbolSequences | None = None
    ) -> tuple[CausalState, Metrics]:
        """Improve every restart by one iteration of EM, or one gradient step."""
        sequences = (inputs or buffer).training

        def improve(key: PRNGKeyArray, restart: EM | Gradient) -> EM | Gradient:
            if isinstance(restart, EM):
                return restart.step(sequences, self.smoothing)
            return restart.step(key, sequences, self.smoothing, self.learning_rate)

        return state.replace(restarts=jax.vmap(improve)(jax.random.split(key, self.restarts), state.restarts)), {}

    def measure(self, state: CausalState, buffer: SymbolSequences, inputs: SymbolSequences | None = None) -> Metrics:
        """Return the best restart's objective for each position, and how many restarts are nearly as good."""
        sequences = (inputs or buffer).training
        objectives = self._objectives(state, sequences)
        kept = _kept_restarts(objectives, sequences)
        return {"objective": objectives.max() / sequences.weight.sum(), "restarts_kept": kept.sum()}

    def finish(self, state: CausalState, buffer: SymbolSequences, inputs: SymbolSequences | None = None) -> CausalState:
        """Mix the good restarts into one model, and plan in it."""
        data = inputs or buffer
        model = self.mixture(state, data)
        return state.replace(model=model, plan=self._with_chosen_settings(data)._plan(model))

    def policy(self, state: CausalState) -> BeliefPolicy:
        """Return the policy that follows a finished state's plan."""
        return BeliefPolicy(state.model, state.plan)

    def caveat(self) -> str | None:
        """Return a warning if the estimator ignores confounding."""
        if self.estimator == "naive":
            return "The run's estimator is naive: its expected rewards are causal only without confounding."
        return None

    def summary(self) -> str:
        """Return a line on the model that was fitted, for the end of training."""
        return (
            f"The {self.estimator} model has {self.latent_states} latent states. "
            f"Its policy is for horizon {self.horizon}."
        )

    def mixture(self, state: CausalState, data: SymbolSequences) -> CausalModel:
        """Return the even mixture of the good restarts. They disagree where the log says little, so it beats each."""
        parameters = state.restarts.tables
        kept = _kept_restarts(self._objectives(state, data.training), data.training)
        return state.model.replace(tables=parameters.replace(start=parameters.start * kept[:, None] / kept.sum()))

    def with_horizon(self, buffer: ReplayBuffer, time_limit: int | None = None) -> Self:
        """Return the learner with its horizon and lookahead chosen from the log, where they were None."""
        horizon = None if self.horizon == "inf" else self.horizon or _evident_horizon(buffer, time_limit)
        lookahead = self.lookahead
        if lookahead is None and horizon is None and buffer.terminated[buffer.last_rows].all():
            # Far beyond the longest episode, the model has nothing to go on.
            reach = max(20, 4 * int(buffer.episode_lengths.max()))
            lookahead = min(reach, PlanningHorizon.of(None, self.gamma).lookahead)
        lookahead = PlanningHorizon.of(horizon, self.gamma, lookahead).lookahead
        return self.replace(horizon=horizon or "inf", lookahead=lookahead)

    def coded(self, buffer: ReplayBuffer) -> CodedLog:
        """Return the log in symbols, with the regimes that this estimator takes its episodes to have."""
        coded = CodedLog.of(buffer, None if self.horizon == "inf" else self.horizon)
        if self.estimator == "naive":
            return replace(coded, offline=np.zeros_like(coded.offline))
        check_has_online(coded, np.arange(buffer.episodes), buffer.name)
        return coded

    def sequences(self, packer: Packer, scaling: Scaling, logs: Sequence[np.ndarray]) -> SymbolSequences:
        """Return what `step` reads for each of some logs, stacked. A log is a set of the packer's episode numbers."""
        stacked = packer.sequences(scaling, [self._used(packer.log, log) for log in logs])
        self._check_memory(stacked)
        return stacked

    def chosen_states(
        self, packer: Packer, scaling: Scaling, logs: Sequence[np.ndarray], fit_each: FitEach | None = None
    ) -> list[int]:
        """Choose the number of latent states for each log, which is a set of the packer's episode numbers.

        The trial fits run one after another, unless `fit_each` offers a faster way.
        """

        def mixtures(states: int, logs: list[np.ndarray]) -> list[POMDPParameters]:
            restarts = min(self.restarts, SIZING_RESTARTS)
            # With the shortest lookahead, as nothing is planned.
            learner = self.replace(latent_states=states, restarts=restarts, method="em", lookahead=1)
            stacked = learner.sequences(packer, scaling, logs)
            return [
                _mixture(learner, state, jax.tree.map(itemgetter(row), stacked)).tables
                for row, state in enumerate((fit_each or _fit_in_turn)(learner, stacked))
            ]

        used = [self._used(packer.log, log) for log in logs]
        return choose_states(packer, used, fewest_states(packer.log.vocabulary), mixtures)

    def _with_chosen_settings(self, data: SymbolSequences) -> Self:
        return self.replace(**{name: value for name, value in data.chosen_settings if getattr(self, name) is None})

    def _used(self, coded: CodedLog, log: np.ndarray) -> np.ndarray:
        return log[~coded.offline[log]] if self.estimator == "no_obs" else log

    def _check_memory(self, data: SymbolSequences) -> None:
        """Refuse a size at which one trial's tables, plan and working arrays would not fit, before compiling it."""
        assert self.latent_states and self.lookahead
        plan = 0 if self.planner == "actor_critic" else self.lookahead * BELIEFS
        stored = 8 * data.scaling.action_space.size * self.latent_states + (0 if self.horizon == "inf" else plan)
        working = 4 * max(math.prod(data.training.event.shape[-2:]), plan)
        floats = self.restarts * self.latent_states * (stored + working)
        check_fits_memory(4 * floats, f"{self.restarts} restart(s) of {self.latent_states} states would take")

    def _objectives(self, state: CausalState, sequences: PackedSequences) -> Float[Array, " restarts"]:
        if isinstance(state.restarts, EM):
            return state.restarts.objective
        return jax.vmap(
            lambda parameters: log_likelihood(parameters, sequences) + log_prior(parameters, self.smoothing)
        )(state.restarts.tables)

    def _plan(self, model: CausalModel) -> Plan:
        assert self.horizon and self.lookahead
        planning_horizon = PlanningHorizon(None if self.horizon == "inf" else self.horizon, self.lookahead)
        # A fixed key: the plan depends on the model alone, and not on when checkpoints were taken.
        return make_plan(seed_key(0), model, self.gamma, planning_horizon, self.planner, self.actor_critic_updates)


_init, _step, _mixture = jax.jit(Causal.init), jax.jit(Causal.step), jax.jit(Causal.mixture)


def _fit_in_turn(learner: Causal, stacked: SymbolSequences) -> list[CausalState]:
    states = []
    for row in range(len(stacked.has_first_rewards)):
        data, (key, step_key) = jax.device_put(jax.tree.map(itemgetter(row), stacked)), jax.random.split(seed_key(row))
        state = _init(learner, key, data)
        for _ in range(learner.default_steps()):
            state, _ = _step(learner, step_key, state, data)  # EM draws nothing, so one key serves.
        states.append(state)
    return states


def _kept_restarts(objectives: Float[Array, " restarts"], sequences: PackedSequences) -> Bool[Array, " restarts"]:
    return objectives >= objectives.max() - jnp.maximum(10, KEPT_GAP * sequences.weight.sum())


def _evident_horizon(buffer: ReplayBuffer, simulators_limit: int | None) -> int | None:
    lengths = buffer.episode_lengths
    same_length = int(lengths[0]) if lengths.min() == lengths.max() else None
    return episodes.time_limit(buffer) or simulators_limit or episodes.deadline(buffer) or same_length
