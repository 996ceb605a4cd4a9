"""Pixels that are replayed on the GPU have the bits of stock's processors."""

import random

import pytest
import torch
from processors import ENV
from recorded_families import CASES, assert_same, compare_all
from served_pixels import offline, served

from vlm_tp_patch.harness import process
from vlm_tp_patch.preprocess import graph, pillow
from vlm_tp_patch.preprocess.replay import device, host, operations, resize_weights, validation
from vlm_tp_patch.telemetry.records import TookShortcut

pytestmark = [pytest.mark.gpu, pytest.mark.vllm("newest")]


def _resize_at_random_sizes():
    chance, gpu, count = random.Random(0), torch.device("cuda", 0), 0
    assert validation.mismatch(gpu) == ""
    for _ in range(300):
        old, new = ([chance.choice([1, 16, *chance.sample(range(2, 1500), 9)]) for _ in "hw"] for _ in "ab")
        library, kernel = chance.choice(
            [("pillow", "lanczos"), *((a, b) for a in ("pillow", "torch") for b in ("bilinear", "bicubic"))]
        )
        source = graph.source(0, (3,) * (library == resize_weights.TORCH) + (*old, 3))
        resized, known = (
            graph.resize(source, *new, library, kernel),
            {source: torch.from_numpy(pillow.noise(*source.shape))},
        )
        if device.can_resize(resized):
            root, count = graph.cast(resized, torch.float16), count + 1
            torch.cuda.reset_peak_memory_stats()
            before, ours = torch.cuda.memory_allocated(), device.replay(root, known, gpu)
            assert torch.cuda.max_memory_allocated() - before <= operations.peak_bytes(root, [source]) + (4 << 20)
            assert validation.same_bits(ours, host.compute([root], known)[0]), (old, new, library, kernel)
            del ours
    return count


def test_the_resize_kernel_and_its_peak():
    assert process.call(_resize_at_random_sizes, on_gpu=True, timeout=300).value > 200


@pytest.mark.parametrize("third", range(3))
def test_the_families(third):
    env = {**ENV, "VLM_TP_PATCH_STRICT": "1", "OMP_NUM_THREADS": "1"}
    finished = process.call(compare_all, CASES[third::3], "cuda:0", 3, env=env, on_gpu=True, timeout=600)
    for result in finished.value.values():
        assert_same(*result)
    assert finished.records.count(TookShortcut("gpu_preprocessing")) > 30


def test_a_server_with_a_burst_aborts_and_a_tiny_cache():
    """Its worker is a process of its own, as at TP>1. In half precision, only the inputs can be compared exactly."""
    (*_, stocks, _), (*_, seen, shortcuts) = served(False), served(True, distributed_executor_backend="mp")
    assert {bits for _, bits, _ in seen} == {bits for _, bits, _ in stocks} and shortcuts["gpu_preprocessing"]
    assert any(is_mapped for *_, is_mapped in seen)


def test_an_offline_batch():
    (_, stocks, _), (_, seen, records) = offline(False), offline(True)
    assert seen == stocks and TookShortcut("gpu_preprocessing") in records
