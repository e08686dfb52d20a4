"""What evaluation asks of a `Policy` at one row of a log. `trials/policy_pass.py` asks it of every row."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.hashing import hash_arrays
from jaxrl_offline.data.observations.parts import take
from jaxrl_offline.data.spaces import ActionSpace, Discrete
from jaxrl_offline.draws import is_key, seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import DensityPolicy, DiscretePolicy, Policy
from jaxrl_offline.runs.view import PolicyView


def has_memory(policy: Policy) -> bool:
    """Return whether a policy keeps a memory of its episode."""
    return type(policy).observe is not Policy.observe or type(policy).start is not Policy.start


def labelled_choices(policy: Policy, memory: Any, key: PRNGKeyArray, space: ActionSpace) -> tuple[Array, Array]:
    """Return the possible actions, as rows, and their probabilities; one drawn action if the policy states none."""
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


def remembered_choices(
    policy: Policy, memory_and_observation: tuple[Any, Array], key: PRNGKeyArray, space: ActionSpace
) -> tuple[Array, Array]:
    """Return the `labelled_choices` of a policy with memory, at one step of an episode."""
    return labelled_choices(policy, memory_and_observation[0], key, space)


def encoded_action(policy: Policy, observation: Array, key: PRNGKeyArray, space: ActionSpace) -> Array:
    """Return a drawn action in `space`'s encoding, or the probabilities if the policy states them.

    Probability on actions outside a discrete `space` is left out, so such rows sum to less than 1.
    """
    labels, weights = labelled_choices(policy, observation, key, space)
    return (weights[:, None] * space.encode(labels).reshape(len(weights), -1)).sum(axis=0)


def log_density(policy: DensityPolicy, observation_and_action: tuple[Array, Array], key: PRNGKeyArray) -> Array:
    """Return a continuous policy's log density of one logged action."""
    return jnp.asarray(policy.log_density(*observation_and_action))


def program_hash(policies: Sequence[Policy], buffer: ReplayBuffer, view: PolicyView) -> str | None:
    """Hash the policies' arrays, the code of their choices as JAX exports it, and how they see the log.

    No hardware changes that. It is None if they have memory or cannot be exported, as with a callback into Python,
    because their code is then not all in this program.
    """
    if has_memory(policies[0]):
        return None
    observation, digest = (
        take(view.observations(take(buffer.observations, [0])), 0),
        hashlib.sha256(repr(view).encode()),
    )
    # Unlike a lowered program, an exported one holds the arrays that the code closes over.
    export = jax.export.export(jax.jit(encoded_action), platforms=["cpu"])
    for policy in {jax.tree.structure(policy): policy for policy in policies}.values():
        try:
            exported = export(policy, observation, seed_key(0), view.action_space)
        except (NotImplementedError, ValueError):
            return None
        with mlir.make_ir_context():  # Without the names of the source files.
            digest.update(exported.mlir_module(serialized=False).operation.get_asm(enable_debug_info=False).encode())
    arrays = [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(list(policies))]
    digest.update(hash_arrays(arrays).encode())
    return digest.hexdigest()[:16]
