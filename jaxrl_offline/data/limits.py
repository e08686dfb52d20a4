"""The sizes past which a log is refused."""

import psutil

from jaxrl_offline.errors import InputError

MAX_DISCRETE_ACTIONS = 1000
MAX_CATEGORIES = 1000
MAX_COLUMNS = 10_000
"""Of a table, and also of the features that its columns become."""

# Checking and converting hold up to this many copies of the data at once.
_WORKING_COPIES = 4


def memory_limit() -> int:
    return int(psutil.virtual_memory().total // _WORKING_COPIES)


def check_fits_memory(size: int, what: str = "its arrays take", remedy: str = "Use fewer episodes") -> None:
    if size > (limit := memory_limit()):
        raise InputError(
            f"{what} {size / 1e9:,.1f} GB; the limit is a quarter of this machine's memory, "
            f"{limit / 1e9:,.1f} GB. {remedy} or a larger machine."
        )
