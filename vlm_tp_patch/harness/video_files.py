"""Video files, decoded by the code that vLLM's server runs on a chat request."""

from __future__ import annotations

import base64
import importlib
import inspect
import os
from pathlib import Path
from typing import Any, NamedTuple

from ..patching.modules import source_path

PARSERS = ("vllm.renderers.chat_utils", "vllm.entrypoints.chat_utils")  # where releases keep parse_chat_messages


class Decoded(NamedTuple):
    data: dict[str, list[Any]]  # by modality: some models also take a video's sound
    placeholder: str  # stands for the video in a prompt


def check(path: str | os.PathLike[str]) -> None:
    """Raise ValueError, naming the file, unless it can be read and holds something. This needs no vLLM."""
    if not os.path.exists(path):
        raise ValueError(f"video {path} does not exist")
    if not os.path.isfile(path):  # reading a named pipe may never end
        raise ValueError(f"video {path} is not a regular file")
    try:
        with open(path, "rb") as file:
            is_empty = not file.read(1)
    except OSError as error:
        raise ValueError(f"video {path} can't be read: {error.strerror}") from None
    if is_empty:
        raise ValueError(f"video {path} is empty")


def load(path: str | os.PathLike[str], model_config: Any) -> Decoded:
    """Decode a file, or raise ValueError naming it. The model and `--media-io-kwargs` decide which frames are taken."""
    check(path)
    url = "data:video/mp4;base64," + base64.b64encode(Path(path).read_bytes()).decode()  # the decoder finds the format
    message = {"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}]}
    try:
        conversation, data, *_ = _parse(message, model_config)
    except Exception as error:  # each decoder has exceptions of its own
        raise ValueError(f"video {path} is refused by vLLM: {' '.join(str(error).split())}") from error
    for video in data.get("video", ()):
        video = getattr(video, "media", video)  # later releases wrap it
        if not len(video[0] if isinstance(video, tuple) else video):
            raise ValueError(f"video {path} has no frame that vLLM can decode")
    return Decoded(dict(data), conversation[0]["content"].strip())


def _parse(message: dict[str, Any], model_config: Any) -> Any:
    module = next(filter(source_path, PARSERS), None)
    parse = module and getattr(importlib.import_module(module), "parse_chat_messages", None)
    if not parse:
        raise ValueError("this release's server takes no videos")
    if model_config.multimodal_config is None:
        raise ValueError("the model takes only text")
    known = inspect.signature(parse).parameters
    options = {
        "content_format": "string",
        "media_io_kwargs": getattr(model_config.multimodal_config, "media_io_kwargs", None),
        "mm_processor_kwargs": getattr(model_config.multimodal_config, "mm_processor_kwargs", None),
    }
    if "tokenizer" in known:
        from vllm.transformers_utils.tokenizer import get_tokenizer

        options["tokenizer"] = get_tokenizer(model_config.tokenizer, trust_remote_code=model_config.trust_remote_code)
    return parse([message], model_config, **{name: value for name, value in options.items() if name in known})
