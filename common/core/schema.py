"""Dataclasses are the config's schema: build them from plain values, checking each against its type."""

import dataclasses
import difflib
import reprlib
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from common.core.errors import UserError, require

T = TypeVar("T")


class Rule(NamedTuple):
    text: str
    holds: Callable[[Any], bool]


Count = Annotated[int, Rule("at least 1", lambda value: value >= 1)]
Whole = Annotated[int, Rule("0 or more", lambda value: value >= 0)]
Positive = Annotated[float, Rule("above 0", lambda value: value > 0)]
Weight = Annotated[float, Rule("0 or more", lambda value: value >= 0)]
Fraction = Annotated[float, Rule("at least 0 and below 1", lambda value: 0 <= value < 1)]
Free = Annotated[T, "free"]  # a data or model key that may change when a run resumes


def leaves(schema: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted name, type and default of every key."""
    hints = get_type_hints(schema, include_extras=True)
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from leaves(hints[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, hints[field.name], field.default


def is_free(hint: Any) -> bool:
    return "free" in getattr(hint, "__metadata__", ())


def check_keys(schema: Any, values: dict, prefix: str = "") -> None:
    """Refuse the first unknown key, and suggest the nearest one from any section."""
    keys = [key for key, _, _ in leaves(schema)]
    for name, value in values.items():
        key = f"{prefix}{name}"
        require("." not in str(name), f"write {key} as nested sections; dots are for the command line")
        if any(known.startswith(key + ".") for known in keys):
            require(value is None or isinstance(value, dict), f"{key} must be a section of keys")
            check_keys(schema, value or {}, key + ".")
        elif key not in keys:
            while isinstance(value, dict) and value:  # a misspelt section: judge it by its first key
                name, value = next(iter(value.items()))
                key += f".{name}"
            misplaced = [known for known in keys if known.split(".")[-1] == name]
            nearest = difflib.get_close_matches(key, misplaced or keys, n=1, cutoff=0)[0]
            raise UserError(f"unknown key {key}; did you mean {nearest}?")


def convert(hint: Any, value: Any, key: str = "") -> Any:
    """`value` as the type `hint`, or an error that names `key`."""
    origin, arguments, shown = get_origin(hint), get_args(hint), reprlib.repr(value)
    if origin is Annotated:
        value = convert(arguments[0], value, key)
        for rule in (rule for rule in arguments if isinstance(rule, Rule)):
            require(rule.holds(value), f"{key} must be {rule.text}, not {value}")
        return value
    if origin in (Union, UnionType):
        (kind,) = (kind for kind in arguments if kind is not NoneType)
        return None if value is None else convert(kind, value, key)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        hints, prefix = get_type_hints(hint, include_extras=True), key and key + "."
        return hint(**{name: convert(hints[name], item, prefix + name) for name, item in (value or {}).items()})
    require(value is not None, f"{key} needs a value")
    if origin is Literal:
        require(value in arguments, f"{key} must be one of {', '.join(arguments)}, not {shown}")
        return value
    if origin is tuple:
        require(isinstance(value, list | tuple), f"{key} must be a list in [brackets], not {shown}")
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        require(len(value) == len(kinds), f"{key} must be a list of {len(kinds)}, not {shown}")
        return tuple(convert(kind, item, key) for kind, item in zip(kinds, value, strict=True))
    if hint in (int, float):
        try:
            number = Decimal(value if isinstance(value, str) else shown)
        except InvalidOperation:
            raise UserError(f"{key} must be a number, not {shown}") from None
        require(number.is_finite() and number.adjusted() < 20, f"{key} must be finite and below 1e20, not {shown}")
        require(hint is float or number == number.to_integral_value(), f"{key} must be a whole number, not {shown}")
        return hint(number)
    require(isinstance(value, hint), f"{key} must be {'true or false' if hint is bool else 'text'}, not {shown}")
    return value
