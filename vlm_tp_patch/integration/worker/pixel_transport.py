"""The patch `gpu-preprocessing-engine`: an item's program and pixels travel to the engine, and on to its workers.

Only the codecs between a front end and its engine know programs. Any other encoder computes the tensor, and any other
decoder, such as the one for features that a client sends, refuses the message as stock does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch

from ...encoder import pytree
from ...patching.edits import Edits, need
from ...patching.patch import APPLIED
from ...patching.registry import registry
from ...preprocess import graph, shared_memory
from ...preprocess.recording.tensor import Deferred, Pixels, unpack
from ..compat import processing
from ..compat.introspection import lookup

PATCH, WORKER_PATCH = "gpu-preprocessing-engine", "gpu-preprocessing"
RPC, REPLAY, TRUSTED, SHARES = "vlm_tp_patch_replay_room", "_vlm_tp_replay", "_vlm_tp_trusted", "_vlm_tp_shares"
TAG = "vlm_tp_patch.program"  # where a tensor has its dtype
RING_BYTES = 8 << 20  # an idle engine sends less through vLLM's own ring in shared memory, whose pages are warm


def trust(*codecs: Any) -> None:
    for codec in filter(None, codecs):
        vars(codec)[TRUSTED] = True


def wrap_codecs() -> None:
    """No rollback undoes this, since another process may still send programs."""
    from vllm.distributed.device_communicators.shm_object_storage import MsgpackSerde
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    def encode(original: Callable[..., Any], encoder: Any, data: Any) -> Any:
        if not isinstance(data, Deferred):
            return original(encoder, data)
        packed = data.packed() if TRUSTED in vars(encoder) else None
        return (TAG, packed[0], original(encoder, packed[1])) if packed else original(encoder, data.computed())

    def decode(original: Callable[..., Any], decoder: Any, data: Any) -> Any:
        is_program = type(data) is list and len(data) == 3 and data[0] == TAG
        if is_program and (TRUSTED in vars(decoder) or decoder.decoder.type is EngineCoreRequest):
            return unpack(data[1], original(decoder, data[2]))
        return original(decoder, data)

    if not any(edit.holder is MsgpackSerde for edit in registry.edits()):
        registry.lasting.wrap(MsgpackEncoder, "_encode_nested_tensors", encode)
        registry.lasting.wrap(MsgpackDecoder, "_decode_nested_tensors", decode)
        registry.lasting.after(MsgpackSerde, "__init__", lambda serde: trust(serde.encoder, serde.mm_decoder))


def apply(module: ModuleType, edits: Edits) -> None:
    processing.require_items_alone()
    from vllm.multimodal.cache.base import MultiModalCache

    engine_class = need(module, "EngineCore")

    def room(engine: Any) -> tuple[int, str]:
        """Return the bytes that every worker has for a replay, or 0 and the reason."""
        probe = shared_memory.share(torch.ones(shared_memory.MIN_BYTES, dtype=torch.uint8))
        answers = engine.model_executor.collective_rpc(ask_worker, args=(getattr(probe, "where", None),))
        vars(engine)[SHARES] = _may_share(engine.vllm_config) and all(can_open for *_, can_open in answers)
        return min(answers)[:2]

    def receive(original: Callable[..., Any], engine: Any, request: Any) -> Any:
        """This is the input thread. Items from the engine's cache are mostly in the prefix cache, and not sent."""
        is_new = [feature.data is not None for feature in request.mm_features or ()] if vars(engine).get(SHARES) else []
        result = original(engine, request)
        with edits.fall_back_on_error():
            features = result[0].mm_features
            nbytes = sum(MultiModalCache.get_item_size(each.data) for each, new in zip(features, is_new) if new)
            if nbytes >= RING_BYTES or (nbytes and engine.scheduler.requests):
                features[:] = [_shared(each) if new else each for each, new in zip(features, is_new)]
        return result

    wrap_codecs()
    edits.set(engine_class, RPC, room)
    edits.wrap(engine_class, "preprocess_add_request", receive)


def ask_worker(worker: Any, probe: Any) -> tuple[int, str, bool]:
    """Return a worker's room, why it has none, and whether it can map the engine's memory. This never raises."""
    replay = lookup(worker, f"model_runner.{REPLAY}") if registry.state(WORKER_PATCH) == APPLIED else None
    try:
        can_open = bool(shared_memory.open_pixels(*probe).all())
    except Exception:
        can_open = False
    room, why_not = replay or (0, f"a worker has no CUDA device, or runs without the patch {WORKER_PATCH}")
    return room, why_not, can_open


def _may_share(config: Any) -> bool:
    """The engine holds a step until its output is back. Only the collectives show that all workers have read it."""
    is_whole_model = not (config.ec_transfer_config or lookup(config, "model_config.multimodal_config.mm_encoder_only"))
    return bool(is_whole_model and config.parallel_config.distributed_executor_backend == "mp")


def _reduce(*packed: Any) -> Any:
    return unpack, packed


def _shared(feature: Any) -> Any:
    """Return a copy whose pixels are pickled as a reference. The engine's cache keeps the original."""

    def share(data: torch.Tensor) -> torch.Tensor:
        if type(data) is torch.Tensor and (shared := shared_memory.share(data)) is not data:
            node = graph.source(0, data.shape, data.dtype)
            return Deferred.of(node, Pixels(object(), {node: data})).pickled_as(shared.__reduce__)
        if isinstance(data, Deferred) and (packed := data.packed()):
            return data.pickled_as(partial(_reduce, packed[0], list(map(shared_memory.share, packed[1]))))
        return data

    item = {
        name: dataclasses.replace(each, data=pytree.map_tensors(share, each.data))
        for name, each in feature.data.items()
    }
    return dataclasses.replace(feature, data=type(feature.data)(item))
