"""A few rows of docs/reference/architectures.md, and that its command can tell right from wrong."""

import os
import sys

import pytest
from architectures import run, verdicts
from support import ROOT, output

import vlm_tp_patch
from vlm_tp_patch.harness import model_level, process, runners
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.integration.encoders.native.encoder import native_encoder_of
from vlm_tp_patch.patching.edits import Edits


@pytest.mark.slow
def test_the_command_finds_images_videos_and_clips_shared():
    names = ["Qwen2_5OmniThinker", "InternVLChatModel", "WhisperForConditionalGeneration"]
    omni, internvl, whisper, _, counts = output(sys.executable, ROOT / "scripts/architectures.py", *names).splitlines()
    assert counts == "Of 3 architectures: 0 wrong, 3 shared, 0 left alone, 0 not tried."
    assert all(f"{modality} 5" in omni for modality in ("image", "video", "audio")), omni
    assert "image 5" in internvl and whisper == "Whisper: shared; audio 50%"


def test_granite_speech_gives_the_features_of_one_rank_where_stock_does_not():
    """Its clips are not shared, since their features depend on how far they are padded."""
    result = run.run("GraniteSpeechForConditionalGeneration")
    assert result.verdict == verdicts.LEFT_ALONE and "stock at TP=2: several audios.0 is off by" in result.remarks


def test_a_model_that_marks_its_tower_before_it_is_a_module():
    assert run.run("GLM4VForCausalLM", "data").verdict == verdicts.SHARED


@pytest.mark.parametrize("name", ["GlmOcrForConditionalGeneration", "MiniCPMV"])
def test_a_tower_that_is_built_after_the_language_model(name):
    assert run.run(name).verdict == verdicts.SHARED


def _build_as_if_compiling(args):
    """The CPU platform would switch that off."""
    from vllm.config import CompilationMode, VllmConfig

    def compile_it(config):
        config.compilation_config.mode, config.compilation_config.backend = CompilationMode.VLLM_COMPILE, "inductor"

    Edits().after(VllmConfig, "__post_init__", compile_it)
    with model_level.loaded({**args, "load_format": "dummy"}) as model:
        return bool(native_encoder_of(model))


def _build_encoder_only(args):
    """vLLM refuses the option on a CPU, but builds such a model."""
    config = runners.engine_config({**args, "tensor_parallel_size": 2, "load_format": "dummy"})
    config.model_config.multimodal_config.mm_encoder_only = True
    with model_level.current(config):
        model_level.join_groups()
        return bool(native_encoder_of(model_level.get_model(config)))


def _pixtral_on_two_ranks(build):
    args, *_ = run._subject("PixtralForConditionalGeneration")
    os.environ["VLM_TP_PATCH"] = "1"
    vlm_tp_patch.install()
    return on_ranks(2, build, args)


def test_the_second_building_does_not_make_vllm_warn_that_it_cannot_compile():
    finished = process.call(_pixtral_on_two_ranks, _build_as_if_compiling, env=run.ENV, timeout=120)
    assert finished.value == [True] * 2 and "does not support it" not in finished.log


def test_a_tower_that_is_built_after_the_placeholder_of_a_language_model():
    assert process.call(_pixtral_on_two_ranks, _build_encoder_only, env=run.ENV, timeout=120).value == [True] * 2


def test_stocks_own_way_does_not_count_as_shared():
    result = run.run("LlavaForConditionalGeneration", "weights")
    assert (result.verdict, result.shares) == (verdicts.LEFT_ALONE, {"image": 1})


def _with_swapped_outputs(*args):
    import wrapt

    def swap(original, _, args, kwargs):
        return original(*args, **kwargs)[::-1]

    wrapt.wrap_function_wrapper("vlm_tp_patch.encoder.strategies.data_parallel.items", "ItemDataParallel._run", swap)
    return run._run(*args)


@pytest.mark.timeout(200)
def test_items_in_the_wrong_order_are_found():
    result = process.call(_with_swapped_outputs, "LlavaForConditionalGeneration", "data", 60, env=run.ENV).value
    assert result.verdict == verdicts.WRONG and "several images.0 is off by" in result.remarks
