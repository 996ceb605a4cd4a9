"""Validates a rewrite of one layer: it has to give stock's output on a float32 clone with random weights."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from torch import nn

from ...distributed.sync import Unsupported, cause
from ..inspect.plans import plan_for
from .clone import clone_layer
from .randomness import cpu_sandbox
from .user_hooks import LIBRARIES

T = TypeVar("T")


def validate_once(layer: nn.Module, check: Callable[[Any], T], verdicts: dict[str, T | Unsupported]) -> T:
    """Return `check(clone of layer)`, or raise Unsupported. Any error in `check` is a refusal.

    `verdicts` is the caller's cache for this `check`. Layers that differ in their weights alone have one entry.
    """
    _check_known(layer)
    key = _fingerprint(layer)
    if key not in verdicts:
        try:
            with cpu_sandbox():
                verdicts[key] = check(clone_layer(layer))
        except Unsupported as reason:
            verdicts[key] = Unsupported(str(reason))  # a copy, whose traceback does not keep the clone
        except Exception as error:  # some other kind of layer
            verdicts[key] = Unsupported(f"its validation raised {cause(error)}")
    verdict = verdicts[key]
    if isinstance(verdict, Unsupported):
        raise Unsupported(*verdict.args)  # the cached one would keep the callers' frames alive
    return verdict


def _check_known(layer: nn.Module) -> None:
    """Refuse all but library code and registered classes, since a validation covers only a few inputs."""
    for module in layer.modules():
        if module._forward_hooks or module._forward_pre_hooks:
            raise Unsupported("it has forward hooks")
        if "forward" in vars(module):
            raise Unsupported("its forward was replaced on the instance")
        if not (is_library_code(type(module).forward) or plan_for(module) or plan_for(layer)):
            raise Unsupported(f"{type(module).__name__} has a forward of its own; see register_plan()")


def is_library_code(function: Any) -> bool:
    """Tell whether `function` and all that it wraps were written in a library. A wrapper may fake `__module__`."""
    home = function.__globals__["__name__"] if type(function) is FunctionType else ""
    wrapped = getattr(function, "__wrapped__", None)
    return home.startswith(LIBRARIES) and (wrapped is None or is_library_code(wrapped))


def _fingerprint(layer: nn.Module) -> str:
    """Return a key that is equal for layers that differ in their weights alone."""
    return repr(
        [
            (
                name,
                id(type(module)),
                [(key, param.shape) for key, param in module.named_parameters(recurse=False)],
                [
                    (key, value if isinstance(value, (int, float, str, tuple)) else value is None)
                    for key, value in vars(module).items()
                    if not key.startswith("_") and key not in ("layer_idx", "drop_prob")
                ],
            )
            for name, module in layer.named_modules()
        ]
    )
