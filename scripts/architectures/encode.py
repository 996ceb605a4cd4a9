"""One rank's part: it builds the model, and drives vLLM's encoder runner as a GPU worker does."""

from __future__ import annotations

import math
import traceback
from types import SimpleNamespace
from typing import NamedTuple

import torch
from sweep.arithmetic import Arithmetic
from sweep.compare import difference
from sweep.subjects import one_line

from vlm_tp_patch.encoder import pytree
from vlm_tp_patch.harness import model_level
from vlm_tp_patch.telemetry import events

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


def encode(engine_args: dict, calls: dict, is_patched: bool = False) -> Encoded:
    """One rank goes on after a call that fails. Several would be out of step by then."""
    from vllm.v1.worker.gpu.mm.encoder_cache import EncoderCache
    from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner

    done = Encoded({}, {}, [], weights.SHAPES)
    events.readers["architectures"] = done.records.append
    with model_level.loaded({**engine_args, "load_format": weights.FORMAT}) as model:
        runner = EncoderRunner(model, 64, 64, EncoderCache(), torch.float32, torch.device("cpu"))
        if is_patched:
            runner.execute_mm_encoder(for_profiling(calls))
        for name, items in calls.items():
            try:
                with Rows() as counted:
                    done.outputs[name] = step(runner, items)
            except Exception as error:
                if torch.distributed.get_world_size() > 1:
                    raise
                traceback.print_exc()
                done.outputs[name] = one_line(error)
                continue
            if is_patched and name.startswith("several"):  # the first call of a kind may include a trial
                with Rows() as counted:
                    repeat = step(runner, items)
                if problem := difference(repeat, done.outputs[name], f"the repeat of {name}"):
                    raise AssertionError(problem)
            done.rows[name] = counted.rows
    return done


def for_profiling(calls: dict) -> list:
    """As in vLLM: copies of each modality's largest item, enough that no later call is larger."""
    copies = 2 * math.ceil(max(len(items) for name, items in calls.items() if "mixed" not in name) / 2)
    by_size = sorted((item for items in calls.values() for item in items), key=lambda item: _values(item[1]))
    return [item for item in dict(by_size).items() for _ in range(copies)]


def _values(item) -> int:
    return sum(tensor.numel() for field in item.values() for tensor in pytree.tensors(field.data))


def step(runner, items: list) -> list:
    runner.encoder_cache.mm_features["request"] = [
        SimpleNamespace(modality=modality, data=data, identifier=str(number))
        for number, (modality, data) in enumerate(items)
    ]
    return runner.execute_mm_encoder(runner.prepare_mm_inputs({"request": list(range(len(items)))})[1])
