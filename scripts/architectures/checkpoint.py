"""Writes an architecture's small config, tokenizer and processor. Its weights come from weights.py."""

from __future__ import annotations

import inspect
import json
import re
from pathlib import Path

import transformers as hf
import vllm
import wrapt
from sweep.shrink import HEADS, WIDTH, smaller
from sweep.subjects import NotTried
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    processing_auto,
    video_processing_auto,
)
from vllm.transformers_utils.configs.dotsocr import DotsOCRConfig

from vlm_tp_patch.harness.checkpoints.common import tokenizer

from .recipes import Recipe

VOCABULARY = 1024
# A processor's argument -> the names of its class, by model type.
PARTS = {
    "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
    "video_processor": video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES,
    "feature_extractor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
    "audio_processor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
}
SPECIAL_TOKEN = re.compile(r"""["'](<[^\s"'<>{}]+>|\[[A-Z_]+\])["']""")
NAMED_TOKEN = re.compile(r"""tokenizer(?:\.|, ")(?!add_)(\w+_token)(?:_id)?\b""")
FEWER = re.compile(r"(num|n)_(local_|routed_)?experts|num_experts_per_tok|moe_topk|top_k_experts")


class OpenConfig(hf.PreTrainedConfig):
    """In place of a config class that only a checkpoint's remote code has. It holds what it is given."""

    model_type = "open"

    def __init__(self, **options):
        for name, part in options.items():
            if name.endswith("_config") and isinstance(part, dict):
                is_known = part.get("model_type") in hf.CONFIG_MAPPING
                options[name] = hf.AutoConfig.for_model(**part) if is_known else hf.PreTrainedConfig(**part)
        super().__init__(**options)


def write(name: str, recipe: Recipe, model_class: type, folder: Path) -> None:
    for config_class in OpenConfig, DotsOCRConfig:  # on the hub, remote code does this for the second
        hf.AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    model_type = recipe.model_type or _model_type(name)
    kind = model_type if recipe.processor_of is None else recipe.processor_of
    processor_class = getattr(hf, processing_auto.PROCESSOR_MAPPING_NAMES.get(kind, ""), None)
    words = _tokenizer(model_class, processor_class, recipe.tokens)
    words.save_pretrained(folder)
    config, processor = _merged(_small(_defaults(model_type)), recipe.config), None
    if processor_class:
        processor = _processor(processor_class, kind, words, config, recipe)
        processor.save_pretrained(folder)
    _set_token_ids(config, processor, words)
    (folder / "config.json").write_text(json.dumps({**config, "architectures": [name]}))
    for target, sizes in recipe.sizes_in_code.items():
        module, _, function = target.partition(":")
        wrapt.wrap_function_wrapper(module, function, lambda f, _, args, given, own=sizes: f(*args, **{**given, **own}))
    for file, content in recipe.files.items():
        (folder / file).write_text(json.dumps(content))


def _model_type(name: str) -> str:
    if not hasattr(hf, name):
        raise NotTried("Transformers has no config and processor under its name")
    return getattr(hf, name).config_class.model_type


def _defaults(model_type: str) -> dict:
    from vllm.transformers_utils.config import _CONFIG_REGISTRY as vllms

    config_class = (vllms if model_type in vllms else hf.CONFIG_MAPPING)[model_type]
    return json.loads(config_class().to_json_string(use_diff=False))


