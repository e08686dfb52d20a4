"""Progress goes to standard error, as a live bar in a terminal and as an occasional line anywhere else."""

import sys
import time
from datetime import timedelta
from typing import Self

REDRAW_SECONDS = 0.1
LINE_SECONDS = 10.0
"""The least time between two lines. It grows to a tenth of the time so far, so a day's job writes under 100."""


class ProgressBar:
    """A progress bar is a context manager that counts work done. Make one with `progress_bar`."""

    def __init__(self, show: bool, title: str, total: int | None, unit: str, initial: int) -> None:
        self._show, self._title, self._total, self._unit, self._done = show, title, total, unit, initial

    def __enter__(self) -> Self:
        if not self._show:
            return self
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
        from rich.table import Column

        # Not rich's own test, which takes any output for a terminal under FORCE_COLOR, as notebooks and CI set it.
        self._live = sys.stderr.isatty()
        self._progress = Progress(
            BarColumn(bar_width=None, table_column=Column(max_width=20)),
            TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
            TimeElapsedColumn(table_column=Column(no_wrap=True)),
            # Messages pass through this console on their way above the bar, and must come out as they are.
            console=Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
            speed_estimate_period=3600,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task("", total=self._total, completed=self._done)
        self._started = self._drawn = self._printed = time.monotonic()
        self._draw()
        if self._live:
            self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._show:
            return
        status = self._draw()
        if self._live:
            self._progress.stop()
        elif self._printed > self._started:
            print(status, file=sys.stderr, flush=True)

    def update(self, amount: int = 1) -> None:
        """Count `amount` more units as done. This is cheap enough for every step of an environment."""
        self._done += amount
        if not self._show or (now := time.monotonic()) - self._drawn < REDRAW_SECONDS:
            return
        status, self._drawn = self._draw(), now
        is_due = now - self._printed >= max(LINE_SECONDS, (now - self._started) / 10)
        if is_due and not self._live and self._done != self._total:
            print(status, file=sys.stderr, flush=True)
            self._printed = now

    def _draw(self) -> str:
        self._progress.update(self._task, completed=self._done)
        (task,) = self._progress.tasks
        status = f"{self._title}: {self._done:,}{f' of {self._total:,}' if self._total else ''} {self._unit}s"
        if task.speed:
            status += f", {task.speed:,.{0 if task.speed >= 100 else 2}f} a second"
        if task.time_remaining:
            status += f", {timedelta(seconds=task.time_remaining)} left"
        self._progress.update(self._task, description=status)
        return status


def progress_bar(show: bool, *, desc: str, total: int | None, unit: str, initial: int = 0) -> ProgressBar:
    """Return a progress bar, to be entered with `with` and advanced with `update`.

    Args:
        show: If false, nothing is printed.
        desc: What is being done.
        total: How many units there are in all.
        unit: What is counted, in the singular.
        initial: How many units were done before, as when a run resumes.
    """
    return ProgressBar(show, desc, total, unit, initial)
