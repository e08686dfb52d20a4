"""Support: how much of the target policy's behaviour the log does not show, and where."""

from dataclasses import dataclass, field

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.names import listed, quoted
from jaxrl_offline.data.observations.parts import Observations, take
from jaxrl_offline.data.schema import Schema, are_text
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.ope.dataset import OPEDataset
from jaxrl_offline.ope.neighbours import NeighbourRollouts
from jaxrl_offline.ope.nuisance.counted import CountedModel
from jaxrl_offline.ope.nuisance.weights import TrajectoryWeights
from jaxrl_offline.ope.results import Unsupported
from jaxrl_offline.ope.targets.target_policy import TargetPolicy
from jaxrl_offline.ope.thresholds import (
    EXCUSED_WITH_PROPENSITIES,
    EXCUSED_WITHOUT_PROPENSITIES,
    MIN_TELLING_PROBABILITY,
)

PLACES = 5


@dataclass(frozen=True)
class Support:
    """The support of a policy says how often it takes actions that the log does not show, with examples."""

    share: float
    """About the share of the policy's episodes, discounted, that take an unsupported action."""
    places: list[Unsupported] = field(default_factory=list)
    proven: bool = False
    """True if propensities that never change show that those actions could not have been logged."""
    maybe_chance: bool = False
    """True if logged propensities suggest that they were only rare. The share then widens intervals and no more."""

    def reason(self) -> str:
        """Return the refusal for a policy that takes too many such actions."""
        place = self.places[0]
        return (
            f"The policy relies on actions that were never logged where it takes them: about {self.share:.0%} of its "
            f"episodes take one, such as action {place.action} at the observation {place.observation}. The log cannot "
            "say what follows them."
        )


def counted_support(dataset: OPEDataset, model: CountedModel, target: TargetPolicy) -> Support:
    """Measure the support from counts, on a log whose observations repeat."""
    buffer, cells, table = dataset.buffer, dataset.cells, target.table
    assert cells and table is not None and isinstance(buffer.action_space, Discrete)
    pairs, size = cells.transitions, buffer.action_space.size
    used = dataset.within | (not dataset.timed)
    counts = np.bincount(pairs.pair_of_row, used)
    visits, absent = np.bincount(pairs.state, counts, pairs.states), table[cells.state]
    absent[pairs.state[counts > 0], pairs.action[counts > 0]] = 0
    # A pair may be absent by chance. That excuses the policy's probability up to a multiple of the logging policy's on
    # absent pairs: a large one if weights can make up for it, and a small one if they too come from the counts.
    steady = False
    if buffer.propensities is None:  # Good and Turing's estimate of the probability of what was not seen.
        excused = (
            EXCUSED_WITHOUT_PROPENSITIES
            * (np.bincount(pairs.state, counts == 1, pairs.states) + 1)
            / np.maximum(visits, 1)
        )
    else:
        lowest = np.ones(len(counts))
        np.minimum.at(lowest, pairs.pair_of_row, buffer.propensities)
        steady = np.allclose(lowest[pairs.pair_of_row], buffer.propensities, rtol=0.01)
        excused = EXCUSED_WITH_PROPENSITIES * np.maximum(1 - np.bincount(pairs.state, lowest, pairs.states), 0)
    absent[absent[:, :size].sum(axis=1) <= excused, :size] = 0

    shares = model.visits * absent.sum(axis=1)
    labels = (*buffer.action_space.user_labels, *target.unlogged_labels)
    places = [
        Unsupported(
            observation_text(take(dataset.states.observations, cells.state[cell]), buffer.schema),
            quoted(labels[absent[cell].argmax()]),
            min(float(shares[cell]), 1),
        )
        for cell in np.argsort(-shares)[:PLACES]
        if shares[cell] > 1e-9
    ]
    return Support(min(float(shares.sum()), 1) if places else 0.0, places, proven=steady)


def neighbour_support(dataset: OPEDataset, rollouts: NeighbourRollouts, target: TargetPolicy) -> Support:
    """Measure the support along nearest-neighbour rollouts."""
    buffer, flagged = dataset.buffer, rollouts.never_logged
    if isinstance(buffer.action_space, Discrete):
        steps = np.arange(len(flagged))
        padded = np.column_stack([rollouts.target_actions, np.ones(len(steps))])
        flagged = flagged | rollouts.not_logged_nearby & (
            padded[steps, rollouts.actions[:, 0].astype(int)] >= MIN_TELLING_PROBABILITY
        )
    weights = dataset.gamma ** rollouts.time.astype(float) / rollouts.count
    places = [
        Unsupported(
            observation_text(rollouts.observations[step], buffer.schema),
            action_text(rollouts, int(step), buffer, target),
            float(weights[step]),
        )
        for step in np.flatnonzero(flagged)[:PLACES]
    ]
    return Support(min(float(weights[flagged].sum()), 1), places)


def history_support(dataset: OPEDataset, target: TargetPolicy, weights: TrajectoryWeights) -> Support:
    """Measure the support of a policy with memory. Rollouts cannot follow it, so only unlogged labels count."""
    assert target.table is not None
    buffer, absent = dataset.buffer, target.table[:, dataset.buffer.action_space.size :]
    reached = np.where(dataset.time > 0, np.roll(weights.by_row, 1), 1) * dataset.discounts
    shares = reached * absent.sum(axis=1) / buffer.episodes
    if not shares.any():
        return Support(0.0)
    row = shares.argmax()
    seen, label = (
        observation_text(take(buffer.observations, row), buffer.schema),
        target.unlogged_labels[absent[row].argmax()],
    )
    return Support(min(float(shares.sum()), 1), [Unsupported(seen, quoted(label), float(shares[row]))])


def action_text(rollouts: NeighbourRollouts, step: int, buffer: ReplayBuffer, target: TargetPolicy) -> str:
    """Return the action at one step of the rollouts, as a message quotes it."""
    space, action = buffer.action_space, rollouts.actions[step]
    if not isinstance(space, Discrete):
        radius = (space.high - space.low) / 2
        return _brief(space.low + radius + action * np.where(radius > 0, radius, 1))
    if action[0] < space.size:
        return quoted(space.user_labels[int(action[0])])
    return listed(target.relied_on_labels(), 8).replace(", ", " or ") or "none of the logged ones"


def observation_text(values: Observations, schema: Schema | None) -> str:
    """Return the start of an observation, as a message quotes it."""
    if schema and schema.parts:
        return "[an image]"
    if schema is None:
        return _brief(values)
    cells = []
    for column, value in zip(schema.columns[:8], values, strict=False):
        label = (
            column.categories[int(value)] if column.categories and are_text(column.categories) and value >= 0 else None
        )
        cells.append(f"{column.name}={'empty' if np.isnan(value) else quoted(label) if label else f'{value:.4g}'}")
    return "[" + ", ".join(cells) + (", ...]" if len(values) > 8 else "]")


def _brief(values: np.ndarray) -> str:
    return "[" + ", ".join(f"{value:.4g}" for value in values[:8]) + (", ...]" if len(values) > 8 else "]")