def _small(options: dict) -> dict:
    """Narrow and shallow at every level."""
    small = {**options, **smaller(options)}
    depth, new_depth = options.get("num_hidden_layers"), small.get("num_hidden_layers")
    for name, value in options.items():
        if name == "per_layer_config":
            small[name] = _small_overrides(value or {}, options, small)
        elif isinstance(value, dict):
            small[name] = _small(value)
        elif isinstance(value, list) and len(value) == depth and small[name] == value:  # one entry for each layer
            small[name] = value[:1] + value[-1:] if new_depth == 2 else value
        elif name.startswith("vocab_size"):
            small[name] = value and min(value, VOCABULARY)
        elif FEWER.fullmatch(name) and value:
            small[name] = min(value, 2)
        elif name == "moe_intermediate_size" and isinstance(value, int):
            small[name] = WIDTH  # the CPU's experts need a multiple of 32 on each rank
        elif name == "mrope_section" and value:
            small[name] = [2] * (len(value) - 1) + [WIDTH // HEADS // 2 - 2 * (len(value) - 1)]
        elif name in ("deepstack_visual_indexes", "fullatt_block_indexes"):
            small[name] = value and [1]
    return small


def _small_overrides(by_layer: dict, options: dict, small: dict) -> dict:
    """Keep those of the first and the last layer, which are the two that stay, in their ratio to the common counts."""
    places = {0: "0", options["num_hidden_layers"] - 1: str(small["num_hidden_layers"] - 1)} if by_layer else {}

    def scaled(name: str, value):
        return max(1, value * small[name] // options[name]) if type(value) is int and options.get(name) else value

    return {
        places[int(layer)]: {name: scaled(name, value) for name, value in overrides.items()}
        for layer, overrides in by_layer.items()
        if int(layer) in places
    }


def _set_token_ids(options: dict, processor, words) -> None:
    for name, value in options.items():
        if isinstance(value, dict):
            _set_token_ids(value, processor, words)
        elif found := re.fullmatch(r"(\w+_token)_(id|index)", name):
            token = getattr(processor, found[1], None) or getattr(words, found[1], None)
            options[name] = words.convert_tokens_to_ids(str(token)) if token else value and VOCABULARY - 1


def _merged(options: dict, changes: dict) -> dict:
    """A part that names a model type starts afresh from that type's small config. `...` removes an option."""
    merged = {**options, **changes}
    for name, change in changes.items():
        if isinstance(change, dict) and change:
            base = (
                _small(_defaults(change["model_type"]))
                if change.get("model_type") in hf.CONFIG_MAPPING
                else options.get(name)
            )
            merged[name] = _merged(base or {}, change)
    return {name: value for name, value in merged.items() if value is not ...}


def _tokenizer(model_class: type, processor_class: type | None, named: dict):
    """With every special token that the model's and the processor's code spell out, or ask the tokenizer for."""
    vllms_processors = Path(vllm.__file__).parent / "transformers_utils/processors"
    classes = [*model_class.__mro__, *getattr(processor_class, "__mro__", ())]
    files = {inspect.getfile(own) for own in classes if ".models." in own.__module__}
    files |= {str(own) for file in files for own in vllms_processors.glob(Path(file).name)}
    source = "".join(Path(file).read_text() for file in sorted(files))
    asked = set(NAMED_TOKEN.findall(source)) - set(hf.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES)
    named = {**{name: _spelling(name, source) for name in sorted(asked)}, **named}
    special = dict.fromkeys([*named.values(), *SPECIAL_TOKEN.findall(source), "<image>"])
    return tokenizer([token for token in special if token not in ("<unk>", "<s>", "</s>", "<pad>")], **named)


def _spelling(name: str, source: str) -> str:
    default = re.search(rf"""\b{name}(?:: str)? ?= ?\(?\s*["'](\S+?)["']""", source)
    return default[1] if default else f"<{name.removesuffix('_token')}>"


def _processor(processor_class: type, kind: str, words, config: dict, recipe: Recipe):
    arguments, vision = inspect.signature(processor_class).parameters, config.get("vision_config") or {}
    parts = {"tokenizer": words, **{name: vision[name] for name in arguments.keys() & vision.keys() & {"patch_size"}}}
    for argument in arguments.keys() & PARTS.keys():
        name = PARTS[argument][kind]
        part_class = getattr(hf, name if isinstance(name, str) else name["torchvision"])
        if PARTS[argument] is PARTS["audio_processor"]:
            bins = (config.get("audio_config") or config).get("num_mel_bins")
            parts[argument] = part_class(**{**({"feature_size": bins} if bins else {}), **recipe.sound})
        else:
            parts[argument] = part_class(**{**_fitted(part_class, vision), **recipe.pixels})
    return processor_class(**{**parts, **recipe.processor})


def _fitted(part_class: type, vision: dict) -> dict:
    """The options that make an image processor's patches and tiles those of the tower."""
    patch, side = vision.get("patch_size"), vision.get("image_size")
    side = side[0] if isinstance(side, list) else side
    options = {"patch_size": patch} if patch and isinstance(getattr(part_class, "patch_size", None), int) else {}
    for name in ("size", "crop_size") if side else ():
        edges = dict(getattr(part_class, name, None) or {})
        if edges.keys() in ({"height", "width"}, {"shortest_edge"}):
            options[name] = dict.fromkeys(edges, side)
    return options
