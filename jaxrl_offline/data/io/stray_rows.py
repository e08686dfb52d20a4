"""Find the rows that a recorder stored although no decision was made in them.

There are four kinds: padding after an episode's end, the unfilled rows of a buffer, rows after a termination, and the
steps in which a vector environment resets. An ordinary log can resemble each of them, so rows are left out only on
statistical evidence, and a log that leaves the question open is refused.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtrc

from jaxrl_offline.data.episodes import rows_follow
from jaxrl_offline.data.hashing import row_hashes
from jaxrl_offline.errors import InputError

MAX_CHANCE = 1e-3
"""A pattern counts as evidence if an ordinary log would show it less often than this."""
MIN_CASES = 3
"""A pattern counts as evidence only if it occurs this many times."""
MIN_REPEAT_RATE = 0.75
"""A termination flag may be stuck if at least this share of the rows after a termination have it too."""
_KEEP = "If every row is a decision, pass --all-rows."
_NO_ROWS = np.zeros(0, int)


@dataclass(frozen=True)
class RawRows:
    """These are a log's rows as they were recorded, before they are divided into episodes."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray | None
    terminated: np.ndarray
    truncated: np.ndarray
    time_limit: int | None
    place: Callable[[int], str]
    """This names a row for a message."""

    def decisions(self) -> tuple[np.ndarray, tuple[str, ...]]:
        """Return which rows are decisions, and what the others are. Raise if the log leaves that open."""
        kept, left_out = np.ones(len(self.rewards), bool), []
        for find, what in (
            (self._padding, "of nothing but zeros, which pad an episode after its end"),
            (self._unfilled, "of nothing but zeros, as in a buffer that was not full"),
            (self._after_termination, "after a termination, where the flag stays on or the episode runs on"),
            (self._autoresets, "that only reset a vector environment after an episode's end"),
        ):
            if (rows := find(kept)).size:
                kept[rows] = False
                left_out.append(f"{rows.size:,} row(s) {what} (first: {self.place(int(rows[0]))})")
        return kept, tuple(left_out)

    @cached_property
    def follows(self) -> np.ndarray:
        """Return whether each row may lead to the one below, as far as the next observations show."""
        if self.next_observations is None:
            return np.arange(len(self.rewards)) < len(self.rewards) - 1
        return np.append(rows_follow(self.observations, self.next_observations), False)

    @cached_property
    def _blank(self) -> np.ndarray:
        """Return whether every number and flag of each row is 0."""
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
        """Find the rows of zeros that a buffer was allocated with, and that were never written."""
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
        if self.terminated[before] or self.truncated[before] or not self.follows[before]:
            return tail
        raise InputError(
            f"the last {tail.size:,} rows, from {self.place(int(tail[0]))} on, hold nothing but zeros, as in a buffer "
            f"that was not full. Save only the filled rows. {_KEEP}"
        )

    def _after_termination(self, kept: np.ndarray) -> np.ndarray:
        """Find the rows between a termination and the next reset, as in D4RL's AntMaze files.

        There the flag stays on while the agent is at the goal, so these rows look like one-step episodes. They are
        left out if the log shows both that the flag sticks and where the resets are. If it shows only that they are
        no real episodes, it is refused.
        """
        terminated = self.terminated & kept
        if not (terminated[:-1] & terminated[1:]).any() or (terminated == kept).all():
            return _NO_ROWS
        runs = _TerminationRuns(self, kept)
        sticks = runs.flag_sticks()
        if sticks and runs.resets_are_known():
            return runs.rows_until_reset()

        if not sticks and runs.suggest_a_time_limit():
            remedy = f"Each run stops at a multiple of {runs.period:,} rows: pass the episodes' length as --time-limit."
        elif sticks or runs.depend_on_the_episode_before():
            remedy = "Keep the first row of each such run, and remove the others."
        else:
            return _NO_ROWS
        if (count := runs.repeated.sum()) < MIN_CASES:
            return _NO_ROWS
        raise InputError(
            f"the termination flag stays on for several rows, {count:,} times (first: "
            f"{self.place(int(runs.starts[runs.repeated][0]))}), which would make "
            f"{terminated[runs.successors].sum():,} one-step episodes. {remedy} {_KEEP}"
        )

    def _autoresets(self, kept: np.ndarray) -> np.ndarray:
        """Find the row after each end in which Gymnasium's vector environments go from the last state to a first.

        Other recorders store the first state as the end's own next observation. There too a row starts where the
        last one ended, and may earn nothing, so the rewards or the states must show that it is no ordinary step.
        """
        ends = self.terminated | self.truncated
        after = np.flatnonzero(ends[:-1] & kept[1:]) + 1
        rows = after[(self.rewards[after] == 0) & ~self.terminated[after] & self.follows[after - 1]]
        inner = rows[~ends[rows] & self.follows[rows]]
        if inner.size < MIN_CASES or rows.size < 0.8 * after.size:
            return _NO_ROWS

        # The log's own first row follows no end, so it shows what the start of an episode is like.
        others = np.delete(self.rewards[kept], np.cumsum(kept)[rows] - 1)
        if self.rewards[0] != 0 and (others == 0).mean() < 0.05 and (self.rewards[inner + 1] != 0).mean() > 0.95:
            return rows
        if self.next_observations is not None and self._jump_to_a_first_state(inner):
            return rows
        if self.next_observations is None and inner.size >= 20 and self._jump_to_a_first_state(inner):
            raise InputError(
                f"{rows.size:,} episodes seem to begin with the last state of the one before, and a reward of 0 "
                f"(first: {self.place(int(rows[0]))}), as when a vector environment resets. Remove the row after each "
                f"end. {_KEEP}"
            )
        return _NO_ROWS

    def _jump_to_a_first_state(self, rows: np.ndarray) -> bool:
        """Return whether the state jumps on these rows, to where the log itself began, and not on those before."""
        first, second = self.observations[:2].astype(np.float64)
        before, at, after = (self.observations[rows + shift].astype(np.float64) for shift in (-1, 0, 1))
        arrivals, departures = ((states == first).all(axis=1).sum() for states in (after, at))
        if arrivals + departures >= 5:  # States recur, so they may be labels, between which there is no distance.
            return bool(arrivals >= 10 + 20 * departures or (arrivals == len(rows) and not departures))
        spread = np.concatenate([before, at, after]).std(axis=0)
        jumps, last_steps = _distance(after - at, spread), _distance(at - before, spread)
        longer = np.median(jumps) > 2 * np.median(last_steps) and (jumps > last_steps).sum() >= 5 + 0.7 * len(rows)
        return bool(longer and _distance(second - first, spread) < np.median(jumps) / 2)


