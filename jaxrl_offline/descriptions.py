"""Settings that hold code, such as a flax module or a function, as the plain values that `run.json` can store.

A description tells two settings apart, and often suffices to build the object again in another process. It may come
from a stranger's run, so nothing is built from it but flax modules, and no function is found but JAX's activations.
"""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_offline import user_code
from jaxrl_offline.errors import shortened

_HARMLESS = {f"jax.nn:{name}": value for name, value in vars(jax.nn).items() if name[0] != "_" and callable(value)} | {
    f"jax.numpy:{name}": getattr(jnp, name) for name in ("abs", "cos", "exp", "sin", "bfloat16", "float16", "float32")
}
_HARMLESS_NAMES = {id(value): name for name, value in _HARMLESS.items()}
_MAX_DEPTH = 8

_described: dict[str, Any] = {}
"""By description, the objects that this process was given, so that it can open their runs whatever they are."""


def describe(value: Any) -> Any:
    """Return a setting as values that survive a trip through JSON. A plain setting is its own description."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    if not callable(value) and not isinstance(value, nn.Module):
        return value
    description = _describe_code(value)
    _described[json.dumps(description)] = value
    return description


def recalled(description: Any) -> Any:
    """Return the object that this process described so, or else the description itself."""
    if isinstance(description, dict) or user_code.is_reference(description):
        return _described.get(json.dumps(description, default=repr), description)
    return description


def named(code: Any) -> user_code.Named:
    """Return a function or a class under its `MODULE:NAME`, or by its content if no module holds it."""
    if "<" not in getattr(code, "__qualname__", "<") and not hasattr(code, "__self__"):
        return user_code.Named(user_code.name_of(code), code)
    # It keeps its first name, although calling it may change its content, as that of a closure which counts its calls.
    name = user_code.name_given_to(code) or name_by_content(getattr(code, "__name__", type(code).__name__), code)
    return user_code.Named(name, user_code.remember(name, code))


def name_by_content(label: str, content: Any) -> str:
    """Return a name, such as `<lambda 5d41402abc4b>`, that tells code from other code but cannot be imported."""
    return f"<{label.strip('<>')} {_digest(content)}>"


def rebuild_module(description: Any) -> Any:
    """Build the flax module that a description stands for, from classes that are loaded already."""
    if user_code.is_reference(description):
        description = {"module": description}
    if not (isinstance(description, dict) and isinstance(name := description.get("module"), str)):
        raise ValueError("input should be a flax module, cnn, or a module's MODULE:NAME")
    found = user_code.find(name)
    if isinstance(found, nn.Module):
        return user_code.remember(name, found)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ValueError("input should name a flax module or its class")
    try:
        return found(**{field: _rebuilt(value) for field, value in description.get("fields", {}).items()})
    except (TypeError, AttributeError) as error:
        raise ValueError(f"the module cannot be built ({error}). Name an instance of it") from None


def _describe_code(code: Any) -> Any:
    if hasattr(code, "description"):
        return code.description
    if name := _HARMLESS_NAMES.get(id(code)) or user_code.name_given_to(code):
        return name
    if isinstance(code, nn.Module):
        name, fields = user_code.name_of(type(code)), _changed_fields(code)
        return {"module": name, "fields": {key: _describe_field(fields[key]) for key in fields}} if fields else name
    if "<" not in getattr(code, "__qualname__", "<"):
        return user_code.name_of(code)
    # A lambda or a partial has no name of its own, so only its content tells it from another.
    return {"object": getattr(code, "__name__", type(code).__name__), "digest": _digest(code)}


def _describe_field(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_describe_field(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    description = _describe_code(value)
    if isinstance(description, str):  # Unmarked, it would be taken for a field that holds text.
        return {"module" if isinstance(value, nn.Module) else "object": description}
    return description


def _changed_fields(module: nn.Module) -> dict[str, Any]:
    fields = [field for field in dataclasses.fields(module) if field.init and field.name != "parent"]
    values = {field.name: (getattr(module, field.name), field.default) for field in fields}
    return {name: value for name, (value, default) in values.items() if _digest(value) != _digest(default)}


def _rebuilt(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_rebuilt, value))
    if not isinstance(value, dict):
        return value
    if "module" in value:
        return rebuild_module(value)
    if (name := str(value.get("object"))) in _HARMLESS:
        return _HARMLESS[name]
    raise user_code.NotImported(
        f"The run's encoder holds \"{shortened(name)}\", which cannot be built from the run's files. Open the run with "
        'jo.restore(path, learner=...). For the command line, train with the encoder named as "MODULE:NAME".'
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(_content(value, _MAX_DEPTH)).encode()).hexdigest()[:12]


def _content(value: Any, depth: int) -> Any:
    """Return what makes an object what it is, without the addresses that differ from one process to the next."""
    parts: Any
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
    if isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif hasattr(value, "co_code"):
        parts = value.co_code, value.co_names, value.co_consts
    elif "<" in getattr(value, "__qualname__", "") and hasattr(value, "__code__"):
        parts = value.__code__, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]
    else:
        return re.sub(r" at 0x\w+", "", repr(value))
    return [_content(part, depth - 1) for part in parts] if depth else None
