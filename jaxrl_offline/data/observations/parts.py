"""The parts of an observation, which are its named arrays: vectors, whose numbers become columns, and images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_offline.data.limits import MAX_COLUMNS
from jaxrl_offline.data.names import folded, natural_key, numbered, quoted
from jaxrl_offline.errors import InputError

Observations: TypeAlias = Any
"""An array, or a dictionary of arrays by key. Any leading axes are a batch."""

MIN_GREY_SIDE = 32
"""A Gymnasium space of bytes with two axes is a picture from this size on. Smaller ones are boards and grids."""


@dataclass(frozen=True)
class Part:
    """A part is one array of an observation."""

    key: str
    """Its key in the dictionary, with nested keys joined by underscores. It is empty if there is no dictionary."""
    shape: tuple[int, ...]
    is_image: bool = False

    @classmethod
    def of(cls, key: str, shape: Sequence[int], dtype: Any, min_grey_side: int = 2) -> Self:
        """Tell an image from a vector, and refuse an array that is neither or whose axes are ambiguous."""
        shape, are_bytes = tuple(map(int, shape)), dtype == np.uint8
        if len(shape) < 2 or (len(shape) == 2 and not (are_bytes and min(shape) >= min_grey_side)):
            return cls(key, shape)
        found = f"{_subject(key)} has the shape {shape} and the type {dtype}."
        if len(shape) > 3:
            raise InputError(
                f"{found} Images have the shape (H, W), (H, W, C) or (C, H, W). Join a stack of frames along the "
                "channels, and put a batch of episodes end to end."
            )
        if not are_bytes:
            raise InputError(
                f"{found} Images must be uint8, from 0 to 255, as (255 * x).astype(np.uint8) makes of values from 0 "
                "to 1. If it is no image, flatten it."
            )
        if len(shape) == 3 and not (shape[2] < min(shape[:2]) or shape[0] < min(shape[1:])):
            raise InputError(
                f"{found} That does not show which axis holds the channels: it must be the first or the last, and "
                "shorter than both others. Reorder the axes, or pad the image."
            )
        return cls(key, shape, is_image=True)

    @property
    def size(self) -> int:
        """Return how many numbers the part holds."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> type[np.generic]:
        """Return the type in which a log holds the part."""
        return np.uint8 if self.is_image else np.float32

    @property
    def name(self) -> str:
        """Return the name after which the part's columns are numbered."""
        return f"obs_{self.key}" if self.key else "obs"

    @property
    def channels_first(self) -> bool:
        """Return whether an image's axes are (C, H, W)."""
        return len(self.shape) == 3 and self.shape[0] < min(self.shape[1:])

    @property
    def image_shape(self) -> tuple[int, ...]:
        """Return an image's height, width and channels."""
        return (*self.shape[1:], self.shape[0]) if self.channels_first else (*self.shape, 1)[:3]

    def __str__(self) -> str:
        kind = "a uint8 image" if self.is_image else "numbers"
        return f"{f'{quoted(self.key)}: ' if self.key else ''}{kind} of shape {self.shape}"


Parts: TypeAlias = tuple[Part, ...]


def images_in(parts: Parts) -> Parts:
    """Return the parts that are images."""
    return tuple(part for part in parts if part.is_image)


def vectors_in(parts: Parts) -> Parts:
    """Return the parts that are no images."""
    return tuple(part for part in parts if not part.is_image)


def parts_text(parts: Parts) -> str:
    """Return the parts as a message lists them."""
    return ", ".join(map(str, parts)) or "no images"


def are_alike(ours: Parts, theirs: Parts) -> bool:
    """Return whether two kinds of observation have the same keys and shapes, apart from axes of length 1 in vectors."""
    return [part.key for part in ours] == [part.key for part in theirs] and all(
        one.shape == other.shape if one.is_image or other.is_image else one.size == other.size
        for one, other in zip(ours, theirs, strict=True)
    )


def by_key(observations: Any) -> dict[str, Any]:
    """Return the arrays of observations, which may be nested in dictionaries and tuples, by key and in that order."""
    if not isinstance(observations, Mapping | tuple):
        return {"": observations}
    children = observations.items() if isinstance(observations, Mapping) else enumerate(observations)
    arrays = [
        (f"{key}_{inner}" if inner else str(key), array)
        for key, child in children
        for inner, array in by_key(child).items()
    ]
    if len(dict(arrays)) < len(arrays):
        raise InputError("The keys of the observations give two arrays one name. Rename a key.")
    return dict(sorted(arrays, key=itemgetter(0)))


