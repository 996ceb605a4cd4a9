"""Lets MiniCPM-V 2.0 be built."""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType, SimpleNamespace
from typing import Any

from ...patching.edits import Edits, need
from ...patching.patch import NotNeeded, UnsupportedTarget
from . import probes


def lora_tables(module: ModuleType, edits: Edits) -> None:
    """Give version 2.0 the empty tables that the dispatching class merges into its own."""
    dispatcher = need(module, "MiniCPMV")
    if dispatcher.__new__ is object.__new__:
        raise NotNeeded("one class serves every version")
    model_class = need(module, "MiniCPMV2_0", "MiniCPMV2")
    members = {name: getattr(dispatcher, name, None) for name in dir(dispatcher) if not name.startswith("_")}
    tables = {name: type(value) for name, value in members.items() if type(value) in (dict, list)}

    def add_tables(to: Edits, names: Iterable[str]) -> None:
        for name in names:
            to.set(model_class, name, tables[name]())

    def starts_with(names: Iterable[str]) -> bool:
        with Edits() as temporary:
            add_tables(temporary, names)
            temporary.set(model_class, "__init__", lambda *_, **__: None)
            bare_dispatcher = SimpleNamespace(**{name: kind() for name, kind in tables.items()})
            return isinstance(_dispatch_version_2(dispatcher, bare_dispatcher), model_class)

    if starts_with(()):
        raise NotNeeded("no attribute is missing")
    lacking = {name for name in tables if not hasattr(model_class, name)}
    if not starts_with(lacking):
        raise UnsupportedTarget("the choice of MiniCPM-V's version has changed: a probe does not reach version 2.0")
    add_tables(edits, sorted(name for name in lacking if not starts_with(lacking - {name})))


def _dispatch_version_2(dispatcher: Any, bare_dispatcher: Any) -> Any:
    """Return the model that the dispatcher picks for version 2.0, or None if an attribute is missing."""
    with probes.of("the choice of MiniCPM-V's version"):
        config = probes.config_argument(dispatcher.__new__, SimpleNamespace(version=2.0))
        try:
            return probes.call(dispatcher.__new__, bare_dispatcher, **config)
        except AttributeError:
            return None
