"""The flat layout of D4RL and its relatives, in which each quantity is one array with episodes end to end."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io import columns
from jaxrl_offline.data.io.arrays import array_keywords, from_arrays
from jaxrl_offline.data.naming import column_names, with_columns
from jaxrl_offline.data.observations.parts import concatenate
from jaxrl_offline.data.options import DataOptions
from jaxrl_offline.errors import InputError

_SPELLINGS = {
    "observations": ("observations", "observation", "obs"),
    "actions": ("actions", "action"),
    "rewards": ("rewards", "reward"),
    "terminated": ("terminals", "terminal", "terminated", "terminations"),
    "truncated": ("timeouts", "timeout", "time_outs", "truncated", "truncations"),
    "next_observations": ("next_observations", "next_observation", "next_obs"),
    "costs": ("costs", "cost"),
    "propensities": ("propensities", "propensity"),
    "regimes": ("regimes", "regime"),
    "first_rewards": ("first_rewards", "first_reward"),
    "episode_starts": ("episode_starts",),
    "episode_terminals": ("episode_terminals",),
    "discrete_action": ("discrete_action",),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_REQUIRED = ("observations", "actions", "rewards", "terminated")


def role_of(key: str) -> str | None:
    """Return the quantity that a key names, if any."""
    return _ROLES.get(str(key).strip().lower().replace(" ", "_").replace("-", "_"))


def keys_by_role(keys: Iterable[str]) -> dict[str, str]:
    """Return which of a file's keys holds each quantity. Other keys are never read."""
    present = list(keys)
    found: dict[str, str] = {}
    for key in present:
        role = role_of(key)
        if role in found:
            raise InputError(f'keys "{found[role]}" and "{key}" mean the same thing. Keep one of them.')
        if role:
            found[role] = key
    if "terminated" in found:
        found.pop("episode_starts", None)
    for role in _REQUIRED:
        if role not in found and not (role == "terminated" and "episode_starts" in found):
            listed = ", ".join(map(str, present[:12])) + (", ..." if len(present) > 12 else "")
            advice = ' Store true ends as "terminals" and time-outs as "timeouts".' if role == "terminated" else ""
            raise InputError(f'key "{_SPELLINGS[role][0]}" is missing. Found: {listed or "no keys"}.{advice}')
    return found


def buffer_from_flat(arrays_by_role: Mapping[str, Any], options: DataOptions) -> ReplayBuffer:
    """Make a buffer of flat arrays, first translating the episode flags of d3rlpy 1 and stable-baselines."""
    arrays = dict(arrays_by_role)
    kind = None
    if "discrete_action" in arrays:
        discrete = columns.flags("discrete_action", np.ravel(arrays.pop("discrete_action")))[0]
        kind = "discrete" if discrete else "continuous"
    if "episode_terminals" in arrays:
        arrays |= _d3rlpy_flags(arrays["terminated"], arrays.pop("episode_terminals"), arrays.get("truncated"))
    if "episode_starts" in arrays:
        arrays |= _expert_archive_flags(arrays.pop("episode_starts"), arrays["observations"], options)
    buffer = from_arrays(**arrays, **array_keywords(options, kind))
    return with_columns(buffer, column_names(buffer.scaling), options.categorical).replace(options=options)


def end_to_end(episodes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the arrays that every episode has, joined into the flat layout."""
    shared = [key for key in episodes[0] if all(key in episode for episode in episodes)]
    for number, episode in enumerate(episodes):
        if unlike := [key for key in shared if _row_shapes(episode[key]) != _row_shapes(episodes[0][key])]:
            raise InputError(f"the {unlike[0]} of episode {number} have another width than episode 0's. Remove it.")
    return {key: concatenate([episode[key] for episode in episodes]) for key in shared}


def _row_shapes(arrays: Any) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in jax.tree.leaves(arrays)]


def _expert_archive_flags(episode_starts: Any, observations: Any, options: DataOptions) -> dict[str, np.ndarray]:
    """Return the end flags of a stable-baselines archive, which marks where episodes start but not why they ended."""
    if np.asarray(observations).dtype.kind in "SU":
        raise InputError("its observations are the names of image files. Read those, and give them to from_arrays.")
    if options.episode_end is None:
        raise InputError(
            "it does not say whether episodes really ended or were only cut off. Pass --episode-end terminal or "
            "--episode-end timeout."
        )
    starts = columns.flags("episode_starts", episode_starts)
    return {"terminated": np.zeros_like(starts), "truncated": np.append(starts[1:], True)}


def _d3rlpy_flags(terminals: Any, episode_terminals: Any, timeouts: Any) -> dict[str, np.ndarray]:
    """Return the end flags of a d3rlpy 1 file.

    `episode_terminals` is the boundary, because d3rlpy may set `terminals` on an episode's last two rows.
    """
    terminals = columns.flags("terminals", terminals)
    ends = columns.flags("episode_terminals", episode_terminals)
    timeouts = np.zeros_like(ends) if timeouts is None else columns.flags("timeouts", timeouts)
    columns.check_lengths({"terminals": terminals, "episode_terminals": ends, "timeouts": timeouts})
    ends |= timeouts
    ends[-1] = True
    terminated = terminals & ends
    stray = np.flatnonzero(terminals & ~ends & ~np.roll(terminated, -1))
    if stray.size:
        raise InputError(
            f'"terminals" is set on row {stray[0]} (counting from 0), where "episode_terminals" does not end the '
            "episode. Make the two agree."
        )
    return {"terminated": terminated, "truncated": ends & ~terminated}
