"""The hosts of one run exchange messages through these functions, which with one host just return its own part.

Trials never communicate, so every compiled program runs on one host's devices, and the hosts talk only through the
key-value store of JAX's coordinator. That keeps a compilation cache safe: XLA shares the GPU autotuning of a program
among the hosts that it spans, and they would wait for a host that had found the program in its own cache.

All hosts must call these functions in the same order.
"""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src.distributed import global_state  # JAX has no public way to the store. Orbax uses this one too.

from jaxrl_offline.errors import InputError

Value = TypeVar("Value")

PATIENCE_SECONDS = 7 * 24 * 3600
"""How long to wait for a slower host. A dead one ends the run much sooner, when its heartbeat stops."""
_MESSAGE_BYTES = 2**27
_CONTENT, _REFUSAL = b"+", b"!"
_rounds = itertools.count()


def is_first_host() -> bool:
    """Return whether this is the process that writes the run's record and metrics."""
    return jax.process_index() == 0


def from_every_host(value: Value) -> list[Value]:
    """Wait for all hosts, and return each one's value. It must survive a trip through JSON."""
    if jax.process_count() == 1:
        return [value]
    return [json.loads(message) for message in _exchange(json.dumps(value).encode())]


def hosts_agree_on(value: Any) -> bool:
    """Wait for all hosts, and return whether their values have the same `repr`."""
    return len(set(from_every_host(repr(value)))) == 1


def on_first_host(function: Callable[[], Value]) -> Value:
    """Call `function` on the first host alone. Every host gets its result, or raises its refusal."""
    with sharing_refusals():
        result = function() if is_first_host() else None
    return from_every_host(result)[0]  # type: ignore[return-value]


def concatenate_over_hosts(own_rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Join the hosts' rows, in the hosts' order, into an array of the given shape."""
    if jax.process_count() == 1:
        return own_rows
    rounds = 1 + math.prod(shape) * own_rows.itemsize // _MESSAGE_BYTES
    received = [_exchange(piece.tobytes()) for piece in np.array_split(own_rows.ravel(), rounds)]
    pieces = [np.frombuffer(piece, own_rows.dtype) for of_host in zip(*received, strict=True) for piece in of_host]
    return np.concatenate(pieces).reshape(shape)


@contextmanager
def sharing_refusals() -> Iterator[None]:
    """Pass a refusal on to the other hosts, which raise it too in place of waiting for this one's next message."""
    try:
        yield
    except InputError as error:
        if store := global_state.client:
            host = jax.process_index()
            store.key_value_set_bytes(_key(next(_rounds), host), _REFUSAL + f"Host {host}: {error}".encode())
        raise


def _exchange(content: bytes) -> list[bytes]:
    store, number = global_state.client, next(_rounds)
    if store is None:
        raise InputError("JAX sees several hosts. Pass --distributed, or first call jax.distributed.initialize().")
    store.key_value_set_bytes(_key(number, jax.process_index()), _CONTENT + content)
    messages = [
        store.blocking_key_value_get_bytes(_key(number, host), 1000 * PATIENCE_SECONDS)
        for host in range(jax.process_count())
    ]
    # Every host has sent this round's message, so every host has read the last round's.
    store.key_value_delete(_key(number - 1, jax.process_index()))
    for message in messages:
        if message.startswith(_REFUSAL):
            raise InputError(message.removeprefix(_REFUSAL).decode())
    return [message.removeprefix(_CONTENT) for message in messages]


def _key(number: int, host: int) -> str:
    return f"jaxrl_offline/{number}/{host}"
