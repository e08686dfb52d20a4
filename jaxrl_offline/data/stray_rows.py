"""Rows that a recorder stored although no decision was made in them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtrc

from jaxrl_offline.data.hashing import row_hashes
from jaxrl_offline.errors import InputError

MAX_CHANCE = 1e-3
"""A pattern counts as evidence if an ordinary log would show it less often than this."""
MIN_CASES = 3
_KEEP = "If every row is a decision, pass --all-rows."
_NO_ROWS = np.zeros(0, int)


def rows_follow(observations: np.ndarray, next_observations: np.ndarray) -> np.ndarray:
    """Return, for each row but the last, whether its next observation is the following row's."""
    follow = (next_observations[:-1] == observations[1:]).all(axis=1)
    rows = np.flatnonzero(~follow)  # Usually few, and the tolerant comparison is slow.
    with np.errstate(over="ignore"):  # A difference beyond float32 is rightly not close.
        close = np.isclose(next_observations[rows], observations[rows + 1], 1e-4, 1e-6, equal_nan=True)
    follow[rows] = close.all(axis=1)
    return follow


@dataclass(frozen=True)
class Recording:
    """A log's rows as they were recorded, before they are divided into episodes."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray | None
    terminated: np.ndarray
    truncated: np.ndarray
    time_limit: int | None
    place: Callable[[int], str]
    """Names a row for a message."""

    def decisions(self) -> tuple[np.ndarray, tuple[str, ...]]:
        """Return which rows are decisions, and what the others are. Raise if the log leaves that open."""
        kept, left_out = np.ones(len(self.rewards), bool), []
        for find, what in (
            (self._padding, "of nothing but zeros, which pad an episode after its end"),
            (self._unfilled, "of nothing but zeros, as in a buffer that was not full"),
            (self._after_the_end, "after a termination, where the flag stays on or the episode runs on"),
            (self._resets, "that only reset a vector environment after an episode's end"),
        ):
            if (rows := find(kept)).size:
                kept[rows] = False
                left_out.append(f"{rows.size:,} row(s) {what} (first: {self.place(int(rows[0]))})")
        return kept, tuple(left_out)

    @cached_property
    def _follows(self) -> np.ndarray:
        """Whether each row may lead to the one below, as far as the next observations show."""
        if self.next_observations is None:
            return np.arange(len(self.rewards)) < len(self.rewards) - 1
        return np.append(rows_follow(self.observations, self.next_observations), False)

    @cached_property
    def _blank(self) -> np.ndarray:
        """Whether every number and flag of each row is 0."""
        blank = (self.rewards == 0) & ~self.terminated & ~self.truncated
        for array in (self.observations, self.actions, self.next_observations):
            if array is not None and blank.any():
                blank &= ~array.reshape(len(blank), -1).any(axis=1)
        return blank

    def _padding(self, kept: np.ndarray) -> np.ndarray:
        """Find the zeros after episodes' ends. Episodes may also start with zeros, so more must show them."""
        blank, ends = self._blank, self.terminated | self.truncated
        starts, stops = _runs(blank)
        after_an_end = np.append(False, ends)[starts]
        if after_an_end.sum() < MIN_CASES:
            return _NO_ROWS
        # They follow every episode, even the last, yet the first does not start with them and no other row has them.
        everywhere = after_an_end.all() and len(starts) == ends.sum() and blank[-1]
        if everywhere and self.observations[~blank].any(axis=1).all():
            return np.flatnonzero(blank)

        # Or they fill each episode up to one length. Its divisors fit too, so the longest comes first.
        stops, lengths = stops[after_an_end], np.arange(len(blank) // after_an_end.sum(), 2, -1)
        for length in lengths[len(blank) % lengths == 0]:
            if bdtrc((stops % length == 0).sum() - 1, len(stops), 1 / length) < MAX_CHANCE**2:
                blocks = ends.reshape(-1, length)
                padding = (blocks.cumsum(axis=1) > blocks).ravel()
                # Zeros of one length would be the same start of equally long episodes.
                if blank[padding].all() and np.ptp(padding.reshape(-1, length).sum(axis=1)[1:-1]) > 1:
                    return np.flatnonzero(padding)
        return _NO_ROWS

    def _unfilled(self, kept: np.ndarray) -> np.ndarray:
        blank = self._blank & kept
        if blank.all() or not blank.any():
            return _NO_ROWS
        starts, stops = _runs(blank)
        tail = np.arange(starts[-1], stops[-1]) if blank[-1] else _NO_ROWS

        # Where zero is a state of the problem, other rows show it too.
        is_a_state = (~self.observations.any(axis=1) & ~self._blank).any()
        if self.next_observations is not None:
            is_a_state |= (~self.next_observations.any(axis=1) & ~self._blank & ~self.terminated).any()
            if not is_a_state and (self.observations.shape[1] > 1 or blank.sum() >= MIN_CASES):
                return np.flatnonzero(blank)
        elif not is_a_state and len(starts) == 1 and tail.size * self.observations.shape[1] >= MIN_CASES:
            return tail
        if tail.size <= 20 + 3 * (stops - starts)[:-1].max(initial=0):
            return _NO_ROWS
        before = tail[0] - 1
        if self.terminated[before] or self.truncated[before] or not self._follows[before]:
            return tail
        raise InputError(
            f"the last {tail.size:,} rows, from {self.place(int(tail[0]))} on, hold nothing but zeros, as in a buffer "
            f"that was not full. Save only the filled rows. {_KEEP}"
        )

    def _after_the_end(self, kept: np.ndarray) -> np.ndarray:
        """Find the rows between a termination and the reset, as in D4RL's AntMaze files.

        They look like one-step episodes. But real ones come as often after a reset as after a termination.
        """
        ended = self.terminated & kept
        if not (ended[:-1] & ended[1:]).any() or (ended == kept).all():
            return _NO_ROWS
        timed_out = self.truncated | ~np.append(kept[1:], False)
        starts, stops = _runs(ended)
        period = int(np.gcd.reduce(stops[~timed_out[stops - 1]], initial=0))
        if self.time_limit and period > 2 and period % self.time_limit == 0:
            timed_out = timed_out | (np.arange(1, len(ended) + 1) % self.time_limit == 0)
            period = 0  # The time limit explains it.
        resets = timed_out | ~self._follows
        going_on = np.flatnonzero(ended & ~resets) + 1
        fresh = np.flatnonzero(np.roll(resets, 1) & kept)
        stays_on = ended[going_on].mean() if going_on.size else 0
        long_runs = stops - starts > 1
        periodic = period > 2 and (len(stops) - 1) * np.log(period) > -np.log(MAX_CHANCE)
        remedy = "Keep the first row of each such run, and remove the others."
        if stays_on >= 0.75 and chance_of_so_few(ended[fresh], ended[going_on]) < MAX_CHANCE:
            clock = np.diff(np.flatnonzero(timed_out), prepend=-1)[:-1]
            # Tasks with few states often start an episode in the state where the last one ended.
            evident = 2 * timed_out[stops[long_runs] - 1].sum() >= long_runs.sum() or (
                len(np.unique(self.observations[going_on], axis=0)) > long_runs.sum()
            )
            if (stays_on == 1 and evident) or (clock.size > 1 and np.ptp(clock) == 0):
                rows = np.arange(len(ended))
                last_end = np.maximum.accumulate(np.where(ended, rows, -1))
                last_reset = np.maximum.accumulate(np.where(resets if stays_on == 1 else timed_out, rows, -1))
                return np.flatnonzero((last_end > last_reset)[:-1] & kept[1:]) + 1
        elif stays_on >= 0.75 and periodic and np.ptp(stops - starts) > 1:
            remedy = f"Each run stops at a multiple of {period:,} rows: pass the episodes' length as --time-limit."
        elif not self._depend_on_the_end_before(going_on[kept[going_on]], ended):
            return _NO_ROWS
        if long_runs.sum() < MIN_CASES:
            return _NO_ROWS
        raise InputError(
            f"the termination flag stays on for several rows, {long_runs.sum():,} times (first: "
            f"{self.place(int(starts[long_runs][0]))}), which would make {ended[going_on].sum():,} one-step episodes. "
            f"{remedy} {_KEEP}"
        )

    def _depend_on_the_end_before(self, rows: np.ndarray, ended: np.ndarray) -> bool:
        """Whether the one-step episodes among these rows, which follow terminations, are no independent episodes.

        Either hardly any longer episode lacks one after it, or they alone start where the episode before stopped.
        """
        follow_longer = ~np.append(True, ended | self.truncated)[rows - 1]
        first, later = rows[follow_longer], rows[~follow_longer]
        if min(ended[first].sum(), later.size) < MIN_CASES:
            return False
        # Short and long episodes may alternate by design. Then both start in the same states.
        suspects, others = (
            row_hashes([self.observations[each]]) for each in (first[ended[first]], np.append(0, rows[~ended[rows]]))
        )
        if chance_of_so_few(~ended[first], ~ended[later]) < MAX_CHANCE / 10 and not np.isin(suspects, others).all():
            return True
        observations = np.nan_to_num(self.observations)
        spread = observations[rows].std(axis=0, dtype=np.float64)

        def nearer(starts: np.ndarray) -> np.ndarray:
            """Whether each state is nearer to the row above than to the row above another, without ties."""
            own, other = (
                _distance(observations[starts].astype(np.float64) - observations[above], spread)
                for above in (starts - 1, np.roll(starts - 1, 1))
            )
            return (own < other)[own != other]

        short, longer = nearer(first[ended[first]]), nearer(rows[~ended[rows]])
        go_on = short.sum() > 0.75 * short.size and bdtrc(short.sum() - 1, short.size, 0.5) < MAX_CHANCE / 10
        return bool(go_on and longer.sum() <= 0.65 * longer.size)

    def _resets(self, kept: np.ndarray) -> np.ndarray:
        """Find the row after each end in which Gymnasium's vector environments go from the last state to a first.

        Other recorders store the first state as the end's own next observation. There too a row starts where the
        last one ended, and may earn nothing, so the rewards or the states must show that it is no ordinary step.
        """
        ends = self.terminated | self.truncated
        after = np.flatnonzero(ends[:-1] & kept[1:]) + 1
        rows = after[(self.rewards[after] == 0) & ~self.terminated[after] & self._follows[after - 1]]
        inner = rows[~ends[rows] & self._follows[rows]]
        if inner.size < MIN_CASES or rows.size < 0.8 * after.size:
            return _NO_ROWS

        # The log's own first row follows no end, so it shows what the start of an episode is like.
        others = np.delete(self.rewards[kept], np.cumsum(kept)[rows] - 1)
        if self.rewards[0] != 0 and (others == 0).mean() < 0.05 and (self.rewards[inner + 1] != 0).mean() > 0.95:
            return rows
        if self.next_observations is not None and self._leap_to_a_start(inner):
            return rows
        if self.next_observations is None and inner.size >= 20 and self._leap_to_a_start(inner):
            raise InputError(
                f"{rows.size:,} episodes seem to begin with the last state of the one before, and a reward of 0 "
                f"(first: {self.place(int(rows[0]))}), as when a vector environment resets. Remove the row after each "
                f"end. {_KEEP}"
            )
        return _NO_ROWS

    def _leap_to_a_start(self, rows: np.ndarray) -> bool:
        """Whether the state leaps on these rows, to where the log itself began, and not on the rows before them."""
        first, second = self.observations[:2].astype(np.float64)
        before, at, after = (self.observations[rows + shift].astype(np.float64) for shift in (-1, 0, 1))
        arrivals, departures = ((states == first).all(axis=1).sum() for states in (after, at))
        if arrivals + departures >= 5:  # States recur, so they may be labels, between which there is no distance.
            return bool(arrivals >= 10 + 20 * departures or (arrivals == len(rows) and not departures))
        spread = np.concatenate([before, at, after]).std(axis=0)
        leaps, last_steps = _distance(after - at, spread), _distance(at - before, spread)
        longer = np.median(leaps) > 2 * np.median(last_steps) and (leaps > last_steps).sum() >= 5 + 0.7 * len(rows)
        return bool(longer and _distance(second - first, spread) < np.median(leaps) / 2)


def _distance(steps: np.ndarray, spread: np.ndarray) -> np.ndarray:
    return np.linalg.norm(steps / np.where(spread > 0, spread, 1), axis=-1)


def _runs(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row of each run of flags, and the row after its last."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[::2], edges[1::2]


def chance_of_so_few(sample: np.ndarray, other: np.ndarray) -> float:
    """Return the p-value of Fisher's exact test that flags are much rarer in `sample` than in `other`."""
    if sample.mean() > other.mean() / 10:
        return 1.0
    from scipy.stats import hypergeom

    return float(hypergeom.cdf(sample.sum(), sample.size + other.size, sample.sum() + other.sum(), sample.size))
