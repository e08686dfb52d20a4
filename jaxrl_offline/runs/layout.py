"""The layout of a pytree as JSON: its containers, static fields, and the shape and type of each array.

A checkpoint holds arrays by name, and only a learner's `init` knows the pytree that they belong in. A run therefore
records the layout of the data that `init` read, and `restore` traces `init` on that, without the log.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_offline.errors import InputError, shortened
from jaxrl_offline.user_code import find, name_of


def shapes_of(tree: Any) -> Any:
    """Return a pytree with each array replaced by the shape and type that it has under `jit`."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), jax.tree.map(jax.typeof, tree))


def describe(shapes: Any, known: Mapping[str, Any]) -> Any:
    """Return the layout of a result of `shapes_of`.

    Args:
        shapes: A pytree of dictionaries, lists, tuples, named tuples and dataclasses.
        known: Parts that the reader will have anyway. Only their names are recorded.
    """
    if isinstance(shapes, np.generic):
        shapes = shapes.item()
    if shapes is None or isinstance(shapes, int | str) or (isinstance(shapes, float) and math.isfinite(shapes)):
        return shapes
    if isinstance(shapes, jax.ShapeDtypeStruct):
        return {"array": " ".join([shapes.dtype.name, *map(str, shapes.shape)])}
    for name, part in known.items():
        if type(part) is type(shapes) and part == shapes:
            return {"known": name}
    if type(shapes) in (list, tuple):
        return {type(shapes).__name__: [describe(each, known) for each in shapes]}
    if type(shapes) is dict:
        return {"dict": [[describe(key, known), describe(value, known)] for key, value in shapes.items()]}
    if _is_node_with_fields(type(shapes)):
        values = {name: describe(value, known) for name, value in _fields_of(shapes).items()}
        return {"class": name_of(type(shapes)), "fields": values}
    raise InputError(
        f"What the learner's prepared returns holds {shortened(repr(shapes))}, which a run cannot record. Use arrays, "
        "finite numbers and text, in dictionaries, lists, tuples, named tuples or subclasses of PyTreeNode."
    )


def laid_out(layout: Any, known: Mapping[str, Any]) -> Any:
    """Return the pytree of shapes that `describe` recorded.

    A layout may come from a stranger's run, so nothing is imported, and only registered pytree classes are built.
    """
    match layout:
        case {"array": str(text)}:
            dtype, *shape = text.split()
            return jax.ShapeDtypeStruct(tuple(map(int, shape)), np.dtype(dtype))
        case {"known": str(name)}:
            return known[name]
        case {"list": list(items)}:
            return [laid_out(each, known) for each in items]
        case {"tuple": list(items)}:
            return tuple(laid_out(each, known) for each in items)
        case {"dict": list(pairs)}:
            return {laid_out(key, known): laid_out(value, known) for key, value in pairs}
        case {"class": str(name), "fields": dict(values)} if _is_node_with_fields(cls := find(name)):
            return cls(**{field: laid_out(value, known) for field, value in values.items()})
        case None | int() | float() | str():
            return layout
    raise ValueError(f"{shortened(repr(layout))} is not a layout")


def _is_node_with_fields(cls: Any) -> bool:
    is_node = isinstance(cls, type) and jax.tree_util.is_tree_node(cls)
    return is_node and (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"))


def _fields_of(node: Any) -> dict[str, Any]:
    """Return a named tuple's fields, or those of a dataclass that differ from their defaults."""
    if isinstance(node, tuple):
        return dict(node._asdict())  # type: ignore[attr-defined]
    values = {field: getattr(node, field.name) for field in dataclasses.fields(node) if field.init and field.compare}
    return {
        field.name: value
        for field, value in values.items()
        if not (type(value) is type(field.default) and value == field.default)
    }
