"""Tiny timm models: one from each of timm's model modules, and more where a module holds several designs."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
from unittest import mock

import timm
import torch

from . import shrink
from .subjects import Call, NotTried, Subject, calls_with_an_idle_rank, one_line, roughen

SMALLEST_FIRST = ("test_", "atto", "xxs", "pico", "nano", "tiny", "small")
# Where a module holds several designs, or its names don't tell which is small.
CHOSEN = """
    test_vit test_vit_relpos eva02_tiny_patch14_224 beit_base_patch16_224 deit3_small_patch16_224 vit_tiny_r_s16_p8_224
    naflexvit_base_patch16_gap twins_pcpvt_small coat_lite_tiny levit_128s fastvit_t8 mobilevit_xxs caformer_s18
    test_convnext efficientvit_b0 botnet26t_256 mobilenetv3_small_050 swin_tiny_patch4_window7_224 pvt_v2_b0
    hiera_tiny_224 cs3darknet_focus_s ese_vovnet19b_slim_dw hgnetv2_b0 regnety_002 iformer_t legacy_seresnet18
    vit_base_patch16_clip_224 vit_base_patch16_siglip_224 vit_so400m_patch14_siglip_gap_224 aimv2_large_patch14_224
    vit_small_patch14_reg4_dinov2 vit_giant_patch14_dinov2 vit_base_patch16_xp_224 vit_small_patch16_18x2_224
    vit_base_patch16_rpn_224 vit_intern300m_patch14_448 vit_pwee_patch16_reg1_gap_256 vit_dwee_patch16_reg1_gap_256
    vit_dpwee_patch16_reg1_gap_256 vit_small_patch16_dinov3 vit_small_plus_patch16_dinov3 vit_pe_core_tiny_patch16_384
    vit_small_patch16_rope_mixed_224 eva_giant_patch14_224 eva02_base_patch16_clip_224 deit_tiny_distilled_patch16_224
    beitv2_base_patch16_224 vit_srelpos_small_patch16_224 vit_relpos_base_patch16_cls_224
    naflexvit_base_patch16_siglip pit_ti_distilled_224 twins_svt_small coat_tiny levit_conv_128s fastvit_sa12
    maxvit_tiny_tf_224 maxxvitv2_nano_rw_256 coatnet_nano_rw_224 coatnet_rmlp_nano_rw_224 mobilevitv2_050
    poolformer_s12 convformer_s18 resmlp_12_224 gmlp_ti16_224 mixer_s16_224 convnextv2_atto efficientvit_l1
    halonet26t lambda_resnet26t mobilenetv4_hybrid_medium swin_s3_tiny_224 pvt_v2_b2_li hiera_small_abswin_256
