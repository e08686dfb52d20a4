"""Two planners turn a causal model into a policy: point-based value iteration, and an actor-critic on beliefs."""

import math
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_offline.causal.model import CausalModel
from jaxrl_offline.causal.simulation import BeliefState, SimulatedAgent, best_allowed, epsilon_greedy
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import static

Planner: TypeAlias = Literal["auto", "point_based", "actor_critic"]

MAX_DEFAULT_LOOKAHEAD = 500

BELIEFS = 128
"""The number of belief points that point-based value iteration backs up at each stage."""
ROUNDS = 3
"""The number of times that it plans, each time at beliefs that it meets by following the previous plan."""
MAX_POINT_BASED_MULTIPLICATIONS = 10**12
"""The cost above which the planner `auto` turns to the actor-critic."""

ACTOR_CRITIC_UPDATES = 10_000
AGENTS = 128
"""The number of simulated agents, each of which gives the actor-critic one transition for each update."""
HIDDEN = (64, 64)
LEARNING_RATE = 3e-3
TARGET_RATE = 0.05


@dataclass(frozen=True)
class PlanningHorizon:
    """A planning horizon says how long episodes last, and how far ahead each decision looks."""

    horizon: int | None
    """The steps in an episode, or None if it has no limit."""
    lookahead: int
    """The most steps that a decision accounts for."""

    @classmethod
    def of(cls, horizon: int | None, gamma: float, lookahead: int | None = None) -> Self:
        """Return the planning horizon. By default it looks as far ahead as the discount stays above 1%."""
        reach = math.inf if gamma == 1 else math.ceil(math.log(0.01) / math.log(max(gamma, 0.01)))
        return cls(horizon, int(min(horizon or math.inf, lookahead or min(reach, MAX_DEFAULT_LOOKAHEAD))))

    def stage(self, time: ArrayLike) -> Int[Array, ""]:
        """Return how many later decisions count at this time. Past the horizon, the whole lookahead does."""
        left = (self.horizon or 0) - 1 - jnp.asarray(time)
        return jnp.where(left < 0, self.lookahead - 1, jnp.minimum(left, self.lookahead - 1))


def qmdp_values(model: CausalModel, gamma: ArrayLike, stages: int) -> Float[Array, "stages actions members states"]:
    """Return the Q values of an agent that sees the state from the next step on. Planners start from them."""
    tables = model.tables

    def backup(later: Array, _: None) -> tuple[Array, Array]:
        arriving = model.state_utilities + gamma * tables.ending[..., 0] * later
        values = jnp.einsum("masz,mz->ams", tables.transition, arriving, precision="highest")
        return values.max(axis=0), values

    return jax.lax.scan(backup, jnp.zeros_like(tables.start), length=stages)[1]


class AlphaVectors(PyTreeNode):
    """Alpha vectors are the plan that point-based value iteration finds.

    Each vector is the exact value, by state, of one way to go on, so the best is a lower bound on the optimum.
    """

    vectors: Float[Array, "stages vectors members states"]
    actions: Int[Array, "stages vectors"]
    """The action that each vector takes first."""
    planning_horizon: PlanningHorizon = static(PlanningHorizon(None, 1))

    def action_values(self, belief_state: BeliefState) -> Float[Array, " actions"]:
        """Return each action's value in a belief state, which is that of its best vector."""
        stage = self.planning_horizon.stage(belief_state.time) if self.planning_horizon.horizon else 0
        values = (self.vectors[stage] * belief_state.belief).sum(axis=(1, 2))
        own = self.actions[stage] == jnp.arange(len(belief_state.allowed))[:, None]
        return jnp.where(own, values, -jnp.inf).max(axis=1)

    def probabilities(self, belief_state: BeliefState) -> Float[Array, " actions"]:
        """Return the best allowed action, as one-hot probabilities."""
        return best_allowed(self.action_values(belief_state), belief_state.allowed)

    @classmethod
    def plan(cls, key: PRNGKeyArray, model: CausalModel, gamma: ArrayLike, planning_horizon: PlanningHorizon) -> Self:
        """Run point-based value iteration, starting from the QMDP values."""
        kept = slice(None) if planning_horizon.horizon else slice(-1, None)

        def improve(plan: Self, key: PRNGKeyArray) -> tuple[Self, None]:
            def stage(later: tuple, points: BeliefState) -> tuple[tuple, tuple]:
                current = _backup(model, gamma, points, *later)
                return current, current

            nothing = (jnp.zeros_like(plan.vectors[0]), plan.actions[0])
            _, (vectors, actions) = jax.lax.scan(stage, nothing, _belief_points(key, model, plan))
            return cls(vectors[kept], actions[kept], planning_horizon), None

        qmdp = qmdp_values(model, gamma, planning_horizon.lookahead)[kept]
        actions = jnp.arange(BELIEFS) % len(model.actions)
        first = cls(qmdp[:, actions], jnp.tile(actions, (len(qmdp), 1)), planning_horizon)
        return jax.lax.scan(improve, first, jax.random.split(key, ROUNDS))[0]


