"""The base of every pytree class here."""

import dataclasses
import inspect
from typing import Any, Self, dataclass_transform

import jax
from flax import struct

from jaxrl_offline.errors import InputError

_users_trace_version = 0


def forget_traces_of_users_code() -> None:
    """Make `jit` read users' learners, encoders and optimisers again, as they may use a global that has changed."""
    global _users_trace_version
    _users_trace_version += 1


def annotation(*, default: None = None, kw_only: bool = True) -> Any:
    """Declare a field that stays with a node through `replace`, `tree.map` and `device_put`, and that JAX ignores.

    It is no leaf, and structures that differ only in it are equal. So `jit` compiles once for all its values, and nodes
    can be stacked, which keeps the first one's. A traced node has None there: `jit` would otherwise give every later
    result the value from the call that it traced.
    """
    return dataclasses.field(default=default, kw_only=kw_only, repr=False, compare=False, metadata={"annotation": True})


@dataclasses.dataclass(frozen=True)
class _Annotations:
    values: dict[str, Any] = dataclasses.field(repr=False, compare=False)


@dataclass_transform(field_specifiers=(struct.field, annotation), frozen_default=True)
class PyTreeNode:
    """Each subclass of this is a frozen dataclass and a JAX pytree, whose fields are children unless they are `static`.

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
        annotations = [field.name for field in fields if field.metadata.get("annotation")]
        fields = tuple(field for field in fields if field.name not in annotations)
        children = [field.name for field in fields if field.metadata.get("pytree_node", True)]
        static = [field.name for field in fields if field.name not in children]
        keys = {name: jax.tree_util.GetAttrKey(name) for name in children}

        def flatten(node: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            notes = _Annotations({name: getattr(node, name) for name in annotations}) if annotations else None
            untraced = node._untraced_fields()
            fixed = tuple((name, getattr(node, name)) for name in (*static, *untraced))
            traced = [(key, getattr(node, name)) for name, key in keys.items() if name not in untraced]
            return traced, (node._trace_version(), notes, fixed)

        def unflatten(structure: tuple[Any, ...], child_values: Any) -> Any:
            _, notes, fixed = structure
            values = dict(fixed)
            values |= zip([name for name in children if name not in values], child_values, strict=True)
            if notes and not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(child_values)):
                values |= notes.values
            return cls(**values)

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def _runs_users_code(self) -> bool:
        """Return whether tracing this node runs code from outside the package, which may read anything."""
        return False

    def _trace_version(self) -> int:
        """Return a number that is part of the pytree's structure, so that `jit` traces anew when it changes."""
        return _users_trace_version if self._runs_users_code() else 0

    def _untraced_fields(self) -> tuple[str, ...]:
        """Return the fields that are static in this instance, although they are children in others of its class."""
        return ()

    def replace(self, **changes: Any) -> Self:
        """Return a copy in which the named fields have new values."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
