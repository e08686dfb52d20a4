"""The flat layout of D4RL (v0 to v2) and d3rlpy v1: one array per quantity, episodes end to end."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxrl_offline.data import columns
from jaxrl_offline.data.arrays import check_lengths, from_arrays
from jaxrl_offline.data.buffer import DataOptions, ReplayBuffer
from jaxrl_offline.errors import InputError

_SPELLINGS = {
    "observations": ("observations", "observation", "obs"),
    "actions": ("actions", "action"),
    "rewards": ("rewards", "reward"),
    "terminated": ("terminals", "terminal", "terminated", "terminations"),
    "truncated": ("timeouts", "timeout", "time_outs", "truncated", "truncations"),
    "next_observations": ("next_observations", "next_observation", "next_obs"),
    "costs": ("costs", "cost"),
    "episode_terminals": ("episode_terminals",),
    "discrete_action": ("discrete_action",),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_REQUIRED = ("observations", "actions", "rewards", "terminated")


def keys_by_role(keys: Iterable[str]) -> dict[str, str]:
    """Which of a file's keys holds each quantity. Other keys are never read."""
    present = list(keys)
    found: dict[str, str] = {}
    for key in present:
        role = _ROLES.get(str(key).strip().lower().replace(" ", "_").replace("-", "_"))
        if role in found:
            raise InputError(f'keys "{found[role]}" and "{key}" mean the same thing. Keep one of them.')
        if role:
            found[role] = key
    for role in _REQUIRED:
        if role not in found:
            listed = ", ".join(map(str, present[:12])) + (", ..." if len(present) > 12 else "")
            advice = ' Store true ends as "terminals" and time-outs as "timeouts".' if role == "terminated" else ""
            raise InputError(f'key "{_SPELLINGS[role][0]}" is missing. Found: {listed or "no keys"}.{advice}')
    return found


def buffer_from_flat(arrays_by_role: Mapping[str, Any], options: DataOptions) -> ReplayBuffer:
    arrays = dict(arrays_by_role)
    kind = options.actions
    if "discrete_action" in arrays:
        discrete = columns.flags("discrete_action", np.ravel(arrays.pop("discrete_action")))[0]
        kind = kind or ("discrete" if discrete else "continuous")
    if "episode_terminals" in arrays:
        arrays |= _d3rlpy_flags(arrays["terminated"], arrays.pop("episode_terminals"), arrays.get("truncated"))
    buffer = from_arrays(**arrays, action_kind=kind, episode_end=options.episode_end, time_limit=options.time_limit)
    return buffer.replace(options=options)


def _d3rlpy_flags(terminals: Any, episode_terminals: Any, timeouts: Any) -> dict[str, np.ndarray]:
    """`episode_terminals` is the boundary. d3rlpy may set `terminals` on an episode's last two rows."""
    terminals = columns.flags("terminals", terminals)
    ends = columns.flags("episode_terminals", episode_terminals)
    timeouts = np.zeros_like(ends) if timeouts is None else columns.flags("timeouts", timeouts)
    check_lengths({"terminals": terminals, "episode_terminals": ends, "timeouts": timeouts})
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
