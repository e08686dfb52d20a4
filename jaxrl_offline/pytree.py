"""The base of every pytree class here."""

import dataclasses
import inspect
from typing import Any, Self, dataclass_transform

import jax
from flax import struct

from jaxrl_offline.errors import InputError


@dataclass_transform(field_specifiers=(struct.field,), frozen_default=True)
class PyTreeNode:
    """A subclass is a frozen dataclass. Its fields are children, unless made with `struct.field(pytree_node=False)`.

    It stands in for flax's class of this name, which uses `jax.tree_util.register_dataclass`. JAX finds two such
    structures equal even if their classes differ, so when hashes collide `jit` runs the code of the wrong class.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__()
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, **options)(cls))  # type: ignore[arg-type]
        annotated = inspect.get_annotations(cls)
        if ignored := [field.name for field in fields if field.name in vars(cls) and field.name not in annotated]:
            raise InputError(
                f'{cls.__name__} sets the inherited field "{ignored[0]}" without a type, so the value would be '
                "ignored. Declare it as the parent class does."
            )
        children = [field.name for field in fields if field.metadata.get("pytree_node", True)]
        static = [field.name for field in fields if field.name not in children]
        keys = [jax.tree_util.GetAttrKey(name) for name in children]

        def flatten(node: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            fixed = (cls._trace_version(), *(getattr(node, name) for name in static))
            return [(key, getattr(node, key.name)) for key in keys], fixed

        def unflatten(fixed: tuple[Any, ...], child_values: Any) -> Any:
            _, *static_values = fixed
            return cls(**dict(zip(static + children, (*static_values, *child_values), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    @classmethod
    def _trace_version(cls) -> int:
        """Return a number that is part of the pytree's structure, so that `jit` traces anew when it changes."""
        return 0

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
