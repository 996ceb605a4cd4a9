"""Leads one thread's torch calls to `tensors`. Other threads, and torch itself, stay as they are."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from . import tensors
from .threads import Threads

Function = Callable[..., Any]
Attempt = Callable[..., Any]  # calls a shortcut with the other arguments; on None, stock's code runs
SMALL = 1 << 14  # elements

# For each trial, the torch functions that it speaks for, and what stands for each.
STEPS: dict[str, dict[Any, Any]] = {
    "copies": {
        Tensor.contiguous: tensors.contiguous,
        Tensor.reshape: tensors.reshape,
        torch.cat: tensors.cat,
        torch.concat: tensors.cat,
        torch.stack: tensors.stack,
        torch.zeros: tensors.zeros,
    },
    "arithmetic": {
        Tensor.to: tensors.cast,
        Tensor.float: lambda threads, x: tensors.cast(threads, x, torch.float32),
        **{getattr(Tensor, name): tensors.arithmetic(getattr(torch, name), False) for name in ("sub", "mul", "div")},
        **{
            getattr(Tensor, f"{name}_"): tensors.arithmetic(getattr(torch, name), True)
            for name in ("sub", "mul", "div")
        },
    },
    "torch's resize": {torch.nn.functional.interpolate: tensors.interpolate},
}
_SIGNATURES: dict[Any, inspect.Signature] = {
    step: inspect.signature(step) for steps in STEPS.values() for step in steps.values()
}


def call(shortcut: Function, *args: Any) -> Any:
    return shortcut(*args)


def may_compile(*arguments: Any) -> bool:
    """Return whether the class of an argument, such as a processor, or its module holds a compiled function.

    Dynamo guards on the stack of modes, so such a function would compile again, in a live request, once with and once
    without ours.
    """
    return any(map(_holds_compiled, map(type, arguments)))


@functools.cache
def _holds_compiled(kind: type) -> bool:
    homes = [home for base in kind.__mro__ for home in (base, sys.modules.get(base.__module__)) if home]
    marks = (vars(own) for home in homes for own in list(vars(home).values()) if type(own) is FunctionType)
    return any("_torchdynamo_orig_callable" in own and not own.get("_torchdynamo_disable") for own in marks)


class InParts(TorchFunctionMode):
    def __init__(self, threads: Threads, steps: Mapping[Function, Function], attempt: Attempt = call) -> None:
        super().__init__()
        self._threads, self._steps, self._attempt = threads, steps, attempt
        self.taken = 0  # calls, so that a trial knows that it has tried something

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():  # Dynamo traces this method too, and a compiled function has to be stock's
            return func(*args, **kwargs)
        step = self._steps.get(func)
        if step and args and not (type(args[0]) is Tensor and args[0].numel() < SMALL):
            result = self._attempt(_run, step, self._threads, args, kwargs)
            if result is not None:
                self.taken += 1
                return result
        return func(*args, **kwargs)


def _run(step: Function, threads: Threads, args: Any, kwargs: Any) -> Any:
    """A call with any further argument, such as `out` or `alpha`, is left to torch."""
    try:
        _SIGNATURES[step].bind(None, *args, **kwargs)
    except TypeError:
        return None
    return step(threads, *args, **kwargs)
