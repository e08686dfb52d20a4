"""The forward-backward algorithm gives a log's likelihood and expected counts under one POMDP."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_offline.causal.model import TINY, POMDPParameters
from jaxrl_offline.causal.packing import PackedSequences
from jaxrl_offline.causal.vocabulary import UNKNOWN

_IN_BOUNDS = "promise_in_bounds"
_product = partial(jnp.matmul, precision="highest")


class _Forward(NamedTuple):
    """The forward pass keeps these arrays, by time and row. Beliefs are normalised, so that none underflows."""

    previous: Array
    """The belief one position earlier."""
    prior: Array
    """The belief before this position's event."""
    evidence: Array
    """The probability of the event, given the episode so far."""


def log_probabilities(parameters: POMDPParameters, packed: PackedSequences) -> Float[Array, "blocks time rows"]:
    """Return the log-probability of each position's event, given the earlier ones of its episode."""
    emissions = jax.vmap(parameters.likelihoods)(packed.events)
    evidence = jax.lax.map(
        lambda block: _forward(parameters, emissions, *block).evidence, (packed.event, packed.previous_action)
    )
    return jnp.log(evidence)


def log_likelihood(parameters: POMDPParameters, packed: PackedSequences) -> Float[Array, ""]:
    """Return the log-likelihood of all the episodes, each with its weight."""
    return (packed.weight * log_probabilities(parameters, packed)).sum()


def expected_counts(parameters: POMDPParameters, packed: PackedSequences) -> tuple[Array, POMDPParameters]:
    """Return the log-likelihood, and the expected number of uses of each parameter. This is EM's E-step.

    A count is the parameter times the log-likelihood's derivative by it. The backward pass gives those derivatives in
    half the time that `jax.grad` takes.
    """
    emissions, to_parameters = jax.vjp(lambda parameters: jax.vmap(parameters.likelihoods)(packed.events), parameters)
    transitions, actions = _flat_transitions(parameters), jnp.arange(len(parameters.transition))

    def backward_step(carry: tuple[Array, ...], step: tuple) -> tuple[tuple[Array, ...], None]:
        (future, by_start, by_flat_transitions, by_emissions), (event, previous_action, weight, forward) = carry, step
        future = future / forward.evidence[:, None]
        by_emissions = by_emissions.at[event].add(weight[:, None] * forward.prior * future, mode=_IN_BOUNDS)
        arriving = future * emissions.at[event].get(mode=_IN_BOUNDS)
        by_action = jnp.where((previous_action[:, None] == actions)[..., None], arriving[:, None], 0).reshape(
            len(event), -1
        )
        by_start += _product(jnp.where(previous_action == UNKNOWN, weight, 0), arriving)
        by_flat_transitions += _product((weight[:, None] * forward.previous).T, by_action)
        future = jnp.where(previous_action[:, None] == UNKNOWN, 1, _product(by_action, transitions.T))
        return (future, by_start, by_flat_transitions, by_emissions), None

    def add_block(sums: list[Array], block: tuple[Array, Array, Array]) -> tuple[list[Array], Array]:
        event, previous_action, weight = block
        forward = _forward(parameters, emissions, event, previous_action)
        carry, _ = jax.lax.scan(
            backward_step, (jnp.ones_like(forward.prior[0]), *sums), (*block, forward), reverse=True
        )
        return list(carry[1:]), (weight * jnp.log(forward.evidence)).sum()

    zeros = [jnp.zeros_like(array) for array in (parameters.start, transitions, emissions)]
    (by_start, by_flat_transitions, by_emissions), totals = jax.lax.scan(
        add_block, zeros, (packed.event, packed.previous_action, packed.weight)
    )
    by_transition = by_flat_transitions.reshape(len(by_start), len(actions), -1).swapaxes(0, 1)
    derivatives = to_parameters(by_emissions)[0].replace(start=by_start, transition=by_transition)
    return totals.sum(), jax.tree.map(jnp.multiply, parameters, derivatives)


def _flat_transitions(parameters: POMDPParameters) -> Float[Array, "states actions*states"]:
    """Return the actions' transition matrices side by side, so that one product applies them all."""
    return parameters.transition.swapaxes(0, 1).reshape(len(parameters.start), -1)


def _forward(parameters: POMDPParameters, emissions: Array, event: Array, previous_action: Array) -> _Forward:
    transitions, rows, states = _flat_transitions(parameters), event.shape[1], len(parameters.start)

    def forward_step(beliefs: Array, step: tuple[Array, Array]) -> tuple[Array, _Forward]:
        event, previous_action = step
        by_action = _product(beliefs, transitions).reshape(rows, -1, states)
        moved = jnp.take_along_axis(by_action, jnp.maximum(previous_action, 0)[:, None, None], axis=1, mode=_IN_BOUNDS)[
            :, 0
        ]
        prior = jnp.where(previous_action[:, None] == UNKNOWN, parameters.start, moved)
        joint = prior * emissions.at[event].get(mode=_IN_BOUNDS)
        evidence = jnp.maximum(joint.sum(axis=-1), TINY)
        return joint / evidence[:, None], _Forward(beliefs, prior, evidence)

    return jax.lax.scan(forward_step, jnp.zeros((rows, states)), (event, previous_action))[1]
