"""`parallelize()` on Transformers vision models, in real processes over gloo."""

import copy
import inspect

import pytest
import torch
import transformers as hf
from towers import compared, error, ranks, roughen, thorough

import vlm_tp_patch
from vlm_tp_patch.encoder.tower import tower_of


def plain(model_class, heads, **options):
    sizes = {"hidden_size": 8 * heads, "intermediate_size": 52, "image_size": 28, "patch_size": 14}
    config = model_class.config_class(num_attention_heads=heads, num_hidden_layers=2, **sizes, **options)
    return model_class(config), {"pixel_values": torch.randn(5, 3, 28, 28), "output_hidden_states": True}


def pixtral(heads):
    model, _ = plain(hf.PixtralVisionModel, heads)
    sizes = torch.tensor([[28, 28], [14, 14], [28, 14]])
    return model, {"pixel_values": torch.randn(3, 3, 28, 28), "image_sizes": sizes}


def qwen(heads):
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel as Tower

    sizes = {"hidden_size": 8 * heads, "intermediate_size": 52, "out_hidden_size": 24, "window_size": 56}
    config = (
        Tower.config_class if "Vision" in Tower.config_class.__name__ else type(hf.Qwen2_5_VLConfig().vision_config)
    )
    model = Tower(config(depth=2, num_heads=heads, fullatt_block_indexes=[1], **sizes))
    grid = torch.tensor([[1, 2, 2], [1, 8, 6], [1, 4, 2], [1, 2, 6]])
    return model, {"hidden_states": torch.randn(int(grid.prod(-1).sum()), 3 * 2 * 14 * 14), "grid_thw": grid}


def split_each_tower(heads, mode):
    torch.manual_seed(0)
    (clip, inputs), unread = plain(hf.CLIPVisionModel, heads), {}
    if "kwargs" in inspect.signature(clip.forward).parameters:
        unread["image_sizes"] = [(28, 28)] * 2
    towers = {
        "CLIP": plain(hf.CLIPVisionModel, heads),
        "SigLIP": plain(hf.SiglipVisionModel, heads),
        "InternVL": plain(hf.InternVLVisionModel, heads),
        "CLIP, given sizes that it ignores": (clip, {"pixel_values": inputs["pixel_values"][:2], **unread}),
        "DINOv2": plain(hf.Dinov2Model, heads),
        "Pixtral": pixtral(heads),
        "Qwen2.5-VL": qwen(heads),
    }
    results = {}
    for name, (whole, inputs) in towers.items():
        model = vlm_tp_patch.parallelize(copy.deepcopy(roughen(whole)), mode=mode)
        results[name] = compared(lambda m, inputs=inputs: m(**inputs), model, whole), tower_of(model).plan
    return results


@pytest.mark.old_transformers
@pytest.mark.parametrize("mode", ["data", "weights"])
@pytest.mark.parametrize(("heads", "size"), [(3, 2), *thorough((16, 3)), pytest.param(25, 4, marks=pytest.mark.slow)])
def test_any_head_count_at_any_size(heads, size, mode):
    everyone = ranks(size, split_each_tower, heads, mode)
    for name in everyone[0]:
        outcomes, plans = zip(*(results[name] for results in everyone))
        assert [outcome.difference for outcome in outcomes] == [None] * size, name
        assert max(outcome.share for outcome in outcomes) < 0.95, (name, outcomes[0].fallbacks)
        if mode == "weights":
            assert len(plans[0].sharded_layers) >= 4 and not outcomes[0].fallbacks, (name, plans[0], outcomes[0])
        else:
            assert sum(outcome.share for outcome in outcomes) < 1.5, name


def whole_vlm():
    torch.manual_seed(0)
    vision = plain(hf.CLIPVisionModel, 3)[0].config
    text = hf.LlamaConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    whole = roughen(hf.LlavaForConditionalGeneration(hf.LlavaConfig(vision_config=vision, text_config=text)))
    model, x = vlm_tp_patch.parallelize(copy.deepcopy(whole), mode="weights"), torch.randn(2, 3, 28, 28)
    split = [name for name, module in model.named_modules() if tower_of(module)]
    return split, error(model.model.get_image_features(x), whole.model.get_image_features(x)) <= 1e-5


def test_in_a_whole_model_only_the_tower_is_split():
    assert ranks(2, whole_vlm) == [(["model.vision_tower"], True)] * 2
