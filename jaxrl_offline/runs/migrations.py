"""What it takes to read the records and checkpoints that earlier versions wrote."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

import jax
import numpy as np

from jaxrl_offline.causal.packing import PackedSequences, SymbolSequences
from jaxrl_offline.causal.vocabulary import Vocabulary
from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.errors import InputError
from jaxrl_offline.learners import TD3BC, Learner, learner_class
from jaxrl_offline.learners.fqe import FQE
from jaxrl_offline.settings import settings_of
from jaxrl_offline.tabular.counts import CountedLog, Counts

OLDER_SIZES = ("alphabet_sizes", "states")
"""The keys in which records without layouts give the sizes of the causal and the tabular learners' data."""


def with_newer_settings(learner: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored learner's config with the settings that its class has gained since.

    Each has the value that makes the learner do what it did before.
    """
    name = learner.get("name", "")
    try:
        cls = FQE if name == FQE.name else learner_class(name)
    except InputError:  # It is a user's, and not imported here.
        return dict(learner)
    return default_settings(cls) | dict(learner)


def default_settings(cls: type[Learner]) -> dict[str, Any]:
    """Return the settings that a run of this class has where its record does not name them."""
    required: dict[str, Any] = {
        each.name: None for each in fields(cls) if each.default is MISSING and each.default_factory is MISSING
    }
    # A default is what the learner did before it had the setting, but for these two, which TD3+BC turns on.
    before = {"layer_norm": False, "averaged_policy": False} if issubclass(cls, TD3BC) else {}
    return settings_of(cls(**required)) | before


def with_current_names(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's arrays under today's names. Before run format 4, a `Trainable` held only Adam's state."""
    renamed = {}
    for name, array in arrays.items():
        owner, adam, part = name.partition(".adam.")
        if not adam or not any(f"{other}.".startswith(f"{owner}.model.") for other in arrays):
            renamed[name] = array
            continue
        renamed[f"{owner}.optimizer_state.0.{part}"] = array
        if part == "count":
            renamed[f"{owner}.updates_done"] = array
    return renamed


def with_older_sizes(data: Any) -> Any:
    """Return the JSON of a data record with any keys of `OLDER_SIZES` gathered under the key `older_sizes`."""
    if isinstance(data, dict) and (sizes := {key: data[key] for key in OLDER_SIZES if data.get(key)}):
        return data | {"older_sizes": sizes}
    return data


def shapes_without_a_layout(scaling: Scaling, sizes: Mapping[str, Any]) -> Any:
    """Return shapes for the prepared data of a run that recorded no layout.

    No state of that time depended on the number of rows or episodes, so those lengths are given as 1.
    """

    def floats(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, np.float32)

    def integers(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, np.int32)

    def flags(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, np.bool_)

    width, space = scaling.width, scaling.action_space
    if "alphabet_sizes" in sizes:
        observations, rewards, endings = sizes["alphabet_sizes"]
        vocabulary = Vocabulary(floats(observations, width), floats(rewards), flags(endings))
        packed = PackedSequences(integers(1, 4), integers(1, 1, 1), integers(1, 1, 1), floats(1, 1, 1))
        return SymbolSequences(scaling, vocabulary, flags(), flags(observations, space.size), packed, packed)
    if states := sizes.get("states"):
        counts = Counts(integers(1), integers(1), floats(1), floats(1), integers(1), integers(1), floats(1), states)
        return CountedLog(scaling, floats(states, width), counts, floats(2, 2), integers())
    return ReplayBuffer(
        observations=floats(1, width),
        actions=jax.ShapeDtypeStruct((1,), space.labels.dtype)
        if isinstance(space, Discrete)
        else floats(1, space.size),
        rewards=floats(1),
        next_observations=floats(1, width),
        terminated=flags(1),
        has_target=flags(1),
        episode_bounds=integers(2),
        scaling=scaling,
    )
