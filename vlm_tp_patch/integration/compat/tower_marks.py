"""Follows a vLLM model's constructor through the blocks in which it marks its towers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from ...patching.edits import Edits

MARK = "_mark_tower_model"
Around = Callable[[int, nn.Module], AbstractContextManager[None]]  # takes the index of a mark, and the model


@contextmanager
def following(interface: Any, around: Around = lambda *_: nullcontext()) -> Iterator[dict[nn.Module, int]]:
    """Yield a dict of the finished towers, with the index of each one's mark. `around` encloses their building."""
    towers: dict[nn.Module, int] = {}
    marks = depth = 0

    @contextmanager
    def mark(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Wrap one mark. With `targets`, its block also builds the language model, and only those are the tower."""
        nonlocal marks
        number, marks, targets = marks, marks + 1, kwargs.get("targets") or ()

        def construct(stock: Callable[..., None], tower: nn.Module, *args: Any, **kwargs: Any) -> None:
            nonlocal depth
            depth += 1
            try:
                with around(number, model):
                    stock(tower, *args, **kwargs)
            finally:
                depth -= 1
            if not depth:
                towers[tower] = number

        with original(model, *args, **kwargs), Edits() as edits, nullcontext() if targets else around(number, model):
            for target in targets if isinstance(targets, tuple) else (targets,):
                edits.wrap(target, "__init__", construct)
            before = set() if targets else set(model.children())  # with targets, it may not be a module yet
            yield
        if not targets:
            towers.update((child, number) for child in model.children() if child not in before)

    with Edits() as edits:
        edits.wrap(interface, MARK, mark)
        yield towers
