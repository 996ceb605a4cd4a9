"""One rank's part: it builds the model, and drives vLLM's encoder runner as a GPU worker does."""

from __future__ import annotations

import traceback
from types import SimpleNamespace
from typing import NamedTuple

import torch
from sweep.arithmetic import Arithmetic
from sweep.subjects import one_line

from vlm_tp_patch.harness import model_level
from vlm_tp_patch.observe import journal

from . import weights

LINEAR = ("linear", "mm", "addmm", "_addmm_activation")


class Encoded(NamedTuple):
    outputs: dict  # by call: one tensor for each item, or the error as text
    rows: dict  # by call: the tokens that went through linear layers
    records: list
    shapes: dict


class Rows(Arithmetic):
    """A rank that holds a shard of each layer still meets every token. One that shares out items does not."""

    rows = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket.__name__ in LINEAR:
            self.rows += result.shape[:-1].numel()
        return result


def encode(engine_args: dict, calls: dict, is_reference: bool = False) -> Encoded:
    """The reference goes on after a call that fails. On several ranks, the peers would be out of step by then."""
    from vllm.v1.worker.gpu.mm.encoder_cache import EncoderCache
    from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner

    done = Encoded({}, {}, [], weights.SHAPES)
    journal.readers["architectures"] = done.records.append
    with model_level.loaded({**engine_args, "load_format": weights.FORMAT}) as model:
        cache = EncoderCache()
        runner = EncoderRunner(model, 64, 64, cache, torch.float32, torch.device("cpu"))
        if not is_reference:  # vLLM's profiling run
            runner.execute_mm_encoder(next(iter(calls.values()))[:2])
        for name, items in calls.items():
            cache.mm_features[name] = [
                SimpleNamespace(modality=modality, data=data, identifier=f"{name} {number}")
                for number, (modality, data) in enumerate(items)
            ]
            try:
                with Rows() as counted:
                    _, scheduled = runner.prepare_mm_inputs({name: list(range(len(items)))})
                    done.outputs[name] = runner.execute_mm_encoder(scheduled)
                done.rows[name] = counted.rows
            except Exception as error:
                if not is_reference:
                    raise
                traceback.print_exc()
                done.outputs[name] = one_line(error)
    return done
