"""A causal model tracks beliefs about the hidden state, and predicts what an intervention would bring."""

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
"""A probability that keeps a division or a logarithm finite."""


class POMDPParameters(PyTreeNode):
    """The parameters of a latent POMDP are probability tables, each a distribution over its last axis.

    A state emits an observation, a reward and an ending when it is entered. A mixture has a leading member axis.
    """

    start: Float[Array, "*members states"]
    transition: Float[Array, "*members actions states states"]
    observation: Float[Array, "*members states observations"]
    reward: Float[Array, "*members states rewards"]
    ending: Float[Array, "*members states endings"]
    expert: Float[Array, "*members states actions"]
    """The privileged agent's policy. It is a factor in offline episodes only."""

    @classmethod
    def random(cls, key: PRNGKeyArray, states: int, actions: int, sizes: tuple[int, int, int]) -> Self:
        """Draw each distribution as the softmax of standard normal logits.

        `sizes` counts the observations, rewards and endings.
        """
        shapes = [(states,), (actions, states, states), *((states, size) for size in (*sizes, actions))]
        counts = [math.prod(shape) for shape in shapes]
        # One draw for all tables: each draw adds noticeably to compile time.
        draws = jnp.split(jax.random.normal(key, (sum(counts),)), np.cumsum(counts[:-1]))
        return cls(*(jax.nn.softmax(draw.reshape(shape)) for draw, shape in zip(draws, shapes, strict=True)))

    def likelihoods(self, event: Int[Array, " 4"]) -> Float[Array, "*members states"]:
        """Return each state's probability of emitting an event.

        An event is four symbols: an observation, a reward, an ending and a privileged agent's action. Any that is
        `UNKNOWN` is marginalised out.
        """
        tables = (self.observation, self.reward, self.ending, self.expert)
        factors = [jnp.where(event[at] == UNKNOWN, 1, table[..., event[at]]) for at, table in enumerate(tables)]
        return factors[0] * factors[1] * factors[2] * factors[3]


def normalized(weights: Array) -> Array:
    """Scale each row to sum to 1. A row of zeros becomes uniform."""
    return (weights + TINY) / (weights + TINY).sum(axis=-1, keepdims=True)


Belief = Float[Array, "members states"]
"""A joint distribution over the mixture's members and their hidden states."""


