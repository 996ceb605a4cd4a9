"""What can't be padded is refused before any weights load, with the count at fault and the sizes that work."""

import pytest
from padded_models import MODELS, decoder, heads

from vlm_tp_patch.harness import model_level, process, runners
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.integration.padding import refusal

NINE_HEADS = heads(9, 3, hidden_size=576, intermediate_size=96)
STATE_SPACE = heads(2, 2, mamba_n_heads=3, mamba_d_head=64, mamba_d_ssm=192, mamba_d_state=16, head_dim=64)
# The model's class and counts; then the count, the reason and the sizes in its refusal at TP=2.
IN_A_WORKER = {
    "Olmo2": (NINE_HEADS, "9 query heads or 3 KV heads", "changed the output of model.layers.*.self_attn", "1, 3."),
    "GptOss": (NINE_HEADS | {"num_local_experts": 4}, "9 query heads", "sinks", "1, 3."),
    "Bloom": (heads(3, 3, hidden_size=192, intermediate_size=768), "3 query heads", "can't be built", "1, 3."),
    "Falcon": (heads(3, 3, hidden_size=192), "3 query heads", "(FalconAttention): assert", "1, 3."),
    "FalconH1": (STATE_SPACE, "mamba_n_heads=3", "it pads only", "1."),
}


def _without_weights(folder, kind, counts):
    decoder(kind, folder, **counts)
    (folder / "model.safetensors").unlink()
    return {"model": str(folder), "dtype": "float32", "max_model_len": 128}


def _refusal(function, args):
    with pytest.raises(ValueError) as raised:
        function(args)
    return str(raised.value)


def _load(args):
    with model_level.loaded(args):
        pass


def _in_workers(folder):
    models = [_without_weights(folder / kind, kind, counts) for kind, (counts, *_) in IN_A_WORKER.items()]
    return [on_ranks(2, _refusal, _load, args) for args in models]


def test_every_rank_refuses_what_its_layers_rule_out(tmp_path):
    for messages, (kind, (_, count, reason, sizes)) in zip(
        process.call(_in_workers, tmp_path).value, IN_A_WORKER.items()
    ):
        for message in messages:
            assert message.startswith(f"{tmp_path / kind} does not start: TP=2 does not divide")
            assert count in message and reason in message and message.endswith(f"fit its counts: {sizes}"), message


def _mixtral_in_workers(folder):
    return on_ranks(2, _refusal, _load, _without_weights(folder, "Mixtral", NINE_HEADS | {"intermediate_size": 99}))


@pytest.mark.vllm("0.5.4")
def test_experts_that_would_lose_columns_are_refused(tmp_path):
    for message in process.call(_mixtral_in_workers, tmp_path).value:
        assert "drop the columns" in message and message.endswith("fit its counts: 1, 3, 9."), message


def _in_the_configuration(folder):
    llama = {**_without_weights(folder / "llama", "Llama", NINE_HEADS), "tensor_parallel_size": 2}
    latent = {
        **llama,
        **_without_weights(folder / "latent", "DeepseekV3", heads(3, 3, q_lora_rank=32, kv_lora_rank=32)),
    }
    hybrid = {**MODELS["qwen3.5"].save(folder / "hybrid"), "tensor_parallel_size": 3, "enable_lora": True}
    engines = {**llama, "enable_lora": True}, {**llama, "load_format": "sharded_state"}, latent, hybrid
    return [_refusal(runners.engine_config, args) for args in engines]


def test_what_the_configuration_rules_out_is_refused_before_any_worker_starts(tmp_path):
    lora, sharded, latent, hybrid = process.call(_in_the_configuration, tmp_path).value
    for message, reason in (lora, "LoRA"), (sharded, "sharded_state"):
        assert "9 query heads" in message and reason in message and "fit its counts: 1, 3." in message
    assert "3 query heads" in latent and "latent attention" in latent
    assert "16 linear-attention key heads" in hybrid and "fit its counts: 1, 2, 4, 8." in hybrid


def _load_with_a_broken_layer(args):
    from vllm.model_executor.layers.layernorm import RMSNorm

    def broken(self, *_, **__):
        raise ValueError("no such norm")

    broken.__code__ = broken.__code__.replace(co_name="__init__")
    RMSNorm.__init__ = broken
    _load(args)


def _with_a_broken_layer(folder):
    return on_ranks(2, _refusal, _load_with_a_broken_layer, _without_weights(folder, "Qwen3", {}))


def test_a_failure_that_is_not_about_sharding_stays_stocks(tmp_path):
    assert process.call(_with_a_broken_layer, tmp_path).value == ["no such norm"] * 2


def test_a_count_under_two_names_is_named_once():
    text = refusal.does_not_divide(3, ["4 query heads", "MLP width of 256", "MLP width of 256"])
    assert text == "TP=3 does not divide the language model's 4 query heads or MLP width of 256"
