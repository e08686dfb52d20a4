"""This module chooses between code that suits a CPU and code that suits an accelerator, with the same results."""

import os
from collections.abc import Callable
from typing import TypeVar

import jax

Result = TypeVar("Result")

FORCING_VARIABLE = "JAXRL_OFFLINE_AS_ACCELERATOR"


def is_forced() -> bool:
    """Return whether the environment asks a CPU to take the accelerator's code path, as a rehearsal."""
    return os.environ.get(FORCING_VARIABLE) == "1"


def is_accelerator(device: jax.Device) -> bool:
    """Return whether the device takes the accelerator's code path."""
    return device.platform != "cpu" or is_forced()


def by_platform(*, cpu: Callable[[], Result], accelerator: Callable[[], Result]) -> Result:
    """Call whichever function suits the platform that the program is compiled for. No branch is left in it."""
    return accelerator() if is_forced() else jax.lax.platform_dependent(cpu=cpu, default=accelerator)
