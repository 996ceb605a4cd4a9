"""What the shim takes from the KV cache. vLLM measures free memory, so nothing else may use the GPU meanwhile."""

import logging
import os
import re
import subprocess
import sys

import pytest
import support
import torch
from faults import inject
from native_models import qwen2_5
from test_native_towers_gpu import started
from test_nccl import free_port, over_nccl, recorded

from vlm_tp_patch.integration.compat.introspection import lookup
from vlm_tp_patch.integration.encoders.fast_kernels import fast_kernels_of
from vlm_tp_patch.telemetry import records

pytestmark = pytest.mark.gpu
HOLD = (
    "import torch; x = torch.empty(torch.cuda.mem_get_info()[0] - (8 << 30), dtype=torch.int8, device=0); input('\\n')"
)


@pytest.fixture
def another_process_holds_all_but_8_gib():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with support.started([sys.executable, "-c", HOLD], os.environ, **pipes) as holder:
        assert holder.stdout.readline()
        yield


def _kv_cache(args, port, options):
    """Return its tokens, whether the encoder has graphs or why not, and the share that the log says they take."""
    published, lines = recorded(), []
    logging.getLogger("vlm_tp_patch").addHandler(handler := logging.Handler())
    handler.emit = lambda record: lines.append(record.getMessage())
    llm = started(args, port, dtype="bfloat16", kv_cache_memory_bytes=None, **options)
    [has_graphs] = llm.apply_model(lambda model: bool(lookup(fast_kernels_of(model), "graphs.are_in_use")))
    cache = llm.llm_engine.vllm_config.cache_config
    reasons = [record.reason for record in published if isinstance(record, records.Fallback)]
    logged = sum(int(own) / int(of) for own, of in re.findall(r"takes (\d+) MB of the KV cache's (\d+)", str(lines)))
    return cache.num_gpu_blocks * cache.block_size, has_graphs, reasons, logged


@pytest.mark.usefixtures("another_process_holds_all_but_8_gib")
@pytest.mark.parametrize("kind", ["extensible", "profiled"])
def test_graphs_cost_the_kv_cache_what_the_log_says_unless_the_longest_request_needs_it(kind):
    share = (6 << 30) / torch.cuda.get_device_properties(0).total_memory if kind == "profiled" else None
    options = {"gpu_memory_utilization": share, "enable_extensible_kv_cache": kind == "extensible"}

    def start(env=None, **changes):
        [found] = over_nccl(1, _kv_cache, {**qwen2_5(), **changes}, free_port(), options, env=env)
        print(kind, found)
        return found

    (stock, *_), (patched, graphs, _, logged) = start(support.OFF), start()
    assert graphs and 0 < logged <= 0.1 and 1 - patched / stock == pytest.approx(logged, abs=0.02)
    longest = int(0.85 * stock)
    env = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    tokens, graphs, reasons, _ = start(env, max_model_len=longest, max_num_batched_tokens=8192)
    assert tokens >= longest and not graphs and "can spare 0" in reasons[0]


def _without_kernels_on_rank_1(*args):
    inject("integration/encoders/fast_kernels.py:FastKernels._find_modules", rank=1)
    return _kv_cache(*args)[:2]


def test_an_engine_starts_after_one_rank_has_dropped_its_kernels():
    options = {"gpu_memory_utilization": 0.1, "enable_extensible_kv_cache": True}
    first, second = over_nccl(2, _without_kernels_on_rank_1, qwen2_5(), free_port(), options)
    assert first == second and first[0] and not first[1]
