"""vLLM's own towers in its engine: faster kernels, and items shared over NCCL."""

import functools
import inspect
import os
import random

import pytest
import torch
import transformers as hf
from native_models import native, qwen, qwen2_5
from qwen import PLACEHOLDER
from safetensors.torch import load_file
from support import OFF
from test_nccl import FEW_GRAPHS, calls_in, free_port, over_nccl, recorded, start_engine
from towers import error

from vlm_tp_patch.encoder import timer
from vlm_tp_patch.harness import Answer, compare_logprobs
from vlm_tp_patch.harness.bench import native as native_bench
from vlm_tp_patch.harness.bench.subject import Load
from vlm_tp_patch.harness.images import pattern
from vlm_tp_patch.integration.encoders.fast_kernels import fast_kernels_of
from vlm_tp_patch.integration.encoders.graphs import capture
from vlm_tp_patch.patching.modules import source_path
from vlm_tp_patch.telemetry import records, shortcuts

pytestmark = pytest.mark.gpu
MODELS = {"qwen2.5": qwen2_5, "qwen3": lambda: qwen(2), "gemma3": lambda: native("gemma3")}
COMPILED = {"dtype": "bfloat16", "compilation_config": FEW_GRAPHS}
OURS = {"ONLY_OUR_GRAPHS": "1"}  # as for a model or a release that has none of vLLM's
KINDS = {"vLLM's": {}, "ours": OURS}


def started(args, port, **changes):
    if "ONLY_OUR_GRAPHS" in os.environ:
        capture.make_manager = lambda *_: None
    return start_engine(args, port, **changes)


def counting_replays():
    """Return a list that grows with each replay of an encoder's graph."""
    replays, took = [], shortcuts.took

    def count(shortcut):
        replays.extend([1] * (shortcut == shortcuts.CUDA_GRAPHS))
        took(shortcut)

    shortcuts.took = count
    return replays


def profiled(call):
    """Its result, and the names of its kernels and launches."""
    with torch.profiler.profile() as trace:
        result = call()
        torch.cuda.synchronize()
    return result, " ".join(event.key for event in trace.key_averages())


def _exact(reference, model, inputs):
    pixels = inputs["pixel_values"]
    if pixels.dtype == torch.uint8:
        [norm] = (module for module in model.modules() if type(module).__name__ == "FusedMMInputNorm")
        pixels = norm.forward_native(pixels, torch.float32)
    pixels = pixels.float()
    grids = {"image_grid_thw": inputs["image_grid_thw"].cuda()} if "image_grid_thw" in inputs else {}
    return torch.cat(list(reference.get_image_features(pixels, **grids).pooler_output))


@torch.inference_mode()
def _features(args, port):
    """For each load: the error against Hugging Face in float32 over stock's, and what stock and the shim launched."""
    from vllm.multimodal.utils import group_and_batch_mm_kwargs

    published, llm = recorded(), started(args, port, **COMPILED)
    [model] = llm.apply_model(lambda model: model)
    reference = hf.AutoModelForImageTextToText.from_pretrained(args["model"], dtype=torch.bfloat16).cuda().float()

    def both(load):
        [(*_, inputs)] = group_and_batch_mm_kwargs(
            native_bench.items_of(llm.llm_engine.vllm_config, load), device="cuda"
        )
        exact = _exact(reference, model, inputs)
        ours, launched = profiled(lambda: torch.cat(list(model.embed_multimodal(**inputs))))
        stock, stocks = profiled(lambda: torch.cat(list(inspect.unwrap(model.embed_multimodal)(**inputs))))
        width = exact.shape[-1]  # Qwen3-VL's inner features follow
        allowed = error(stock[:, :width].float(), exact)
        assert allowed < 0.1, allowed
        return error(ours[:, :width].float(), exact) / allowed, stocks, launched

    results = [both(Load(*load)) for load in [(1, (60, 90)), (1, (420, 310)), (3, (150, 200)), (1, (880, 860))]]
    for weight in fast_kernels_of(model).graphs.blocks[0].blocks[1].parameters():
        weight.data = weight.data.clone()
    results.append([both(Load(1, (60, 90))) for _ in range(2)][-1])
    return results, [record.describe() for record in published if isinstance(record, records.Fallback)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MODELS)
def test_fast_kernels_keep_the_features(name, kind):
    [(results, fallbacks)] = over_nccl(1, _features, MODELS[name](), free_port(), env=KINDS[kind])
    ratios, stocks, ours = zip(*results)
    assert max(ratios) <= 1.5, ratios
    assert ["cudaGraphLaunch" in kernels for kernels in ours] == [True] * 4 + [False], fallbacks
    assert len(fallbacks) == 1 and "has changed" in fallbacks[0]
    if name == "gemma3":
        assert all("Gelu" in kernels for kernels in stocks) and "GeluCUDAKernel" not in " ".join(ours)
        assert "_add_norm" in ours[0] and "_add_norm" not in " ".join(stocks)
    if name == "qwen2.5":
        assert "rms_norm_kernel" in ours[-1] and "rms_norm_kernel" not in " ".join(stocks)
        assert "_rotate" in ours[-1] and "_rotate" not in " ".join(stocks)
        assert "align" in stocks[3] and "align2" not in ours[3] and "align4" not in ours[3]


