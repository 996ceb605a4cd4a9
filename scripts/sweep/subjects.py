"""A tower that is ready for the ranks: rough weights, its calls, and what the unsplit model answers to each."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .arithmetic import Arithmetic
from .compare import BOUND, float_tensors, relative_error

CALL_SEED = 1
LEAST_RESPONSE = 100 * BOUND  # of an output to other pixels
MOST_ROUNDING = BOUND / 2
PRODUCTS = (nn.Linear, nn.modules.conv._ConvNd)


class NotTried(Exception):
    """The unsplit tower can't be built or called, or its output could not show a fault."""


@dataclass
class Call:
    name: str
    pixels: torch.Tensor
    options: dict = field(default_factory=dict)
    method: str = "__call__"
    only_on_ranks: int | None = None
    may_refuse: bool = False  # a ValueError on every rank is right too
    expected: Any = None
    unsplit_work: int = 0

    def on(self, model: nn.Module, pixels: torch.Tensor | None = None) -> Any:
        """With inputs of its own, since a model may change them, and always from the same random state."""
        pixels, options = (self.pixels if pixels is None else pixels).clone(), copy.deepcopy(self.options)
        torch.default_generator.manual_seed(CALL_SEED)
        with torch.no_grad():
            return getattr(model, self.method)(pixels, **options)


@dataclass
class Subject:
    name: str
    models: list[tuple[nn.Module, list[Call]]] = field(default_factory=list)
    calls_left_out: dict[str, str] = field(default_factory=dict)

    def add(self, model: nn.Module, calls: list[Call]) -> None:
        """Keeps the calls that the unsplit model takes, with its answers.

        A copy answers them: a call for optional outputs leaves hooks behind, which a freshly loaded model lacks.
        """
        unsplit, taken = copy.deepcopy(model), []
        for call in calls:
            try:
                with Arithmetic() as arithmetic:
                    call.expected = call.on(unsplit)
            except Exception as error:
                self.calls_left_out[call.name] = one_line(error)
            else:
                call.unsplit_work = arithmetic.products
                taken.append(call)
        if taken:
            self.models.append((model, taken))


def calls_with_an_idle_rank(arguments) -> list[Call]:
    """One item fewer than there are ranks. `arguments(count)` gives the pixels and the options."""
    return [Call("an idle rank", *arguments(ranks - 1), only_on_ranks=ranks) for ranks in (2, 3)]


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return (text if isinstance(error, NotTried) else f"{type(error).__name__}: {text}")[:160]


@torch.no_grad()
def roughen(model: nn.Module, call: Call) -> None:
    """Fresh norms, biases and layer scales are ones and zeros, which hide faults. Raises if `call` fails."""
    model.eval().requires_grad_(False)
    matrices = {id(layer.weight) for layer in model.modules() if isinstance(layer, PRODUCTS)}
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            continue
        if id(parameter) in matrices:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
        elif name.endswith("logit_scale"):  # starts at log(10), where the softmax magnifies rounding
            parameter.normal_(1, 0.2)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.1 if name.endswith("bias") else 0.2)
    for layer in model.modules():
        if getattr(layer, "running_var", None) is not None:
            layer.running_mean.normal_(std=0.1)
            layer.running_var.uniform_(0.8, 1.25)
    _level_activations(model, call)
    _check_that_faults_would_show(model, call)


def _level_activations(model: nn.Module, call: Call) -> None:
    """Scales each product to an output of about 1, so that the signal neither dies nor saturates with depth."""

    def level(layer, inputs, output):
        if not torch.is_tensor(output) or not 0 < (size := float(output.square().mean().sqrt())) < float("inf"):
            return output
        for parameter in layer.parameters(recurse=False):
            parameter.div_(size)
        return output / size

    hooks = [layer.register_forward_hook(level) for layer in model.modules() if isinstance(layer, PRODUCTS)]
    try:
        call.on(model)
    finally:
        for hook in hooks:
            hook.remove()


def _check_that_faults_would_show(model: nn.Module, call: Call) -> None:
    outputs = float_tensors(call.on(model))
    if not outputs or not all(output.isfinite().all() for output in outputs):
        raise NotTried("its output is not finite")

    def changes(pixels):
        return list(map(relative_error, float_tensors(call.on(model, pixels)), outputs))

    if changes(call.pixels + torch.rand_like(call.pixels) - 0.5)[0] < LEAST_RESPONSE:
        raise NotTried("its output hardly depends on the pixels")
    if max(changes(call.pixels.nextafter(torch.randn_like(call.pixels)))) > MOST_ROUNDING:
        raise NotTried("its own rounding comes too near the bound")
