"""The ways in which Transformers' towers take their pixels, and the calls that the sweep makes in each.

A layout turns a config and each item's grid of patches (frames, rows, columns) into the pixels and the options.
"""

from __future__ import annotations

import functools
import inspect

import torch

from .subjects import Call, calls_with_an_idle_rank

EQUAL = [(1, 4, 4)] * 4
UNEQUAL = [(1, 4, 2), (1, 2, 2), (1, 4, 4), (1, 2, 4)]
CLIPS = [(2, 4, 2), (1, 2, 2), (4, 2, 4)]


def calls(layout, config) -> list[Call]:
    batches = {"equal items": EQUAL}
    if getattr(layout, "func", layout) not in ONE_SIZE_ONLY:
        batches["unequal items"] = UNEQUAL
    made = []
    for name, grids in batches.items():
        pixels, options = layout(config, grids)
        made.append(Call(name, pixels, options))
        made.append(Call(f"hidden states of {name}", pixels, {**options, "output_hidden_states": True}))
    if getattr(layout, "func", layout) is packed_patches:
        made.append(Call("clips", *layout(config, CLIPS)))
    return made + calls_with_an_idle_rank(lambda count: layout(config, EQUAL[:count]))


def call_for_attentions(layout, config) -> Call:
    pixels, options = layout(config, EQUAL[:3])
    return Call("attentions", pixels, {**options, "output_attentions": True}, may_refuse=True)


def layouts(model) -> list:
    """The layouts that the names of the tower's arguments suggest, likeliest first."""
    arguments = list(inspect.signature(model.forward).parameters)
    for grid_name in ("grid_thw", "image_grid_thw"):
        if grid_name in arguments:
            return [
                functools.partial(packed_patches, grid_name=grid_name, shape=shape, merge="merge_sizes" in arguments)
                for shape in PATCH_SHAPES
            ]
    for argument, layout in BY_ARGUMENT.items():
        if argument in arguments:
            return [layout]
    if "video" in arguments[0] or hasattr(getattr(model, "config", None), "num_frames"):
        return [videos, functools.partial(videos, channels_first=True), frames_of_clips]
    return [images, rows_of_patches, single_patches, videos, lines_of_text]


def _first(value) -> int:
    return value[0] if isinstance(value, (list, tuple)) else value


def _patch_size(config) -> int:
    return _first(getattr(config, "model_patch_size", None) or getattr(config, "patch_size", 16))


def _side(config) -> int:
    for part in ("backbone_config", "sam_config", "vision_config"):
        config = getattr(config, part, None) or config
    return _first(
        next(filter(None, (getattr(config, name, None) for name in ("image_size", "crop_size", "resolution"))), 64)
    )


def _channels(config) -> int:
    return getattr(config, "num_channels", None) or 3


def _valid_patches(grids) -> torch.Tensor:
    """(items, patches of the largest item): which places in a padded row hold a patch."""
    counts = torch.tensor(grids).prod(-1)
    return torch.arange(int(counts.max())) < counts[:, None]


def _patch_places(grids) -> torch.Tensor:
    """(items, patches of the largest item, 2): each patch's row and column, and -1 for padding."""
    places = [torch.cartesian_prod(torch.arange(rows), torch.arange(columns)) for _, rows, columns in grids]
    return torch.nn.utils.rnn.pad_sequence(places, batch_first=True, padding_value=-1)


def _padded_patches(config, grids) -> torch.Tensor:
    return torch.randn(*_valid_patches(grids).shape, 3 * _patch_size(config) ** 2)


def images(config, grids):
    return torch.randn(len(grids), _channels(config), _side(config), _side(config)), {}


def videos(config, grids, channels_first=False):
    clips = torch.randn(len(grids), getattr(config, "num_frames", 4), 3, _side(config), _side(config))
    return clips.transpose(1, 2).contiguous() if channels_first else clips, {}


def frames_of_clips(config, grids):
    """X-CLIP takes the frames of all clips as one batch of images."""
    return videos(config, grids)[0].flatten(0, 1), {}


def lines_of_text(config, grids):
    return torch.randn(len(grids), 3, 96, 96), {}


