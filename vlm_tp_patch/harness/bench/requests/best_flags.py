"""The preset `best-flags`: the settings with which stock answers soonest, if the release and the model have them.

They give longer prompts and the encoder CUDA graphs, compile the encoder, and preprocess images on more cores.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....patching.modules import MODELS, source_path
from ....preprocess import cores
from ... import engine_options, runners
from .sides import Side

CAPTURE_SIZES = [1, 2, 4, 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 1280, 1536, 1792, 2048]
COMPILATION = {"cudagraph_capture_sizes": CAPTURE_SIZES, "cudagraph_mm_encoder": True, "compile_mm_encoder": True}
MEDIA_IO = {"image": {"image_backend": "torchcodec"}}
IMAGE_IO, MAX_THREADS = "vllm.multimodal.media.image", 8
NOT_IN_RELEASE, NOT_IN_MODEL = "this vLLM lacks it", "the model lacks it"


def applied_to(side: Side, model: str, shared_words: Sequence[str], user_sets_threads: bool) -> Side:
    """Return `side` with the flags. What the user has set stays. It imports vLLM, so it runs in the harness."""
    words = [*shared_words, *side.words]
    given = {**runners.engine_defaults(), **engine_options.parse(words)}
    obstacles = _compilation_obstacles(model, given)
    compilation = {name: value for name, value in COMPILATION.items() if not obstacles[name]}
    obstacles["image_backend"] = _decoder_obstacle()

    flags = []
    for names, ours in (
        (["--compilation-config", "--compilation_config", "-cc"], compilation),
        (["--media-io-kwargs", "--media_io_kwargs"], {} if obstacles["image_backend"] else MEDIA_IO),
    ):
        users = _json_option(words, names)
        if ours and users is None and names[1].lstrip("-") in given:
            obstacles[names[0]] = "your arguments set it, and not as JSON"
        elif ours:
            flags.append(f"{names[0]}={json.dumps(_merged(ours, users or {}), separators=(',', ':'))}")
    threads = {} if user_sets_threads else {"OMP_NUM_THREADS": str(min(MAX_THREADS, cores.usable()))}
    notes = [f"{name}: {reason}" for name, reason in obstacles.items() if reason]
    return side._replace(words=[*side.words, *flags], env={**threads, **side.env}, notes=notes)


def _compilation_obstacles(model: str, given: Mapping[str, Any]) -> dict[str, str]:
    """Return why each compilation setting is left out, or "" if it is not."""
    import vllm.config

    config_class = getattr(vllm.config, "CompilationConfig", None)
    fields = dataclasses.fields(config_class) if config_class and dataclasses.is_dataclass(config_class) else ()
    obstacles = {name: "" if any(name == field.name for field in fields) else NOT_IN_RELEASE for name in COMPILATION}
    if not (obstacles["cudagraph_mm_encoder"] and obstacles["compile_mm_encoder"]):
        for name, has_it in _encoder_support(model, given).items():
            obstacles[name] = obstacles[name] or ("" if has_it else NOT_IN_MODEL)
    is_eager = given.get("enforce_eager") or os.environ.get("VLM_TP_HARNESS_CPU")
    return {name: reason or ("the engine is eager" if is_eager else "") for name, reason in obstacles.items()}


def _encoder_support(model: str, given: Mapping[str, Any]) -> dict[str, bool]:
    """Return whether the model's class has encoder graphs, and whether a layer that it imports can be compiled."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_architecture

    model_class = get_model_architecture(EngineArgs(**{**given, "model": model}).create_model_config())[0]
    homes = {getattr(value, "__module__", None) for value in vars(sys.modules[model_class.__module__]).values()}
    sources = [source_path(home) for home in {model_class.__module__, *homes} if home and home.startswith(MODELS)]
    compiles = any("enable_if=should_torch_compile_mm" in Path(path).read_text("utf-8") for path in sources if path)
    has_graphs = bool(getattr(model_class, "supports_encoder_cudagraph", False))
    return {"cudagraph_mm_encoder": has_graphs, "compile_mm_encoder": compiles}


def _decoder_obstacle() -> str:
    module = importlib.import_module(IMAGE_IO) if source_path(IMAGE_IO) else None
    is_usable = getattr(module, "has_torchcodec_image_decoding", None)
    return NOT_IN_RELEASE if is_usable is None else "" if is_usable() else "torchcodec can't decode images here"


def _json_option(words: Sequence[str], names: Sequence[str]) -> dict[str, Any] | None:
    """Return the JSON object that `words` give as the option of these `names`, if they do."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*names, dest="text", default="")
    text = parser.parse_known_args([word for word in words if "." not in word.partition("=")[0] or "{" in word])[0].text
    return json.loads(text) if text.lstrip().startswith("{") else None


def _merged(ours: Mapping[str, Any], users: Mapping[str, Any]) -> dict[str, Any]:
    nested = {key: _merged(ours[key], value) for key, value in users.items() if isinstance(ours.get(key), dict)}
    return {**ours, **users, **nested}