def unkeyed(arrays: dict[str, Any]) -> Observations:
    """Return the arrays of `by_key` as observations, which have no dictionary if they came without one."""
    return arrays.get("", arrays) if len(arrays) == 1 else arrays


def take(observations: Observations, rows: Any) -> Observations:
    """Index every array of the observations alike."""
    return jax.tree.map(itemgetter(rows), observations)


def concatenate(batches: Sequence[Observations], axis: int = 0) -> Observations:
    """Join batches of observations."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis), *batches)


def as_one_batch(observations: Observations, parts: Parts) -> Observations:
    """Return one observation, or a batch of any shape, as NumPy arrays with a single leading axis."""
    arrays = by_key(observations)
    return unkeyed({part.key: np.asarray(arrays[part.key]).reshape(-1, *part.shape) for part in parts})


@cache
def named_columns(parts: Parts) -> tuple[list[str], np.ndarray]:
    """Return the names of the parts' numbers, and the position of each when the parts lie side by side.

    Columns are sorted by name, so that a table of them reads back in the same order.
    """
    names = [name for part in parts for name in numbered(part.name, part.size)]
    if len(set(map(folded, names))) < len(names):
        raise InputError("The keys of the observations give two columns one name. Rename a key.")
    order = np.array(sorted(range(len(names)), key=lambda at: natural_key(names[at])), int)
    return [names[at] for at in order], order


def check_width(parts: Parts) -> None:
    """Refuse vectors with more numbers than a log may have columns."""
    if (width := sum(part.size for part in vectors_in(parts))) > MAX_COLUMNS:
        raise InputError(
            f"An observation holds {width:,} numbers; the limit is {MAX_COLUMNS:,}. Give images as uint8 arrays of "
            "shape (H, W, C), and shorten anything else."
        )


def library_of(arrays: Any) -> Any:
    """Return JAX's NumPy for arrays that are being traced, and otherwise NumPy itself, which compiles nothing."""
    return jnp if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays)) else np


def to_columns(arrays: Mapping[str, Any], parts: Parts, batch: tuple[int, ...]) -> Any:
    """Return the parts' numbers as float32 rows, in the order of `named_columns`. `batch` is their leading shape."""
    library = library_of(arrays)
    with np.errstate(over="ignore"):  # Building a log refuses the infinities, and names their place.
        flat = [library.asarray(arrays[part.key], np.float32).reshape(*batch, part.size) for part in parts]
    if not flat:
        return np.zeros((*batch, 0), np.float32)
    return library.concatenate(flat, axis=-1)[..., named_columns(parts)[1]]


def from_columns(rows: Any, parts: Parts) -> dict[str, Any]:
    """Return the arrays that `to_columns` made into these rows."""
    side_by_side, ends = rows[..., np.argsort(named_columns(parts)[1])], np.cumsum([part.size for part in parts])
    return {
        part.key: side_by_side[..., end - part.size : end].reshape(rows.shape[:-1] + part.shape)
        for part, end in zip(parts, ends, strict=True)
    }


def with_images(given: Any, parts: Parts) -> tuple[dict[str, Any], tuple[int, ...]]:
    """Return the checked arrays of observations that hold images, and the shape of their batch."""
    arrays = {key: _as_array(values) for key, values in by_key(given).items()}
    if _are_flat_rows(arrays, parts):
        arrays = from_columns(arrays[""], parts)
        arrays |= {part.key: arrays[part.key].astype(np.uint8) for part in images_in(parts)}
    if any(part.key not in arrays for part in parts):
        found = "is an array" if "" in arrays else f"has the keys {', '.join(map(quoted, list(arrays)[:12]))}"
        raise InputError(f"The observation {found}, but the policy takes {parts_text(parts)}.")
    first = images_in(parts)[0]
    batch = arrays[first.key].shape[: -len(first.shape)]
    for part in parts:
        array = arrays[part.key]
        if part.is_image:
            fits = array.shape == (*batch, *part.shape)
        else:
            fits = array.size == math.prod(batch) * part.size and array.shape[: len(batch)] == batch
        if not fits or array.dtype.kind not in "biuf":
            raise InputError(
                f"{_subject(part.key)} has the shape {array.shape} and the type {array.dtype}, but the policy takes "
                f"{parts_text(parts)}, or a batch of those."
            )
    check_pixels(arrays, parts)
    return {part.key: arrays[part.key] for part in parts}, batch


