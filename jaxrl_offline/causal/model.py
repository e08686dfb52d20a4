"""A causal model in the user's units: beliefs, and what an intervention would bring."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_offline.causal.vocabulary import UNKNOWN, Vocabulary, position_of
from jaxrl_offline.data.io.formats import is_table
from jaxrl_offline.data.names import listed, quoted
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import EMPTY_CELL
from jaxrl_offline.data.spaces import Discrete, HostOrDevice
from jaxrl_offline.errors import InputError
from jaxrl_offline.pytree import PyTreeNode

TINY = 1e-30
"""Keeps a division or a logarithm finite."""


class POMDPParameters(PyTreeNode):
    """Each row is a distribution over the last axis. A state emits its observation, reward and ending on arrival."""

    start: Float[Array, "*members states"]
    transition: Float[Array, "*members actions states states"]
    observation: Float[Array, "*members states observations"]
    reward: Float[Array, "*members states rewards"]
    ending: Float[Array, "*members states endings"]
    expert: Float[Array, "*members states actions"]
    """The privileged agent's policy. It is a factor in offline episodes only."""

    @classmethod
    def random(cls, key: PRNGKeyArray, states: int, actions: int, sizes: tuple[int, int, int]) -> Self:
        """The softmax of standard normal logits."""
        shapes = [(states,), (actions, states, states), *((states, size) for size in (*sizes, actions))]
        counts = [math.prod(shape) for shape in shapes]
        # One draw for all tables: each draw adds noticeably to compile time.
        draws = jnp.split(jax.random.normal(key, (sum(counts),)), np.cumsum(counts[:-1]))
        return cls(*(jax.nn.softmax(draw.reshape(shape)) for draw, shape in zip(draws, shapes, strict=True)))

    def likelihoods(self, event: Int[Array, " 4"]) -> Float[Array, "*members states"]:
        """Of an observation, a reward, an ending and a privileged action, in each state. Unknown ones sum out."""
        tables = (self.observation, self.reward, self.ending, self.expert)
        factors = [jnp.where(event[at] == UNKNOWN, 1, table[..., event[at]]) for at, table in enumerate(tables)]
        return factors[0] * factors[1] * factors[2] * factors[3]


def normalized(weights: Array) -> Array:
    """Rows that sum to 1. An empty one becomes uniform."""
    return (weights + TINY) / (weights + TINY).sum(axis=-1, keepdims=True)


Belief = Float[Array, "members states"]


