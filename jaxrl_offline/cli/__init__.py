"""The command line: one file per command. JAX is imported inside commands, so that --help is instant."""

import logging
import os
import signal
import sys

import typer

from jaxrl_offline.cli import collect, confounding, demo, evaluate, improve, inspect, online, predict, rollout, train
from jaxrl_offline.errors import InputError

app = typer.Typer(
    help="Offline reinforcement learning: train many seeds from a log, restore them, evaluate them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    inspect.inspect,
    confounding.confounding,
    train.train,
    evaluate.evaluate,
    improve.improve,
    predict.predict,
    rollout.rollout,
    collect.collect,
    online.online,
):
    app.command()(command)

_INTERRUPTED = 130  # The status that Typer gives a KeyboardInterrupt.


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 when done, 2 on bad input or usage, and 1 on any other failure."""
    _use_every_core()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logger = logging.getLogger("jaxrl_offline")
    logger.handlers, logger.propagate = [_AboveProgressBars()], False
    logger.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="jaxrl-offline")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            sys.exit("Interrupted.")
        raise


def _use_every_core() -> None:
    """One JAX device per core trains small networks far faster than one device with many threads."""
    if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(cores))


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)
