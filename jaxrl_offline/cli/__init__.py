"""The command line has one file for each command. Each imports JAX only when it runs, so --help is instant."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import typer
from platformdirs import user_cache_dir

from jaxrl_offline.cli import (
    collect,
    compare,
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
from jaxrl_offline.cli.cluster import with_host_options
from jaxrl_offline.cli.options import with_import_option
from jaxrl_offline.errors import InputError, refusing_a_full_disk, refusing_a_full_memory

CACHE_BYTES = 250 * 10**6
_INTERRUPTED = 130  # The status that Typer gives a KeyboardInterrupt.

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
    with_host_options(with_import_option(train.train)),
    with_import_option(evaluate.evaluate),
    improve.improve,
    with_import_option(predict.predict),
    with_import_option(rollout.rollout),
    with_import_option(compare.compare),
    with_import_option(report.report),
    with_import_option(export.export),
    with_import_option(collect.collect),
    with_import_option(online.online),
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    """Run the command line, and exit with 0 when done, 2 on bad input or usage, and 1 on any other failure."""
    use_every_core()
    keep_compiled_programs()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    other_hook, sys.unraisablehook = sys.unraisablehook, lambda lost: _repeat_a_lost_interrupt(lost, other_hook)
    logger = logging.getLogger("jaxrl_offline")
    logger.handlers, logger.propagate = [_StandardError()], False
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


def use_every_core() -> None:
    """Ask JAX, before it starts, for one CPU device per core, which trains small networks far faster than threads."""
    if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(cores))


def keep_compiled_programs() -> None:
    """Ask JAX, before it starts, to keep compiled programs in the user's cache folder."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = user_cache_dir("jaxrl-offline")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")


def _repeat_a_lost_interrupt(lost: Any, other_hook: Callable[[Any], Any]) -> None:
    """Send again a KeyboardInterrupt that Python dropped, as it does in JAX's callback for the garbage collector."""
    if issubclass(lost.exc_type, KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGTERM]).start()
    else:
        other_hook(lost)


class _StandardError(logging.Handler):
    """This handler looks up `sys.stderr` for each message, which a progress bar replaces to keep them above it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)
