"""What test_cases.py does not show: each fault on its own, other TP sizes, and the annotations."""

import importlib
import inspect
import pkgutil
import re
import shutil
import typing
from collections.abc import Sequence

import pytest
import torch
from medusa_drafts import draft_model, medusa_heads, two_rows, wanted_medusa_tokens
from safetensors.torch import load_file, save_file
from support import OFF, call, engine_args, generate, reference

import vlm_tp_patch
from vlm_tp_patch.harness import RunFailed, compare_logprobs, compare_tokens, model_level, process
from vlm_tp_patch.harness.ranks import on_ranks

OLD, BOTH = pytest.mark.vllm("0.5.4"), pytest.mark.vllm("0.5.4", "0.9.2")


def without(patch):
    return {"VLM_TP_PATCH_SKIP": patch}


@OLD
@pytest.mark.parametrize("case", ["chameleon", "chameleon-30b", "chameleon-dtype"])
def test_chameleon_at_tp_1(case):
    finished = generate(case, 1)
    compare_logprobs(reference(case), finished.value)
    assert ("outputs now differ from stock's" in finished.log) == (case == "chameleon-30b")


@OLD
@pytest.mark.parametrize("case", ["chameleon-30b", "chameleon-1-kv-head"])
def test_chameleon_at_tp_4(case):
    compare_logprobs(reference(case), generate(case, 4).value)


@OLD
def test_stock_swin_norm_is_wrong_at_tp_1():
    with pytest.raises(AssertionError, match="expected"):
        compare_tokens(reference("chameleon-30b"), generate("chameleon-30b", 1, OFF).value)


@OLD
def test_stock_rejects_an_image_in_another_dtype():
    with pytest.raises(RunFailed, match="type"):
        generate("chameleon-dtype", 1, OFF)


@OLD
def test_without_the_logits_patch_rank_1_crashes():
    with pytest.raises(RunFailed) as failure:
        generate("chameleon", 2, without("chameleon-logits"), timeout=30)
    assert "'NoneType' object has no attribute 'dtype'" in failure.value.log


