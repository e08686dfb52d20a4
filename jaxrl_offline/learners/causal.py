"""The augmented causal transition model, for logs whose agent saw more than they hold."""

from typing import Annotated, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field

from jaxrl_offline.causal.fitting import EM, MAX_STATES, Gradient, log_prior
from jaxrl_offline.causal.inference import log_likelihood
from jaxrl_offline.causal.model import CausalModel, POMDPParameters
from jaxrl_offline.causal.planning import PlanningHorizon
from jaxrl_offline.causal.policy import ACTOR_CRITIC_UPDATES, BeliefPolicy, Plan, Planner, make_plan
from jaxrl_offline.causal.vocabulary import PackedSequences, Sequences
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.draws import seed_key
from jaxrl_offline.learners.base import Learner, Metrics
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import Count, Positive, Size, static

WARM_UP_STEPS = 30
WARM_UP_DOUBT = 50
"""Random tables are blended into the online fit with the weight of this many positions, or at least this share."""
MIN_WARM_UP_NOISE = 0.02
KEPT_GAP = 0.025
"""Restarts are left out if they trail the best by more than this many nats a position, and 10 in all."""


class CausalState(PyTreeNode):
    restarts: EM | Gradient
    model: CausalModel
    """The restarts' mixture. `finish` brings it and the plan up to date."""
    plan: Plan


class Causal(Learner):
    """One latent POMDP for offline and online episodes (Gasse, Grasset, Gaudron and Oudeyer, 2021 and 2023).

    A trial's `inputs` may hold its own episodes, in place of the buffer's.
    """

    name: ClassVar[str] = "causal"
    action_kinds: ClassVar[tuple[str, ...]] = ("discrete",)
    chunk_steps: ClassVar[int] = 25

    estimator: Literal["augmented", "naive", "no_obs"] = static("augmented")
    """`naive` takes offline episodes for online ones, and `no_obs` leaves them out."""
    method: Literal["em", "gradient"] = static("em")
    latent_states: Annotated[Size, Field(le=MAX_STATES)] | None = static(None)
    """By default chosen from the log."""
    restarts: Annotated[Size, Field(le=64)] = static(8)
    smoothing: Positive = 0.1
    """Imagined events in each row of the tables."""
    learning_rate: Positive = 0.05
    """For the method `gradient`."""
    horizon: Count | Literal["inf"] | None = static(None)
    """What the policy plans for. By default the log's time limit, or else the environment's."""
    lookahead: Annotated[Size, Field(le=10_000)] | None = static(None)
    planner: Planner = static("auto")
    actor_critic_updates: Annotated[Count, Field(le=10**7)] = static(ACTOR_CRITIC_UPDATES)

    def default_steps(self) -> int:
        return 150 if self.method == "em" else 2000

    def check(self, buffer: ReplayBuffer) -> None:
        """Coding the log as symbols does the checking."""

    def init(self, key: PRNGKeyArray, buffer: ReplayBuffer, inputs: Sequences | None) -> CausalState:
        sequences = inputs or buffer.sequences
        assert sequences and self.latent_states
        shape = (self.latent_states, buffer.action_space.size, sequences.alphabet.sizes)

        def restart(keys: PRNGKeyArray) -> EM | Gradient:
            tables, noise = (POMDPParameters.random(key, *shape) for key in keys)
            if online := sequences.online_lanes:  # Absent only where `restore` asks for the state's shapes.
                # From random tables, long offline episodes lead into bad local optima.
                warm = jax.lax.fori_loop(
                    0, WARM_UP_STEPS, lambda _, em: em.step(online, self.smoothing), EM.starting_at(tables)
                )
                share = WARM_UP_DOUBT / (WARM_UP_DOUBT + online.weight.sum())
                blended = optax.incremental_update(noise, warm.tables, jnp.maximum(share, MIN_WARM_UP_NOISE))
                # Online episodes leave the expert uniform, which is the naive answer and hard to leave.
                tables = blended.replace(expert=noise.expert)
            return EM.starting_at(tables) if self.method == "em" else Gradient.starting_at(tables)

        restarts = jax.vmap(restart)(jax.random.split(key, (self.restarts, 2)))
        model = CausalModel(
            restarts.tables, sequences.alphabet, buffer.scaling, sequences.has_first_rewards, sequences.tried
        )
        return CausalState(restarts, model, optax.tree.zeros_like(jax.eval_shape(self._plan, model)))

    def step(
        self, key: PRNGKeyArray, state: CausalState, buffer: ReplayBuffer, inputs: Sequences | None
    ) -> tuple[CausalState, Metrics]:
        lanes = _lanes(buffer, inputs)

        def improve(key: PRNGKeyArray, restart: EM | Gradient) -> EM | Gradient:
            if isinstance(restart, EM):
                return restart.step(lanes, self.smoothing)
            return restart.step(key, lanes, self.smoothing, self.learning_rate)

        return state.replace(restarts=jax.vmap(improve)(jax.random.split(key, self.restarts), state.restarts)), {}

    def measure(self, state: CausalState, buffer: ReplayBuffer, inputs: Sequences | None) -> Metrics:
        lanes = _lanes(buffer, inputs)
        objectives = self._objectives(state, lanes)
        return {"objective": objectives.max() / lanes.weight.sum(), "restarts_kept": _kept(objectives, lanes).sum()}

    def mixture(self, state: CausalState, buffer: ReplayBuffer, inputs: Sequences | None) -> CausalModel:
        """Good restarts disagree where the log says little, so their even mixture beats the best one."""
        lanes, tables = _lanes(buffer, inputs), state.restarts.tables
        kept = _kept(self._objectives(state, lanes), lanes)
        return state.model.replace(tables=tables.replace(start=tables.start * kept[:, None] / kept.sum()))

    def finish(self, state: CausalState, buffer: ReplayBuffer, inputs: Sequences | None) -> CausalState:
        model = self.mixture(state, buffer, inputs)
        return state.replace(model=model, plan=self._plan(model))

    def policy(self, state: CausalState) -> BeliefPolicy:
        return BeliefPolicy(state.model, state.plan)

    def _objectives(self, state: CausalState, lanes: PackedSequences) -> Float[Array, " restarts"]:
        if isinstance(state.restarts, EM):
            return state.restarts.objective
        return jax.vmap(lambda tables: log_likelihood(tables, lanes) + log_prior(tables, self.smoothing))(
            state.restarts.tables
        )

    def _plan(self, model: CausalModel) -> Plan:
        assert self.horizon and self.lookahead
        outlook = PlanningHorizon(None if self.horizon == "inf" else self.horizon, self.lookahead)
        # A fixed key: the plan depends on the model alone, and not on when checkpoints were taken.
        return make_plan(seed_key(0), model, self.gamma, outlook, self.planner, self.actor_critic_updates)


def _lanes(buffer: ReplayBuffer, inputs: Sequences | None) -> PackedSequences:
    sequences = inputs or buffer.sequences
    assert sequences and sequences.lanes
    return sequences.lanes


def _kept(objectives: Array, lanes: PackedSequences) -> Array:
    return objectives >= objectives.max() - jnp.maximum(10, KEPT_GAP * lanes.weight.sum())