def rows_of_patches(config, grids):
    return _padded_patches(config, grids), {}


def single_patches(config, grids):
    side = _patch_size(config)
    return torch.randn(len(grids), config.temporal_patch_size, side, side, 3), {}


PATCH_SHAPES = (
    lambda patches, frames, side: (patches, 3 * frames * side * side),
    lambda patches, frames, side: (patches, 3 * side * side),
    lambda patches, frames, side: (patches, 3, side, side),
    lambda patches, frames, side: (1, patches, 3, side, side),
    lambda patches, frames, side: (patches, 2 * side, 2 * side, 3),
)


def packed_patches(config, grids, grid_name, shape, merge):
    """All items' patches in one sequence, as Qwen2-VL takes them."""
    grid = torch.tensor(grids)
    frames = getattr(config, "temporal_patch_size", None) or getattr(config, "patch_temporal", 1)
    pixels = torch.randn(shape(int(grid.prod(-1).sum()), frames, _patch_size(config)))
    return pixels, {grid_name: grid, **({"merge_sizes": torch.full([len(grids)], 2)} if merge else {})}


def packed_patches_of_images(config, grids):
    grid = torch.tensor(grids)[:, 1:]
    return torch.randn(int(grid.prod(-1).sum()), 3 * _patch_size(config) ** 2), {"image_grid_hw": grid}


def padded_images_with_sizes(config, grids):
    sizes = torch.tensor(grids)[:, 1:] * _patch_size(config)
    return torch.randn(len(grids), 3, *sizes.amax(0).tolist()), {"image_sizes": sizes}


def padded_images_with_mask(config, grids):
    mask = torch.zeros(len(grids), 4, 4, dtype=torch.bool)
    for item, (_, rows, columns) in enumerate(grids):
        mask[item, :rows, :columns] = True
    return images(config, grids)[0], {"patch_attention_mask": mask}


def naflex_patches(config, grids):
    options = {"pixel_attention_mask": _valid_patches(grids).int(), "spatial_shapes": torch.tensor(grids)[:, 1:]}
    return _padded_patches(config, grids), options


def patches_with_position_ids(config, grids, name="pixel_position_ids"):
    return _padded_patches(config, grids), {name: _patch_places(grids)}


def patches_led_by_their_places(config, grids):
    """Pix2Struct's rows begin with the patch's row and column, as floats that it rounds down."""
    valid = _valid_patches(grids)
    patches = torch.randn(*valid.shape, config.patch_embed_hidden_size)
    return torch.cat([_patch_places(grids) + 1.5, patches], -1), {"attention_mask": valid.float()}


def strip_of_patches(config, grids):
    """MiniCPM-V lays all items' patches side by side in one image, a patch high."""
    sizes, side = torch.tensor(grids)[:, 1:] * 2, _patch_size(config)
    return torch.randn(1, 3, side, side * int(sizes.prod(-1).sum())), {"target_sizes": sizes}


def tiles_with_aspect_ratios(config, grids):
    """Mllama pads each image to the same number of tiles."""
    tiles_used = torch.tensor(grids).prod(-1, keepdim=True) // 4
    mask = (torch.arange(config.max_num_tiles) < tiles_used).long()[:, None]
    pixels = torch.randn(*mask.shape, 3, _side(config), _side(config))
    return pixels, {"aspect_ratio_ids": tiles_used, "aspect_ratio_mask": mask}


ONE_SIZE_ONLY = (images, videos, frames_of_clips, lines_of_text, rows_of_patches, single_patches)
BY_ARGUMENT = {
    "image_grid_hw": packed_patches_of_images,
    "image_position_ids": functools.partial(patches_with_position_ids, name="image_position_ids"),
    "image_sizes": padded_images_with_sizes,
    "patch_attention_mask": padded_images_with_mask,
    "spatial_shapes": naflex_patches,
    "pixel_position_ids": patches_with_position_ids,
    "flattened_patches": patches_led_by_their_places,
    "target_sizes": strip_of_patches,
    "aspect_ratio_ids": tiles_with_aspect_ratios,
}