def _belief_points(key: PRNGKeyArray, model: CausalModel, plan: AlphaVectors) -> BeliefState:
    """Return the beliefs to back up at each stage: half met at that stage's own time, and half at any time."""
    start_key, play_key, draw_key = jax.random.split(key, 3)
    stages, horizon = plan.planning_horizon.lookahead, plan.planning_horizon.horizon
    epsilons = jnp.linspace(0, 1, BELIEFS) ** 2

    def step(agent: SimulatedAgent, epsilon: Array, key: PRNGKeyArray) -> SimulatedAgent:
        return agent.step(
            model, lambda now: epsilon_greedy(plan.probabilities(now), now.allowed, epsilon), horizon, key
        )[0]

    def advance(agents: SimulatedAgent, key: PRNGKeyArray) -> tuple[SimulatedAgent, BeliefState]:
        return jax.vmap(step)(agents, epsilons, jax.random.split(key, BELIEFS)), agents.belief_state

    agents = jax.vmap(lambda uniforms: SimulatedAgent.first(model, uniforms))(
        jax.random.uniform(start_key, (BELIEFS, 4))
    )
    _, met = jax.lax.scan(advance, agents, jax.random.split(play_key, stages))
    indices = jnp.arange(BELIEFS)
    any_time = jax.random.randint(draw_key, (stages, BELIEFS), 0, stages)
    times = jnp.where((indices % 2 == 0) & (horizon == stages), jnp.arange(stages)[::-1, None], any_time)
    return jax.tree.map(lambda array: array[times, indices], met)


def _backup(
    model: CausalModel, gamma: ArrayLike, points: BeliefState, vectors: Array, actions: Array
) -> tuple[Array, Array]:
    """Return the best alpha vector at each belief point, and its action, given the next stage's vectors."""
    tables, (observations, rewards, _) = model.tables, model.alphabet.sizes
    going_on, allowed_at = tables.ending[..., 0], model.allowed(model.observations)
    moved = jnp.einsum("bms,masz->bamz", points.belief, tables.transition, precision="highest") * going_on

    def add_outcome(outcome: Array, later: Array) -> Array:
        observation, reward = jnp.divmod(outcome, rewards)
        weighted = vectors * tables.observation[..., observation] * tables.reward[..., reward]
        scores = jnp.einsum("bamz,vmz->bav", moved, weighted, precision="highest")
        return later + weighted[jnp.where(allowed_at[observation, actions], scores, -jnp.inf).argmax(axis=-1)]

    later = jax.lax.fori_loop(0, observations * rewards, add_outcome, jnp.zeros_like(moved))
    arriving = model.state_utilities + gamma * going_on * later
    candidates = jnp.einsum("masz,bamz->bams", tables.transition, arriving, precision="highest")
    values = (candidates * points.belief[:, None]).sum(axis=(2, 3))
    best = jnp.where(points.allowed, values, -jnp.inf).argmax(axis=1)
    # Every action keeps a vector, so that one is at hand whichever actions are allowed.
    indices = jnp.arange(BELIEFS)
    best = jnp.where(indices >= BELIEFS - len(model.actions), BELIEFS - 1 - indices, best)
    return candidates[indices, best], best


