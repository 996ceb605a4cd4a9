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
Replace = Callable[[Any, str, Any, Any], None]  # (holder, name, old, new): puts `new` only where `old` still is


def need(owner: Any, *names: str) -> Any:
    """Return the first of the attributes `names` that `owner` has, or raise UnsupportedTarget."""
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    raise UnsupportedTarget(f"{getattr(owner, '__name__', type(owner).__name__)} has no {' or '.join(names)}")


class Edit:
    """One change: the patch `owner` has set the attribute or key `name` of `holder` from `before` to `after`."""

    def __init__(self, owner: str, holder: Any, name: str, before: Any, after: Any, replace: Replace) -> None:
        self.owner, self.holder, self.name = owner, holder, name
        self.before, self.after, self.replace = before, after, replace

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
    """One patch's edits. Patches that may edit the same thing use one `undo_log`: all live edits, oldest first."""

    def __init__(
        self, owner: str = "", undo_log: list[Edit] | None = None, on_error: Callable[[Exception], None] | None = None
    ) -> None:
        self.owner, self.active, self._on_error = owner, True, on_error
        self._undo_log = [] if undo_log is None else undo_log
        self._edits: list[Edit] = []

    def set(self, holder: Any, name: str, value: Any) -> None:
        self._make(holder, name, _uninherited_attribute(holder, name), value, _replace_attribute)

    def set_item(self, mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
        self._make(mapping, key, mapping.get(key, _MISSING), value, _replace_item)

    def wrap(self, holder: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls of a function, method or property through `wrapper(original, *args, **kwargs)`."""
        found = need(holder, name)
        if isinstance(holder, type):
            member = inspect.getattr_static(holder, name)
            self.set(holder, name, wrappers.around_member(holder, member, wrapper, lambda: self.active))
        elif isinstance(holder, ModuleType):
            wrapped = wrappers.around_function(found, wrapper, lambda: self.active)
            self._make(holder, name, found, wrapped, _replace_global)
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
        """Report an error in the block, unless it is `fatal`, and go on after it to stock's code. Also a decorator."""
        try:
            yield
        except fatal:
            raise
        except Exception as error:
            self.fail(error)

    def undo(self) -> None:
        """Restore what is still ours. A wrapper that someone has built on stays, and passes its calls through."""
        self.active = False
        while self._edits:
            edit = self._edits.pop()
            later = self._undo_log[self._undo_log.index(edit) + 1 :]
            self._undo_log.remove(edit)
            above = next((other for other in later if other.holder is edit.holder and other.name == edit.name), None)
            if above is None:
                edit.replace(edit.holder, edit.name, edit.after, edit.before)
            elif _same(above.before, edit.after):  # another of our patches: its undo now goes back past this edit
                above.before = edit.before

    def __enter__(self) -> Edits:
        """Keep the edits only for a `with` block."""
        return self

    def __exit__(self, *_: Any) -> None:
        self.undo()

    def _make(self, holder: Any, name: str, before: Any, after: Any, replace: Replace) -> None:
        replace(holder, name, before, after)
        edit = Edit(self.owner, holder, name, before, after, replace)
        self._undo_log.append(edit)
        self._edits.append(edit)


def _same(a: Any, b: Any) -> bool:
    """Compare by identity, since a proxy equals what it wraps. Strings go by value: os.environ makes new ones."""
    return a is b or (type(a) is type(b) is str and a == b)


def _uninherited_attribute(holder: Any, name: str) -> Any:
    return vars(holder).get(name, _MISSING) if hasattr(holder, "__dict__") else getattr(holder, name)


def _replace_attribute(holder: Any, name: str, old: Any, new: Any) -> None:
    if not _same(_uninherited_attribute(holder, name), old):
        return
    if new is _MISSING:
        delattr(holder, name)
    else:
        setattr(holder, name, new)


def _replace_item(mapping: Any, key: str, old: Any, new: Any) -> None:
    if not _same(mapping.get(key, _MISSING), old):
        return
    if new is _MISSING:
        del mapping[key]
    else:
        mapping[key] = new


def _replace_global(home: ModuleType, name: str, old: Any, new: Any) -> None:
    """Replace a function throughout its package, whose other modules may hold it by `from home import name`."""
    package = home.__name__.partition(".")[0]
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == package and getattr(module, "__dict__", {}).get(name) is old:
            setattr(module, name, new)
