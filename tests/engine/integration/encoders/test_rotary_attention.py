"""The fused forward of Qwen-VL's attention, on vLLM's own layer. Off a GPU the rotation is PyTorch's."""

import torch
from native_models import qwen2_5

from vlm_tp_patch.encoder.fused.rotary_attention import RotaryAttention
from vlm_tp_patch.harness import model_level, process
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.integration.compat.collectives import all_reduces_skipped


def _on_a_shard(args):
    with model_level.loaded(args) as model:
        layer = model.visual.blocks[0].attn
        angles = torch.randn(50, layer.attn.head_size // 2, generator=torch.manual_seed(0))
        call = [torch.randn(50, 1, 160), torch.tensor([0, 20, 50]), angles.cos(), angles.sin(), torch.tensor(30), None]

        def validated():
            attention = RotaryAttention.of(layer)
            with all_reduces_skipped():
                attention.validate(attention.arguments(call, {}))
            return attention

        attention = validated()
        assert attention.fuses
        torch.testing.assert_close(attention.prepare(attention.arguments(call, {}))(), layer(*call))
        hook = layer.qkv.register_forward_hook(print)
        assert attention.arguments(call, {}) is None
        hook.remove()
        layer.apply_rotary_emb.is_neox_style = False  # it then turns neighbouring columns
        return attention.arguments(call, {}), validated().fuses


def test_rope_in_place_gives_stocks_result_and_leaves_another_rotation_alone():
    assert process.call(on_ranks, 2, _on_a_shard, qwen2_5()).value == [(None, False)] * 2
