"""Language models start at TP sizes that do not divide their counts, and answer as Hugging Face does."""

import pytest
import torch
import transformers as hf
from support import OFF

from vlm_tp_patch.harness import Prompt, RunFailed, compare_logprobs, process, runners
from vlm_tp_patch.harness.checkpoints.common import TEXT, roughen, tokenizer

PROMPTS = [Prompt("Once upon a time"), Prompt("1, 2, 3,")]
SMALL_CACHE = {"VLM_TP_HARNESS_KV_MB": "64"}


def _save(folder, kind, heads, kv_heads, width):
    torch.manual_seed(0)
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "intermediate_size": width}
    config = getattr(hf, f"{kind}Config")(**{**TEXT, **counts, "hidden_size": 64 * heads})
    roughen(hf.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return runners.generate_with_hf(str(folder), {}, PROMPTS)


def saved(folder, *counts):
    """The engine's arguments, and Hugging Face's answers."""
    wanted = process.call(_save, folder, *counts, env=OFF).value
    return {"model": str(folder), "dtype": "float32", "max_model_len": 128, "max_num_seqs": 4}, wanted


def _generate(args):
    llm = runners.start_engine(args)
    engine = llm.llm_engine
    config = getattr(engine, "vllm_config", engine).model_config.hf_config
    return runners.ask(llm, PROMPTS), config.num_attention_heads


def generate(args, tp, env=None):
    return process.call(
        _generate, {**args, "tensor_parallel_size": tp}, env={**SMALL_CACHE, **(env or {})}, timeout=300
    )


@pytest.mark.vllm("0.9.2", "newest")
def test_biases_and_a_derived_head_width(tmp_path):
    args, wanted = saved(tmp_path, "Qwen2", 9, 3, 101)
    finished = generate(args, 2)
    answers, heads = finished.value
    compare_logprobs(wanted, answers)
    assert heads == 9 and "query heads 9 to 12, KV heads 3 to 4, MLP width 101 to 112" in finished.log
    with pytest.raises(RunFailed, match="must be divisible"):
        generate(args, 2, OFF)


@pytest.mark.parametrize(
    "counts, tp",
    [
        pytest.param(("Qwen3", 5, 1, 100), 3, id="repeated KV heads with norms, on vLLM's own class"),
        pytest.param(("Mistral", 3, 1, 101), 2, id="on the oldest release", marks=pytest.mark.vllm("0.5.4")),
        pytest.param(("Phi3", 6, 3, 64), 2, id="KV heads alone, in a fused checkpoint"),
    ],
)
def test_other_counts(counts, tp, tmp_path):
    args, wanted = saved(tmp_path, *counts)
    compare_logprobs(wanted, generate(args, tp).value[0])


def _refusals(args, olmo):
    found = []
    for changes in {"enable_lora": True}, {"load_format": "sharded_state"}, {"model": olmo}:
        with pytest.raises(ValueError) as raised:
            runners.engine_config({**args, **changes, "tensor_parallel_size": 2})
        found.append(str(raised.value))
    return found


def test_what_cannot_be_padded_is_refused_before_any_worker_starts(tmp_path):
    (args, _), (olmo, _) = (saved(tmp_path / kind, kind, 9, 3, 96) for kind in ("Llama", "Olmo2"))
    for message, reason in zip(process.call(_refusals, args, olmo["model"]).value, ("LoRA", "sharded_state", "q_norm")):
        assert "9 query heads" in message and reason in message and "fit its counts: 1, 3." in message
