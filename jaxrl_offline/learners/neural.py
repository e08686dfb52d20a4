"""What the neural learners share: the option of bfloat16 products in their updates."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import jax
from flax import struct
from jaxtyping import PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.learners.base import Learner, Metrics
from jaxrl_offline.networks import Network

Step = TypeVar("Step", bound=Callable[..., Any])


class NeuralLearner(Learner):
    """Its `step` is decorated with `in_chosen_precision`."""

    bfloat16: bool = struct.field(pytree_node=False, default=False, kw_only=True)
    """Whether updates multiply hidden layers in bfloat16. The state and the policy stay float32."""


def in_chosen_precision(step: Step) -> Step:
    @wraps(step)
    def chosen(
        self: NeuralLearner, key: PRNGKeyArray, state: Any, buffer: ReplayBuffer, inputs: Any
    ) -> tuple[Any, Metrics]:
        state, metrics = step(self, key, _with_products(state, self.bfloat16), buffer, inputs)
        return _with_products(state, bfloat16=False), metrics

    return cast(Step, chosen)


def _with_products(state: Any, bfloat16: bool) -> Any:
    def changed(part: Any) -> Any:
        return part.replace(module=part.module.clone(bfloat16=bfloat16)) if isinstance(part, Network) else part

    return jax.tree.map(changed, state, is_leaf=lambda part: isinstance(part, Network))
