"""Check observations that come as images or as a dictionary of arrays, and put them into a log."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.io import columns
from jaxrl_offline.data.naming import with_columns
from jaxrl_offline.data.observations.frames import Frames, summarize
from jaxrl_offline.data.observations.parts import (
    MIN_GREY_SIDE,
    Part,
    Parts,
    by_key,
    check_width,
    images_in,
    named_columns,
    parts_text,
    take,
    to_columns,
    unkeyed,
    vectors_in,
)
from jaxrl_offline.errors import InputError


@dataclass(frozen=True)
class Nested:
    """These are a log's observations by key. The log is built from `rows`, and `restored` then gives it the rest."""

    parts: Parts
    arrays: dict[str, np.ndarray]
    next_arrays: dict[str, np.ndarray] | None

    @classmethod
    def of(cls, observations: Any, next_observations: Any) -> Self | None:
        """Check the observations, or return None if they are plain rows of numbers."""
        observations, next_observations = map(_stacked, (observations, next_observations))
        if not isinstance(observations, Mapping):
            observations = columns.as_array("observations", observations)
            if observations.ndim < 3 or (observations.ndim == 3 and observations.dtype != np.uint8):
                return None
        parts, arrays = _checked("observations", observations)
        if next_observations is None:
            return cls(parts, arrays, None)
        next_parts, next_arrays = _checked("next_observations", next_observations)
        if next_parts != parts:
            raise InputError(
                f'"next_observations" holds {parts_text(next_parts)}, but "observations" {parts_text(parts)}.'
            )
        return cls(parts, arrays, next_arrays)

    def rows(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the observations and any next ones as rows of numbers, in which a summary stands for the images."""
        return self._rows_of(self.arrays), None if self.next_arrays is None else self._rows_of(self.next_arrays)

    def restored(self, log: ReplayBuffer, kept: np.ndarray) -> ReplayBuffer:
        """Give its columns' names and its images to a log that was built from the `kept` ones of `rows`."""
        names = named_columns(vectors_in(self.parts))[0]
        if not images_in(self.parts):
            return with_columns(log, names, ())
        observations, later = take(unkeyed(self.arrays), kept), np.arange(1, 1 + log.steps)
        later[log.last_rows] -= 1
        source, places = (observations, later) if self.next_arrays is None else (unkeyed(self.next_arrays), kept)
        frames = Frames.of(observations, log.observations, log.next_observations, lambda at: take(source, places[at]))
        return with_columns(
            log.replace(observations=observations, next_observations=None, frames=frames), names, (), self.parts
        )

    def _rows_of(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        if images_in(self.parts):
            return summarize(unkeyed(arrays), self.parts)
        return to_columns(arrays, self.parts, (len(arrays[self.parts[0].key]),))


def _stacked(observations: Any) -> Any:
    """Turn a list with a dictionary for each step into one dictionary of lists, and leave anything else as it is."""
    if not (isinstance(observations, list) and observations and isinstance(observations[0], Mapping)):
        return observations
    steps = list(map(by_key, observations))
    if strays := [row for row, step in enumerate(steps) if step.keys() != steps[0].keys()]:
        raise InputError(f"The observation in row {strays[0]} (counting from 0) has other keys than the first.")
    return {key: [step[key] for step in steps] for key in steps[0]}


def _checked(name: str, observations: Any) -> tuple[Parts, dict[str, np.ndarray]]:
    """Return the parts, and their arrays: images as they are, and vectors as float32."""
    parts, arrays, lengths = [], {}, {}
    for key, values in by_key(observations).items():
        place = f"{name}/{key}" if key else name
        array = columns.as_array(place, values)
        if array.ndim == 0 or array.size == 0:
            raise InputError(f'"{place}" has shape {array.shape}. It needs one row per step, and at least one step.')
        parts.append(Part.of(key, array.shape[1:], array.dtype))
        if not parts[-1].is_image:
            if array.ndim == 3 and min(array.shape[1:]) >= MIN_GREY_SIDE:
                raise InputError(
                    f'"{place}" has the shape {array.shape} and the type {array.dtype}. If it holds grey frames, '
                    "convert them to uint8, from 0 to 255. If not, flatten each row."
                )
            array = columns.vectors(place, array.reshape(len(array), -1)).reshape(array.shape)
        arrays[key] = lengths[place] = array
    if not parts:
        raise InputError(f'"{name}" is an empty dictionary. Give an array with one row per step under each key.')
    columns.check_lengths(lengths)
    check_width(tuple(parts))
    return tuple(parts), arrays
