"""A policy pass runs policies over a log in large blocks of rows, mapped and sharded as trials are in training."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxrl_offline.draws import is_key
from jaxrl_offline.policies import Policy
from jaxrl_offline.progress import progress_bar
from jaxrl_offline.trials.footprint import operations, size_in_bytes
from jaxrl_offline.trials.placement import Placement, equal_part

# The most bytes in the widest array of a block. A CPU wants it in its cache, and an accelerator wants few launches.
CPU_BLOCK_BYTES = 2**22
ACCELERATOR_BLOCK_BYTES = 2**29
_TRACED_ENTRIES = 1009
"""A prime, which tells the arrays that grow with a block from those that only the policy's own size sets."""


class HistoryRow(NamedTuple):
    """A history row is an observation with what led to it. A first row has no action, and any first reward."""

    observation: Any
    first: Any
    action: Any
    reward: Any
    more: tuple[Any, ...] = ()
    """Further arguments of the policy's `observe`."""


def over_rows(
    function: Callable[..., Any],
    policies: Sequence[Policy],
    keys: Sequence[PRNGKeyArray],
    rows: Any,
    *shared: Any,
    progress: bool = False,
    block_rows: int | None = None,
    picked: np.ndarray | None = None,
) -> list[Any]:
    """Call `function(policy, row, key, *shared)` for each policy and row.

    Args:
        function: It is compiled in, so it should be the same object at each call.
        policies: Neighbours of the same shapes share a compilation.
        keys: One for each policy. Row i gets `fold_in(key, i)`, however the rows fall into blocks.
        rows: A pytree of NumPy arrays with a leading row axis.
        shared: Pytrees that every call gets whole.
        progress: Whether to show a bar.
        block_rows: Fixes the size of blocks, which affects rounding. By default it suits the device and the policy.
        picked: The rows to take, in order and with any repeats, which saves a copy of them. By default all.

    Returns:
        For each policy, the function's results as NumPy arrays with a leading row axis.
    """
    numbers = np.arange(len(jax.tree.leaves(rows)[0] if picked is None else picked), dtype=np.int32)
    return _in_blocks(OfRow(function), policies, keys, rows, numbers, shared, progress, block_rows, picked)


