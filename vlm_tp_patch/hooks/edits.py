"""The changes that one patch makes, kept so that they can be undone."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, MutableMapping
from types import ModuleType
from typing import Any

from .patch import Unsupported

_MISSING: Any = object()


def need(owner: Any, *names: str) -> Any:
    """The first of the attributes `names` that `owner` has."""
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    raise Unsupported(f"{getattr(owner, '__name__', type(owner).__name__)} has no {' or '.join(names)}")


class Edits:
    def __init__(self) -> None:
        self.active = True
        self._undo: list[Callable[[], None]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _MISSING) if hasattr(owner, "__dict__") else getattr(owner, name)
        setattr(owner, name, value)
        self._undo.append(lambda: delattr(owner, name) if before is _MISSING else setattr(owner, name, before))

    def set_item(self, mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
        before = mapping.get(key, _MISSING)
        mapping[key] = value

        def undo() -> None:
            if mapping.get(key) == value:  # a later change by someone else stands
                mapping.pop(key) if before is _MISSING else mapping.update({key: before})

        self._undo.append(undo)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls of a function, method or property through `wrapper(original, *args, **kwargs)`."""
        need(owner, name)
        found = inspect.getattr_static(owner, name)
        kind = type(found) if isinstance(found, (staticmethod, classmethod, property)) else None
        original = found if kind is None else found.fget if kind is property else found.__func__

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if self.active else original(*args, **kwargs)

        if isinstance(owner, ModuleType):  # other modules may hold it from `from owner import name`
            _rebind(owner, name, original, wrapped)
            self._undo.append(lambda: _rebind(owner, name, wrapped, original))
        else:
            self.set(owner, name, wrapped if kind is None else kind(wrapped))  # type: ignore[arg-type]

    def after(self, owner: Any, name: str, then: Callable[[Any], None]) -> None:
        """Call `then(self)` each time the method has run."""

        def wrapper(original: Callable[..., Any], instance: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(instance, *args, **kwargs)
            then(instance)
            return result

        self.wrap(owner, name, wrapper)

    def undo(self) -> None:
        self.active = False
        while self._undo:
            self._undo.pop()()


def _rebind(home: ModuleType, name: str, old: Any, new: Any) -> None:
    package = home.__name__.partition(".")[0]
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == package and getattr(module, "__dict__", {}).get(name) is old:
            setattr(module, name, new)
