"""Draws random test inputs without disturbing the caller's generators, and notices a call that draws."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from ...context import scoped

CPU = torch.device("cpu")
_generator: ContextVar[torch.Generator | None] = ContextVar("the sandbox's generator", default=None)


def noise(shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device = CPU) -> torch.Tensor:
    """Return normal noise, equal on all ranks. Each call gets the same values, except inside `cpu_sandbox`."""
    generator = _generator.get() or torch.Generator(device).manual_seed(0)
    return torch.randn(shape, dtype=dtype, device=device, generator=generator)


@contextmanager
def cpu_sandbox() -> Iterator[None]:
    """Work on the CPU, seeded and without gradients, and leave the caller's random numbers alone."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        with scoped(_generator, torch.default_generator.manual_seed(0)):
            yield


class RandomState:
    """A snapshot of torch's generators, on the CPU and on `device`."""

    def __init__(self, device: torch.device) -> None:
        gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        self.generators = [torch.default_generator, *gpu]
        self.states = [generator.get_state() for generator in self.generators]

    def has_moved(self) -> bool:
        return any(not torch.equal(g.get_state(), state) for g, state in zip(self.generators, self.states))

    def restore(self) -> None:
        for generator, state in zip(self.generators, self.states):
            generator.set_state(state)


class EveryRandomState(RandomState):
    """A snapshot of Python's and NumPy's generators too, which take too long to read on every call."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.python, self.numpy = random.getstate(), _numpy_state()

    def has_moved(self) -> bool:
        return super().has_moved() or random.getstate() != self.python or self.numpy not in (None, _numpy_state())

    def restore(self) -> None:
        super().restore()
        random.setstate(self.python)
        if self.numpy:
            sys.modules["numpy.random"].set_state(self.numpy)


def _numpy_state() -> Any:
    if "numpy.random" not in sys.modules:
        return None
    name, keys, *rest = sys.modules["numpy.random"].get_state()
    return (name, keys.tolist(), *rest)


@contextmanager
def left_as_found(device: torch.device) -> Iterator[None]:
    """Restore every generator after the `with` block, so that the caller's next random numbers are the same."""
    before = EveryRandomState(device)
    try:
        yield
    finally:
        before.restore()
