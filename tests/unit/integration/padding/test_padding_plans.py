"""Padding a decoder's heads and MLP leaves its output as it is, or is refused."""

import copy
import itertools
import pickle
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from quantized import FORMATS, FP8, GPTQ, dequantize, quantize

from vlm_tp_patch.distributed.sync import Unsupported
from vlm_tp_patch.integration.padding import counts, heads, layout, quantization, validation
from vlm_tp_patch.integration.padding.heads import Heads
from vlm_tp_patch.integration.padding.layout import Section, TensorPadding

SMALL = {"hidden_size": 48, "intermediate_size": 50, "num_attention_heads": 6, "num_key_value_heads": 3}


def attention(x, qkv, output, kind):
    q, k, v = F.linear(x, qkv).unflatten(-1, (-1, 2)).transpose(0, 1).split([kind.queries, kind.kv, kind.kv])
    k, v = (own.repeat_interleave(kind.queries // kind.kv, 0) for own in (k, v))
    return F.linear(F.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1), output)


def placed(kinds, size):
    queries, kv = heads.place(kinds, size)
    return [kind._replace(queries=queries[kind.queries], kv=kv[kind.kv]) for kind in kinds]


def sections(before, after):
    """Of the queries, the keys and the values."""
    q, kv = (
        Section(count * before.width, len(sources) * before.width, sources, count)
        for count, sources in zip(before, before.sources(after))
    )
    return q, kv, kv


def assert_same_attention(before, after):
    parts, x = sections(before._replace(width=2), after), torch.randn(5, 3).double()
    qkv, output = torch.randn(sum(p.before for p in parts), 3).double(), torch.randn(3, parts[0].before).double()
    padded = TensorPadding(parts, 0, 1, ()).pad(qkv), TensorPadding(parts[:1], 1, 1, ()).pad(output)
    torch.testing.assert_close(attention(x, *padded, after), attention(x, qkv, output, before))


def test_any_heads_fit_any_size_and_give_the_same_output():
    torch.manual_seed(0)
    for kv, group, size in itertools.product(range(1, 11), range(1, 9), range(2, 9)):
        before = Heads(kv * group, kv)
        [after] = placed([before], size)
        assert after.fits(size) and (after == before) == before.fits(size)
        assert max(1, after.kv // size) == -(-kv // size)  # no rank's cache could be smaller
        assert_same_attention(before, after)


@pytest.mark.parametrize("counts_of_kv", [(16, 4), (8, 2), (8, 1), (4, 4)])
@pytest.mark.parametrize("size", range(2, 9))
def test_kinds_of_layer_share_their_query_heads_and_their_pages_divide(counts_of_kv, size):
    kinds = [Heads(32, kv, width) for kv, width in zip(counts_of_kv, (256, 512))]
    sliding, full = padded = placed(kinds, size)
    pages = sorted(max(1, kind.kv // size) * kind.width for kind in padded)
    assert sliding.queries == full.queries and sliding.fits(size) and full.fits(size) and pages[1] % pages[0] == 0
    for before, after in zip(kinds, padded):
        assert_same_attention(before, after)


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("gptq-act-order", "ct-w8a16-channel")])
def test_padded_quantized_tensors_add_only_zeros(name):
    chance, scheme = random.Random(0), FORMATS[name]
    torch.manual_seed(0)
    for count, size in itertools.product(range(1, 6), (2, 3, 8)):
        kv = chance.choice([1, 2, 3])
        before = Heads(kv * chance.randint(1, 3), kv, 128)
        qkv, mlp = sections(before, *placed([before], size)), Section(count * 128, heads.round_up(count, size) * 128)
        for parts, axis in ((mlp, mlp), 0), ((mlp,), 1), (qkv, 0), (qkv[:1], 1):
            shapes = [(sum(length), 128) for length in zip(*(part[:2] for part in parts))]
            stored, like = (quantize(torch.randn(shape).movedim(0, axis), scheme) for shape in shapes)
            padded = dict(stored)
            for key in stored.keys() - {"g_idx"}:
                if stored[key].shape != like[key].shape:
                    padded[key] = layout.of_tensor(parts, stored[key], like[key].shape).pad(stored[key])
            wanted = TensorPadding(parts, axis, 1, ()).pad(dequantize(stored, scheme))
            assert torch.equal(dequantize(padded, scheme), wanted)


@pytest.mark.parametrize(
    "section, scales, reason",
    [
        (sections(Heads(3, 1, 64), Heads(4, 2))[0], (1, 2), "a head is not a multiple"),
        (Section(400, 512), (4, 4), "do not fill whole"),
        (Section(500, 750), (4, 7), "do not fill whole"),
    ],
)
def test_groups_that_padding_would_cut_are_refused(section, scales, reason):
    with pytest.raises(Unsupported, match=reason):
        layout.of_tensor((section,), torch.empty(scales[0], 1), (scales[1], 2))


def model_config(scheme):
    return SimpleNamespace(quantization="any", hf_config=SimpleNamespace(quantization_config=scheme))


def compressed(**weights):
    scheme = copy.deepcopy(FORMATS["ct-w4a16"])
    scheme["config_groups"]["group_0"]["weights"].update(weights)
    return scheme


@pytest.mark.parametrize(
    "scheme, reason",
    [
        (FORMATS["gptq-act-order"], "activation order"),
        (compressed(actorder="group"), "activation order"),
        ({**GPTQ, "bits": 3}, "not packed in whole"),
        ({**GPTQ, "checkpoint_format": "marlin"}, "stored as marlin"),
        ({**FORMATS["awq"], "version": "gemv"}, "stored as gemv"),
        ({**compressed(), "format": "nvfp4-pack-quantized"}, "stored as nvfp4"),
        ({**compressed(), "transform_config": {"config_groups": {}}}, "rotates"),
        ({"quant_method": "modelopt"}, "quantized by modelopt"),
    ],
)
def test_other_formats_are_not_taken_for_known_ones(scheme, reason):
    assert reason in quantization.obstacle(model_config(scheme))


@pytest.mark.parametrize(
    "scheme, step",
    [
        (FP8, 32),
        (FORMATS["ct-w8a8"], 32),
        (FORMATS["ct-w8a16-channel"], 128),
        (compressed(group_size=32, actorder="weight"), 128),
        ({**GPTQ, "dynamic": {"+:.*down_proj": {"group_size": 256}}}, 256),
    ],
)
def test_the_step_suits_every_layers_groups(scheme, step):
    assert quantization.obstacle(model_config(scheme)) is None and quantization.step(model_config(scheme)) == step


def check(config, size=4, not_zeroed=()):
    """Transformers' layers, as on vLLM's Transformers backend."""
    padded = copy.deepcopy(config)
    counts.write(padded, {**counts.pad_heads(config, size), **counts.pad_widths(config, 8 * size)})
    with torch.device("meta"):
        models = [hf.AutoModel.from_config(copy.deepcopy(own), attn_implementation="eager") for own in (config, padded)]
    assert layout.read(*models)
    validation.check(*models, torch.device("cpu"), not_zeroed)


@pytest.mark.parametrize(
    "name", ["Llama", "Qwen2", "Qwen3", "Mistral", "Gemma2", "Gemma3Text", "Phi3", "Granite", "Olmo"]
)
@pytest.mark.parametrize("size", [4, 7])
def test_plain_decoders_pass_validation(name, size):
    config = getattr(hf, f"{name}Config")(**SMALL)
    before = config.to_dict()
    check(config, size)
    assert config.to_dict() == before


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_norm_over_all_heads_is_noticed_however_few_are_added(dtype):
    many = {"num_attention_heads": 63, "num_key_value_heads": 63, "hidden_size": 63 * 8, "dtype": dtype}
    check(hf.LlamaConfig(**{**SMALL, **many}, num_hidden_layers=1), 2)
    with pytest.raises(Unsupported, match="changed the output of layers.*.self_attn"):
        check(hf.Olmo2Config(**{**SMALL, **many}, num_hidden_layers=1), 2)


def test_a_later_layer_of_another_kind_is_validated_too(monkeypatch):
    layer = hf.models.llama.modeling_llama.LlamaDecoderLayer

    class Centred(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(-1, keepdim=True)

    def init(self, config, layer_idx, stock=layer.__init__):
        stock(self, config, layer_idx)
        self.mlp.act_fn = Centred() if layer_idx == 5 else self.mlp.act_fn

    monkeypatch.setattr(layer, "__init__", init)
    with pytest.raises(Unsupported, match="changed the output of layers.*.mlp"):
        check(hf.LlamaConfig(**SMALL))


def test_weights_that_cannot_be_zeroed_are_allowed_only_where_their_inputs_are_zero():
    layers = [f"layers.0.{name}" for name in ("self_attn.o_proj", "mlp.down_proj")]
    check(hf.LlamaConfig(**SMALL), 4, layers)  # the added heads have KV heads of zeros
    with pytest.raises(Unsupported, match="changed the output of layers.*.self_attn"):
        check(hf.LlamaConfig(**{**SMALL, "num_key_value_heads": 1}), 4, layers)


def test_a_decoder_that_goes_by_its_number_of_heads_is_refused(monkeypatch):
    layer = hf.models.llama.modeling_llama.LlamaAttention

    def with_slopes(self, config, *args, stock=layer.__init__, **kwargs):
        stock(self, config, *args, **kwargs)
        self.scaling *= config.num_attention_heads

    monkeypatch.setattr(layer, "__init__", with_slopes)
    with pytest.raises(Unsupported, match="self_attn.scaling goes by a count"):
        check(hf.LlamaConfig(**SMALL))


def test_a_head_keeps_the_width_that_is_derived_from_the_count():
    config = hf.Qwen2Config(**SMALL)
    counts.write(config, counts.pad_heads(config, 4))
    for own in config, copy.deepcopy(config), pickle.loads(pickle.dumps(config)):
        count = own.num_attention_heads
        assert (count, own.hidden_size // count, 16 // count) == (8, 8, 2)