class BeliefActor(PyTreeNode):
    """A belief actor is a network from belief states to actions, for models too large for alpha vectors."""

    network: Network
    planning_horizon: PlanningHorizon = static(PlanningHorizon(None, 1))

    def probabilities(self, belief_state: BeliefState) -> Float[Array, " actions"]:
        """Return the best allowed action, as one-hot probabilities."""
        return best_allowed(self.network(_features(belief_state, self.planning_horizon)), belief_state.allowed)

    @classmethod
    def plan(
        cls, key: PRNGKeyArray, model: CausalModel, gamma: ArrayLike, planning_horizon: PlanningHorizon, updates: int
    ) -> Self:
        """Train an actor and a critic on episodes simulated in the model.

        The critic learns a correction to the QMDP values, and the actor learns to take the critic's best action.
        """
        actor_key, critic_key, start_key, train_key = jax.random.split(key, 4)
        qmdp = qmdp_values(model, gamma, planning_horizon.lookahead) / model.scaling.reward_unit

        def q_values(critic: Network, now: BeliefState) -> Array:
            return (qmdp[planning_horizon.stage(now.time)] * now.belief).sum(axis=(1, 2)) + critic(
                _features(now, planning_horizon)
            )

        def experience(actor: Self, target: Network, agent: SimulatedAgent, epsilon: Array, key: PRNGKeyArray) -> tuple:
            onward, action, over = agent.step(
                model,
                lambda now: epsilon_greedy(actor.probabilities(now), now.allowed, epsilon),
                planning_horizon.horizon,
                key,
            )
            later = (actor.probabilities(onward.belief_state) * q_values(target, onward.belief_state)).sum()
            reward = model.expected_rewards(agent.belief_state.belief)[action] / model.scaling.signed_reward_unit
            return onward, action, reward + gamma * jnp.where(over, 0, later)

        def loss(networks: tuple[Network, Network], now: BeliefState, action: Array, target: Array) -> Array:
            values = q_values(networks[1], now)
            logits = jnp.where(now.allowed, networks[0](_features(now, planning_horizon)), -1e9)
            best = best_allowed(jax.lax.stop_gradient(values), now.allowed)
            return (values[action] - target) ** 2 + optax.softmax_cross_entropy(logits, best)

        def update(carry: tuple, key_and_rate: tuple[PRNGKeyArray, Array]) -> tuple[tuple, None]:
            (trainable, target, agents), (key, rate) = carry, key_and_rate
            onward, actions, targets = jax.vmap(experience, (None, None, 0, 0, 0))(
                cls(trainable.model[0], planning_horizon), target, agents, epsilons, jax.random.split(key, AGENTS)
            )
            losses = jax.vmap(loss, (None, 0, 0, 0))
            trainable, _ = trainable.minimize(
                lambda networks: (losses(networks, agents.belief_state, actions, targets).mean(), None), rate
            )
            return (trainable, optax.incremental_update(trainable.model[1], target, TARGET_RATE), onward), None

        shape = (model.tables.start.size + 2, HIDDEN, len(model.actions))
        actor, critic = Network.create(actor_key, *shape), Network.create(critic_key, *shape)
        epsilons = jnp.linspace(0, 0.8, AGENTS) ** 2
        agents = jax.vmap(lambda uniforms: SimulatedAgent.first(model, uniforms))(
            jax.random.uniform(start_key, (AGENTS, 4))
        )
        if planning_horizon.horizon:  # Staggered, so that each batch holds all stages.
            agents = agents.replace(
                belief_state=agents.belief_state.replace(time=jnp.arange(AGENTS) % planning_horizon.horizon)
            )
        schedule = (jax.random.split(train_key, updates), jnp.linspace(LEARNING_RATE, 0, updates))
        (trainable, _, _), _ = jax.lax.scan(update, (Trainable.create((actor, critic)), critic, agents), schedule)
        return cls(trainable.model[0], planning_horizon)


def _features(belief_state: BeliefState, planning_horizon: PlanningHorizon) -> Array:
    stage = planning_horizon.stage(belief_state.time)
    # Square roots give a belief unit length, however many states share it.
    return jnp.append(
        2 * jnp.sqrt(belief_state.belief), jnp.stack([stage / planning_horizon.lookahead, 1 / (1 + stage)])
    )


Plan: TypeAlias = AlphaVectors | BeliefActor
"""What a planner returns: a rule from a belief state to an action."""


def make_plan(
    key: PRNGKeyArray,
    model: CausalModel,
    gamma: ArrayLike,
    planning_horizon: PlanningHorizon,
    planner: Planner,
    updates: int,
) -> Plan:
    """Plan with the named planner. `auto` takes point-based value iteration where that is affordable."""
    affordable = _point_based_multiplications(model, planning_horizon) <= MAX_POINT_BASED_MULTIPLICATIONS
    if planner == "point_based" or (planner == "auto" and affordable):
        return AlphaVectors.plan(key, model, gamma, planning_horizon)
    return BeliefActor.plan(key, model, gamma, planning_horizon, updates)


def _point_based_multiplications(model: CausalModel, planning_horizon: PlanningHorizon) -> int:
    members, actions, states, _ = model.tables.transition.shape
    observations, rewards, _ = model.alphabet.sizes
    return ROUNDS * planning_horizon.lookahead * BELIEFS**2 * actions * observations * rewards * members * states
