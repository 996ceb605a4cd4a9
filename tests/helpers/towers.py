"""Small towers, and the measure of "same result"."""

import copy
import math
from typing import NamedTuple

import pytest
import timm
import torch
from fixed_rates import with_link
from sweep.arithmetic import Arithmetic
from sweep.compare import difference
from torch.utils._pytree import tree_flatten

from vlm_tp_patch.encoder.cuda_graph import tuning
from vlm_tp_patch.encoder.tower import tower_of
from vlm_tp_patch.harness import process
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.telemetry import events, records


def ranks(size, function, *args, link="dear", **options):
    """Each rank's result, from real processes joined over gloo. `link` fixes the cost model's rates."""
    return process.call(on_ranks, size, with_link, link, function, *args, **{"timeout": 300, **options}).value


def thorough(*cases):
    """Parameters that the quick loop leaves to the full run."""
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.thorough) for case in cases]


def roughen(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for param in model.parameters():
            if param.dim() == 1:
                param.add_(torch.randn_like(param) * 0.2)
            elif param.dim() == 2:
                param.normal_(0, param.shape[1] ** -0.5)
    return model.eval()


def vit(heads=3, head_dim=8, hidden=52, depth=2, **options):
    torch.manual_seed(0)
    width = heads * head_dim
    shape = {"embed_dim": width, "num_heads": heads, "mlp_ratio": (hidden + 0.5) / width, "depth": depth}
    options = {"img_size": 32, "patch_size": 8, "num_classes": 7, "dynamic_img_size": True, **shape, **options}
    return roughen(timm.models.VisionTransformer(**options))


def error(got, want):
    """The largest relative L2 error among the tensors of two outputs."""
    got, want = ([x for x in tree_flatten(side)[0] if torch.is_tensor(x)] for side in (got, want))
    assert [x.shape for x in got] == [x.shape for x in want]
    errors = [(a.double() - b.double()).norm() / b.double().norm() for a, b in zip(got, want) if b.numel()]
    return float(torch.stack(errors).max()) if errors else 0.0


class Outcome(NamedTuple):
    difference: object  # from the unsplit model's output; None if there is none
    share: float  # of the unsplit model's multiplications, on this rank
    fallbacks: str


def compared(call, split, whole):
    """`call(split)` against `call(whole)`. The work is counted on a repeat, since the first call may run a trial."""
    published, outputs, products = [], [], []
    events.readers["test"] = published.append
    for model in whole, split, split:
        torch.manual_seed(1)
        with torch.no_grad(), Arithmetic() as arithmetic:
            outputs.append(call(model))
        products.append(arithmetic.products)
    del events.readers["test"]
    fallbacks = "; ".join(record.describe() for record in published if isinstance(record, records.Fallback))
    found = difference(outputs[1], outputs[0]) or difference(outputs[2], outputs[0])
    return Outcome(found, products[2] / products[0], fallbacks)


def replay_every_size(set_attribute=setattr):
    """Let graphs win each timing, so that no test depends on one."""
    for name, value in {"MAX_TIME_RATIO": math.inf, "MAX_WAIT": math.inf, "MAX_GROWTH": math.inf, "REPEATS": 1}.items():
        set_attribute(tuning, name, value)


def captured(model, graphs="graphs"):
    """A split tower's CUDA graphs, or None."""
    return getattr(tower_of(model).local, graphs).captured


def half_precision_ratio(whole, split, x, dtype, method="forward_features"):
    """The error against float32 of `split(model)`, over that of the unsplit model, both in `dtype`."""
    stock = copy.deepcopy(whole).to(dtype)
    with torch.no_grad():
        want = getattr(copy.deepcopy(stock).float(), method)(x.to(dtype).float())
        allowed = error(getattr(stock, method)(x.to(dtype)), want)
        return error(getattr(split(stock), method)(x.to(dtype)), want) / allowed


def real_vit():
    """google/vit-base-patch16-224 in timm's ViT."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    stored = load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors"))
    weights = {
        "cls_token": stored["vit.embeddings.cls_token"],
        "pos_embed": stored["vit.embeddings.position_embeddings"],
    }
    names = {
        "patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
        "norm": "vit.layernorm",
        "head": "classifier",
    }
    inner = {"norm1": "layernorm_before", "norm2": "layernorm_after", "attn.proj": "attention.output.dense"}
    inner.update({"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"})
    for kind in ("weight", "bias"):
        weights.update({f"{ours}.{kind}": stored[f"{theirs}.{kind}"] for ours, theirs in names.items()})
        for i in range(12):
            layer = f"vit.encoder.layer.{i}"
            weights.update({f"blocks.{i}.{a}.{kind}": stored[f"{layer}.{b}.{kind}"] for a, b in inner.items()})
            parts = [stored[f"{layer}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
            weights[f"blocks.{i}.attn.qkv.{kind}"] = torch.cat(parts)
    model = timm.create_model("vit_base_patch16_224")
    model.load_state_dict(weights)
    return model.eval()


def photographs(side):
    """A cat, a cup of coffee and an astronaut, from scikit-image."""
    from skimage import data

    images = [
        torch.tensor(photo()).permute(2, 0, 1)[None] / 127.5 - 1
        for photo in (data.chelsea, data.coffee, data.astronaut)
    ]
    return torch.cat(
        [torch.nn.functional.interpolate(x, (side, side), mode="bilinear", antialias=True) for x in images]
    )
