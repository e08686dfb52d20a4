"""`export` writes a policy as a file that JAX alone can run, with a schema of what it takes and gives."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from pydantic import SkipValidation

from jaxrl_offline.causal.policy import BeliefPolicy
from jaxrl_offline.data.io.saving import appearing_whole, output_path
from jaxrl_offline.data.naming import action_names, column_names
from jaxrl_offline.data.observations.parts import Part, unkeyed
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.schema import Labels, codes_of
from jaxrl_offline.data.spaces import Discrete
from jaxrl_offline.draws import GENERATOR, seed_key
from jaxrl_offline.errors import InputError
from jaxrl_offline.policies import Policy
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.metrics import strict_json
from jaxrl_offline.runs.run import Run, one_policy, scaling_of
from jaxrl_offline.runs.verdicts import RESULTS, deployable_verdict
from jaxrl_offline.settings import UNCHECKED, validating

PLATFORMS = ("cpu", "cuda", "tpu")
SCHEMA_VERSION = 1
OTHER_FORMATS = {
    "ONNX": ".onnx .ort",
    "PyTorch": ".pt .pt2 .pte .pth .ptl .torchscript",
    "TensorFlow or Keras": ".h5 .hdf5 .keras .pb .savedmodel .tf .tflite",
    "Core ML": ".mlmodel .mlpackage",
    "TensorRT": ".engine .trt",
    "PMML": ".pmml",
    "a pickle": ".d3 .joblib .pickle .pkl",
    "bare weights": ".ckpt .gguf .msgpack .npy .npz .safetensors",
    "text or a table": ".csv .json .jsonl .parquet .tsv .txt .xml .yaml .yml",
    "an archive": ".bz2 .gz .tar .xz .zip .zst",
}


@validating
def export(
    subject: Annotated[Run | Policy, UNCHECKED],
    out: SkipValidation[str | os.PathLike[str]],
    *,
    trial: SkipValidation[int | None] = None,
    force: bool = False,
) -> dict[str, Any]:
    """Write a policy as a serialised `jax.export` artifact, which runs without this package.

    Args:
        subject: A run or a trained policy.
        out: The artifact's path. Its schema goes to `out` + ".json". Neither file may exist already.
        trial: Which of a run's trials to export, if it has several.
        force: Accept a policy whose verdict from `improve` is `not_better`.

    Returns:
        The schema: the artifact's arguments and result, the columns, the actions, and any verdict.
    """
    policy, path = one_policy(subject, trial), output_path(out)
    schema_path = Path(f"{path}.json")
    _check_out(path, schema_path)
    verdict = deployable_verdict(policy, force)
    if (scaling := scaling_of(policy) or scaling_of(subject)) is None:
        raise InputError("export needs a trained policy, which knows its columns.")

    function, arguments = (_from_histories if isinstance(policy, BeliefPolicy) else _from_observations)(policy, scaling)
    exported = jax.export.export(jax.jit(function), platforms=PLATFORMS)(*arguments.values())
    schema = {
        "schema_version": SCHEMA_VERSION,
        "jax": jax.__version__,
        "platforms": list(PLATFORMS),
        "arguments": [{"name": name} | _layout(shape) for name, shape in arguments.items()],
        "result": _layout(exported.out_avals[0]),
        "columns": _columns(scaling),
        "actions": _actions(scaling),
        "verdict": verdict and verdict.verdict,
        "verdict_reason": verdict and verdict.reason,
    }
    with appearing_whole(path) as artifact, appearing_whole(schema_path) as description:
        artifact.write_bytes(exported.serialize())
        description.write_text(strict_json(schema, indent=2) + "\n", encoding="utf-8")
    return schema


def _check_out(path: Path, schema_path: Path) -> None:
    for kind, endings in OTHER_FORMATS.items():
        if path.suffix.lower() in endings.split():
            raise InputError(
                f"{path}: a name that ends in {path.suffix} stands for {kind}, but export writes only JAX's own "
                f"format. Pass --out {path.with_suffix('.jax')}, and load it with jax.export.deserialize."
            )
    if taken := [each for each in (path, schema_path) if os.path.lexists(each)]:
        raise InputError(f"{taken[0]} exists already. Choose another --out, or remove it first.")
    place = Path(os.path.realpath(path))
    for run in filter(RunFolder.holds_a_run, map(RunFolder, place.parents)):
        if place.is_relative_to(run.checkpoints.path) or place == (run.path / RESULTS).with_suffix(""):
            raise InputError(f"{path} would be taken for a part of the run in {run.path}. Choose another --out.")


def _from_observations(policy: Policy, scaling: Scaling) -> tuple[Callable[..., Array], dict[str, Any]]:
    def act(observations: Array, key: Array) -> Array:
        actions = policy.act(observations, jax.random.wrap_key_data(key, impl=GENERATOR))
        return _if_any_is_allowed(actions, observations, scaling)

    batch = jax.export.symbolic_shape("batch")
    arrays = {
        part.key: jax.ShapeDtypeStruct((*batch, *part.shape), part.dtype)
        for part in scaling.parts or [Part("", (scaling.width,))]
    }
    return act, {"observations": unkeyed(arrays), "key": jax.ShapeDtypeStruct((2,), jnp.uint32)}


def _from_histories(policy: Policy, scaling: Scaling) -> tuple[Callable[..., Array], dict[str, Any]]:
    """Return a belief policy's function and its arguments: observations, and what led to each of them."""

    def decide(observations: Array, actions: Array, rewards: Array) -> Array:
        def observe(time: Array, memory: Any) -> Any:
            return policy.observe(memory, actions[time], rewards[time], observations[time])

        memory = policy.observe_first_reward(policy.start(observations[0]), rewards[0])
        memory = jax.lax.fori_loop(1, jnp.int32(observations.shape[0]), observe, memory)
        return _if_any_is_allowed(policy.decide(memory, seed_key(0)), observations[-1], scaling)

    assert isinstance(scaling.action_space, Discrete)
    steps = jax.export.symbolic_shape("batch, time")
    return jax.vmap(decide), {
        "observations": jax.ShapeDtypeStruct((*steps, scaling.width), jnp.float32),
        "previous_actions": jax.ShapeDtypeStruct(steps, scaling.action_space.labels.dtype),
        "previous_rewards": jax.ShapeDtypeStruct(steps, jnp.float32),
    }


