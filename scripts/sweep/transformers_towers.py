"""Finds the vision towers in the installed Transformers, and builds a tiny one of each from its config."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import itertools
import os
import re
from pathlib import Path

import torch
import transformers

from . import shrink, transformers_calls
from .subjects import NotTried, Subject, one_line, roughen
from .transformers_options import OWN_OPTIONS

CLASS = re.compile(r"(?P<name>\w+)\((?P<bases>[^)]*)\):")
FORWARD = re.compile(r"\n    def forward\(\s*self,\s*(?P<first>\w+)(?P<rest>.*?)(:\n        \S)", re.DOTALL)
TAKES_TEXT_OR_PROMPTS = re.compile(r"\b(\w*input_ids|input_points|prompt_pixel_values|task_inputs)\b")
TOWER_NAME = re.compile(r"((Vision|Visual|Image)(Model|Transformer|Tower|Embedder)|Backbone|(VQVAE|Tokenizer)Encoder)$")
PATCH_SIZE = 4  # with larger patches, embedding them would be most of a tiny tower's work
DETECTOR_ARGUMENTS = {"encoder_outputs", "pixel_mask", "labels"}


@functools.cache
def _homes() -> dict[str, str]:
    """The module of each class that encodes pixels without text. Reading is much quicker than importing them all."""
    homes = {}
    models = Path(transformers.__file__).parent / "models"
    for file in sorted([*models.glob("*/modeling_*.py"), *models.glob("*/vision.py")]):
        source = file.read_text(encoding="utf-8")
        for definition in source.split("\nclass ")[1:] if "pixel_values" in source or "Vision" in source else ():
            header = CLASS.match(definition)
            if header and _is_tower(header["name"], header["bases"], definition):
                homes[header["name"]] = f"transformers.models.{file.parent.name}.{file.stem}"
    return homes


def _is_tower(name: str, bases: str, definition: str) -> bool:
    is_model = "PreTrained" in bases or TOWER_NAME.search(name)
    forward = FORWARD.search(definition) if is_model and not re.search("For[A-Z]", name) else None
    if not forward or TAKES_TEXT_OR_PROMPTS.search(forward["first"] + forward["rest"]):
        return False
    return bool(re.search("pixel|^images?$|patches", forward["first"]) or re.search("Vision|Visual", name))


def names() -> list[str]:
    return sorted(_homes())


def subject(name: str) -> Subject:
    try:
        tower_class = getattr(importlib.import_module(_homes()[name]), name)
    except ImportError as error:
        raise NotTried(one_line(error)) from error
    arguments = list(inspect.signature(tower_class.forward).parameters)[1:]
    if name.endswith("Encoder") and re.search("embeds|hidden_states", arguments[0]) and "grid_thw" not in arguments:
        raise NotTried("the inner part of a tower: it takes embeddings, not pixels")
    if DETECTOR_ARGUMENTS.intersection(arguments):
        raise NotTried("a detector, segmenter or matcher around a backbone, not a tower")
    failures = []
    for config_class, narrow in itertools.product(_vision_part_first(_config_class(tower_class)), (True, False)):
        torch.manual_seed(0)
        try:
            return _subject(tower_class, _small_config(config_class(), narrow))
        except Exception as error:
            failures.append(one_line(error))
    raise NotTried(failures[0])


def _subject(tower_class: type, config) -> Subject:
    with shrink.parameter_limit():
        model = tower_class(config, *_other_configs(tower_class))
    failures = []
    for layout in transformers_calls.layouts(model):
        try:
            calls = transformers_calls.calls(layout, config)
            roughen(model, calls[0])
        except Exception as error:
            failures.append(error)
            continue
        ready = Subject(tower_class.__name__)
        ready.add(model, calls)
        if re.search("Attention|Attn", " ".join(type(layer).__name__ for layer in model.modules())):
            ready.add(_with_eager_attention(model), [transformers_calls.call_for_attentions(layout, config)])
        return ready
    raise next((error for error in failures if isinstance(error, NotTried)), failures[0])


def _other_configs(tower_class: type) -> list:
    """An embedder may need the text config as well, for the width of its output."""
    text_config = inspect.signature(tower_class.__init__).parameters.get("text_config")
    return [text_config.annotation(hidden_size=shrink.WIDTH)] if text_config else []


def _with_eager_attention(model):
    """The default attention kernel has no weights to return."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(getattr(layer, "config", None), transformers.PretrainedConfig):
            layer.config._attn_implementation = "eager"
    return model


def _config_class(tower_class: type) -> type:
    annotation = list(inspect.signature(tower_class.__init__).parameters.values())[1].annotation
    declared = annotation if hasattr(annotation, "model_type") else getattr(tower_class, "config_class", None)
    return declared or _config_class_by_name(tower_class)


def _config_class_by_name(tower_class: type) -> type:
    """The one in the tower's module whose name begins most like the tower's."""
    module = inspect.getmodule(tower_class)
    configs = [name for name in vars(module) if name.endswith("Config")]
    return getattr(module, max(configs, key=lambda name: len(os.path.commonprefix([name, tower_class.__name__]))))


def _vision_part_first(config_class: type) -> list[type]:
    """A tower often inherits the `config_class` of the whole model, whether or not it takes that."""
    vision = config_class.sub_configs.get("vision_config")
    return [vision, config_class] if hasattr(vision, "model_type") else [config_class]


def _small_config(config, narrow: bool):
    """Made anew from the changed options alone, so that whatever the config derives from them follows."""
    accepted = inspect.signature(type(config).__init__).parameters
    options = {name: value for name, value in vars(config).items() if name in accepted}
    changes = shrink.smaller(options, narrow)
    changes = {name: list(value) if isinstance(value, tuple) else value for name, value in changes.items()}
    if narrow and isinstance(options.get("patch_size"), int) and options["patch_size"] > 8:
        changes["patch_size"] = PATCH_SIZE
    for name, value in options.items():
        if isinstance(value, transformers.PretrainedConfig):
            changes[name] = _small_config(value, narrow)
        elif name == "image_size" and value:
            side = _small_side({**options, **changes})
            changes[name] = side if isinstance(value, int) else [side] * len(value)
        elif name == "num_frames":
            changes[name] = 4
        elif name in ("max_image_size", "max_img_size", "crop_size", "resolution"):
            changes[name] = 4 * PATCH_SIZE
        elif name == "window_size" and "spatial_merge_size" in options and narrow:
            changes[name] = PATCH_SIZE * options["spatial_merge_size"]
        elif re.search("(indexes|indices)$", name) and not name.endswith("out_indices") and value:
            changes[name] = [1]  # the blocks that attend globally, or whose output is taken
    return type(config)(**{**changes, **copy.deepcopy(OWN_OPTIONS.get(type(config).__name__, {}))})


def _small_side(options: dict) -> int:
    patch_size = options.get("patch_size")
    is_flat = isinstance(patch_size, int) and "depths" not in options and "num_hidden_layers" in options
    return 4 * patch_size if is_flat else 64
