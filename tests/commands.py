"""Run the command line, in this process for speed or in a new one where that is the point."""

import json
import logging
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

from jaxrl_offline.cli import main

TINY_FQI = ["--learner", "fqi", "--set", "learner={hidden: [8], batch_size: 8, steps_per_round: 3}"]


def command(*arguments):
    out, err, handler = StringIO(), StringIO(), signal.getsignal(signal.SIGTERM)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            main([str(argument) for argument in arguments])
    except SystemExit as stop:
        status = 1 if isinstance(stop.code, str) else stop.code
    finally:
        signal.signal(signal.SIGTERM, handler)
        logger = logging.getLogger("jaxrl_offline")
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def json_of(*arguments):
    result = command(*arguments, "--json")
    assert result.returncode == 0, result.stderr

    def reject(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads(result.stdout, parse_constant=reject)


def start(*arguments, first="", **options):
    """`first` is code for the new process to run before the command."""
    program = ["-c", f"{first}\nfrom jaxrl_offline.cli import main\nmain()"] if first else ["-m", "jaxrl_offline"]
    line = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
