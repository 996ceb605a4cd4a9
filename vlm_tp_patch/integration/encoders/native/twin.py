"""Finds how a sharded tower differs from the one that vLLM builds for one rank, by building that on the meta device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ....distributed.sync import Unsupported, cause
from ....encoder import pytree
from ....encoder.overrides import Override
from ....encoder.unshard import Shard
from ....patching.edits import Edits
from ...compat import marks
from ...compat.collectives import single_rank_group
from ...compat.config_view import VllmConfigView
from ...compat.layers import (
    has_parallel_layers,
    is_plain_linear,
    is_plain_parallel_embedding,
    is_skipped,
    language_parts,
)
from ...compat.loading import count_as_compiled


class _Enough(BaseException):
    """Ends the second building after the last tower, or at a layer with a KV cache, before that registers."""


class _NoLayers(dict[str, Any]):
    def __setitem__(self, name: str, layer: Any) -> None:
        raise _Enough


def build(
    construct: Callable[[], nn.Module],
    interface: Any,
    model: nn.Module,
    marked: list[nn.Module],
    engine: VllmConfigView,
) -> dict[nn.Module, nn.Module]:
    """The twins of the `marked` towers. A language model that comes before them is built without its layers."""

    def unless_done(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(twins) == len(marked):
            raise _Enough
        return original(*args, **kwargs)

    def hollow(real: nn.Module, _: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        unless_done(nn.Module.__init__, module)
        vars(module).update({name: value for name, value in vars(real).items() if not name.startswith("_")})
        count_as_compiled(edits)

    @contextmanager
    def mark(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
        with original(*args, **kwargs):
            yield
        unless_done(lambda: None)

    decoders = _decoders(model, engine)
    with marks.following(interface) as twins, _second_building(engine) as edits:
        edits.wrap(interface, marks.MARK, mark)
        edits.wrap(interface, "_mark_language_model", unless_done)
        for kind, real in decoders.items():
            edits.wrap(kind, "__init__", partial(hollow, real))
        construct()
    return dict(zip(marked, twins))


def _decoders(model: nn.Module, engine: VllmConfigView) -> dict[type, nn.Module]:
    """The parts of the language model that have a KV cache. An encoder-only worker keeps them in placeholders."""
    parts = [vars(part).get("module") if is_skipped(part) else part for part in language_parts(model)]
    return {type(part): part for part in parts if part is not None and engine.has_state(part)}


def build_unmarked(
    construct: Callable[[], nn.Module], model: nn.Module, towers: list[nn.Module], engine: VllmConfigView
) -> dict[nn.Module, nn.Module]:
    """The twins of the sharded `towers` that come before the language model, known by where they are attached."""
    sharded = set(filter(has_parallel_layers, towers))
    places = {(type(m), name): own for m in model.modules() for name, own in m.named_children() if own in sharded}
    twins: dict[nn.Module, nn.Module] = {}

    def attach(parent: nn.Module, name: str, child: nn.Module) -> None:
        if (type(parent), name) in places:
            twins[places[type(parent), name]] = child
        if len(twins) == len(sharded):
            raise _Enough

    with nn.modules.module.register_module_module_registration_hook(attach), _second_building(engine):
        construct()
    return twins


@contextmanager
def _second_building(engine: VllmConfigView) -> Iterator[Edits]:
    with Edits() as edits, single_rank_group(), torch.device("meta"):
        edits.set(engine.get("compilation_config"), "static_forward_context", _NoLayers())
        edits.wrap(nn.Module, "to", lambda _, module, *args, **kwargs: module)  # nothing can leave the meta device
        keep_readable(edits)
        try:
            yield edits
        except _Enough:
            pass
        except Exception as error:
            raise Unsupported(f"building it for one rank raised {cause(error)}") from None


def keep_readable(edits: Edits) -> None:
    """On the meta device: towers read drop-path rates from `linspace`, and work out lengths in single numbers."""

    def on_cpu(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_number = len(args) == 1 and isinstance(args[0], int)
        return original(*args, **{"device": "cpu", **kwargs} if is_number else kwargs)

    edits.wrap(torch, "linspace", lambda original, *args, **kwargs: original(*args, **{"device": "cpu", **kwargs}))
    edits.wrap(torch, "tensor", on_cpu)


def compare(tower: nn.Module, twin: nn.Module, world_size: int) -> tuple[list[Override], list[Shard]]:
    """The twin's counts and sizes where they differ, and the weights of which the tower has a part."""
    ours, theirs = dict(tower.named_modules()), dict(twin.named_modules())
    if {name: type(own) for name, own in ours.items()} != {name: type(own) for name, own in theirs.items()}:
        raise Unsupported("for one rank, vLLM builds it of other layers")
    settings: list[Override] = []
    shards: list[Shard] = []
    for name, module in ours.items():
        for key, value in vars(theirs[name]).items():
            if not key.startswith("_") and _is_setting(value) and _differs(vars(module).get(key, value), value):
                settings.append(Override(module, key, value))
        wholes = {**theirs[name]._parameters, **theirs[name]._buffers}
        for key, part in {**module._parameters, **module._buffers}.items():
            whole = wholes.get(key)
            if key == "weight" and is_plain_parallel_embedding(module):  # padded, a part may be as long as the whole
                shards.append(Shard(module._parameters, key, 0, (len(module.weight),)))
            elif part is not None and whole is not None and part.shape != whole.shape:
                shards.append(_shard(module, key, whole.shape, world_size, name))
    return settings, shards


def _is_setting(value: Any) -> bool:
    return all(map(pytree.is_constant, pytree.leaves(value)))


def _differs(ours: Any, theirs: Any) -> bool:
    return _is_setting(ours) and ours != theirs


def _shard(layer: Any, key: str, whole: Sequence[int], world_size: int, name: str) -> Shard:
    """vLLM's linear layers hold a rank's run of their inputs, or of each of their outputs."""
    if is_plain_linear(layer) and key in ("weight", "bias"):
        part = tuple(getattr(layer, key).shape)
        for axis, runs in enumerate([tuple(getattr(layer, "output_partition_sizes", ())), part[1:]][: len(part)]):
            if sum(runs) == part[axis] and (*part[:axis], part[axis] * world_size, *part[axis + 1 :]) == tuple(whole):
                return Shard(layer._parameters, key, axis, runs)
    raise Unsupported(f"the ranks' parts of {name}.{key} are quantized, or can't simply be joined")