def check_pixels(arrays: Mapping[str, Any], parts: Parts) -> None:
    """Refuse images that a cast to uint8 would change. Of floats, nothing says whether they reach 1 or 255."""
    for part in images_in(parts):
        if (pixels := _as_array(arrays[part.key])).dtype == np.uint8:
            continue
        is_known = library_of(pixels) is np and pixels.dtype.kind in "iuf" and pixels.size
        if pixels.dtype.kind not in "iu" or (is_known and not 0 <= pixels.min() <= pixels.max() <= 255):
            extremes = f", from {pixels.min():.4g} to {pixels.max():.4g}" if is_known else ""
            raise InputError(
                f"{_subject(part.key)} has the type {pixels.dtype}{extremes}, but an image must hold integers from 0 "
                "to 255. Give the frames as uint8, and leave their scaling to the networks."
            )


def rows_by_name(given: Any, names: Sequence[str]) -> Any:
    """Return an environment's dictionary or tuple as rows with these columns, or None if it is something else."""
    known = set(names)
    are_numbered = list(names) == numbered("obs", len(names))
    if not isinstance(given, Mapping | tuple) or (are_numbered and not isinstance(given, Mapping)):
        return None
    arrays = by_key(given)
    if are_numbered:
        return _row_by_position(arrays, len(names))
    parts = []
    for key in arrays:
        name, size = Part(key, ()).name, 0
        while f"{name}_{size}" in known:
            size += 1
        if size or name in known:
            parts.append(Part(key, (size or 1,)))
    if sorted(own := named_columns(tuple(parts))[0]) != sorted(names):
        return None
    arrays = {part.key: _as_array(arrays[part.key]) for part in parts}
    if any(array.dtype.kind not in "biuf" for array in arrays.values()):
        return None
    if not (batches := set.intersection(*(_batch_shapes(arrays[part.key], part.size) for part in parts))):
        found = ", ".join(f"{quoted(part.key)} {arrays[part.key].shape} for {part.size}" for part in parts)
        raise InputError(f"The observation's shapes do not fit the numbers that the policy was trained on: {found}.")
    rows, positions = to_columns(arrays, tuple(parts), min(batches, key=len)), {name: at for at, name in enumerate(own)}
    return rows[..., np.array([positions[name] for name in names])]


def _row_by_position(arrays: dict[str, Any], width: int) -> Any:
    """Flatten one dictionary of arrays as rollouts do, for a policy whose log did not keep the keys."""
    if any(folded(key).partition("_")[0] == "obs" for key in arrays):  # These are a table's columns.
        return None
    if not any(isinstance(values, np.ndarray | jax.Array) and values.ndim for values in arrays.values()):
        return None
    arrays = {key: _as_array(values) for key, values in arrays.items()}
    parts = tuple(Part(key, array.shape) for key, array in arrays.items())
    are_numbers = all(array.dtype.kind in "biuf" for array in arrays.values())
    return to_columns(arrays, parts, ()) if are_numbers and sum(part.size for part in parts) == width else None


def _batch_shapes(array: Any, size: int) -> set[tuple[int, ...]]:
    """Return each leading shape that leaves `size` numbers for one observation."""
    return {array.shape[:axes] for axes in range(array.ndim + 1) if math.prod(array.shape[axes:]) == size}


def _are_flat_rows(arrays: dict[str, Any], parts: Parts) -> bool:
    """Return whether these are rows of an environment whose grey frames are so small that they count as vectors."""
    are_small = all(len(part.shape) == 2 and min(part.shape) < MIN_GREY_SIDE for part in images_in(parts))
    return are_small and "" in arrays and arrays[""].shape[-1:] == (sum(part.size for part in parts),)


def _as_array(values: Any) -> Any:
    try:
        return values if isinstance(values, jax.Array) else np.asarray(values)
    except ValueError:
        raise InputError("The observations have rows of different lengths. Give each the same shape.") from None


def _subject(key: str) -> str:
    return f"The observation's {quoted(key)}" if key else "An observation"
