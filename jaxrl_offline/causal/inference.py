"""The forward and backward passes over a log, for one set of tables."""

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
    """By time and lane. Beliefs are normalised at every step, so that no length of episode underflows."""

    previous: Array
    """The belief one position earlier."""
    prior: Array
    """The belief before this position's event."""
    evidence: Array
    """The probability of the event, given the episode so far."""


def log_probabilities(tables: POMDPParameters, lanes: PackedSequences) -> Float[Array, "blocks time lanes"]:
    """Of each position, given those before it in its episode."""
    emissions = jax.vmap(tables.likelihoods)(lanes.events)
    evidence = jax.lax.map(lambda block: _forward(tables, emissions, *block).evidence, (lanes.event, lanes.arrival))
    return jnp.log(evidence)


def log_likelihood(tables: POMDPParameters, lanes: PackedSequences) -> Float[Array, ""]:
    return (lanes.weight * log_probabilities(tables, lanes)).sum()


def expected_counts(tables: POMDPParameters, lanes: PackedSequences) -> tuple[Array, POMDPParameters]:
    """The log-likelihood, and how often each cell of the tables was used, in expectation.

    A count is the cell times the log-likelihood's derivative by it. The backward pass gives those derivatives in half
    the time that `jax.grad` takes.
    """
    emissions, to_tables = jax.vjp(lambda tables: jax.vmap(tables.likelihoods)(lanes.events), tables)
    moves, actions = _side_by_side(tables), jnp.arange(len(tables.transition))

    def retreat(carry: tuple[Array, ...], step: tuple) -> tuple[tuple[Array, ...], None]:
        (future, by_start, by_moves, by_emissions), (event, arrival, weight, forward) = carry, step
        future = future / forward.evidence[:, None]
        by_emissions = by_emissions.at[event].add(weight[:, None] * forward.prior * future, mode=_IN_BOUNDS)
        arriving = future * emissions.at[event].get(mode=_IN_BOUNDS)
        by_action = jnp.where((arrival[:, None] == actions)[..., None], arriving[:, None], 0).reshape(len(event), -1)
        by_start += _product(jnp.where(arrival == UNKNOWN, weight, 0), arriving)
        by_moves += _product((weight[:, None] * forward.previous).T, by_action)
        future = jnp.where(arrival[:, None] == UNKNOWN, 1, _product(by_action, moves.T))
        return (future, by_start, by_moves, by_emissions), None

    def add_block(sums: list[Array], block: tuple[Array, Array, Array]) -> tuple[list[Array], Array]:
        event, arrival, weight = block
        forward = _forward(tables, emissions, event, arrival)
        carry, _ = jax.lax.scan(retreat, (jnp.ones_like(forward.prior[0]), *sums), (*block, forward), reverse=True)
        return list(carry[1:]), (weight * jnp.log(forward.evidence)).sum()

    zeros = [jnp.zeros_like(array) for array in (tables.start, moves, emissions)]
    (by_start, by_moves, by_emissions), totals = jax.lax.scan(
        add_block, zeros, (lanes.event, lanes.arrival, lanes.weight)
    )
    by_transition = by_moves.reshape(len(by_start), len(actions), -1).swapaxes(0, 1)
    derivatives = to_tables(by_emissions)[0].replace(start=by_start, transition=by_transition)
    return totals.sum(), jax.tree.map(jnp.multiply, tables, derivatives)


def _side_by_side(tables: POMDPParameters) -> Float[Array, "states actions*states"]:
    return tables.transition.swapaxes(0, 1).reshape(len(tables.start), -1)


def _forward(tables: POMDPParameters, emissions: Array, event: Array, arrival: Array) -> _Forward:
    moves, lanes, states = _side_by_side(tables), event.shape[1], len(tables.start)

    def advance(beliefs: Array, step: tuple[Array, Array]) -> tuple[Array, _Forward]:
        event, arrival = step
        by_action = _product(beliefs, moves).reshape(lanes, -1, states)
        moved = jnp.take_along_axis(by_action, jnp.maximum(arrival, 0)[:, None, None], axis=1, mode=_IN_BOUNDS)[:, 0]
        prior = jnp.where(arrival[:, None] == UNKNOWN, tables.start, moved)
        joint = prior * emissions.at[event].get(mode=_IN_BOUNDS)
        evidence = jnp.maximum(joint.sum(axis=-1), TINY)
        return joint / evidence[:, None], _Forward(beliefs, prior, evidence)

    return jax.lax.scan(advance, jnp.zeros((lanes, states)), (event, arrival))[1]
