"""An online agent's buffer, whose shapes never change as it fills."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.spaces import HostOrDevice
from jaxrl_offline.draws import row_draws

COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated")


class GrowingBuffer(ReplayBuffer):
    """Has room for `steps` rows, and then overwrites the oldest. It can be sampled, but knows no episodes."""

    added: HostOrDevice = 0

    def with_rows(self, rows: dict[str, Array]) -> Self:
        """`rows` holds `COLUMNS`, and fits in the buffer."""
        count = len(rows["rewards"])
        places = (self.added + jnp.arange(count)) % self.steps
        columns = {name: getattr(self, name).at[places].set(rows[name]) for name in COLUMNS}
        return self.replace(**columns, added=self.added + count)

    def sample_rows(self, key: PRNGKeyArray, batch_size: int, copies: Array | None = None) -> Int[Array, " batch"]:
        return row_draws(key, batch_size, jnp.minimum(self.added, self.steps))
