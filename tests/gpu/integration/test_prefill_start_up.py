"""What `prefill-graphs` has to mind because it captures late in an engine's start."""

import json
import re
import tempfile
from pathlib import Path

import pytest
import torch
from native_models import qwen2_5
from test_graphs_beside_features import DEFAULTS
from test_nccl import free_port, over_nccl, start_engine

import vlm_tp_patch
from vlm_tp_patch.integration.worker.prefill_graphs import PrefillGraphs
from vlm_tp_patch.patching.edits import Edits

pytestmark = pytest.mark.gpu


def _note():
    return next(status.reason for status in vlm_tp_patch.status() if status.name == "prefill-graphs")


def _monitored(args, port):
    from vllm.utils import jit_monitor

    states = []
    Edits().after(PrefillGraphs, "add_to_vllms", lambda _: states.append(jit_monitor.is_active()))
    start_engine(args, port, **DEFAULTS, kv_cache_memory_bytes=None, gpu_memory_utilization=0.15)
    return [*states, jit_monitor.is_active()], _note()


def test_with_an_extensible_cache_vllms_jit_monitor_starts_after_the_captures():
    [(states, note)] = over_nccl(1, _monitored, qwen2_5(), free_port())
    assert states == [False, True] and "up to 1280 tokens" in note


def _after_a_failed_dummy_run(args, port):
    def fail(*_, **__):
        raise torch.cuda.OutOfMemoryError("injected")

    def add_to_vllms(original, graphs, budget):
        with Edits() as edits:
            edits.set(graphs.runner, "execute_model", fail)
            nbytes = original(graphs, budget)
        is_disabled.append(graphs.runner.kv_connector._disabled)
        return nbytes

    is_disabled, storage = [], {"shared_storage_path": tempfile.mkdtemp()}
    Edits().wrap(PrefillGraphs, "add_to_vllms", add_to_vllms)
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": storage}
    start_engine(args, port, **DEFAULTS, kv_transfer_config=connector)
    return is_disabled, _note()


def test_a_failed_attempt_leaves_the_kv_connector_on():
    [(is_disabled, note)] = over_nccl(1, _after_a_failed_dummy_run, qwen2_5(), free_port())
    assert is_disabled == [False] and "injected" in note


def _fitted(args, port, tokens):
    text = json.loads(Path(args["model"], "config.json").read_text())["text_config"]
    width = text["hidden_size"] // text["num_attention_heads"] * text["num_key_value_heads"]
    cache = tokens * text["num_hidden_layers"] * 2 * width * torch.bfloat16.itemsize
    llm = start_engine(args, port, **{**DEFAULTS, "max_model_len": -1}, kv_cache_memory_bytes=cache)
    return llm.llm_engine.vllm_config.model_config.max_model_len, _note()


def test_no_size_is_longer_than_the_context_that_vllm_has_fitted_to_its_cache():
    [(length, note)] = over_nccl(1, _fitted, qwen2_5(), free_port(), 1008)
    assert length <= 1008 and re.search(r"up to (\d+)", note)[1] == "896"