class CausalModel(PyTreeNode):
    """A causal model is a mixture of latent POMDPs, in which an episode starts in one member and stays there.

    Beliefs are those of an agent that chooses its own actions, so every prediction is one under do(action). Methods
    take one belief and values in the user's units, and can be jitted. They treat an observation or a reward that the
    log never held as unknown.
    """

    tables: POMDPParameters
    """The members' parameters. `start` sums to 1 over all members together."""
    alphabet: Vocabulary
    """The values that the symbols stand for. Checkpoints store the fields under these names."""
    scaling: Scaling
    knows_first_reward: HostOrDevice
    """False if the log had no first rewards. The first state's reward is then not learned, and is ignored."""
    tried: HostOrDevice
    """By observation and action, whether online episodes hold the pair. Without that, its effect is not identified."""

    @property
    def observations(self) -> Float[Array, "observations width"]:
        """Return the observations that the model knows, one row each, with NaN for an empty cell."""
        return jnp.where(self.alphabet.observations == EMPTY_CELL, jnp.nan, self.alphabet.observations)

    @property
    def rewards(self) -> Float[Array, " rewards"]:
        """Return the rewards that the model knows, in ascending order."""
        return jnp.asarray(self.alphabet.rewards)

    @property
    def actions(self) -> Array:
        """Return the actions as arrays hold them, which for text labels is as codes."""
        assert isinstance(self.scaling.action_space, Discrete)
        return jnp.asarray(self.scaling.action_space.labels)

    @property
    def action_labels(self) -> list[Any]:
        """Return the actions as the log spelled them."""
        return list(self.scaling.action_space.describe()["labels"])

    def start(self, observation: ArrayLike, reward: ArrayLike = jnp.nan) -> Belief:
        """Return the belief after an episode's first observation, and any reward that came with it."""
        belief = self.conditioned(
            self.tables.start, self.alphabet.observation_symbol(self.coded(observation)), ending=0
        )
        return self.after_first_reward(belief, reward)

    def after_first_reward(self, belief: Belief, reward: ArrayLike) -> Belief:
        """Return the first belief once the reward that came with the first observation is known."""
        return self.conditioned(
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
        """Return the belief after a step that did not end the episode.

        Args:
            belief: The belief before the step.
            action: The action taken.
            reward: The reward that followed.
            observation: The observation that followed.
            privileged: Whether the offline episodes' agent chose the action, which makes it evidence about the state.
        """
        symbol, observation = self.action_symbol(self._coded_action(action)), self.coded(observation)
        belief = self.predicted(self.conditioned(belief, expert=jnp.where(privileged, symbol, UNKNOWN)), symbol)
        return self.conditioned(
            belief, self.alphabet.observation_symbol(observation), self.alphabet.reward_symbol(reward), 0
        )

    def outcomes(self, belief: Belief) -> Float[Array, "actions observations rewards 2"]:
        """Return p(next observation, reward, terminated | belief, do(action)) for each action."""
        tables = self.tables
        ending = jnp.pad(tables.ending, ((0, 0), (0, 0), (0, 2 - tables.ending.shape[-1])))
        factors = (belief, tables.transition, tables.observation, tables.reward, ending)
        return jnp.einsum("ms,masz,mzo,mzr,mzd->aord", *factors, precision="highest")

    def expected_rewards(self, belief: Belief) -> Float[Array, " actions"]:
        """Return the expected next reward under do(action) for each action."""
        return jnp.einsum("ms,masz,mz->a", belief, self.tables.transition, self.state_rewards, precision="highest")

    @property
    def state_rewards(self) -> Float[Array, "members states"]:
        """Return the expected reward on entering each state."""
        return (self.tables.reward * self.rewards).sum(axis=-1)

    @property
    def state_utilities(self) -> Float[Array, "members states"]:
        """Return what planners maximise: the states' rewards, negated if a lower return is better."""
        return self.scaling.reward_sign * self.state_rewards

    def identified(self, observation: ArrayLike) -> Bool[Array, " actions"]:
        """Flag the actions that online episodes tried at this observation, or at any if it is unknown."""
        symbol, tried = self.alphabet.observation_symbol(self.coded(observation)), jnp.asarray(self.tried)
        return jnp.where(symbol == UNKNOWN, tried.any(axis=0), tried[symbol])

    def coded(self, observation: Any) -> ArrayLike:
        """Return an observation as arrays hold it. One with text must come as a dictionary of its cells."""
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
        """Flag the actions that each observation allows, which is all of them unless the log has such columns."""
        rows = jnp.atleast_1d(jnp.asarray(observations))
        flags = self.scaling.allowed(rows)
        return jnp.ones((*rows.shape[:-1], len(self.actions)), bool) if flags is None else flags

    def action_symbol(self, action: ArrayLike) -> Int[Array, ""]:
        """Return an action's position among the model's actions, or `UNKNOWN`."""
        return position_of(self.actions == action)

    def predicted(self, belief: Belief, action: ArrayLike) -> Belief:
        """Push a belief through the transitions of an action's symbol. An unknown action counts as uniform."""
        chosen = jnp.where(action == UNKNOWN, 1 / len(self.actions), jax.nn.one_hot(action, len(self.actions)))
        return jnp.einsum("ms,a,masz->mz", belief, chosen, self.tables.transition, precision="highest")

    def conditioned(
        self,
        belief: Belief,
        observation: ArrayLike = UNKNOWN,
        reward: ArrayLike = UNKNOWN,
        ending: ArrayLike = UNKNOWN,
        expert: ArrayLike = UNKNOWN,
    ) -> Belief:
        """Condition a belief on symbols, by Bayes' rule. An impossible event leaves the belief as it was."""
        joint = belief * self.tables.likelihoods(jnp.array([observation, reward, ending, expert]))
        return jnp.where(joint.sum() > TINY, joint / jnp.maximum(joint.sum(), TINY), belief)
