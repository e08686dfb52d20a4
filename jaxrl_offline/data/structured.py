"""The observations of a Gymnasium space, which may be nested, in the form that a log holds them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from jaxrl_offline.data.limits import MAX_CATEGORIES
from jaxrl_offline.data.names import numbered
from jaxrl_offline.data.observations.parts import (
    MIN_GREY_SIDE,
    Observations,
    Part,
    by_key,
    check_pixels,
    from_columns,
    images_in,
    library_of,
    named_columns,
    to_columns,
    unkeyed,
    vectors_in,
)
from jaxrl_offline.errors import InputError


class FlatObservations:
    """This converts between the observations of a Gymnasium space and a log's.

    Those are flat rows, whose columns are named after their keys. If the space has images, they are its arrays
    instead, with one dictionary in place of any nesting.
    """

    def __init__(self, space: spaces.Space) -> None:
        self._nested = _nested_leaves(space)
        self._leaves = by_key(self._nested)
        self.parts = tuple(Part.of(key, leaf.shape, leaf.dtype, MIN_GREY_SIDE) for key, leaf in self._leaves.items())
        self.has_images = bool(images_in(self.parts))
        self.names = list(named_columns(vectors_in(self.parts))[0])
        self.categories = {
            name: tuple(values)
            for part in vectors_in(self.parts)
            for name, values in zip(numbered(part.name, part.size), _values(self._leaves[part.key]), strict=True)
            if 2 < len(values) <= MAX_CATEGORIES
        }

    @property
    def space(self) -> spaces.Space:
        """Return the space of what `flatten` gives."""
        if not self.has_images:
            return spaces.Box(-np.inf, np.inf, (len(self.names),))
        boxes = {
            part.key: spaces.Box(0, 255, part.shape, np.uint8)
            if part.is_image
            else spaces.Box(-np.inf, np.inf, part.shape)
            for part in self.parts
        }
        return boxes[""] if "" in boxes else spaces.Dict(dict(boxes))

    @property
    def bytes_per_step(self) -> int:
        """Return what a step's observation and next observation take in a log."""
        return 8 * len(self.names) + sum(part.size for part in images_in(self.parts))

    def mismatch(self, observations: Any, rows: int) -> str | None:
        """Say how stored observations differ from `rows` rows of the space, or return None if they fit."""
        for part in self.parts:
            if (array := self._arrays(observations).get(part.key)) is None:
                return f'"{part.name}" is missing'
            array = np.atleast_1d(array)
            if array.dtype.kind not in "biuf" or (len(array), array.size) != (rows, rows * part.size):
                return f'"{part.name}" has shape {array.shape} and type {array.dtype}'
        return None

    def flatten(self, observations: Any, batch: tuple[int, ...] = ()) -> Observations:
        """Return observations as a log holds them. `batch` is the shape of their leading axes."""
        arrays = self._arrays(observations)
        if not self.has_images:
            return to_columns(arrays, self.parts, batch)
        check_pixels(arrays, self.parts)
        cast = library_of(arrays).asarray
        return unkeyed(
            {part.key: cast(arrays[part.key], part.dtype).reshape(batch + part.shape) for part in self.parts}
        )

    def unflatten(self, observations: Observations) -> Any:
        """Return a log's observations in the space's own structure, with arrays over time at its leaves."""
        arrays = by_key(observations) if self.has_images else from_columns(observations, self.parts)

        def rebuilt(node: Any, path: tuple[str, ...]) -> Any:
            if isinstance(node, dict):
                return {key: rebuilt(child, (*path, str(key))) for key, child in node.items()}
            if isinstance(node, tuple):
                return tuple(rebuilt(child, (*path, str(at))) for at, child in enumerate(node))
            return arrays["_".join(path)].reshape(-1, *node.shape).astype(node.dtype)

        return rebuilt(self._nested, ())

    def _arrays(self, observations: Any) -> dict[str, Any]:
        return by_key(_shaped_like(self._nested, observations))


def action_kind(space: spaces.Space) -> str:
    """Return "discrete" or "continuous" for a Gymnasium action space, and refuse any other kind."""
    if isinstance(space, spaces.Discrete):
        return "discrete"
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return "continuous"
    raise InputError(f"The action space {space} is not supported. It must be a Discrete, or a Box of floats.")


def _nested_leaves(space: spaces.Space) -> Any:
    """Return a space's leaves in plain dictionaries and tuples."""
    if isinstance(space, spaces.Dict):
        return {key: _nested_leaves(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_nested_leaves, space.spaces))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return space
    raise InputError(f"Observations of the kind {type(space).__name__} are not supported: they must be numbers.")


def _shaped_like(nested: Any, observations: Any) -> Any:
    """Return observations with the space's own nesting. An environment may give a list for a tuple, or the reverse."""
    if isinstance(nested, dict):
        present = [key for key in nested if isinstance(observations, Mapping) and key in observations]
        return {key: _shaped_like(nested[key], observations[key]) for key in present}
    if isinstance(nested, tuple):
        return tuple(map(_shaped_like, nested, observations))
    return list(observations) if isinstance(observations, tuple) else observations


def _values(leaf: spaces.Space) -> list[range]:
    """Return the values that each of a leaf's columns can take, which is an empty range for a numeric one."""
    if isinstance(leaf, spaces.MultiDiscrete):
        return [
            range(start, start + size)
            for start, size in zip(leaf.start.ravel().tolist(), leaf.nvec.ravel().tolist(), strict=True)
        ]
    if isinstance(leaf, spaces.Discrete):
        return [range(int(leaf.start), int(leaf.start) + int(leaf.n))]
    return [range(0)] * math.prod(leaf.shape or ())
