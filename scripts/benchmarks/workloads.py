"""Each learner at its default sizes, with a log to train on, for the scripts that count or time training."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from harness import ROWS, hopper_sized_arrays
from jax.extend.core import JaxprEqn

import jaxrl_offline as jo
from jaxrl_offline.learners.tabular import TabularLearner
from jaxrl_offline.trials.chunk import for_devices
from jaxrl_offline.trials.footprint import operations, state_shapes


class Workload(NamedTuple):
    learner: jo.Learner
    log: Any
    """What the learner's `prepared` returned."""
    inputs: Any = None
    """Of one trial."""

    def stacked_inputs(self, trials: int) -> Any:
        return jax.tree.map(lambda array: np.broadcast_to(array, (trials, *np.shape(array))), self.inputs)

    def step_operations(self) -> Iterator[JaxprEqn]:
        arguments = (jax.random.key(0), state_shapes(*self), for_devices(self.log), self.inputs)
        return operations(jax.make_jaxpr(self.learner.step)(*arguments).jaxpr)


def workload(name: str, kind: str = "continuous") -> Workload:
    """Give the neural learners random Hopper-sized transitions, and the others random episodes of a few symbols."""
    if name == "fqe":
        fqe, log = jo.FQE(decay_steps=31_000), jo.load_dataset(hopper_sized_arrays(ROWS, kind))
        actions = np.asarray(log.action_space.encode(log.actions))
        return Workload(fqe, log, fqe.inputs(log, actions, actions[log.first_rows, None]))
    if name == "causal":
        log = _symbolic_log(symbols=2, episodes=1550, online=50)
        causal = jo.Causal(latent_states=8).resolved(log)
        return Workload(causal, causal.prepared(log))
    # Without its default LayerNorm, td3_bc has the networks of the paper and of d3rlpy, against which it is timed.
    learner = jo.TD3BC(layer_norm=False) if name == "td3_bc" else jo.LEARNERS[name]()
    if isinstance(learner, TabularLearner):
        return Workload(learner, learner.prepared(_symbolic_log(symbols=500, episodes=ROWS // 10)))
    return Workload(learner, learner.prepared(jo.load_dataset(hopper_sized_arrays(ROWS, kind))))


def _symbolic_log(symbols: int, episodes: int, online: int | None = None) -> jo.ReplayBuffer:
    """Make episodes of 10 steps, with 3 actions and 3 rewards."""
    rng, rows = np.random.default_rng(0), 10 * episodes
    path = rng.integers(symbols, size=(episodes, 11))
    arrays = {
        "observations": path[:, :-1].ravel(),
        "next_observations": path[:, 1:].ravel(),
        "actions": rng.integers(3, size=rows),
        "rewards": rng.integers(3, size=rows).astype(np.float32),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.arange(rows) % 10 == 9,
    }
    regimes = {} if online is None else {"regimes": ["online"] * online + ["offline"] * (episodes - online)}
    return jo.load_dataset(arrays | regimes)
