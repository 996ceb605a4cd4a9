"""Images on the Transformers backend of a release where it serves text only. test_cases.py has four families."""

import pytest
import work
from support import OFF, SMALL_TILES, call, engine_args, generate, reference, smolvlm, smolvlm_case

from vlm_tp_patch.harness import Prompt, RunFailed, compare_logprobs, process, runners
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.images import pattern
from vlm_tp_patch.telemetry.records import Prepared

pytestmark = pytest.mark.vllm("0.9.2")
CASE = "llava-onevision"


@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 3])
def test_real_smolvlm_on_wide_and_tall_photographs(tp, tmp_path):
    prompts, wanted = smolvlm_case()
    args = {"model": smolvlm(), "model_impl": "transformers", "dtype": "float32", "tensor_parallel_size": tp}
    args.update(max_model_len=1024, max_num_seqs=2, limit_mm_per_prompt={"image": 1}, mm_processor_kwargs=SMALL_TILES)
    finished = process.call(work.counting, work.generate, args, prompts, env={"WORK": f"{tmp_path}/work"}, timeout=900)
    compare_logprobs(wanted, finished.value)
    work.assert_images_are_shared(tmp_path / "work", tp, most=1 if tp == 1 else 0.7)


# Pixtral has text tokens among an image's.
@pytest.mark.parametrize("case", [pytest.param(CASE, marks=pytest.mark.slow), "pixtral"])
def test_chunked_prefill_cuts_through_images(case):
    finished = generate(case, max_num_batched_tokens=24, enable_chunked_prefill=True, timeout=60)
    compare_logprobs(reference(case), finished.value)
    assert "max_num_batched_tokens=24" in finished.log


def _one_by_one(args, prompts):
    llm = runners.start_engine({**args, "enable_prefix_caching": True, "block_size": 16, "disable_log_stats": False})
    answers = [runners.ask(llm, [prompt])[0] for prompt in prompts]
    return answers, next(m.value for m in llm.get_metrics() if m.name == "vllm:prefix_cache_hits")


def test_prefix_caching_with_the_same_text_and_another_image():
    text = "A long beginning that fills some blocks. <image>And an ending that fills some more."
    prompts = [Prompt(text, [pattern(100, 100, seed)]) for seed in (1, 2, 1)]
    wanted = call(CASE, runners.generate_with_hf, CASES[CASE].checkpoint(), {}, prompts, env=OFF).value
    answers, hits = call(CASE, _one_by_one, engine_args(CASE), prompts).value
    compare_logprobs(wanted, answers)
    assert wanted[0].logprobs != wanted[1].logprobs and hits > 0


def test_the_v0_engine():
    finished = generate(CASE, env={"VLLM_USE_V1": "0"})
    compare_logprobs(reference(CASE), finished.value)
    assert any(isinstance(record, Prepared) for record in finished.records)  # image-preparation is reached too


def test_a_prompt_with_too_few_placeholders_is_refused():
    with pytest.raises(RunFailed, match="the prompt has 0 <image> placeholders for 1 images"):
        generate(CASE, 1, prompts=[Prompt("What is this?", [pattern(50, 50, 0)])])


def test_a_model_that_it_cannot_serve_is_refused_at_start_up():
    with pytest.raises(RunFailed, match="can't serve gemma3 .* bidirectional attention"):
        generate("gemma3")


def _with_old_transformers(args):
    import transformers

    transformers.__version__ = "4.51.1"
    runners.start_engine(args)


def test_an_old_transformers_is_refused_at_start_up():
    with pytest.raises(RunFailed, match="needs transformers 4.53, and 4.51.1 is installed"):
        call(CASE, _with_old_transformers, engine_args(CASE))


def _dummy_tokens(args):
    from vllm.multimodal import MULTIMODAL_REGISTRY

    config = runners.engine_config(args).model_config
    info = MULTIMODAL_REGISTRY.create_processor(config).info
    real = [len(info.expand(pattern(*size, 0), {}).ids) for size in ((640, 480), (480, 640), (900, 900), (2000, 90))]
    return MULTIMODAL_REGISTRY.get_max_tokens_per_item_by_modality(config)["image"], real


def test_profiling_gets_the_worst_case_and_token_counts_are_the_processors():
    args = {"model": smolvlm(), "model_impl": "transformers", "dtype": "float32", "limit_mm_per_prompt": {"image": 1}}
    worst, real = process.call(_dummy_tokens, args).value
    assert worst >= max(real) > 1088 and min(real[:2]) > 13 * 64  # transformers predicts 10 tiles for those two