def _stream(args, port, placeholder):
    """Requests come and go while others run. Their images repeat, so that the encoder's cache has hits."""
    from vllm import SamplingParams

    published, chance, answers = recorded(), random.Random(0), {}
    engine = started(args, port, dtype="bfloat16", enable_prefix_caching=False).llm_engine
    torch.cuda.synchronize()
    timer.settle()
    published[:] = [record for record in published if isinstance(record, records.Fallback)]  # the rest is start-up's
    replays = counting_replays()
    picture = functools.cache(lambda seed: pattern(*random.Random(seed).choices(range(60, 200), k=2), seed))

    def step():
        for done in engine.step():
            (out,) = done.outputs
            steps = [{token: p.logprob for token, p in each.items()} for each in out.logprobs]
            answers[int(done.request_id)] = Answer(list(out.token_ids), out.text, steps)

    aborted = range(3, 40, 5)
    for number in range(40):
        images = [picture(chance.randrange(60)) for _ in range(chance.choice([0, 1, 1, 2, 2]))]
        prompt = {"prompt": placeholder * len(images) + "What is this?", "multi_modal_data": {"image": images}}
        sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=5)
        engine.add_request(str(number), prompt if images else prompt["prompt"], sampling)
        if chance.random() < 0.6:
            step()
        if number in aborted:
            engine.abort_request([str(number)])
    while engine.has_unfinished_requests():
        step()
    torch.cuda.synchronize()
    timer.settle()
    times = [record.seconds for record in published if isinstance(record, records.EncoderTime)]
    graphed = [r for r in published if isinstance(r, records.EncoderRan) and shortcuts.CUDA_GRAPHS in r.shortcuts]
    assert bool(graphed) == bool(replays and times)  # with vLLM's data flag, only `vllm serve` times the calls
    fallbacks = [record.describe() for record in published if isinstance(record, records.Fallback)]
    finished = [answers[number] for number in range(40) if number not in aborted]
    return finished, calls_in(published), times, fallbacks, len(replays)


@pytest.mark.parametrize("runner", ["0", "1"] if source_path("vllm.v1.worker.gpu_model_runner") else ["1"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "mode"), [("qwen2.5", "auto"), ("gemma3", "auto"), ("qwen2.5", "data")])
def test_a_stream_of_requests_over_nccl(name, mode, kind, runner):
    """In both model runners of a release that has two."""
    args, placeholder = MODELS[name](), "<image>" if name == "gemma3" else PLACEHOLDER
    [(wanted, *_)] = over_nccl(1, _stream, args, free_port(), placeholder, env=OFF)
    env = {"VLM_TP_PATCH_MODE": mode, "VLLM_USE_V2_MODEL_RUNNER": runner, **KINDS[kind]}
    ranks = over_nccl(2, _stream, args, free_port(), placeholder, env=env)
    for answers, calls, times, fallbacks, replays in ranks:
        compare_logprobs(wanted, answers, tolerance=0.25, near_tie=0.25)
        assert {split for split, *_ in calls} == {"items", "stock" if mode == "auto" else "none"} and not fallbacks
        assert replays and len(times) == len(calls) and 0 < min(times) and max(times) < 30


@pytest.mark.parametrize("kind", KINDS)
def test_with_vllms_data_flag_both_ranks_replay(kind):
    [(wanted, *_)] = over_nccl(1, _stream, qwen2_5(), free_port(), PLACEHOLDER, env=OFF)
    args = {**qwen2_5(), "mm_encoder_tp_mode": "data"}
    for answers, calls, _, fallbacks, replays in over_nccl(2, _stream, args, free_port(), PLACEHOLDER, env=KINDS[kind]):
        compare_logprobs(wanted, answers, tolerance=0.25, near_tie=0.25)
        assert replays and not calls and not fallbacks


def _encode_only(args, port, folder):
    """The features that this rank's engine stores, by the image's hash, and its calls."""
    from vllm import SamplingParams

    published, folder = recorded(), folder / str(torch.distributed.get_rank())
    storage = {"ec_role": "ec_producer", "ec_connector_extra_config": {"shared_storage_path": str(folder)}}
    options = {"ec_transfer_config": {"ec_connector": "ECExampleConnector", **storage}, "mm_encoder_only": True}
    llm = started(args, port, dtype="bfloat16", enable_prefix_caching=False, **options)
    for seeds in (0, 1), (2, 3):
        media = {"image": [pattern(120, 90, seed) for seed in seeds]}
        llm.generate({"prompt": PLACEHOLDER * 2, "multi_modal_data": media}, SamplingParams(max_tokens=1))
    stored = [load_file(path)["ec_cache"].float() for path in sorted(folder.rglob("*.safetensors"))]
    return stored, calls_in(published)


@pytest.mark.parametrize(("mode", "split"), [("auto", "stock"), ("data", "items")])
def test_an_encoder_only_worker_stores_stocks_features(tmp_path, mode, split):
    [(wanted, _)] = over_nccl(1, _encode_only, qwen2_5(), free_port(), tmp_path / "stock", env=OFF)
    env = {"VLM_TP_PATCH_MODE": mode}
    (stored, calls), _ = over_nccl(2, _encode_only, qwen2_5(), free_port(), tmp_path, env=env)
    assert len(stored) == 4 and error(stored, wanted) < 0.03 and [own for own, *_ in calls] == [split] * 2
