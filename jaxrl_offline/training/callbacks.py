"""TensorBoard, the profiler and a user's function can each follow a run's metrics, chunk by chunk."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import jax

from jaxrl_offline.errors import InputError
from jaxrl_offline.runs.folder import RunFolder
from jaxrl_offline.runs.metrics import measures_in
from jaxrl_offline.trials.chunk import Row
from jaxrl_offline.trials.hosts import is_first_host

logger = logging.getLogger(__name__)

Listener: TypeAlias = Callable[[list[Row]], Any]
MAX_TENSORBOARD_TRIALS = 256
PROFILED_CHUNKS = 2


@dataclass(frozen=True)
class Callbacks:
    """Callbacks are the optional followers of a run's metrics, as `train` takes them."""

    callback: Callable[[Row], Any] | None = None
    tensorboard: bool = False
    profile: bool = False

    def check(self, folder: RunFolder | None, trials: int) -> None:
        """Refuse a callback that cannot work for this run, before anything is written."""
        if self.callback is not None and not callable(self.callback):
            raise InputError("The callback must be a function, which is given each row of metrics.")
        if (self.tensorboard or self.profile) and not folder:
            raise InputError("TensorBoard's files and a profile go into the run's folder, so they need `out`.")
        if self.tensorboard and not find_spec("tensorboardX"):
            raise InputError("--tensorboard needs an extra: pip install 'jaxrl-offline[tensorboard]'.")
        if self.tensorboard and trials > MAX_TENSORBOARD_TRIALS:
            raise InputError(f"--tensorboard keeps a file open for each trial; the limit is {MAX_TENSORBOARD_TRIALS}.")

    @contextmanager
    def started(self, folder: RunFolder | None, steps: int) -> Iterator[list[Listener]]:
        """Start the callbacks of a run that ends at `steps`, and yield the functions that take each chunk's rows."""
        with ExitStack() as stack:
            listeners: list[Listener] = []
            if folder and self.profile and folder.latest_step() < steps:
                listeners.append(stack.enter_context(_profiler(folder.path / "profile")))
            if folder and self.tensorboard and is_first_host():
                listeners.append(stack.enter_context(_tensorboard(folder.path / "tensorboard")))
                listeners[-1](folder.metrics.read(folder.latest_step()))
            if (callback := self.callback) and is_first_host():
                listeners.append(lambda rows: [callback(dict(row)) for row in rows])
            yield listeners


@contextmanager
def _profiler(path: Path) -> Iterator[Listener]:
    """Trace two chunks: the first shows compiling, and the second the steady state. More would be huge."""
    options, chunks = jax.profiler.ProfileOptions(), 0
    options.python_tracer_level = 0
    with ExitStack() as tracing:
        tracing.callback(logger.info, "Wrote a trace to %s.", path)
        tracing.enter_context(jax.profiler.trace(path, profiler_options=options))

        def count(rows: list[Row]) -> None:
            nonlocal chunks
            if (chunks := chunks + 1) == PROFILED_CHUNKS:
                tracing.close()

        yield count


@contextmanager
def _tensorboard(path: Path) -> Iterator[Listener]:
    """Write events in this thread, since `SummaryWriter`'s own dies on a full disk and then blocks the run."""
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.summary import scalar

    writers: dict[int, EventsWriter] = {}
    with ExitStack() as stack:

        def write(rows: list[Row]) -> None:
            for row in rows:
                if (trial := row["trial"]) not in writers:
                    (folder := path / f"trial-{trial}").mkdir(parents=True, exist_ok=True)
                    writers[trial] = stack.enter_context(closing(EventsWriter(str(folder / "events"))))
                    # Each start writes the whole history, and this event hides the earlier files.
                    start = Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START))
                    writers[trial].write_event(start)
                for name, value in measures_in(row).items():
                    event = Event(wall_time=time.time(), step=row["step"], summary=scalar(name, value))
                    writers[trial].write_event(event)
            for writer in writers.values():
                writer.flush()

        yield write