def _if_any_is_allowed(actions: Array, observations: Array, scaling: Scaling) -> Array:
    """Put a code for no action where none is allowed, since compiled code cannot raise an error."""
    allowed = scaling.allowed(observations)
    return actions if allowed is None else jnp.where(allowed.any(axis=-1), actions, _no_action(scaling))


def _no_action(scaling: Scaling) -> int:
    assert isinstance(scaling.action_space, Discrete)
    return min(-1, int(np.floor(scaling.action_space.labels.min())) - 1)


def _layout(array: Any) -> dict[str, Any]:
    if isinstance(array, dict):
        return {"keys": {key: _layout(each) for key, each in array.items()}}
    return {"shape": [size if isinstance(size, int) else str(size) for size in array.shape], "dtype": array.dtype.name}


def _coded(labels: Labels) -> list[dict[str, Any]]:
    return [{"label": label, "code": code} for label, code in zip(labels, codes_of(labels).tolist(), strict=True)]


def _columns(scaling: Scaling) -> list[dict[str, Any]]:
    if scaling.schema is None:
        return [{"name": name, "kind": "amount"} for name in column_names(scaling)]
    return [
        {"name": column.name, "kind": "category", "categories": _coded(column.categories)}
        if column.categories
        else {"name": column.name, "kind": "amount"}
        for column in scaling.schema.observations
    ] + [{"name": name, "kind": "allowed"} for name in scaling.schema.allowed]


def _actions(scaling: Scaling) -> dict[str, Any]:
    space = scaling.action_space
    if not isinstance(space, Discrete):
        return space.describe() | {"names": action_names(scaling)}
    none_allowed = _no_action(scaling) if scaling.schema and scaling.schema.allowed else None
    return {"kind": space.kind, "labels": _coded(space.user_labels), "none_allowed": none_allowed}
