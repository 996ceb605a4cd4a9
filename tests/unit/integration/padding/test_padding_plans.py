"""Padding a decoder's heads and MLP leaves its output as it is, or is refused."""

import copy
import itertools
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from quantized import FORMATS, GPTQ, dequantize, quantize

from vlm_tp_patch.distributed.sync import Unsupported
from vlm_tp_patch.integration.padding import validation
from vlm_tp_patch.integration.padding.groups import INPUTS, OUTPUTS, Groups
from vlm_tp_patch.integration.padding.plan import Counts, Padding

SMALL = {"hidden_size": 48, "intermediate_size": 50, "num_attention_heads": 6, "num_key_value_heads": 3}


def attention(x, qkv, output, heads, kv_heads):
    q, k, v = F.linear(x, qkv).unflatten(-1, (-1, 2)).transpose(0, 1).split([heads, kv_heads, kv_heads])
    k, v = (own.repeat_interleave(heads // kv_heads, 0) for own in (k, v))
    return F.linear(F.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1), output)


def test_any_counts_fit_any_size_and_give_the_same_output():
    chance = random.Random(0)
    torch.manual_seed(0)
    for kv_heads, group, size in itertools.product(range(1, 11), range(1, 9), range(2, 9)):
        before = Counts(kv_heads * group, kv_heads, chance.randint(1, 40))
        padding = Padding.of(before, 2, size)
        after = padding.after
        assert after.indivisible(size) is None and (after == before) == (before.indivisible(size) is None)
        assert max(1, after.kv_heads // size) == -(-kv_heads // size)  # no rank's cache could be smaller

        x, qkv = torch.randn(5, 3).double(), torch.randn(padding.length(before, "qkv"), 3).double()
        output, up = torch.randn(3, 2 * before.heads).double(), torch.randn(2 * before.mlp_width, 3)
        got = attention(x, padding.pad(qkv, "qkv", 0), padding.pad(output, "q", 1), *after[:2])
        torch.testing.assert_close(got, attention(x, qkv, output, *before[:2]))
        halves = padding.pad(up, "mm", 0).unflatten(0, (2, -1))
        assert torch.equal(halves[:, : before.mlp_width].flatten(0, 1), up) and not halves[:, before.mlp_width :].any()


@pytest.mark.parametrize("name", ["awq", "gptq", "fp8-block"])
def test_any_number_of_groups_fits_any_size_and_adds_only_zeros(name):
    chance, padded_heads = random.Random(0), 0
    torch.manual_seed(0)
    for count, size in itertools.product(range(1, 13), range(2, 9)):
        group, bits, kv_heads = chance.choice([32, 64, 128]), chance.choice([4, 8]), chance.choice([1, 2, 3, size])
        scheme = {**FORMATS[name], "group_size": group, "bits": 4 if name == "awq" else bits}
        if "weight_block_size" in scheme:
            scheme["weight_block_size"] = [group, group]
        groups = Groups.of(scheme, "auto_gptq")
        before = Counts(kv_heads * chance.randint(1, 3), kv_heads, count * group)
        padding = Padding.of(before, 128, size, groups)
        after, padded_heads = padding.after, padded_heads + padding.pads_heads
        assert not padding.obstacle()
        assert not (after.indivisible(size) or after.cut_heads(size, 128, groups) or after.cut_mlp(size, groups))
        assert (after.mlp_width == before.mlp_width) == (count * group % (size * groups.step) == 0)

        for parts, axis in ("mm", OUTPUTS), ("m", INPUTS), ("qkv", OUTPUTS), ("q", INPUTS):
            stored = quantize(torch.randn(padding.length(before, parts), group).movedim(0, axis), scheme)
            padded = {own: padding.pad_stored(own, tensor, parts, axis) for own, tensor in stored.items()}
            assert torch.equal(dequantize(padded, scheme), padding.pad(dequantize(stored, scheme), parts, axis))
            if "g_idx" in padded:  # Machete and Exllama sort by it, and then take every group for a whole one
                assert set(padded["g_idx"].bincount().tolist()) == {group}
    assert padded_heads > 20


@pytest.mark.parametrize(
    "name, before, head_dim, size, reason",
    [
        ("awq", Counts(9, 3, 1536), 64, 2, "a head is not a multiple"),
        ("fp8-block", Counts(2, 2, 400), 128, 2, "MLP is not a multiple"),
        ("gptq-act-order", Counts(64, 8, 29568), 128, 4, "activation order"),
        ("gptq", Counts(64, 8, 29568), 128, 8, None),
    ],
)
def test_which_groups_allow_padding(name, before, head_dim, size, reason):
    obstacle = Padding.of(before, head_dim, size, Groups.of(FORMATS[name], "gptq_marlin")).obstacle()
    assert reason in obstacle if reason else obstacle is None


@pytest.mark.parametrize(
    "changes",
    [
        {"group_size": -1},
        {"bits": 3},
        {"checkpoint_format": "marlin"},
        {"dynamic": {"+:.*down_proj": {"group_size": 32}}},
        {"quant_method": "awq", "version": "gemv"},
        {"quant_method": "fp8"},
        {"quant_method": "compressed-tensors"},
    ],
)
def test_other_formats_are_not_taken_for_known_ones(changes):
    assert Groups.of(GPTQ, "gptq") and Groups.of({**GPTQ, **changes}, "gptq") is None


def check(config, size=4):
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    validation.check(config, Padding.of(Counts.of(config), head_dim, size))


@pytest.mark.parametrize(
    "name", ["Llama", "Qwen2", "Qwen3", "Mistral", "Gemma2", "Gemma3Text", "Phi3", "Granite", "Olmo"]
)
@pytest.mark.parametrize("size", [4, 7])
def test_plain_decoders_pass_validation(name, size):
    config = getattr(hf, f"{name}Config")(**SMALL)
    before = config.to_dict()
    check(config, size)
    assert config.to_dict() == before


@pytest.mark.parametrize(
    "name, options, reason",
    [
        ("Olmo2", {}, "q_norm.weight would have to be padded"),
        ("Cohere", {"use_qk_norm": True}, "q_norm.weight would have to be padded"),
        ("Mixtral", {}, "not each one plain attention and one plain MLP"),
        ("GptOss", {}, "not each one plain attention and one plain MLP"),
        ("Bloom", {}, "not each one plain attention and one plain MLP"),
        ("DeepseekV3", {}, "changed its output|could not run|padded too|not each"),
    ],
)
def test_other_decoders_are_refused(name, options, reason):
    with pytest.raises(Unsupported, match=reason):
        check(getattr(hf, f"{name}Config")(**SMALL, **options))


def test_a_decoder_that_goes_by_its_number_of_heads_is_refused(monkeypatch):
    layer = hf.models.llama.modeling_llama.LlamaAttention

    def with_slopes(self, config, *args, stock=layer.__init__, **kwargs):
        stock(self, config, *args, **kwargs)
        self.scaling *= config.num_attention_heads

    monkeypatch.setattr(layer, "__init__", with_slopes)
    with pytest.raises(Unsupported, match="changed its output"):
        check(hf.LlamaConfig(**SMALL))


def test_a_head_keeps_the_width_that_is_derived_from_the_count():
    config = hf.Qwen2Config(**SMALL)
    Padding.of(Counts.of(config), 8, 4).write_into(config)
    for own in config, copy.deepcopy(config), pickle.loads(pickle.dumps(config)):
        assert (own.num_attention_heads, own.hidden_size // own.num_attention_heads, 16 // own.num_attention_heads) == (
            8,
            8,
            2,
        )
