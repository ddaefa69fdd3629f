"""Arguments and fields that have been renamed still answer to their released names."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


def keep_released_names(module: dict[str, Any], **released: str) -> None:
    """Amend the functions, methods and named tuples that a module defines. Pass its `globals()`, then new="old"."""
    for name, value in list(module.items()):
        if getattr(value, "__module__", None) != module["__name__"]:
            continue
        if inspect.isfunction(value):
            module[name] = _with_released_keywords(value, released)
        elif inspect.isclass(value):
            _amend_class(value, released)


def _amend_class(cls: Any, released: dict[str, str]) -> None:
    for name, value in list(vars(cls).items()):
        if inspect.isfunction(value):
            setattr(cls, name, _with_released_keywords(value, released))
    current = {released[field]: field for field in getattr(cls, "_fields", ()) if field in released}
    if current:
        cls.__new__ = staticmethod(_with_released_keywords(cls.__new__, released))
        cls._replace = _translating(cls._replace, current)
    for old, new in current.items():
        setattr(cls, old, getattr(cls, new))


def _with_released_keywords(function: Callable, released: dict[str, str]) -> Callable:
    """It shows the released signature, and takes either name of an argument."""
    signature = inspect.signature(function)
    current = {released[name]: name for name in signature.parameters if name in released}
    if not current:
        return function
    amended = _translating(function, current)
    parameters = [each.replace(name=released.get(name, name)) for name, each in signature.parameters.items()]
    amended.__signature__ = signature.replace(parameters=parameters)
    return amended


def _translating(function: Callable, current: dict[str, str]) -> Any:
    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **{current.get(name, name): value for name, value in keywords.items()})

    return call
