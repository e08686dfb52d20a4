"""Call a `Policy` over a log, exactly as in deployment."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.data.spaces import ActionSpace, Discrete
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import DensityPolicy, DiscretePolicy, Policy

_BLOCK_ROWS = 64


def has_memory(policy: Policy) -> bool:
    return type(policy).observe is not Policy.observe or type(policy).start is not Policy.start


@jax.jit
def encoded_actions(policy: Policy, space: ActionSpace, observations: Array, key: PRNGKeyArray) -> Array:
    """For each observation, a drawn action in `space`'s encoding, or the probabilities if the policy states them.

    Probability on actions outside a discrete `space` is left out, so such rows sum to less than 1.
    """

    def encode(observation_and_key: tuple[Array, PRNGKeyArray]) -> Array:
        labels, weights = _choices(policy, space, *observation_and_key)
        return (weights[:, None] * space.encode(labels).reshape(len(weights), -1)).sum(axis=0)

    keys = jax.random.split(key, len(observations))
    return jax.lax.map(encode, (observations, keys), batch_size=_BLOCK_ROWS)


@jax.jit
def labelled_choices(policy: Policy, space: ActionSpace, observations: Array, key: PRNGKeyArray) -> Any:
    """By observation, the possible labels and their probabilities."""
    keys = jax.random.split(key, len(observations))
    return jax.lax.map(lambda pair: _choices(policy, space, *pair), (observations, keys), batch_size=_BLOCK_ROWS)


@jax.jit
def choices_along_episodes(policy: Policy, space: ActionSpace, rows: dict[str, Any], key: PRNGKeyArray) -> Any:
    """`labelled_choices` of a policy that remembers the logged history. A row holds what led to its observation."""

    def step(memory: Any, row: dict[str, Array]) -> tuple[Any, Any]:
        fresh = policy.observe_first_reward(policy.start(row["observation"]), row["reward"])
        onward = policy.observe(memory, row["action"], row["reward"], row["observation"])
        memory = optax.tree.where(row["first"], fresh, onward)
        return memory, _choices(policy, space, memory, row["key"])

    keyed = rows | {"key": jax.random.split(key, len(rows["first"]))}
    return jax.lax.scan(step, policy.start(rows["observation"][0]), keyed)[1]


def log_densities(policy: DensityPolicy, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
    densities = np.asarray(_log_densities(policy, observations, actions), np.float64)
    if densities.shape != (len(actions),) or not (densities < np.inf).all():
        raise InputError("The policy's log_density must give one number for an action: finite, or minus infinity.")
    return densities


@jax.jit
def _log_densities(policy: DensityPolicy, observations: Array, actions: Array) -> Array:
    return jax.lax.map(lambda pair: policy.log_density(*pair), (observations, actions), batch_size=_BLOCK_ROWS)


def _choices(policy: Policy, space: ActionSpace, memory: Any, key: PRNGKeyArray) -> tuple[Array, Array]:
    """Possible actions, as rows, and their probabilities; one certain, drawn action if the policy states none."""
    if isinstance(policy, DiscretePolicy):
        weights = jnp.asarray(policy.probabilities_given(memory), jnp.float32)
        labels = jnp.asarray(policy.action_labels(len(weights)))
    else:
        labels, weights = jnp.asarray(policy.decide(memory, key))[None], jnp.ones(1)
    width = 1 if isinstance(space, Discrete) else space.size
    whole = isinstance(space, Discrete) and jnp.issubdtype(space.labels.dtype, jnp.integer)
    if labels[0].size != width or (whole and not jnp.issubdtype(labels.dtype, jnp.integer)):
        raise InputError(
            f"The policy gives {labels.dtype} actions of shape {labels.shape[1:]}, which do not fit the log's "
            f"{space.kind} actions of {width} column(s)."
        )
    return labels.reshape(-1, width), weights