def chance_of_so_few(sample: np.ndarray, other: np.ndarray) -> float:
    """Return the p-value of Fisher's exact test that flags are much rarer in `sample` than in `other`."""
    if sample.mean() > other.mean() / 10:
        return 1.0
    from scipy.stats import hypergeom

    return float(hypergeom.cdf(sample.sum(), sample.size + other.size, sample.sum() + other.sum(), sample.size))


class _TerminationRuns:
    """The runs of consecutive terminated rows in a log, with tests of whether they are real one-step episodes.

    Attributes:
        starts: The first row of each run.
        stops: The row after each run's last.
        repeated: Marks the runs of more than one row.
        timed_out: Marks the rows on which a flag, the time limit or the end of the kept rows cuts the record.
        resets: Marks the rows after which the environment was evidently reset: the time-outs, and the rows whose next
            observation is not the following row's.
        period: The largest number of which every run's stop is a multiple, leaving aside the runs that a time-out
            stops. It is 0 if the time limit explains it.
        successors: The rows that follow a termination with no evident reset between.
        repeat_rate: The share of the successors that are terminated too.
    """

    def __init__(self, rows: RawRows, kept: np.ndarray) -> None:
        self._rows, self._kept, self._terminated = rows, kept, rows.terminated & kept
        self.starts, self.stops = _runs(self._terminated)
        self.repeated = self.stops - self.starts > 1

        self.timed_out = rows.truncated | ~np.append(kept[1:], False)
        self.period = int(np.gcd.reduce(self.stops[~self.timed_out[self.stops - 1]], initial=0))
        if rows.time_limit and self.period > 2 and self.period % rows.time_limit == 0:
            self.timed_out |= np.arange(1, len(kept) + 1) % rows.time_limit == 0
            self.period = 0
        self.resets = self.timed_out | ~rows.follows

        self.successors = np.flatnonzero(self._terminated & ~self.resets) + 1
        self.repeat_rate = self._terminated[self.successors].mean() if self.successors.size else 0

    def flag_sticks(self) -> bool:
        """Return whether terminations follow terminations far more often than they follow resets.

        Real one-step episodes would come as often after either.
        """
        if self.repeat_rate < MIN_REPEAT_RATE:
            return False
        after_resets = np.roll(self.resets, 1) & self._kept
        return chance_of_so_few(self._terminated[after_resets], self._terminated[self.successors]) < MAX_CHANCE

    def resets_are_known(self) -> bool:
        """Return whether the log shows where the episode after each run really starts."""
        episode_lengths = np.diff(np.flatnonzero(self.timed_out), prepend=-1)[:-1]
        if episode_lengths.size > 1 and np.ptp(episode_lengths) == 0:
            return True
        if self.repeat_rate < 1:
            return False
        # A task with few states often starts an episode in the state where the last one ended, which hides the reset.
        # So either time-outs must stop most runs, or the states in the runs must be many.
        count = self.repeated.sum()
        stopped_by_time_outs = self.timed_out[self.stops[self.repeated] - 1].sum()
        return bool(
            2 * stopped_by_time_outs >= count
            or len(np.unique(self._rows.observations[self.successors], axis=0)) > count
        )

    def rows_until_reset(self) -> np.ndarray:
        """Return the rows that come after a termination and before the next episode's start."""
        # Where the flag goes off again before the reset, as when the agent leaves the goal, only time-outs are trusted.
        resets = self.resets if self.repeat_rate == 1 else self.timed_out
        rows = np.arange(len(resets))
        last_termination = np.maximum.accumulate(np.where(self._terminated, rows, -1))
        last_reset = np.maximum.accumulate(np.where(resets, rows, -1))
        return np.flatnonzero((last_termination > last_reset)[:-1] & self._kept[1:]) + 1

    def suggest_a_time_limit(self) -> bool:
        """Return whether runs of different lengths all stop at multiples of one period, which chance cannot explain."""
        periodic = self.period > 2 and (len(self.stops) - 1) * np.log(self.period) > -np.log(MAX_CHANCE)
        return bool(self.repeat_rate >= MIN_REPEAT_RATE and periodic and np.ptp(self.stops - self.starts) > 1)

    def depend_on_the_episode_before(self) -> bool:
        """Return whether the one-step episodes that follow longer ones are not independent of them."""
        terminated, rows = self._terminated, self.successors[self._kept[self.successors]]
        follow_longer = ~np.append(True, terminated | self._rows.truncated)[rows - 1]
        after_longer, after_one_step = rows[follow_longer], rows[~follow_longer]
        suspects, longer_starts = after_longer[terminated[after_longer]], rows[~terminated[rows]]
        if min(suspects.size, after_one_step.size) < MIN_CASES:
            return False

        # The first sign is that hardly any longer episode lacks one after it. Short and long episodes may alternate
        # by design, but then both start in the same states.
        if chance_of_so_few(~terminated[after_longer], ~terminated[after_one_step]) < MAX_CHANCE / 10:
            ours, usual = (row_hashes([self._rows.observations[at]]) for at in (suspects, np.append(0, longer_starts)))
            if not np.isin(ours, usual).all():
                return True

        # The second is that they start where the episode before stopped, and the longer episodes do not.
        observations = np.nan_to_num(self._rows.observations)
        spread = observations[rows].std(axis=0, dtype=np.float64)
        short, longer = (_start_near_the_row_above(observations, at, spread) for at in (suspects, longer_starts))
        go_on = short.sum() > 0.75 * short.size and bdtrc(short.sum() - 1, short.size, 0.5) < MAX_CHANCE / 10
        return bool(go_on and longer.sum() <= 0.65 * longer.size)


def _start_near_the_row_above(observations: np.ndarray, starts: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Return whether each start is nearer to the row above it than to the row above another start, leaving out ties."""
    own, other = (
        _distance(observations[starts].astype(np.float64) - observations[above], spread)
        for above in (starts - 1, np.roll(starts - 1, 1))
    )
    return (own < other)[own != other]


def _distance(steps: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Return the length of each step, with every feature in units of its `spread`."""
    return np.linalg.norm(steps / np.where(spread > 0, spread, 1), axis=-1)


def _runs(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row of each run of flags, and the row after its last."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges[::2], edges[1::2]
