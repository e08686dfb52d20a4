"""The progress bar, on standard error."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(show: bool, **options: Any) -> tqdm:
    # A job's log file should not fill with redraws.
    return tqdm(disable=not show, mininterval=0.2 if sys.stderr.isatty() else 10, **options)
