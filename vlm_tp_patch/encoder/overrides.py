"""The one way to replace a `forward`, a submodule, a parameter or an attribute on a model's instance.

Overrides are plain data, so they can be planned first and applied once all ranks agree. They are written straight into
the owner's dict, since one call may apply hundreds and `nn.Module.__setattr__` takes microseconds.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import nn

_MISSING = object()


class Override(NamedTuple):
    owner: Any  # an object, or one of its dicts, such as a module's `_parameters`
    name: str
    value: Any

    @property
    def table(self) -> dict[str, Any]:
        """The dict that holds `name`."""
        if isinstance(self.owner, dict):
            return self.owner
        return self.owner._modules if isinstance(self.value, nn.Module) else vars(self.owner)


def is_our_override(forward: Any) -> bool:
    """Return whether this package has defined `forward`, which may be a method, a partial or a callable object.

    It goes by where the code is, and not by `__module__`, which `functools.wraps` copies to a user's wrapper.
    """
    inner = forward.func if isinstance(forward, partial) else forward
    module = getattr(inner, "__globals__", {}).get("__name__", type(inner).__module__)
    return module.partition(".")[0] == __name__.partition(".")[0]


def apply_overrides(overrides: Iterable[Override]) -> None:
    """Apply `overrides` until they are removed."""
    for override in overrides:
        override.table[override.name] = override.value


def remove_overrides(overrides: Iterable[Override]) -> None:
    """Remove overridden methods from their instances, so that the classes' methods run again."""
    for override in overrides:
        vars(override.owner).pop(override.name, None)


@contextmanager
def overridden(overrides: Iterable[Override]) -> Iterator[None]:
    """Apply `overrides` for a `with` block, and then restore the previous values."""
    entries = [(override.table, override.name, override.value) for override in overrides]
    previous = [(table, name, table.get(name, _MISSING)) for table, name, _ in entries]
    for table, name, value in entries:
        table[name] = value
    try:
        yield
    finally:
        for table, name, value in previous:
            if value is _MISSING:
                table.pop(name, None)
            else:
                table[name] = value
