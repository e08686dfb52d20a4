"""Packing lays a log's episodes end to end in arrays of fixed shape, and merges those that are identical."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxrl_offline.causal.vocabulary import UNKNOWN, CodedLog, Vocabulary, distinct_rows, spans
from jaxrl_offline.data.scaling import Scaling
from jaxrl_offline.data.spaces import HostOrDevice
from jaxrl_offline.pytree import PyTreeNode
from jaxrl_offline.settings import static

BLOCK_POSITIONS = 8192
"""About how many positions are worked on at once. This bounds the working memory."""
MAX_OFFLINE_RATIO = 160
"""The most that offline steps may outweigh online ones. Past this ratio, fitting stalls on the naive answer."""


class PackedSequences(PyTreeNode):
    """Packed sequences hold episodes end to end in rows of one length, so that little of them is padding.

    An episode of n steps has n + 1 positions. All arrays but `events` are indexed by block, time and row.
    """

    events: HostOrDevice
    """Distinct rows of symbols: observation, reward, ending, and the action if a privileged agent then took one."""
    event: HostOrDevice
    """The index into `events` of what happened here."""
    previous_action: HostOrDevice
    """The action that led here. `UNKNOWN` where an episode starts."""
    weight: HostOrDevice
    """How many identical episodes this one stands for, scaled down if offline ones dominate. 0 in padding."""


class SymbolSequences(PyTreeNode):
    """Symbol sequences are a log as the causal learner reads it."""

    scaling: Scaling
    vocabulary: Vocabulary
    has_first_rewards: HostOrDevice
    """True if any episode logs a reward with its first observation."""
    tried: HostOrDevice
    """By observation and action, whether an episode that counts as online holds the pair."""
    training: PackedSequences
    """All the episodes that the model is fitted to."""
    online: PackedSequences
    """The online episodes alone, from which fitting starts."""
    chosen_settings: tuple[tuple[str, int | str], ...] = static(())
    """The names and values of the settings that `prepared` chose, because the learner had left them open."""


class Packer:
    """A packer packs any subsets of one log's episodes, having found the log's identical episodes once."""

    def __init__(self, log: CodedLog) -> None:
        # The actions of offline episodes are evidence about the latent state.
        evidence = np.where(np.repeat(log.offline, np.diff(log.bounds)), log.actions, UNKNOWN)
        rows = np.stack([log.observations, log.rewards, log.endings, evidence], axis=1)
        # The first event tells nothing, and fills the padding.
        events, event = distinct_rows(np.vstack([np.full((1, 4), UNKNOWN), rows]))
        self.log, self._events = log, events.astype(np.int32)
        self._steps = np.stack([event[1:], np.roll(log.actions, 1)], axis=1).astype(np.int32)

        first_like: dict[bytes, int] = {}
        ranges = enumerate(zip(log.bounds[:-1].tolist(), log.bounds[1:].tolist(), strict=True))
        self._first_identical = np.array(
            [first_like.setdefault(self._steps[a:b].tobytes(), episode) for episode, (a, b) in ranges]
        )

    def sequences(self, scaling: Scaling, episode_sets: Sequence[np.ndarray]) -> SymbolSequences:
        """Return the sequences of each set of episode numbers, stacked."""
        log, online = self.log, [episodes[~self.log.offline[episodes]] for episodes in episode_sets]
        first_rewards = log.rewards[log.bounds[:-1]] != UNKNOWN
        scaling, vocabulary = jax.tree.map(lambda array: np.stack([array] * len(online)), (scaling, log.vocabulary))
        return SymbolSequences(
            scaling=scaling,
            vocabulary=vocabulary,
            has_first_rewards=np.array([first_rewards[episodes].any() for episodes in episode_sets]),
            tried=np.array([log.pairs_in(episodes) for episodes in online]),
            training=self.pack_each(episode_sets, for_fitting=True),
            online=self.pack_each(online),
        )

    def pack_each(self, episode_sets: Sequence[np.ndarray], for_fitting: bool = False) -> PackedSequences:
        """Pack each set of episode numbers into one common shape, and stack the results.

        An episode's weight is its count. With `for_fitting`, offline episodes are held to `MAX_OFFLINE_RATIO`.
        """
        merged = [np.unique(self._first_identical[episodes], return_counts=True) for episodes in episode_sets]
        all_lengths = np.diff(self.log.bounds)
        duration = max(int(all_lengths[episodes].max(initial=2)) for episodes, _ in merged)
        starts = [_next_fit(all_lengths[episodes], duration) for episodes, _ in merged]
        needed = max(int(places.max(initial=0)) // duration + 1 for places in starts)
        blocks = -(-needed // max(8, BLOCK_POSITIONS // duration))
        width = -(-needed // blocks)
        if duration <= 16 and blocks == 1:  # Small logs get one of a few shapes, and so share compiled code.
            width = 8 * -(-width // 8)

        event, previous_action = np.zeros((2, len(merged), blocks * width * duration), np.int32)
        previous_action[:], weight = UNKNOWN, np.zeros(event.shape, np.float32)
        for index, ((episodes, counts), places) in enumerate(zip(merged, starts, strict=True)):
            lengths = all_lengths[episodes]
            targets, steps = spans(places, lengths), self._steps[spans(self.log.bounds[episodes], lengths)]
            event[index, targets], previous_action[index, targets] = steps.T
            shares = _shares(self.log.offline[episodes], counts * lengths) if for_fitting else 1
            weight[index, targets] = np.repeat(counts * shares, lengths)

        def by_time(array: np.ndarray) -> np.ndarray:
            # Rows are dealt to the blocks in turn, so that each block resembles the whole log.
            return array.reshape(len(merged), width, blocks, duration).transpose(0, 2, 3, 1)

        events = np.broadcast_to(self._events, (len(merged), *self._events.shape))
        return PackedSequences(events, by_time(event), by_time(previous_action), by_time(weight))


def _shares(offline: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return each episode's weight: 1, or less for offline ones that far outnumber the online ones."""
    limit, total = MAX_OFFLINE_RATIO * sizes[~offline].sum(), sizes[offline].sum()
    return np.where(offline, limit / total if 0 < limit < total else 1, 1)


def _next_fit(lengths: np.ndarray, duration: int) -> np.ndarray:
    """Return where each episode starts, counting through the rows. Next-fit packing fills over half the space."""
    starts, used = np.zeros(len(lengths), np.int64), 0
    for episode in np.argsort(-lengths, kind="stable").tolist():
        length, room = int(lengths[episode]), duration - used % duration
        starts[episode] = used + (room if length > room else 0)
        used = int(starts[episode]) + length
    return starts
