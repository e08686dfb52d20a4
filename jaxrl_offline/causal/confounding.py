"""`confounding` tests a log that has both regimes, or bounds the effects that an offline log leaves open."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import SkipValidation
from scipy.special import betaincinv

from jaxrl_offline.causal.identification import p_value, start_p_value, strata_by_step
from jaxrl_offline.causal.vocabulary import UNKNOWN, CodedLog, distinct_rows, ranks_of
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import check_first_states
from jaxrl_offline.data.io.loading import Data, as_buffer
from jaxrl_offline.data.names import plain_number
from jaxrl_offline.data.naming import column_names
from jaxrl_offline.data.schema import EMPTY_CELL, are_text
from jaxrl_offline.errors import InputError
from jaxrl_offline.settings import Count, Rate, Seed, validating

LEVEL = 0.05


@dataclass(frozen=True)
class PathBounds:
    """Path bounds enclose the probability of each path's outcomes, given its start and do(its actions)."""

    starts: np.ndarray
    """The first position of an episode that took the path."""
    episodes: np.ndarray
    """How many episodes began with the same observation."""
    low: np.ndarray
    high: np.ndarray
    outer_low: np.ndarray
    outer_high: np.ndarray
    """With `outer_low`, the bounds widened to allow for sampling error."""


def path_bounds(log: CodedLog, episodes: np.ndarray, steps: int, outcomes: np.ndarray) -> PathBounds:
    """Bound each logged path of `steps` steps, with no assumption about the confounder.

    The lower bound is the path's logged share, and the upper one adds the share that chose other actions. The earlier
    steps count in full, and the last only by its symbol in `outcomes`.
    """
    symbols_and_offsets = []
    for step in range(steps):
        arrivals = (log.rewards, log.endings, log.observations) if step < steps - 1 else (outcomes,)
        symbols_and_offsets += [(log.actions, step), *((symbols, step + 1) for symbols in arrivals)]
    level = LEVEL / (2 * len(symbols_and_offsets) + steps)

    starts = log.bounds[episodes]
    histories = ranks_of(log.observations[starts])
    alike = np.bincount(histories)[histories]
    # The estimate and the lower and upper limit of two chances: of the whole path, and of its actions being chosen.
    path, chosen = np.ones((2, len(starts), 3))
    for symbols, offset in symbols_and_offsets:
        # An episode that is over, or was cut off, has no say from here on.
        known = symbols[starts + offset] != UNKNOWN
        starts, histories, alike, path, chosen = (array[known] for array in (starts, histories, alike, path, chosen))
        longer = ranks_of(histories, symbols[starts + offset])
        trials, hits = np.bincount(histories)[histories], np.bincount(longer)[longer]
        limits = _lower_limit(hits, trials, level), 1 - _lower_limit(trials - hits, trials, level)
        share = np.stack([hits / trials, *limits], axis=1)
        histories, path, chosen = longer, path * share, chosen * share if symbols is log.actions else chosen

    rows = np.unique(histories, return_index=True)[1]
    high, outer_high = np.minimum(1, path[:, 0] + 1 - chosen[:, 0]), np.minimum(1, path[:, 2] + 1 - chosen[:, 1])
    return PathBounds(*(array[rows] for array in (starts, alike, path[:, 0], high, path[:, 1], outer_high)))


def _lower_limit(successes: np.ndarray, trials: np.ndarray, level: float) -> np.ndarray:
    """Return Clopper and Pearson's lower confidence limit of a probability."""
    pairs, of_row = distinct_rows(np.stack([successes, trials], axis=1))
    limits = betaincinv(np.maximum(pairs[:, 0], 1), pairs[:, 1] - pairs[:, 0] + 1, level)
    return np.where(pairs[:, 0] > 0, limits, 0)[of_row]


@dataclass(frozen=True)
class Bound:
    """A bound encloses the probability of `outcome`, and of those in `earlier`, if these actions were imposed."""

    first_observation: dict[str, Any]
    earlier: list[dict[str, Any]]
    """The steps before the last: an action, a reward and an observation each."""
    action: Any
    outcome: dict[str, Any]
    """A `reward` or an `observation`."""
    episodes: int
    """How many episodes began with this observation."""
    low: float
    high: float
    outer_low: float
    outer_high: float
    """With `outer_low`, a 95% interval for the whole range, which allows for sampling error."""