@BOTH
def test_a_norm_of_the_wrong_shape_is_named(tmp_path):
    folder = shutil.copytree(engine_args("chameleon")["model"], tmp_path / "model")
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.self_attn.k_norm.bias"
    save_file({**tensors, name: torch.zeros(8, 64)}, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(RunFailed) as failure:
        generate("chameleon", model=str(folder), timeout=60)
    assert f"{name}: the checkpoint has shape (8, 64), but the model needs (4, 64)" in failure.value.log
    assert not failure.value.hung


def _chameleon_logits(args):
    with model_level.loaded(args) as model:
        logits = model.compute_logits(*two_rows())
        masked = None if logits is None else (logits == torch.finfo(logits.dtype).min).all(0).nonzero()[:, 0].tolist()
        return masked, list(model.model.vocabulary_mapping.image_tokens)


@OLD
def test_image_tokens_are_masked_on_the_rank_that_has_logits():
    (masked, image_tokens), (other, _) = call(
        "chameleon", on_ranks, 2, _chameleon_logits, engine_args("chameleon")
    ).value
    assert masked == image_tokens and len(masked) == 128 and other is None


@BOTH
@pytest.mark.parametrize("case", ["medusa", "medusa-token-map"])
def test_medusa_heads_on_every_rank(case):
    args = engine_args(case)
    assert call(case, on_ranks, 2, medusa_heads, args).value == [(wanted_medusa_tokens(args), None), ([], [])]
    with pytest.raises(RunFailed, match="rank 1: (AttributeError|TypeError|RuntimeError)"):
        call(case, on_ranks, 2, medusa_heads, args, env=OFF)


def _token_map_device(args):
    with draft_model(args) as model:
        model.to("meta").load_weights(load_file(args["model"] + "/draft/model.safetensors").items())
        return model.token_map.device.type


@BOTH
def test_the_token_map_follows_the_model_to_its_device():
    job = on_ranks, 1, _token_map_device, engine_args("medusa-token-map")
    assert [call("medusa", *job, env=env).value for env in (OFF, {})] == [["cpu"], ["meta"]]


def _parameters_not_reported(args):
    with draft_model(args) as model:
        loaded = model.load_weights(load_file(args["model"] + "/draft/model.safetensors").items())
        return set(dict(model.named_parameters())) - loaded


@pytest.mark.vllm("0.9.2")
def test_the_token_map_is_reported_as_loaded():
    """Later releases stop if a parameter is not."""
    job = on_ranks, 1, _parameters_not_reported, engine_args("medusa-token-map")
    assert [call("medusa", *job, env=env).value for env in (OFF, {})] == [[{"token_map"}], [set()]]


@OLD
def test_a_draft_on_two_ranks_is_refused():
    with pytest.raises(RunFailed, match="speculative_draft_tensor_parallel_size=2 cannot be"):
        generate("medusa", speculative_draft_tensor_parallel_size=2)


@pytest.mark.vllm("0.9.2")
def test_a_draft_asked_to_run_on_two_ranks_runs_on_one():
    draft = {**engine_args("medusa")["speculative_config"], "draft_tensor_parallel_size": 2}
    finished = generate("medusa", speculative_config=draft)
    compare_tokens(reference("medusa"), finished.value)
    assert "the medusa draft runs on one rank" in finished.log


@pytest.mark.vllm("0.9.2")
@pytest.mark.parametrize("case", ["medusa", "medusa-token-map"])
def test_medusa_in_the_v1_engine(case):
    draft = {"model": engine_args(case)["model"] + "/draft", "num_speculative_tokens": 3, "method": "medusa"}
    worker = "vllm.v1.worker.cpu_worker.CPUWorker"
    finished = generate(case, env={"VLLM_USE_V1": "1"}, speculative_config=draft, worker_cls=worker, timeout=60)
    compare_tokens(reference(case), finished.value)
    assert "Initializing a V1 LLM engine" in finished.log


def _annotations(first):
    from vllm.model_executor import models

    importlib.import_module(first)
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.outputs import CompletionOutput

    methods = {"forward": LogitsProcessor.forward, "_get_logits": LogitsProcessor._get_logits}
    for found in pkgutil.iter_modules(models.__path__):
        if found.name == "jamba":  # needs CUDA-only packages
            continue
        for name, value in vars(importlib.import_module(f"{models.__name__}.{found.name}")).items():
            if isinstance(value, type) and "compute_logits" in vars(value) and name != "Medusa":
                methods[name] = value.compute_logits
    returns = {name: typing.get_type_hints(method).get("return") for name, method in methods.items()}
    uses = {name: inspect.getsource(method) for name, method in methods.items() if name[0].isupper()}
    uses_logits = r"\blogits(\[|\.\w+\b| [*/+-]=)"
    unchecked = [name for name, source in uses.items() if re.search(uses_logits, source)]
    unchecked = [name for name in unchecked if "logits is not None" not in uses[name]]
    return returns, typing.get_type_hints(CompletionOutput)["token_ids"], unchecked


@OLD
def test_annotations_and_no_other_model_uses_missing_logits():
    job = _annotations, "vllm.model_executor.models.llama"
    returns, token_ids, unchecked = process.call(*job).value
    assert len(returns) > 40 and set(returns.values()) - {None} == {typing.Optional[torch.Tensor]}
    assert token_ids == Sequence[int] and unchecked == ["ChameleonForConditionalGeneration"]
    returns, token_ids, _ = process.call(*job, env=OFF).value
    assert returns["forward"] is torch.Tensor and typing.get_origin(token_ids) is tuple


@pytest.mark.vllm("0.9.2")
def test_faults_that_upstream_has_fixed_are_left_alone():
    states = process.call(_states).value
    assert [states[name] for name in ("logits-types", "output-types", "chameleon-logits")] == ["not-needed"] * 3


def _states():
    importlib.import_module("vllm.model_executor.models.chameleon")
    return {record.name: record.state for record in vlm_tp_patch.status()}
