"""Makes an architecture small by the names of its options, which timm and Transformers largely have in common."""

from __future__ import annotations

import contextlib
import re

from torch import nn

from .subjects import NotTried

# Two ranks divide the heads and the MLP evenly, and three ranks divide neither.
WIDTH, HEADS, MLP_WIDTH, DEPTH = 64, 4, 104, 2
MOST_PARAMETERS = 12_000_000

DEPTHS = re.compile(
    r"(.*_)?(depths?|layers|num_blocks|num_res_blocks)|depth_list|num_blocks_list|num_block_repeats"
    r"|stages|levels|block_config|k_sec|blocks_per_stage|stage_num_blocks|n_attn_blocks"
)
HEAD_COUNTS = re.compile(r"(.*_)?heads|num_heads_outer|num_attention_heads_per_stage")
MLP_WIDTHS = re.compile(r"(.*_)?(intermediate_size|mlp_dim|d_ff|ffn_dim|ffn_hidden_size)")
WIDTHS = re.compile(
    r"(.*_)?(hidden_sizes?|hidden_dim|embed_dims?|output_dim|feature_size)|dims?|widths|width_list|channels"
    r"|d_model|num_features|feature_dim|head_widths|neck_chans|projection_dim|projector_(input|output)_dim"
    r"|output_channels|base_channels|latent_channels|embedding_size|post_conv_\w+_channels"
    r"|embed_dim_per_stage|adapter_(in|out)_dim"
)
NOT_SIZES = re.compile(r"position_embedding_size|.*(patch|pooling|kernel)_.*|(norm|act|res_scale)_layers")


def smaller(options: dict, narrow: bool = True) -> dict:
    """The options that have to change for a shallow model, and if `narrow` for a narrow one as well."""
    staged = any(_is_counts(value) and DEPTHS.fullmatch(name) for name, value in options.items())
    changes = {}
    for name, value in options.items():
        if NOT_SIZES.fullmatch(name) or not (_is_count(value) or _is_counts(value)):
            continue
        if DEPTHS.fullmatch(name):
            changes[name] = min(value, DEPTH) if _is_count(value) else _shallow_stages(value)
        elif not narrow:
            continue
        elif HEAD_COUNTS.fullmatch(name):
            changes[name] = min(value, HEADS) if staged and _is_count(value) else _fewer_heads(value)
            changes[name] = HEADS if changes[name] == 3 else changes[name]
        elif name == "window_size" and _is_count(value) and value < 32 and not staged:  # larger ones are in pixels
            changes[name] = 2
        elif name in ("head_dim", "d_kv") and not staged:
            changes[name] = WIDTH // HEADS
        elif MLP_WIDTHS.fullmatch(name) and _is_count(value):
            changes[name] = MLP_WIDTH
        elif WIDTHS.fullmatch(name):
            doubles_at_each_stage = staged and name == "embed_dim"
            changes[name] = _narrower(value, 16 if doubles_at_each_stage else WIDTH)
    return changes


def _is_count(value) -> bool:
    return type(value) is int and value > 0


def _is_counts(value) -> bool:
    return isinstance(value, (list, tuple)) and len(value) > 0 and all(type(entry) is int for entry in value)


def _shallow_stages(depths):
    """One block a stage, but two in the last but one: shifted windows and the like begin at a second block."""
    return type(depths)(min(depth, 2 if stage == len(depths) - 2 else 1) for stage, depth in enumerate(depths))


def _fewer_heads(heads):
    return HEADS if _is_count(heads) else type(heads)(HEADS if count > 2 else count for count in heads)


def _narrower(widths, single: int):
    """Widths that were equal stay equal, and their order is kept."""
    if _is_count(widths):
        return single if widths > 16 else widths
    steps = sorted(set(widths))
    return type(widths)(min(width, 16 * (steps.index(width) + 1)) for width in widths)


class TooLarge(NotTried):
    """Its widths are fixed in its code."""


@contextlib.contextmanager
def parameter_limit(most: int = MOST_PARAMETERS):
    """Stops a model that stayed large while it is being built, before its memory is filled."""
    total = 0

    def count(module, name, parameter):
        nonlocal total
        total += parameter.numel()
        if total > most:
            raise TooLarge(f"its options leave it over {most:,} parameters")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield
