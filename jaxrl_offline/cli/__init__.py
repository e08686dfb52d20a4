"""The command line: one file per command. JAX is imported inside commands, so that --help is instant."""

import logging
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import typer

from jaxrl_offline.cli import (
    collect,
    confounding,
    demo,
    evaluate,
    export,
    improve,
    inspect,
    online,
    predict,
    report,
    rollout,
    train,
)
from jaxrl_offline.cli.jax_setup import keep_compiled_programs, use_every_core
from jaxrl_offline.errors import InputError, refusing_a_full_disk, refusing_a_full_memory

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
    report.report,
    export.export,
    collect.collect,
    online.online,
):
    app.command()(command)

_INTERRUPTED = 130  # The status that Typer gives a KeyboardInterrupt.


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 when done, 2 on bad input or usage, and 1 on any other failure."""
    use_every_core()
    keep_compiled_programs()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    other_hook, sys.unraisablehook = sys.unraisablehook, lambda lost: _repeat_a_lost_interrupt(lost, other_hook)
    logger = logging.getLogger("jaxrl_offline")
    logger.handlers, logger.propagate = [_AboveProgressBars()], False
    logger.setLevel(logging.INFO)
    try:
        with refusing_a_full_disk("The output"), refusing_a_full_memory("Use a smaller log, or a larger machine."):
            app(arguments, prog_name="jaxrl-offline")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            sys.exit("Interrupted.")
        raise
    finally:
        sys.unraisablehook = other_hook


def _repeat_a_lost_interrupt(lost: Any, other_hook: Callable[[Any], Any]) -> None:
    """Python drops a KeyboardInterrupt that lands in a garbage collector's callback, and JAX has one."""
    if issubclass(lost.exc_type, KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGTERM]).start()
    else:
        other_hook(lost)


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)
