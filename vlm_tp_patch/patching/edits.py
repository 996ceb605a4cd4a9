"""The changes that patches make, kept so that they can be listed and undone."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from . import wrappers
from .patch import StrictError, UnsupportedTarget

_MISSING: Any = object()
Swap = Callable[[Any, str, Any, Any], None]  # (holder, name, old, new): puts `new` only where `old` still is


def need(owner: Any, *names: str) -> Any:
    """The first of the attributes `names` that `owner` has."""
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    raise UnsupportedTarget(f"{getattr(owner, '__name__', type(owner).__name__)} has no {' or '.join(names)}")


class Edit:
    """The patch `owner` has changed the attribute or key `name` of `holder` from `before` to `after`."""

    def __init__(self, owner: str, holder: Any, name: str, before: Any, after: Any, swap: Swap) -> None:
        self.owner, self.holder, self.name = owner, holder, name
        self.before, self.after, self.swap = before, after, swap

    @property
    def target(self) -> str:
        if isinstance(self.holder, ModuleType):
            return f"{self.holder.__name__}.{self.name}"
        if isinstance(self.holder, type):
            return f"{self.holder.__module__}.{self.holder.__qualname__}.{self.name}"
        return f"{self.name} of a {type(self.holder).__name__}"

    def __repr__(self) -> str:
        return f"<{self.owner} edits {self.target}>"


class Edits:
    """One patch's edits. Patches that may edit the same thing share a `journal`: the edits in force, oldest first."""

    def __init__(
        self, owner: str = "", journal: list[Edit] | None = None, on_error: Callable[[Exception], None] | None = None
    ) -> None:
        self.owner, self.active, self._on_error = owner, True, on_error
        self._journal = [] if journal is None else journal
        self._own: list[Edit] = []

    def set(self, holder: Any, name: str, value: Any) -> None:
        self._make(holder, name, _own_attribute(holder, name), value, _swap_attribute)

    def set_item(self, mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
        self._make(mapping, key, mapping.get(key, _MISSING), value, _swap_item)

    def wrap(self, holder: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls of a function, method or property through `wrapper(original, *args, **kwargs)`."""
        found = need(holder, name)
        if isinstance(holder, type):
            member = inspect.getattr_static(holder, name)
            self.set(holder, name, wrappers.around_member(holder, member, wrapper, lambda: self.active))
        elif isinstance(holder, ModuleType):
            self._make(holder, name, found, wrappers.around_function(found, wrapper, lambda: self.active), _swap_global)
        else:
            self.set(holder, name, wrappers.around_function(found, wrapper, lambda: self.active))

    def after(self, holder: Any, name: str, then: Callable[[Any], None]) -> None:
        """Call `then(self)` each time the method has run."""

        def wrapper(original: Callable[..., Any], instance: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(instance, *args, **kwargs)
            then(instance)
            return result

        self.wrap(holder, name, wrapper)

    def fail(self, error: Exception) -> None:
        """Report an error in the patch's own code. The registry rolls the patch back, and raises in strict mode."""
        if self._on_error is None or isinstance(error, StrictError):
            raise error
        self._on_error(error)

    @contextmanager
    def fall_back_on_error(self, *fatal: type[Exception]) -> Iterator[None]:
        """Enclose or decorate a wrapper's own part. After an error in it, the wrapper goes on to stock's code."""
        try:
            yield
        except fatal:
            raise
        except Exception as error:
            self.fail(error)

    def undo(self) -> None:
        """Restore what is still ours. A wrapper that someone has built on stays, and passes its calls through."""
        self.active = False
        while self._own:
            edit = self._own.pop()
            later = self._journal[self._journal.index(edit) + 1 :]
            self._journal.remove(edit)
            above = next((other for other in later if other.holder is edit.holder and other.name == edit.name), None)
            if above is None:
                edit.swap(edit.holder, edit.name, edit.after, edit.before)
            elif _same(above.before, edit.after):  # another of our patches: its undo now goes back past this edit
                above.before = edit.before

    def __enter__(self) -> Edits:
        """For edits that last as long as a `with` block."""
        return self

    def __exit__(self, *_: Any) -> None:
        self.undo()

    def _make(self, holder: Any, name: str, before: Any, after: Any, swap: Swap) -> None:
        swap(holder, name, before, after)
        edit = Edit(self.owner, holder, name, before, after, swap)
        self._journal.append(edit)
        self._own.append(edit)


def _same(a: Any, b: Any) -> bool:
    """Not `==`, by which a proxy equals what it wraps. But os.environ makes a new string for each look."""
    return a is b or (type(a) is type(b) is str and a == b)


def _own_attribute(holder: Any, name: str) -> Any:
    return vars(holder).get(name, _MISSING) if hasattr(holder, "__dict__") else getattr(holder, name)


def _swap_attribute(holder: Any, name: str, old: Any, new: Any) -> None:
    if not _same(_own_attribute(holder, name), old):
        return
    if new is _MISSING:
        delattr(holder, name)
    else:
        setattr(holder, name, new)


def _swap_item(mapping: Any, key: str, old: Any, new: Any) -> None:
    if not _same(mapping.get(key, _MISSING), old):
        return
    if new is _MISSING:
        del mapping[key]
    else:
        mapping[key] = new


def _swap_global(home: ModuleType, name: str, old: Any, new: Any) -> None:
    """In the whole package, since its other modules may hold the function from `from home import name`."""
    package = home.__name__.partition(".")[0]
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == package and getattr(module, "__dict__", {}).get(name) is old:
            setattr(module, name, new)
