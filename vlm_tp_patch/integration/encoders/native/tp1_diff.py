"""Finds how a sharded tower differs from the one that vLLM builds at TP=1: which sizes, and which weights.

Only the model's constructor knows how to build its towers. So it runs a second time, for one rank and on the meta
device, where it takes no memory. The result is compared with the real towers and then dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from ....distributed.sync import Unsupported, cause
from ....encoder import pytree
from ....encoder.overrides import Override
from ....encoder.replica import NativeTower
from ....encoder.unshard import Shard
from ....patching.edits import Edits
from ...compat import tower_marks
from ...compat.collectives import single_rank_group
from ...compat.config_view import VllmConfigView
from ...compat.layers import is_plain_linear, is_plain_parallel_embedding, is_skipped, language_parts
from ...compat.loading import count_as_compiled, keep_scalars_readable


class _StopBuilding(BaseException):
    """Leaves the constructor early. It is no Exception, so that the model's own handlers let it through."""


class _NoStatefulLayers(dict[str, Any]):
    """In place of vLLM's table of layers with a KV cache, which must not learn of a second set."""

    def __setitem__(self, name: str, layer: Any) -> None:
        raise _StopBuilding


def build_at_tp1(
    construct: Callable[[], nn.Module],
    interface: Any,
    model: nn.Module,
    marked: list[nn.Module],
    config: VllmConfigView,
) -> dict[nn.Module, nn.Module]:
    """Return the TP=1 version of each of the `marked` towers of `model`, as far as `construct` gets.

    It is stopped after the last tower. A decoder that comes before that is built as a stub without layers.
    """

    def stop_if_done() -> None:
        if len(built) == len(marked):
            raise _StopBuilding

    @contextmanager
    def mark_tower(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
        with original(*args, **kwargs):
            yield
        stop_if_done()

    def mark_language_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stop_if_done()
        return original(*args, **kwargs)

    def init_stub(real: nn.Module, _: Any, stub: nn.Module, *args: Any, **kwargs: Any) -> None:
        stop_if_done()
        nn.Module.__init__(stub)
        vars(stub).update({name: value for name, value in vars(real).items() if not name.startswith("_")})
        count_as_compiled(edits)

    decoders = _decoders(model, config)
    with tower_marks.following(interface) as built, Edits() as edits, single_rank_group(), torch.device("meta"):
        edits.set(config.get("compilation_config"), "static_forward_context", _NoStatefulLayers())
        edits.wrap(nn.Module, "to", lambda _, module, *args, **kwargs: module)  # nothing can leave the meta device
        keep_scalars_readable(edits)
        edits.wrap(interface, tower_marks.MARK, mark_tower)
        edits.wrap(interface, "_mark_language_model", mark_language_model)
        for decoder in decoders:
            edits.wrap(type(decoder), "__init__", partial(init_stub, decoder))
        try:
            with suppress(_StopBuilding):
                construct()
        except Exception as error:
            raise Unsupported(f"building it for one rank raised {cause(error)}") from None
    return dict(zip(marked, built))


def _decoders(model: nn.Module, config: VllmConfigView) -> list[nn.Module]:
    """Return the language model's parts with a KV cache, one of each class. A placeholder may hold one."""
    parts = [vars(part).get("module") if is_skipped(part) else part for part in language_parts(model)]
    return list({type(part): part for part in parts if part is not None and config.has_state(part)}.values())


def compare(tower: nn.Module, at_tp1: nn.Module, world_size: int) -> NativeTower:
    """Return the plain attributes in which `at_tp1` differs, and the weights of which `tower` holds a shard."""
    sharded, full = dict(tower.named_modules()), dict(at_tp1.named_modules())
    if {name: type(module) for name, module in sharded.items()} != {
        name: type(module) for name, module in full.items()
    }:
        raise Unsupported("for one rank, vLLM builds it of other layers")
    settings, shards = [], []
    for path, module in sharded.items():
        for name, value in vars(full[path]).items():
            local = vars(module).get(name, value)
            if not name.startswith("_") and _is_plain(value) and _is_plain(local) and local != value:
                settings.append(Override(module, name, value))
        full_tensors = {**full[path]._parameters, **full[path]._buffers}
        for name, part in {**module._parameters, **module._buffers}.items():
            full_tensor = full_tensors.get(name)
            if name == "weight" and is_plain_parallel_embedding(module):  # padded, a shard may have the full length
                shards.append(Shard(module, name, 0, (len(module.weight),)))
            elif part is not None and full_tensor is not None and part.shape != full_tensor.shape:
                shards.append(_linear_shard(module, path, name, full_tensor.shape, world_size))
    return NativeTower(tower, settings, shards)


def _is_plain(value: Any) -> bool:
    return all(map(pytree.is_constant, pytree.leaves(value)))


def _linear_shard(layer: Any, path: str, name: str, full_shape: Sequence[int], world_size: int) -> Shard:
    """Describe the shard of a column-parallel layer, which holds a part of each output, or of a row-parallel one."""
    if is_plain_linear(layer) and name in ("weight", "bias"):
        shape = tuple(getattr(layer, name).shape)
        sections_by_axis = [tuple(getattr(layer, "output_partition_sizes", ())), shape[1:]][: len(shape)]
        for axis, sections in enumerate(sections_by_axis):
            gathered = (*shape[:axis], shape[axis] * world_size, *shape[axis + 1 :])
            if sum(sections) == shape[axis] and gathered == tuple(full_shape):
                return Shard(layer, name, axis, sections)
    raise Unsupported(f"the ranks' shards of {path}.{name} are quantized, or can't simply be concatenated")
