"""The evaluated policy's choices over a log, computed once and exactly as in deployment."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.spaces import ActionSpace, Discrete
from jaxrl_offline.errors import InputError
from jaxrl_offline.ope.view import PolicyView
from jaxrl_offline.policies import DiscretePolicy, Policy

_BLOCK_ROWS = 64


def choices_over(
    policy: Policy, buffer: ReplayBuffer, view: PolicyView, observations: np.ndarray, key: PRNGKeyArray
) -> np.ndarray:
    """`encoded_actions` at some of the log's observations, checked."""
    choices = np.asarray(encoded_actions(policy, view.action_space, view.observations(observations), key))
    if not np.isfinite(choices).all():
        raise InputError(f"The policy gives non-finite output on observations of {buffer.path or 'the data'}.")
    if isinstance(buffer.action_space, Discrete) and (choices.min() < 0 or choices.sum(axis=1).max() > 1.001):
        raise InputError("The policy's probabilities must be at least 0 and sum to 1.")
    allowed = buffer.scaling.allowed(observations)
    if allowed is not None and choices[~allowed].any():
        raise InputError(f"{buffer.name}: the policy takes actions that the table's allowed columns rule out.")
    return choices


@jax.jit
def encoded_actions(policy: Policy, space: ActionSpace, observations: Array, key: PRNGKeyArray) -> Array:
    """For each observation, a drawn action in `space`'s encoding, or the probabilities if the policy states them.

    Probability on actions outside a discrete `space` is left out, so such rows sum to less than 1.
    """

    def encode(observation_and_key: tuple[Array, PRNGKeyArray]) -> Array:
        labels, weights = _choices(policy, *observation_and_key)
        width = 1 if isinstance(space, Discrete) else space.size
        whole = isinstance(space, Discrete) and jnp.issubdtype(space.labels.dtype, jnp.integer)
        if labels[0].size != width or (whole and not jnp.issubdtype(labels.dtype, jnp.integer)):
            raise InputError(
                f"The policy gives {labels.dtype} actions of shape {labels.shape[1:]}, which do not fit the log's "
                f"{space.kind} actions of {width} column(s)."
            )
        return (weights[:, None] * space.encode(labels.reshape(-1, width)).reshape(len(weights), -1)).sum(axis=0)

    keys = jax.random.split(key, len(observations))
    return jax.lax.map(encode, (observations, keys), batch_size=_BLOCK_ROWS)


def _choices(policy: Policy, observation: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
    """Possible actions and their probabilities; one certain, drawn action if the policy does not state them."""
    if isinstance(policy, DiscretePolicy):
        probabilities = jnp.asarray(policy.probabilities(observation), jnp.float32)
        return policy.action_labels(len(probabilities)), probabilities
    return jnp.asarray(policy.act(observation, key))[None], jnp.ones(1)
