"""Notices that a call draws random numbers."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class RandomState:
    """Where torch's generators stand, on the CPU and on `device`."""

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
    """Python's and NumPy's too, which take too long to read on every call."""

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
    """Whatever is drawn inside, the caller's next random numbers are the same."""
    before = EveryRandomState(device)
    try:
        yield
    finally:
        before.restore()