class CausalModel(PyTreeNode):
    """A mixture of latent POMDPs: an episode starts in one member and stays there.

    Beliefs are those of an agent that chooses its own actions, so every prediction is one under do(action). Methods
    take one belief, can be jitted, and treat an observation or a reward that the log never held as unknown.
    """

    tables: POMDPParameters
    """With a leading member axis. `start` sums to 1 over all members together."""
    alphabet: Vocabulary
    scaling: Scaling
    knows_first_reward: HostOrDevice
    """If the log had no first rewards, what the first state emits is not learned, and is ignored."""
    tried: HostOrDevice
    """By observation and action, whether online episodes hold the pair. Without that, its effect is not identified."""

    @property
    def observations(self) -> Float[Array, "observations width"]:
        return jnp.where(self.alphabet.observations == EMPTY_CELL, jnp.nan, self.alphabet.observations)

    @property
    def rewards(self) -> Float[Array, " rewards"]:
        return jnp.asarray(self.alphabet.rewards)

    @property
    def actions(self) -> Array:
        """As arrays hold them. `action_labels` has them as the log spelled them."""
        assert isinstance(self.scaling.action_space, Discrete)
        return jnp.asarray(self.scaling.action_space.labels)

    @property
    def action_labels(self) -> list[Any]:
        return list(self.scaling.action_space.describe()["labels"])

    def start(self, observation: ArrayLike, reward: ArrayLike = jnp.nan) -> Belief:
        """The belief at an episode's first observation."""
        belief = self.given(self.tables.start, self.alphabet.observation_symbol(self.coded(observation)), ending=0)
        return self.after_first_reward(belief, reward)

    def after_first_reward(self, belief: Belief, reward: ArrayLike) -> Belief:
        return self.given(
            belief, reward=jnp.where(self.knows_first_reward, self.alphabet.reward_symbol(reward), UNKNOWN)
        )

    def update(
        self,
        belief: Belief,
        action: ArrayLike,
        reward: ArrayLike,
        observation: ArrayLike,
        privileged: ArrayLike = False,
    ) -> Belief:
        """The belief after a step that did not end the episode. A `privileged` agent's action is itself evidence."""
        symbol, observation = self.action_symbol(self._coded_action(action)), self.coded(observation)
        belief = self.moved(self.given(belief, expert=jnp.where(privileged, symbol, UNKNOWN)), symbol)
        return self.given(belief, self.alphabet.observation_symbol(observation), self.alphabet.reward_symbol(reward), 0)

    def outcomes(self, belief: Belief) -> Float[Array, "actions observations rewards 2"]:
        """p(next observation, reward, terminated | belief, do(action))."""
        tables = self.tables
        ending = jnp.pad(tables.ending, ((0, 0), (0, 0), (0, 2 - tables.ending.shape[-1])))
        factors = (belief, tables.transition, tables.observation, tables.reward, ending)
        return jnp.einsum("ms,masz,mzo,mzr,mzd->aord", *factors, precision="highest")

    def expected_rewards(self, belief: Belief) -> Float[Array, " actions"]:
        """The next reward under do(action)."""
        return jnp.einsum("ms,masz,mz->a", belief, self.tables.transition, self.state_rewards, precision="highest")

    @property
    def state_rewards(self) -> Float[Array, "members states"]:
        return (self.tables.reward * self.rewards).sum(axis=-1)

    @property
    def state_utilities(self) -> Float[Array, "members states"]:
        """What planners maximise: the states' rewards, negated if a lower return is better."""
        return self.scaling.reward_sign * self.state_rewards

    def identified(self, observation: ArrayLike) -> Bool[Array, " actions"]:
        """Which actions online episodes tried at this observation, or at any if it is unknown."""
        symbol, tried = self.alphabet.observation_symbol(self.coded(observation)), jnp.asarray(self.tried)
        return jnp.where(symbol == UNKNOWN, tried.any(axis=0), tried[symbol])

    def coded(self, observation: Any) -> ArrayLike:
        """An observation as arrays hold it. One with text comes as a dictionary of its cells."""
        if is_table(observation):
            from jaxrl_offline.data.io.tables.new_rows import observations_of

            return observations_of(observation, self.scaling)
        if any(isinstance(cell, str) for cell in jax.tree.leaves(observation)):
            raise InputError("An observation with text needs its column names: pass a dictionary.")
        return observation

    def _coded_action(self, action: Any) -> ArrayLike:
        labels = self.scaling.action_space.labels  # type: ignore[union-attr]
        if isinstance(action, jax.core.Tracer) or isinstance(labels, jax.core.Tracer):
            return action
        if isinstance(action, str) and action in self.action_labels:
            return self.action_labels.index(action)
        if isinstance(action, str) or not (np.asarray(labels) == np.asarray(action, labels.dtype)).any():
            raise InputError(f"{quoted(action)} is none of the model's actions: {listed(self.action_labels)}.")
        return action

    def allowed(self, observations: ArrayLike) -> Bool[Array, "*batch actions"]:
        rows = jnp.atleast_1d(jnp.asarray(observations))
        flags = self.scaling.allowed(rows)
        return jnp.ones((*rows.shape[:-1], len(self.actions)), bool) if flags is None else flags

    def action_symbol(self, action: ArrayLike) -> Int[Array, ""]:
        return position_of(self.actions == action)

    def moved(self, belief: Belief, action: ArrayLike) -> Belief:
        """Where an action's symbol leads. An unknown action counts as one drawn uniformly."""
        chosen = jnp.where(action == UNKNOWN, 1 / len(self.actions), jax.nn.one_hot(action, len(self.actions)))
        return jnp.einsum("ms,a,masz->mz", belief, chosen, self.tables.transition, precision="highest")

    def given(
        self,
        belief: Belief,
        observation: ArrayLike = UNKNOWN,
        reward: ArrayLike = UNKNOWN,
        ending: ArrayLike = UNKNOWN,
        expert: ArrayLike = UNKNOWN,
    ) -> Belief:
        """Bayes' rule on symbols. What the model holds to be impossible leaves the belief as it was."""
        joint = belief * self.tables.likelihoods(jnp.array([observation, reward, ending, expert]))
        return jnp.where(joint.sum() > TINY, joint / jnp.maximum(joint.sum(), TINY), belief)