@dataclass(frozen=True)
class Confounding:
    """This is the result of `confounding`: a verdict, with the test's figures or with bounds."""

    verdict: Literal["confounded", "no_evidence", "untestable", "not_identified"]
    offline_episodes: int
    online_episodes: int
    level: float
    episodes_left_out: int = 0
    """How many episodes were dropped. One is drawn from each group, as a group's are not independent."""
    p_value: float | None = None
    compared_online_steps: int = 0
    """Online steps whose history and action also occur offline. The test sees no others."""
    online_steps: int = 0
    start_p_value: float | None = None
    """The p-value of the regimes having the same first observations, as the causal model assumes."""
    bounds: list[Bound] | None = None
    """What an offline log says of each logged path. None if the log has online episodes."""


@validating
def confounding(
    data: SkipValidation[ReplayBuffer | Data], *, level: Rate = 0.05, steps: Count = 1, seed: Seed = 0
) -> Confounding:
    """Test whether a log's offline and online episodes agree, or bound the effects if it has no online ones.

    Args:
        data: A categorical log with regimes, or anything that `load_dataset` reads.
        level: The test's chance of a false alarm.
        steps: How many steps from each episode's start the bounds cover.
        seed: Fixes the test's shuffles.
    """
    buffer = as_buffer(data)
    log = CodedLog.of(buffer, horizon=int(buffer.episode_lengths.max()))
    check_first_states(buffer)
    if not log.offline.any():
        raise InputError(f"{buffer.name} has only online episodes, so there is nothing to be confounded.")
    rng, episodes = np.random.default_rng(seed), np.arange(buffer.episodes)
    if buffer.groups is not None:
        episodes = rng.permutation(episodes)
        episodes = np.sort(episodes[np.unique(buffer.groups[episodes], return_index=True)[1]])
    counts = (int(log.offline.sum()), int((~log.offline).sum()), level, buffer.episodes - len(episodes))
    if log.offline.all():
        return Confounding("not_identified", *counts, bounds=_bounds(buffer, log, episodes, steps))

    by_step = list(strata_by_step(log, episodes))
    found = p_value([part for parts in by_step for part in parts], rng)
    return Confounding(
        "untestable" if found is None else "confounded" if found <= level else "no_evidence",
        *counts,
        p_value=found,
        compared_online_steps=int(sum(by_reward.online.sum() for by_reward, _ in by_step)),
        online_steps=int(buffer.episode_lengths[~log.offline].sum()),
        start_p_value=start_p_value(log, episodes, rng),
    )


def _bounds(buffer: ReplayBuffer, log: CodedLog, episodes: np.ndarray, steps: int) -> list[Bound]:
    if steps > (longest := buffer.episode_lengths[episodes].max()):
        raise InputError(f"{buffer.name}: its longest episode has {longest} step(s), fewer than --steps {steps}.")
    observations = [_named(buffer, row) for row in log.vocabulary.observations]
    rewards, actions = list(map(plain_number, log.vocabulary.rewards)), buffer.action_space.describe()["labels"]
    kinds: dict[str, tuple[np.ndarray, list[Any]]] = {"reward": (log.rewards, rewards)}
    reached = log.bounds[episodes][buffer.episode_lengths[episodes] >= steps] + steps
    # Where only the episodes that go on show an observation, its shares would mislead.
    if len(observations) > 1 and (log.observations[reached] != UNKNOWN).all():
        kinds["observation"] = (log.observations, observations)

    def step_at(position: int) -> dict[str, Any]:
        return {
            "action": actions[log.actions[position]],
            "reward": rewards[log.rewards[position + 1]],
            "observation": observations[log.observations[position + 1]],
        }

    return [
        Bound(
            observations[log.observations[start]],
            [step_at(start + step) for step in range(steps - 1)],
            actions[log.actions[start + steps - 1]],
            {kind: values[symbols[start + steps]]},
            *figures,
        )
        for kind, (symbols, values) in kinds.items()
        for start, *figures in zip(
            *(array.tolist() for array in vars(path_bounds(log, episodes, steps, symbols)).values()), strict=True
        )
    ]


def _named(buffer: ReplayBuffer, row: np.ndarray) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for index, (name, value) in enumerate(zip(column_names(buffer.scaling), row, strict=True)):
        categories = buffer.schema.columns[index].categories if buffer.schema else None
        if value == EMPTY_CELL:
            cells[name] = None
        else:
            cells[name] = categories[int(value)] if categories and are_text(categories) else plain_number(value)
    return cells
