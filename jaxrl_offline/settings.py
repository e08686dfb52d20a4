"""Setting types with their ranges, and validation of the dataclasses that declare them."""

import ast
import dataclasses
import functools
import inspect
import operator
import textwrap
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Annotated, Any, ParamSpec, TypeVar, Union, get_args, get_origin

from flax import struct
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    validate_call,
)

from jaxrl_offline.descriptions import describe, recalled
from jaxrl_offline.errors import InputError, check_known, shortened
from jaxrl_offline.user_code import Named

T = TypeVar("T")
P = ParamSpec("P")
MAX_TRIALS = 4096
_LARGEST_FLOAT32 = 3.4e38


def _reject_bools_and_functions(value: Any) -> Any:
    # YAML reads "yes" and "on" as True, which would otherwise pass as 1.
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    if callable(value):
        raise ValueError("input should be a number. A schedule for the learning rate goes inside the optimizer")
    return value


def _reject_overflow(value: float) -> float:
    if abs(value) > _LARGEST_FLOAT32:
        raise ValueError(f"input should fit a 32-bit float, which reaches {_LARGEST_FLOAT32}")
    return value


_number = BeforeValidator(_reject_bools_and_functions)
_float32 = AfterValidator(_reject_overflow)

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _float32, _number]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _float32, _number]
Fraction = Annotated[float, Field(ge=0, le=1), _number]
Rate = Annotated[float, Field(gt=0, le=1), _number]
Level = Annotated[float, Field(gt=0, lt=1), _number]
Count = Annotated[int, Field(ge=1, le=10**9), _number]
Budget = Annotated[int, Field(ge=0, le=10**9), _number]
Bins = Annotated[int, Field(ge=2, le=1000), _number]
Size = Annotated[int, Field(ge=1, le=65_536), _number]
Seed = Annotated[int, Field(ge=0, le=10**9), _number]
TrialCount = Annotated[int, Field(ge=1, le=MAX_TRIALS), _number]
Finite = Annotated[float, Field(allow_inf_nan=False), _float32, _number]
Refits = Annotated[int, Field(ge=5, le=1000), _number]
EnsembleSize = Annotated[int, Field(ge=1, le=1000), _number]
UnrolledSteps = Annotated[int, Field(ge=1, le=100), _number]
ReturnSteps = Annotated[int, Field(ge=1, le=1000), _number]
Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=8192), _number], ...], Field(max_length=16)]
CodeName = Annotated[str, WrapValidator(lambda name, check: name if isinstance(name, Named) else check(name))]
"""Text that keeps any code which it carries, where pydantic would make a plain copy."""

UNCHECKED = GetPydanticSchema(lambda _, make: make(Any))
"""Marks a policy, a run or a model that a function checks itself. `SkipValidation` would read its fields' types."""


def static(default: T) -> T:
    """Declare a setting that changes shapes or control flow, so that it is compiled in and not traced."""
    return struct.field(pytree_node=False, default=default)


def parse_settings(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Build the dataclass `cls`, refusing unknown names and values out of range."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    check_known(values, [field.name for field in fields], prefix)
    # A default that is code, such as a function, needs no rebuilding from its description.
    code = {field.name: describe(field.default) for field in fields if callable(field.default)}
    given = {name: recalled(value) for name, value in values.items() if name not in code or value != code[name]}
    try:
        return _validator(cls).validate_python(given)  # type: ignore[arg-type]
    except ValidationError as error:
        raise _refusal(error, str(error.errors()[0]["loc"][0]), values, prefix) from None


@functools.lru_cache(maxsize=128)
def _validator(cls: type) -> TypeAdapter[Any]:
    """Return a class's validator, which takes far longer to build than to use. A sweep uses it for each setting."""
    return TypeAdapter(cls)


def settings_of(instance: Any) -> dict[str, Any]:
    """Return a dataclass's settings as plain values that survive a trip through JSON."""
    return {name: describe(value) for name, value in _values_of(instance).items()}


def validated(instance: T, prefix: str = "") -> T:
    """Check a dataclass that was built in Python. Its constructor cannot: JAX also calls that with tracers."""
    return parse_settings(type(instance), _values_of(instance), prefix)


def validating(function: Callable[P, T]) -> Callable[P, T]:
    """Make a public function check its arguments against their annotations, and refuse a bad one by name.

    Annotate with `pydantic.SkipValidation` what the function checks itself, such as a log or a policy.
    """
    signature = inspect.signature(function)

    # Only the arguments go through pydantic, so that an error from inside the function is never taken for theirs.
    @functools.wraps(function)
    def arguments_of(*arguments: Any, **keywords: Any) -> Any:
        return arguments, keywords

    checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True, defer_build=True))(arguments_of)

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> T:
        check_known(keywords, signature.parameters)
        given = signature.bind(*arguments, **keywords).arguments
        try:
            arguments, keywords = checked(*arguments, **keywords)
        except ValidationError as error:
            place = error.errors()[0]["loc"][0]
            raise _refusal(error, list(given)[place] if isinstance(place, int) else place, given) from None
        return function(*arguments, **keywords)

    plain = [each.replace(annotation=_without_checks(each.annotation)) for each in signature.parameters.values()]
    wrapper.__signature__ = signature.replace(parameters=plain)  # type: ignore[attr-defined]
    return wrapper


def _without_checks(annotation: Any) -> Any:
    """Return an annotation without pydantic's parts, which would drown the types in what `help` shows."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _without_checks(parts[0])
    return functools.reduce(operator.or_, map(_without_checks, parts)) if origin is Union else annotation


class DocstringWithSettings:
    """This stands in for a dataclass's `__doc__`, and adds what each setting means, so that `help` shows that.

    Python keeps no docstring of a field, so they are read from the source, and only when somebody asks.
    """

    def __init__(self, docstring: str | None) -> None:
        self.docstring = inspect.cleandoc(docstring or "")

    def __get__(self, instance: Any, cls: type) -> str:
        meanings = meanings_of(cls)
        entries = (f"{field.name}: {meanings.get(field.name, '')}" for field in dataclasses.fields(cls))
        lines = (textwrap.fill(entry, 110, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries)
        return "\n".join([self.docstring, "", "Settings:", *lines])


@functools.lru_cache(maxsize=128)
def meanings_of(cls: type) -> dict[str, str]:
    """Return the docstrings of a class's settings. A subclass that only changes a default inherits its docstring."""
    return {name: text for base in reversed(cls.__mro__) for name, text in _field_docstrings(base)}


def _field_docstrings(cls: type) -> Iterator[tuple[str, str]]:
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    except (OSError, TypeError):  # It is built in, or was typed at a prompt.
        return
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                yield name, " ".join(text.split())


def _values_of(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def _refusal(error: ValidationError, name: str, values: Mapping[str, Any], prefix: str = "") -> InputError:
    first = error.errors()[0]
    if isinstance(refusal := first.get("ctx", {}).get("error"), InputError):
        return refusal
    cause = "input should be a list, such as [64,64]" if first["type"] == "tuple_type" else first["msg"]
    cause = cause.removeprefix("Value error, ").removesuffix(".")
    return InputError(
        f'Setting "{prefix}{name}" is {shortened(repr(values.get(name)))}: {cause[0].lower()}{cause[1:]}.'
    )
