"""Users' own classes and functions, which configs and run folders refer to as `MODULE:NAME`.

A run folder may come from a stranger, and importing a module runs it. So `find` looks only at code that is loaded
already, and `import_module` is for names that the user typed.
"""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from jaxrl_offline.errors import InputError, shortened

_MODULE = r"[^\W\d][\w-]*(\.[^\W\d]\w*)*"
_handed_over: dict[str, Any] = {}
"""What this process has named, so that `find` also knows what no module holds, such as a class made in a function."""
_given: dict[str, Any] = {}
"""What was asked for by `MODULE:NAME`, under that name."""
_named_modules: set[str] = set()
"""The modules that the user has named, and so trusts."""


class Named(str):
    """This is the name under which a run records a user's environment or score, and it carries that code too.

    A copy, and so whatever is read from a run's files, is plain text, which has nothing to call.
    """

    code: Any

    def __new__(cls, name: str, code: Any) -> Self:
        named = super().__new__(cls, name)
        named.code = code
        return named

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class NotImported(InputError):
    """A run needs code of the user's that this process has not loaded."""


def is_reference(value: object) -> bool:
    """Return whether a value has the form `MODULE:NAME`."""
    return isinstance(value, str) and re.fullmatch(rf"{_MODULE}:[\w.<>]+", value) is not None


def import_module(name: str) -> ModuleType:
    """Import a module that the user has named, from the installed packages or else from the current folder."""
    if not re.fullmatch(_MODULE, name) or name.endswith(".py"):
        raise InputError(f'"{shortened(name)}" is not the name of a module. For the file awac.py, write awac.')
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    importlib.invalidate_caches()
    _named_modules.add(name)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The module is there, and one of its own imports failed.
            raise
        raise InputError(
            f'There is no module "{name}". Run the command in the folder that holds it, or put that on PYTHONPATH.'
        ) from None


def load(name: str) -> Any:
    """Import the module of a `MODULE:NAME` that the user has typed, and return what the name stands for."""
    import_module(name.partition(":")[0])
    return remember(name, find(name))


def remember(name: str, code: Any) -> Any:
    """Note that code goes by this name, which an instance or a lambda could not tell by itself, and return it."""
    _given[name] = code
    return code


def given(name: str) -> Any:
    """Return what was loaded under this name, or None."""
    return _given.get(name)


def trusted(name: str) -> Any:
    """Return what a `MODULE:NAME` from a run's files stands for if the user has named it or its module, or else None.

    The result may be called. What `find` returns may not, as it can be any function that is loaded, such as `os:abort`.
    """
    module, _, attribute = name.partition(":")
    if name in _given or module not in _named_modules:
        return given(name)
    found = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    only_imported_there = hasattr(found, "__qualname__") and getattr(found, "__module__", None) != module
    return None if only_imported_there else found


def name_given_to(code: Any) -> str | None:
    """Return the name under which code was loaded, if it was."""
    return next((name for name, each in _given.items() if each is code), None)


def name_of(code: Any) -> str:
    """Return the `MODULE:NAME` of a class or function. A script goes by the name under which it could be imported."""
    module = _script_name() if code.__module__ == "__main__" else code.__module__
    public = module.partition("._")[0]  # A library may move its private modules, such as `optax._src.alias`.
    if getattr(sys.modules.get(public), code.__qualname__, None) is code:
        module = public
    name = f"{module}:{code.__qualname__}"
    _handed_over[name] = code
    return name


def find(name: str) -> Any:
    """Return what `MODULE:NAME` stands for, without importing anything.

    The name may come from a stranger's run, so check what kind of thing the result is before you call it.
    """
    module_name, _, path = name.partition(":")
    module = sys.modules.get("__main__" if module_name == _script_name() else module_name)
    found: Any = module
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # `getattr` on a lazy module would import more.
    if found is not None:
        return found
    if name in _handed_over:
        return _handed_over[name]
    if "<" in path or module_name == "__main__":
        raise NotImported(
            f'"{shortened(name)}" was defined in a function or a notebook, so it cannot be imported. Define it again, '
            "and open the run with jo.restore(path, learner=...)."
        )
    if module is None:
        raise NotImported(
            f'"{shortened(name)}" is code of your own, which a run never imports by itself. If you trust it, pass '
            f"--import {shortened(module_name)} (in Python, import it first)."
        )
    raise NotImported(f'The module "{module_name}" has no "{shortened(path)}".')


def _script_name() -> str:
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    stem = Path(getattr(main, "__file__", "")).stem
    return stem if re.fullmatch(_MODULE, stem) else "__main__"
