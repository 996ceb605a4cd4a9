"""Reads a user's requests from a file with one JSON object a line, as `vllm run-batch` takes them."""

from __future__ import annotations

import base64
import copy
import io
import json
import os
import secrets
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from ....patching.modules import source_path
from ... import engine_options, images
from . import traffic

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
MAX_BYTES = 2**30  # all requests are held in memory, more than once
SCHEMA_HOMES = ("vllm.entrypoints.openai.chat_completion.protocol", "vllm.entrypoints.openai.protocol")
MEDIA = ("image_url", "video_url", "audio_url", "input_audio")


class Request(NamedTuple):
    path: str
    body: dict[str, Any]
    place: str = ""  # its file and line


def read(path: str) -> list[Request]:
    """Return the file's requests. Raises ValueError, with the number of the first bad line."""
    if not os.path.isfile(path):  # reading a named pipe may never end
        raise ValueError(f"workload {path} is not a regular file")
    if os.path.getsize(path) > MAX_BYTES:
        raise ValueError(f"workload {path} is larger than {MAX_BYTES >> 20} MiB; take a part of it")
    requests = []
    for number, line in enumerate(Path(path).read_bytes().splitlines(), 1):
        place = f"{path}, line {number}"
        try:
            if text := line.decode("utf-8-sig").strip():
                requests.append(_request(json.loads(text))._replace(place=place))
        except UnicodeDecodeError:
            raise ValueError(f"{place} is not UTF-8; save the file as that") from None
        except json.JSONDecodeError as error:
            raise ValueError(f"{place} is not one JSON object: {error.msg}, at column {error.colno}") from None
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if not requests:
        raise ValueError(f"workload {path} has no requests")
    if len({request.path for request in requests}) > 1:
        other = next(request for request in requests if request.path != requests[0].path)
        raise ValueError(f"{other.place}: it goes to {other.path}, and the lines before it to {requests[0].path}")
    return requests


def _request(line: Any) -> Request:
    """Check a line, which is either a batch's entry or just its body."""
    body = line.get("body", line) if isinstance(line, dict) else None
    if not isinstance(body, dict):
        raise ValueError("a request and its `body` have to be JSON objects")
    path = line.get("url", CHAT)
    if path not in (CHAT, EMBEDDINGS) or line.get("method", "POST") != "POST":
        raise ValueError(f"only POST to {CHAT} or {EMBEDDINGS} can be timed")
    messages = body.get("messages")
    if not (path == EMBEDDINGS and "input" in body):
        if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)):
            raise ValueError("`messages` has to be a list of objects that each have a `role`")
    for part in _media_parts(body):
        if (file := _image_file(part)) is not None:
            images.check_bytes(io.BytesIO(file), "an image")
    return Request(path, body)


def check_with_vllm(requests: Sequence[Request]) -> None:
    """Raise ValueError for the first chat request that vLLM's schema refuses. It runs in a process of the harness."""
    home = next(filter(source_path, SCHEMA_HOMES), None)
    for request in requests if home else ():
        try:
            if request.path == CHAT:
                import_module(str(home)).ChatCompletionRequest(**{**request.body, "model": "any"})
        except Exception as error:
            raise ValueError(f"{request.place}: {engine_options.refusal_text(error)[:500]}") from None


def renewed(requests: Sequence[Request], with_cache_salt: bool) -> list[Request]:
    """Return the requests as if never sent before. What they share with each other, a cache can still find."""
    salt, urls, found = secrets.token_hex(8), dict[bytes, str](), []
    for request in requests:
        body = copy.deepcopy(request.body)
        if with_cache_salt:
            body["cache_salt"] = f"{body.get('cache_salt') or ''}{salt}"
        for part in _media_parts(body):
            file = _image_file(part)
            if file is not None:
                if file not in urls:
                    head = part["image_url"]["url"].partition(",")[0]
                    urls[file] = f"{head},{base64.b64encode(traffic.new_images(file, 1)[0]).decode()}"
                part["image_url"]["url"] = urls[file]
            if file is None or "uuid" in part:  # vLLM goes by the uuid, where a part has one
                part["uuid"] = f"{salt}-{part.get('uuid') or hash(json.dumps(part))}"
        found.append(request._replace(body=body))
    return found


def _media_parts(body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    messages = body.get("messages")
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and not part.keys().isdisjoint(MEDIA):
                yield part


def _image_file(part: dict[str, Any]) -> bytes | None:
    """Return the image that a part holds as a data URL, if it does."""
    url = part["image_url"].get("url") if isinstance(part.get("image_url"), dict) else None
    if not (isinstance(url, str) and url.startswith("data:")):
        return None
    try:
        return base64.b64decode(url.partition(",")[2])
    except ValueError:
        raise ValueError("an image's data URL is not base64") from None
