"""The policy of the learners that have an actor."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Box
from jaxrl_offline.networks import Network
from jaxrl_offline.policies import Policy, takes_rows


class ActorPolicy(Policy):
    """This deterministic policy squashes its actor's outputs by tanh, and stretches them over the action range.

    A Gaussian actor's outputs start with its means, and the policy acts on those alone.
    """

    scaling: Scaling
    actor: Network

    @takes_rows(gives_actions=True)
    @jax.jit
    def act(self, observation: ArrayLike, key: PRNGKeyArray) -> Float[Array, "*batch action"]:
        """Return the action in the user's units. The key is not used."""
        space = self.scaling.action_space
        assert isinstance(space, Box)
        return space.decode(jnp.tanh(self.actor(self.scaling.standardize(observation))[..., : space.size]))