def along_episodes(
    function: Callable[..., Any],
    policies: Sequence[Policy],
    keys: Sequence[PRNGKeyArray],
    rows: HistoryRow,
    *shared: Any,
) -> list[Any]:
    """Do as `over_rows`, where a row is the pair of the policy's memory of the episode so far and the observation.

    An episode's rows must be taken in turn. So the log is cut, between episodes, into sequences of about equal length,
    which advance side by side.
    """
    starts, count = np.flatnonzero(rows.first), len(rows.first)
    longest = np.diff(starts, append=count).max()
    cuts = starts[np.unique(starts // (2 * longest), return_index=True)[1]]
    lengths = np.diff(cuts, append=count)
    times = np.arange(lengths.max())
    numbers = np.minimum(cuts[:, None] + times, count - 1).astype(np.int32)
    results = _in_blocks(OfSequence(function), policies, keys, rows, numbers, shared)
    return jax.tree.map(itemgetter(times < lengths[:, None]), results)


@dataclass(frozen=True)
class OfRow:
    """This is the work that a pass does on one row. As a dataclass it equals its copies, so it compiles once."""

    function: Callable[..., Any]

    def __call__(self, policy: Policy, key: PRNGKeyArray, row: Any, number: Array, shared: tuple[Any, ...]) -> Any:
        return self.function(policy, row, jax.random.fold_in(key, number), *shared)

    def of_block(self, policy: Policy, key: PRNGKeyArray, rows: Any, numbers: Array, shared: tuple[Any, ...]) -> Any:
        """Do the work on every entry of a block, for one policy."""
        return jax.vmap(self, (None, None, 0, 0, None))(policy, key, rows, numbers, shared)


@dataclass(frozen=True)
class OfSequence(OfRow):
    """This is the work on a sequence of whole episodes, which carries the policy's memory from row to row."""

    def __call__(self, policy: Policy, key: PRNGKeyArray, row: Any, number: Array, shared: tuple[Any, ...]) -> Any:
        def step(memory: Any, numbered: tuple[HistoryRow, Array]) -> tuple[Any, Any]:
            now, number = numbered
            fresh = policy.observe_first_reward(policy.start(now.observation), now.reward)
            onward = policy.observe(memory, now.action, now.reward, now.observation, *now.more)
            memory = optax.tree.where(now.first, fresh, onward)
            return memory, OfRow(self.function)(policy, key, (memory, now.observation), number, shared)

        return jax.lax.scan(step, policy.start(jax.tree.map(itemgetter(0), row.observation)), (row, number))[1]


@partial(jax.jit, static_argnames=("work", "placement"))
def pass_block(
    work: OfRow, trials: tuple[Policy, Any], rows: Any, numbers: Array, shared: Any, placement: Placement
) -> Any:
    """Do the work for every trial, which is a policy and its key, on every entry of the block."""
    return placement.map_trials(work.of_block, trials, (rows, numbers, shared))


def _in_blocks(
    work: OfRow,
    policies: Sequence[Policy],
    keys: Sequence[PRNGKeyArray],
    rows: Any,
    numbers: np.ndarray,
    shared: tuple[Any, ...],
    progress: bool = False,
    fixed_size: int | None = None,
    picked: np.ndarray | None = None,
) -> list[Any]:
    """Do the work on each entry of `numbers`, which names one row or a sequence of them."""

    def shapes_of(trial: tuple[Policy, PRNGKeyArray]) -> Any:
        return jax.tree.structure(trial), [jax.typeof(leaf) for leaf in jax.tree.leaves(trial)]

    count, results = len(numbers), []
    with progress_bar(progress, desc="policy actions", total=count * len(policies), unit="row") as bar:
        for _, members in itertools.groupby(zip(policies, keys, strict=True), shapes_of):
            group = list(members)
            placement = Placement.for_trials(len(group))
            size = fixed_size or equal_part(count, _most_entries(work, group[0], rows, numbers, shared, placement))
            trials, whole = placement.split(jax.tree.map(_stacked, *group)), placement.share(shared)
            joined = None
            for first in range(0, count, size):
                block = numbers[first : first + size]
                if not fixed_size:  # The last block repeats its last entry, so that one compilation serves all.
                    block = block[np.minimum(np.arange(size), len(block) - 1)]
                of_block = jax.tree.map(itemgetter(block if picked is None else picked[block]), rows)
                found = pass_block(work, trials, of_block, block, whole, placement)
                if joined is None:
                    joined = jax.tree.map(lambda part: np.empty((len(part), count, *part.shape[2:]), part.dtype), found)
                for array, part in zip(jax.tree.leaves(joined), jax.tree.leaves(found), strict=True):
                    array[:, first : first + size] = np.asarray(part)[:, : count - first]
                bar.update(len(group) * min(size, count - first))
            results += [jax.tree.map(itemgetter(trial), joined) for trial in range(len(group))]
    return results


def _most_entries(work: OfRow, trial: Any, rows: Any, numbers: np.ndarray, shared: Any, placement: Placement) -> int:
    """Return how many entries a block may hold, from the widest array that the work makes for each."""

    def of_block(array: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((_TRACED_ENTRIES, *numbers.shape[1:], *array.shape[1:]), array.dtype)

    traced = jax.make_jaxpr(work.of_block)(*trial, jax.tree.map(of_block, rows), of_block(numbers.ravel()), shared)
    arrays = [variable.aval for operation in operations(traced.jaxpr) for variable in operation.outvars]
    sizes = map(size_in_bytes, (*arrays, *traced.in_avals, *traced.out_avals))
    widest = max(size // _TRACED_ENTRIES for size in sizes if size % _TRACED_ENTRIES == 0)
    budget = ACCELERATOR_BLOCK_BYTES // placement.trials_per_device if placement.accelerator else CPU_BLOCK_BYTES
    return max(1, budget // widest)


def _stacked(*leaves: Any) -> Any:
    # NumPy needs no compilation, but it cannot hold keys.
    return jnp.stack(leaves) if is_key(leaves[0]) else np.stack(leaves)
