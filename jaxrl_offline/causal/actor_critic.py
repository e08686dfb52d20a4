"""An actor-critic on beliefs, trained on episodes drawn from the model. Its cost hardly grows with the outcomes."""

from typing import Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.causal.dynamics import Situation, Walker, best_allowed, exploring
from jaxrl_offline.causal.model import CausalModel
from jaxrl_offline.causal.outlook import Outlook, seeing_values
from jaxrl_offline.networks import Network, Trainable
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import static

WALKERS = 128
HIDDEN = (64, 64)
LEARNING_RATE = 3e-3
TARGET_RATE = 0.05


class BeliefActor(PyTreeNode):
    network: Network
    outlook: Outlook = static(Outlook(None, 1))

    def probabilities(self, situation: Situation) -> Float[Array, " actions"]:
        return best_allowed(self.network(_features(situation, self.outlook)), situation.allowed)

    @classmethod
    def plan(cls, key: PRNGKeyArray, model: CausalModel, gamma: ArrayLike, outlook: Outlook, updates: int) -> Self:
        """The critic learns what hiding the state costs, and the actor learns to take the critic's best action."""
        actor_key, critic_key, start_key, train_key = jax.random.split(key, 4)
        seeing = seeing_values(model, gamma, outlook.lookahead) / model.scaling.reward_unit

        def q_values(critic: Network, now: Situation) -> Array:
            return (seeing[outlook.stage(now.time)] * now.belief).sum(axis=(1, 2)) + critic(_features(now, outlook))

        def experience(actor: Self, target: Network, walker: Walker, epsilon: Array, key: PRNGKeyArray) -> tuple:
            onward, action, over = walker.step(
                model, lambda now: exploring(actor.probabilities(now), now.allowed, epsilon), outlook.horizon, key
            )
            later = (actor.probabilities(onward.situation) * q_values(target, onward.situation)).sum()
            reward = model.expected_rewards(walker.situation.belief)[action] / model.scaling.signed_reward_unit
            return onward, action, reward + gamma * jnp.where(over, 0, later)

        def loss(networks: tuple[Network, Network], now: Situation, action: Array, target: Array) -> Array:
            values = q_values(networks[1], now)
            logits = jnp.where(now.allowed, networks[0](_features(now, outlook)), -1e9)
            best = best_allowed(jax.lax.stop_gradient(values), now.allowed)
            return (values[action] - target) ** 2 + optax.softmax_cross_entropy(logits, best)

        def update(carry: tuple, key_and_rate: tuple[PRNGKeyArray, Array]) -> tuple[tuple, None]:
            (trainable, target, walkers), (key, rate) = carry, key_and_rate
            onward, actions, targets = jax.vmap(experience, (None, None, 0, 0, 0))(
                cls(trainable.model[0], outlook), target, walkers, epsilons, jax.random.split(key, WALKERS)
            )
            losses = jax.vmap(loss, (None, 0, 0, 0))
            trainable, _ = trainable.minimize(
                lambda networks: (losses(networks, walkers.situation, actions, targets).mean(), None), rate
            )
            return (trainable, optax.incremental_update(trainable.model[1], target, TARGET_RATE), onward), None

        shape = (model.tables.start.size + 2, HIDDEN, len(model.actions))
        actor, critic = Network.create(actor_key, *shape), Network.create(critic_key, *shape)
        epsilons = jnp.linspace(0, 0.8, WALKERS) ** 2
        walkers = jax.vmap(lambda uniforms: Walker.first(model, uniforms))(jax.random.uniform(start_key, (WALKERS, 4)))
        if outlook.horizon:  # Staggered, so that each batch holds all stages.
            walkers = walkers.replace(situation=walkers.situation.replace(time=jnp.arange(WALKERS) % outlook.horizon))
        schedule = (jax.random.split(train_key, updates), jnp.linspace(LEARNING_RATE, 0, updates))
        (trainable, _, _), _ = jax.lax.scan(update, (Trainable.create((actor, critic)), critic, walkers), schedule)
        return cls(trainable.model[0], outlook)


def _features(situation: Situation, outlook: Outlook) -> Array:
    stage = outlook.stage(situation.time)
    # Square roots give a belief unit length, however many states share it.
    return jnp.append(2 * jnp.sqrt(situation.belief), jnp.stack([stage / outlook.lookahead, 1 / (1 + stage)]))
