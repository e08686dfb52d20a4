"""Offline reinforcement learning in JAX: train many seeds at once, restore them, evaluate them."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl_offline.api import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    # JAX loads on first use: --help stays instant, and the command line can configure devices beforehand.
    if name == "__all__" or not name.startswith("_"):
        api = import_module("jaxrl_offline.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(import_module("jaxrl_offline.api").__all__)
