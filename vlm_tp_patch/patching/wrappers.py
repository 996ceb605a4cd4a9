"""Puts a wrapper around a function, method or property, and keeps it the kind of thing that it was.

The result is a plain function, not wrapt's FunctionWrapper: with wrapt 1.16 and 2.5 alike, that one can't be pickled,
which is how vLLM sends functions to its workers, and a property inside it is no longer a property.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

Function = Callable[..., Any]


def around_function(original: Function, wrapper: Function, is_active: Callable[[], bool]) -> Function:
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active() else original(*args, **kwargs)

    return wrapped


def around_member(cls: type, member: Any, wrapper: Function, is_active: Callable[[], bool]) -> Any:
    """Wrap `member`, a raw entry in the `__dict__` of `cls` or of a base.

    It may be another plugin's proxy, which learns its instance or class only by being bound to it. So it is called
    through `__get__`, as Python would call it, and never taken apart.
    """

    def on_instance(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return member.__get__(instance, type(instance))(*args, **kwargs)

    def on_class(actual: type, /, *args: Any, **kwargs: Any) -> Any:
        return member.__get__(None, actual)(*args, **kwargs)

    def read(instance: Any) -> Any:
        return member.__get__(instance, type(instance))

    def around(call: Function, like: Any) -> Function:
        return around_function(functools.wraps(like)(call), wrapper, is_active)

    if type(member) is FunctionType:
        return around_function(member, wrapper, is_active)
    if isinstance(member, staticmethod):
        return staticmethod(around_function(member.__get__(None, cls), wrapper, is_active))
    if isinstance(member, classmethod):
        return classmethod(around(on_class, like=member.__func__))
    if isinstance(member, property):
        return member.getter(around(read, like=member.fget))
    return around(on_instance, like=member)
