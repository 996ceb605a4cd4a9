"""The calls that an encoder gets: images, videos and clips, prepared by vLLM's own processor for the model."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from functools import partial

import torch
from sweep.subjects import one_line

from vlm_tp_patch.harness.images import photograph
from vlm_tp_patch.harness.media import sound, video

from .inputs import Rows


def _chunk(width: int, height: int, seed: int):
    return {"type": "image", "image": photograph(width, height, seed), "uuid": None}


IMAGES = [(224, 160), (150, 260), (224, 160), (200, 200)], [(8, 8), (500, 30), (640, 480)]
# For each modality: what makes an item, four ordinary sizes, and odd ones.
MEDIA = {
    "image": (photograph, *IMAGES),
    "video": (video, [(96, 64, 4), (64, 96, 4), (96, 64, 4), (64, 64, 6)], [(64, 64, 2), (64, 128, 5)]),
    "vision_chunk": (_chunk, *IMAGES),
    "audio": (sound, [(2,), (1.3,), (1.5,), (1.7,)], [(0.2,), (31,)]),
}


def calls(model_config, is_heavy: bool = False, inputs: Mapping = {}) -> tuple[dict[str, list], dict[str, str]]:
    """The items of each call, by its name, and the modalities that could not be prepared, with the reason."""
    from vllm.multimodal import MULTIMODAL_REGISTRY

    processor = None if inputs else MULTIMODAL_REGISTRY.create_processor(model_config)
    prepare = partial(_noise, inputs) if inputs else partial(_processed, processor)
    found, left_out, mixed, count = {}, {}, [], 2 if is_heavy else None
    for modality in inputs or processor.info.supported_mm_limits:
        try:
            _, ordinary, odd = MEDIA[modality]
            items = [prepare(modality, size, seed) for seed, size in enumerate(ordinary[:count])]
        except Exception as error:
            traceback.print_exc()
            left_out[modality] = one_line(error)
            continue
        found[f"several {modality}s"], found[f"one {modality}"] = items, items[1:2]
        if not is_heavy:
            found[f"odd {modality}s"] = [items[0], *_accepted(prepare, modality, odd), items[0]]
        mixed.append(items[:3])
    if len(mixed) > 1:
        found["all kinds mixed"] = [item for group in zip(*mixed) for item in group][:-1]
    return found, left_out


def _accepted(prepare, modality: str, sizes: list):
    """A server turns the others away before they reach the encoder."""
    for size in sizes:
        try:
            yield prepare(modality, size, 9)
        except Exception as error:
            print(f"an odd {modality} is refused: {one_line(error)}")


def _noise(inputs: Mapping, modality: str, size: tuple, seed: int) -> tuple:
    from vllm.multimodal.inputs import MultiModalFieldConfig as Field
    from vllm.multimodal.inputs import MultiModalKwargsItems

    torch.manual_seed(seed)
    tensors, fields = {}, {}
    for name, value in inputs[modality](*size).items():
        if isinstance(value, Rows):
            tensors[name], fields[name] = value.tensor, Field.flat(modality, [slice(0, len(value.tensor))])
        elif isinstance(value, int):
            tensors[name], fields[name] = torch.tensor(value), Field.shared(modality, 1)
        else:
            tensors[name], fields[name] = [value], Field.batched(modality)
    return modality, MultiModalKwargsItems.from_hf_inputs(tensors, fields)[modality][0]


def _processed(processor, modality: str, size: tuple, seed: int) -> tuple:
    """As in a request of its own. Its place in a prompt is not worked out: the encoder never sees that."""
    from vllm.multimodal.inputs import MultiModalKwargsItems

    medium = MEDIA[modality][0](*size, seed)
    tensors = processor._apply_hf_processor_main(processor.info.parse_mm_data({modality: [medium]}), {})
    (item,) = MultiModalKwargsItems.from_hf_inputs(tensors, processor._get_mm_fields_config(tensors, {}))[modality]
    return modality, item
