"""How much of a policy's behaviour the log does not show, and where."""

from dataclasses import dataclass, field

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.names import listed, quoted
from jaxrl_offline.data.schema import Schema, are_text
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.ope.counted import CountedModel
from jaxrl_offline.ope.evidence import Evidence
from jaxrl_offline.ope.importance import TrajectoryWeights
from jaxrl_offline.ope.results import Unsupported
from jaxrl_offline.ope.target import Target
from jaxrl_offline.ope.walks import Walks

PLACES = 5
# A pair may be absent by chance. That excuses the policy's probability up to a multiple of the logging policy's on
# absent pairs: a large one if weights can make up for it, and a small one if they too come from the counts.
EXCUSED_WITH_PROPENSITIES = 50
EXCUSED_WITHOUT = 3
# Among neighbours, an action that the policy takes less often than this may be absent by chance.
MIN_TELLING_PROBABILITY = 0.05


@dataclass(frozen=True)
class Support:
    share: float
    """About the share of the policy's episodes, discounted, that take an unsupported action."""
    places: list[Unsupported] = field(default_factory=list)
    proven: bool = False
    """Whether propensities that never change show that those actions could not have been logged."""
    maybe_chance: bool = False
    """Whether logged propensities suggest that they were only rare. The share then widens intervals and no more."""

    def reason(self) -> str:
        place = self.places[0]
        return (
            f"The policy relies on actions that were never logged where it takes them: about {self.share:.0%} of its "
            f"episodes take one, such as action {place.action} at the observation {place.observation}. The log cannot "
            "say what follows them."
        )


def counted_support(evidence: Evidence, model: CountedModel, target: Target) -> Support:
    buffer, cells, table = evidence.buffer, evidence.cells, target.table
    assert cells and table is not None and isinstance(buffer.action_space, Discrete)
    pairs, size = cells.transitions, buffer.action_space.size
    used = evidence.within | (not evidence.timed)
    counts = np.bincount(pairs.pair_of_row, used)
    visits, absent = np.bincount(pairs.state, counts, pairs.states), table[cells.state]
    absent[pairs.state[counts > 0], pairs.action[counts > 0]] = 0
    steady = False
    if buffer.propensities is None:  # Good and Turing's estimate of the probability of what was not seen.
        excused = EXCUSED_WITHOUT * (np.bincount(pairs.state, counts == 1, pairs.states) + 1) / np.maximum(visits, 1)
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
            observation_text(evidence.states.observations[cells.state[cell]], buffer.schema),
            quoted(labels[absent[cell].argmax()]),
            min(float(shares[cell]), 1),
        )
        for cell in np.argsort(-shares)[:PLACES]
        if shares[cell] > 1e-9
    ]
    return Support(min(float(shares.sum()), 1) if places else 0.0, places, proven=steady)


def walked_support(evidence: Evidence, walks: Walks, target: Target) -> Support:
    buffer, flagged = evidence.buffer, walks.never_logged
    if isinstance(buffer.action_space, Discrete):
        steps = np.arange(len(flagged))
        padded = np.column_stack([walks.choices, np.ones(len(steps))])
        flagged = flagged | walks.not_logged_nearby & (
            padded[steps, walks.actions[:, 0].astype(int)] >= MIN_TELLING_PROBABILITY
        )
    weights = evidence.gamma ** walks.time.astype(float) / walks.count
    places = [
        Unsupported(
            observation_text(walks.observations[step], buffer.schema),
            action_text(walks, int(step), buffer, target),
            float(weights[step]),
        )
        for step in np.flatnonzero(flagged)[:PLACES]
    ]
    return Support(min(float(weights[flagged].sum()), 1), places)


def history_support(evidence: Evidence, target: Target, weights: TrajectoryWeights) -> Support:
    """Walks cannot follow a policy with memory, so only actions absent from the whole log are sought."""
    assert target.table is not None
    buffer, absent = evidence.buffer, target.table[:, evidence.buffer.action_space.size :]
    reached = np.where(evidence.time > 0, np.roll(weights.by_row, 1), 1) * evidence.discounts
    shares = reached * absent.sum(axis=1) / buffer.episodes
    if not shares.any():
        return Support(0.0)
    row = shares.argmax()
    seen, label = (
        observation_text(buffer.observations[row], buffer.schema),
        target.unlogged_labels[absent[row].argmax()],
    )
    return Support(min(float(shares.sum()), 1), [Unsupported(seen, quoted(label), float(shares[row]))])


def action_text(walks: Walks, step: int, buffer: ReplayBuffer, target: Target) -> str:
    space, action = buffer.action_space, walks.actions[step]
    if not isinstance(space, Discrete):
        radius = (space.high - space.low) / 2
        return _brief(space.low + radius + action * np.where(radius > 0, radius, 1))
    if action[0] < space.size:
        return quoted(space.user_labels[int(action[0])])
    return listed(target.relied_on_labels(), 8).replace(", ", " or ") or "none of the logged ones"


def observation_text(values: np.ndarray, schema: Schema | None) -> str:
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
