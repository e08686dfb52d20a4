"""What a learner's critic claims for the very episodes that a rollout played."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_offline.draws import seed_key
from jaxrl_offline.learners import Learner


def has_critic(learner: Learner) -> bool:
    return type(learner).critic is not Learner.critic


@jax.jit
def claimed_returns(
    learner: Learner,
    state: object,
    first_observations: Array,
    first_actions: Array,
    last_observations: Array,
    last_discounts: Array,
) -> Float[Array, " episodes"]:
    """A critic knows no horizon, so what it expects after a time-out is taken off."""
    policy = learner.policy(state)
    scaling = policy.scaling  # type: ignore[attr-defined]

    def value(observations: Array, actions: Array) -> Array:
        return learner.critic(state, scaling.standardize(observations), scaling.action_space.encode(actions))

    later = value(last_observations, policy.act(last_observations, seed_key(0)))
    later = jnp.where(last_discounts > 0, last_discounts * later, 0)
    return (value(first_observations, first_actions) - later) * scaling.reward_unit
