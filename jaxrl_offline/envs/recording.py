"""Recording plays one episode after another, and keeps every transition."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io.arrays import from_arrays
from jaxrl_offline.data.limits import check_fits_memory
from jaxrl_offline.data.naming import with_columns
from jaxrl_offline.data.observations.parts import check_width, concatenate, take
from jaxrl_offline.data.structured import FlatObservations, action_kind
from jaxrl_offline.envs.behaviour import Behaviour
from jaxrl_offline.envs.stepper import Stepper
from jaxrl_offline.errors import InputError

MAX_UNLIMITED_EPISODE = 100_000
_BLOCK_STEPS = 10_000


def record(
    env: gym.Env,
    behaviour: Behaviour,
    steps: int | None,
    episodes: int | None,
    seed: int,
    advance: Callable[[], Any],
    is_stopped: Callable[[], bool],
) -> ReplayBuffer:
    """Log `steps` steps or `episodes` episodes, and call `advance` for each.

    Logging ends sooner once `is_stopped` says so. An episode that is then under way is cut off, as a time-out.
    """
    flat, kind = FlatObservations(env.observation_space), action_kind(env.action_space)
    check_width(flat.parts)
    row_bytes = flat.bytes_per_step + 4 * (int(np.prod(env.action_space.shape or ())) + 4)
    check_fits_memory((steps or episodes or 0) * row_bytes, "The log would take")
    may_never_end = not steps and not (env.spec and env.spec.max_episode_steps)

    stepper, log, steps_done, episodes_done = Stepper([env]), _Log(), 0, 0
    first_rewards, last_step = [], False
    while not last_step and episodes_done != episodes:
        # Seeded once, so that logs with neighbouring seeds share no episodes.
        stepper.reset({0: None if episodes_done else seed})
        row, length, over = take(stepper.observations, 0), 0, False
        first_rewards.append(stepper.first_rewards().item())
        behaviour.start(row, first_rewards[-1])
        while not over:
            action, propensity = behaviour.choose(stepper.raw_observation(0))
            logged_action = np.array(action).ravel()  # A copy: some environments change the action in place.
            reward, terminated, truncated = (array.item() for array in stepper.step([action]))
            next_row, length, steps_done = take(stepper.observations, 0), length + 1, steps_done + 1
            last_step = steps_done == steps or is_stopped()
            over = terminated or truncated or last_step
            log.add(
                observations=row,
                actions=logged_action,
                rewards=reward,
                next_observations=next_row,
                terminated=terminated,
                truncated=over,
                propensities=np.nan if propensity is None else propensity,
            )
            behaviour.observe(logged_action, reward, row := next_row)
            if steps_done % _BLOCK_STEPS == 0:
                log.pack()
                check_fits_memory(steps_done * row_bytes, "The log takes")
            if may_never_end and length > MAX_UNLIMITED_EPISODE:
                raise InputError(f"An episode is still going after {length - 1:,} steps. Pass --time-limit or --steps.")
            if steps or over:
                advance()
        episodes_done += 1

    arrays = log.arrays()
    if np.isnan(arrays["propensities"]).any():
        del arrays["propensities"]
    if not np.isnan(first_rewards).all():
        arrays["first_rewards"] = np.array(first_rewards)
    space = env.action_space
    bounds = (space.low.ravel(), space.high.ravel()) if isinstance(space, gym.spaces.Box) else None
    # These rows are known to be steps with their own rewards, whatever they look like.
    buffer = from_arrays(**arrays, action_kind=kind, action_bounds=bounds, reward_kind="steps", all_rows=True)  # type: ignore[arg-type]
    return with_columns(buffer, flat.names, list(flat.categories))


class _Log:
    """A log in the making packs its rows into arrays now and then, as Python objects take ten times the memory."""

    def __init__(self) -> None:
        self._rows: dict[str, list[Any]] = defaultdict(list)
        self._blocks: dict[str, list[Any]] = defaultdict(list)

    def add(self, **cells: Any) -> None:
        for name, value in cells.items():
            self._rows[name].append(value)

    def pack(self) -> None:
        for name, values in self._rows.items():
            self._blocks[name].append(jax.tree.map(lambda *cells: np.array(cells), *values))
        self._rows.clear()

    def arrays(self) -> dict[str, Any]:
        self.pack()
        return {name: concatenate(self._blocks.pop(name)) for name in list(self._blocks)}
