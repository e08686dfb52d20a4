"""Gymnasium observations, which may be nested, as flat rows with named columns."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from operator import getitem
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxrl_offline.data.limits import MAX_CATEGORIES, MAX_COLUMNS
from jaxrl_offline.data.names import folded, natural_key, numbered
from jaxrl_offline.errors import InputError

_Path = tuple[str | int, ...]


class FlatObservations:
    """This converts between the observations of a Gymnasium space and flat rows.

    Columns are named after their keys and sorted by name, so that a table of them reads back in the same order.
    """

    def __init__(self, space: spaces.Space) -> None:
        self._space, self._leaves = space, dict(_leaves(space, ()))
        columns = [
            (name, values)
            for path, leaf in self._leaves.items()
            for name, values in zip(
                numbered("_".join(map(str, ("obs", *path))), _width(leaf)), _values(leaf), strict=True
            )
        ]
        if len({folded(name) for name, _ in columns}) < len(columns):
            raise InputError(f"The keys of the observation space {space} give two columns one name. Rename a key.")
        self._order = np.array(sorted(range(len(columns)), key=lambda at: natural_key(columns[at][0])), int)
        self.names = [columns[at][0] for at in self._order]
        self.categories = {name: tuple(values) for name, values in columns if 2 < len(values) <= MAX_CATEGORIES}

    def refuse_images(self) -> None:
        """Raise if the space holds images, or more features than a log may have."""
        for leaf in self._leaves.values():
            shape = leaf.shape or ()
            pixels = leaf.dtype == np.uint8 and len(shape) == 2 and min(shape) >= 32
            if len(shape) > 2 or pixels or len(self.names) > MAX_COLUMNS:
                raise InputError(
                    f"The observations hold arrays of shape {shape}. Images are not supported, nor are more than "
                    f"{MAX_COLUMNS:,} features: turn them into a short vector first."
                )

    def mismatch(self, observations: Any, rows: int) -> str | None:
        """Say how stored observations differ from `rows` rows of the space, or return None if they fit."""
        for path, leaf in self._leaves.items():
            name = "_".join(map(str, ("obs", *path)))
            try:
                array = np.atleast_1d(reduce(getitem, path, observations))
            except LookupError:
                return f'"{name}" is missing'
            if array.dtype.kind not in "biuf" or (len(array), array.size) != (rows, rows * _width(leaf)):
                return f'"{name}" has shape {array.shape} and type {array.dtype}'
        return None

    def flatten(self, observations: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """Return observations as float32 rows. `batch` is the shape of their leading axes."""
        library = jnp if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(observations)) else np
        with np.errstate(over="ignore"):  # Building a log refuses the infinities, and names their place.
            parts = [
                library.asarray(reduce(getitem, path, observations), np.float32).reshape(*batch, _width(leaf))
                for path, leaf in self._leaves.items()
            ]
        return library.concatenate(parts, axis=-1)[..., self._order]

    def unflatten(self, rows: np.ndarray) -> Any:
        """Return rows in the space's own structure, with arrays over time at its leaves."""
        bounds = np.cumsum([_width(leaf) for leaf in self._leaves.values()])[:-1]
        parts = iter(np.split(rows[:, np.argsort(self._order)], bounds, axis=1))
        return _rebuilt(self._space, lambda leaf: next(parts).reshape(len(rows), *leaf.shape).astype(leaf.dtype))


def action_kind(space: spaces.Space) -> str:
    """Return "discrete" or "continuous" for a Gymnasium action space, and refuse any other kind."""
    if isinstance(space, spaces.Discrete):
        return "discrete"
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return "continuous"
    raise InputError(f"The action space {space} is not supported. It must be a Discrete, or a Box of floats.")


def _leaves(space: spaces.Space, path: _Path) -> Iterator[tuple[_Path, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _leaves(part, (*path, key))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield path, space
    else:
        raise InputError(f"Observations of the kind {type(space).__name__} are not supported: they must be numbers.")


def _rebuilt(space: spaces.Space, fill: Callable[[Any], np.ndarray]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _rebuilt(part, fill) for key, part in space.spaces.items()}
    return tuple(_rebuilt(part, fill) for part in space.spaces) if isinstance(space, spaces.Tuple) else fill(space)


def _width(leaf: spaces.Space) -> int:
    return math.prod(leaf.shape or ())


def _values(leaf: spaces.Space) -> list[range]:
    """Return the values that each of a leaf's columns can take, which is an empty range for a numeric one."""
    if isinstance(leaf, spaces.MultiDiscrete):
        return [
            range(start, start + size)
            for start, size in zip(leaf.start.ravel().tolist(), leaf.nvec.ravel().tolist(), strict=True)
        ]
    if isinstance(leaf, spaces.Discrete):
        return [range(int(leaf.start), int(leaf.start) + int(leaf.n))]
    return [range(0)] * _width(leaf)
