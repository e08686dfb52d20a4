"""Measure a command in a process of its own. Linux."""

import os
import subprocess
import sys
import time


def seconds_and_gigabytes(line: list) -> tuple[float, float]:
    """Wall time and peak resident memory."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(line, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, line))}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
