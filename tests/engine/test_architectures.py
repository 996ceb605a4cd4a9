"""A few rows of docs/architectures.md, and that its command can tell right from wrong."""

import sys

import pytest
from architectures import run, verdicts
from support import ROOT, output

from vlm_tp_patch.harness import process


def test_the_command_finds_images_videos_and_clips_shared():
    names = ["Qwen2_5OmniThinker", "InternVLChatModel", "WhisperForConditionalGeneration"]
    omni, internvl, whisper, _, counts = output(sys.executable, ROOT / "scripts/architectures.py", *names).splitlines()
    assert counts == "Of 3 architectures: 0 wrong, 3 shared, 0 left alone, 0 not tried."
    assert all(f"{modality} 5" in omni for modality in ("image", "video", "audio")), omni
    assert "image 5" in internvl and whisper == "Whisper: shared; audio 50%"


def test_a_model_that_marks_its_tower_before_it_is_a_module():
    assert run.run("GLM4VForCausalLM", "data").verdict == verdicts.SHARED


@pytest.mark.parametrize("name", ["GlmOcrForConditionalGeneration", "MiniCPMV"])
def test_a_tower_that_is_built_after_the_language_model(name):
    assert run.run(name).verdict == verdicts.SHARED


def test_stocks_own_way_does_not_count_as_shared():
    result = run.run("LlavaForConditionalGeneration", "weights")
    assert (result.verdict, result.shares) == (verdicts.LEFT_ALONE, {"image": 1})


def _with_swapped_outputs(*args):
    import wrapt

    def swap(original, _, args, kwargs):
        return original(*args, **kwargs)[::-1]

    wrapt.wrap_function_wrapper("vlm_tp_patch.patches.towers.own.sharing", "share_by_contract", swap)
    return run._run(*args)


@pytest.mark.timeout(200)
def test_items_in_the_wrong_order_are_found():
    result = process.call(_with_swapped_outputs, "LlavaForConditionalGeneration", "data", 60, env=run.ENV).value
    assert result.verdict == verdicts.WRONG and "several images.0 is off by" in result.remarks