""".split()
ITEMS = 4

# What the general rules of `shrink` don't reach or get wrong.
OWN_OPTIONS = {
    "caformer_s18": {"dims": (16, 32, 64, 128)},
    "coat_lite_tiny": {"embed_dims": (16, 32, 48, 64), "num_heads": 8},
    "coat_tiny": {"embed_dims": (32, 32, 32, 32), "num_heads": 8},
    "convit_tiny": {"embed_dim": 16, "local_up_to_layer": 1},
    "crossvit_tiny_240": {"depth": [[1, 1, 0]]},
    "fastvit_sa12": {"embed_dims": (16, 32, 64, 128), "pos_embs": (None,) * 4},
    "iformer_t": {"depths": (1, 1, 4, 3), "attn_groups": (0, 0, 1, 1)},
    "nasnetalarge": {"num_features": 192, "stem_size": 16},
    "nextvit_small": {"depths": (1, 1, 5, 1)},
    "tresnet_l": {"width_factor": 0.25},
    "volo_d1_224": {"stem_hidden_dim": 8},
    "pit_ti_distilled_224": {"base_dims": (8, 8, 8)},
    "samvit_base_patch16": {"global_attn_indexes": [1]},
    "vit_giant_patch14_dinov2": {"mlp_ratio": 4},
}
# Next-ViT fixes its widths, but is the only design of its kind.
LARGER_LIMITS = {"nextvit_small": 20_000_000}


def names() -> list[str]:
    def size_rank(name):
        return next((rank for rank, word in enumerate(SMALLEST_FIRST) if word in name), len(SMALLEST_FIRST))

    found = []
    for module in timm.list_modules():
        models = timm.list_models(module=module)
        found += [name for name in models if name in CHOSEN] or [min(models, key=size_rank)]
    return sorted(found)


def subject(name: str) -> Subject:
    """The smallest version that works. Some designs fix their widths or their image size."""
    failures = []
    for narrow, side in _attempts(name):
        torch.manual_seed(0)
        try:
            model, side = _build(name, narrow, side)
            calls = _calls(model, side)
            roughen(model, calls[0])
        except Exception as error:
            failures.append(one_line(error))
            if narrow and isinstance(error, shrink.TooLarge):
                break
            continue
        ready = Subject(name)
        ready.add(model, calls)
        return ready
    raise NotTried(failures[0])


def _attempts(name: str) -> list[tuple[bool, int]]:
    own_side = timm.get_pretrained_cfg(name).input_size[-1]
    return [(narrow, side) for side in (64, 128, own_side) for narrow in (True, False)]


def _build(name: str, narrow: bool, side: int):
    """An entry point hands its options to `build_model_with_cfg`, so that is where they are made small."""
    build = timm.models.build_model_with_cfg

    def build_small(model_class, variant, pretrained, **options):
        nonlocal side
        defaults = {key: p.default for key, p in inspect.signature(model_class.__init__).parameters.items()}
        everything = {**defaults, **options}
        if everything.get("patch_size") == 14 and side == 64:
            side = 84 if "downsample_ratio" in everything else 56
        if "img_size" in everything:
            options["img_size"] = (side, side) if isinstance(everything["img_size"], tuple) else side
        options.update({**_smaller(everything, narrow), **OWN_OPTIONS.get(name, {})})
        return build(model_class, variant, pretrained, **options)

    homes = {timm.models.model_entrypoint(name).__module__, "timm.models.vision_transformer", "timm.models.resnet"}
    limit = shrink.parameter_limit(LARGER_LIMITS.get(name, shrink.MOST_PARAMETERS))
    with limit, contextlib.ExitStack() as patches:
        for home in homes:
            patches.enter_context(mock.patch.object(sys.modules[home], "build_model_with_cfg", build_small))
        return timm.create_model(name), side


def _smaller(options: dict, narrow: bool) -> dict:
    changes = shrink.smaller(options, narrow)
    if options.get("num_classes"):
        changes["num_classes"] = 10
    for name, value in options.items():
        if name in ("cfg", "model_cfg") and dataclasses.is_dataclass(value):
            changes[name] = _smaller_record(value, narrow)
        elif name == "block_cfg":  # Xception's entry flow
            changes[name] = value[:2]
        elif name == "block_args" and isinstance(value, list):
            changes[name] = [[_smaller_block(block) for block in stage[:3]] for stage in value]
    return changes


def _smaller_block(block: dict) -> dict:
    """Of an EfficientNet or a MobileNet."""
    return {**block, "out_chs": min(block["out_chs"], shrink.WIDTH)}


def _smaller_record(record, narrow: bool):
    changes = shrink.smaller(vars(record), narrow)
    if hasattr(record, "transformer_cfg"):  # MaxViT and CoAtNet, whose heads are 32 wide
        changes.update(embed_dim=(32, 32, 64, 64), stem_width=32)
    if hasattr(record, "group_size") and hasattr(record, "depth"):  # RegNet derives its stages from the depth
        del changes["depth"]
    if hasattr(record, "blocks"):  # "bring your own blocks": stages of one or several kinds, `d` deep and `c` wide

        def small(blocks):
            if not dataclasses.is_dataclass(blocks):
                return [small(kind) for kind in blocks]
            return dataclasses.replace(blocks, d=min(blocks.d, 1), c=min(blocks.c, 128) if narrow else blocks.c)

        changes["blocks"] = small(record.blocks)
    return dataclasses.replace(record, **changes)


def _calls(model, side: int) -> list[Call]:
    def images(count):
        return torch.randn(count, 3, side, side), {}

    calls = [Call("equal items", *images(ITEMS)), *calls_with_an_idle_rank(images)]
    for method in ("forward_features", "forward_intermediates"):
        if hasattr(model, method):
            calls.append(Call(method, *images(3), method=method))
    if "patch_coord" in inspect.signature(model.forward).parameters:
        calls.append(Call("unequal items", *_padded_patches([(4, 3), (2, 2), (2, 4), (1, 3)])))
    return calls


def _padded_patches(grids: list[tuple[int, int]], patch_size: int = 16):
    """NaFlex input: each image's patches in a row of the same length, with their places and a mask."""
    length = max(rows * columns for rows, columns in grids)
    places, valid = torch.zeros(len(grids), length, 2, dtype=torch.long), torch.zeros(len(grids), length).bool()
    for item, (rows, columns) in enumerate(grids):
        places[item, : rows * columns] = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        valid[item, : rows * columns] = True
    return torch.randn(len(grids), length, 3 * patch_size**2), {"patch_coord": places, "patch_valid": valid}
