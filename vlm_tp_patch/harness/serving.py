"""A client for `vllm serve`: for one that the harness starts on loopback, or for one at a given URL."""

from __future__ import annotations

import base64
import contextlib
import http.client
import json
import re
import socket
import time
import weakref
from collections.abc import Callable, Generator, Mapping
from typing import Any
from urllib.parse import urlsplit

HOST, GET_TIMEOUT = "127.0.0.1", 30
ERROR = re.compile(rb'\s*\{\s*("error"\s*:\s*[{"]|"object"\s*:\s*"error")')  # a stream has sent its 200 before it fails
CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class Refused(ValueError):
    def __init__(self, path: str, status: int, text: str) -> None:
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            reply = json.loads(text)
            text = reply.get("error", reply)["message"]
        super().__init__(f"the server answered {path} with {status}: {' '.join(str(text).split())[:500]}")
        self.status = status


class Client:
    """Without a `url`, it picks a port for a server that is yet to be started with `server_options`."""

    def __init__(self, timeout: float = 3600, url: str = "", api_key: str = "") -> None:
        self.url, self.timeout, self.api_key = base_url(url) if url else self._reserve_a_port(), timeout, api_key
        self._address = urlsplit(self.url)
        if not (api_key.isascii() and api_key.isprintable()):  # http.client's error would quote it
            raise ValueError("the API key has a character that no HTTP header can hold")

    def _reserve_a_port(self) -> str:
        holder = socket.socket()  # bound, but not listening: the server can have the port, and no one gets it by chance
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        weakref.finalize(self, holder.close)
        return f"http://{HOST}:{holder.getsockname()[1]}"

    @property
    def server_options(self) -> list[str]:
        return [f"--host={HOST}", f"--port={self._address.port}"]

    def wait_for(self, is_alive: Callable[[], bool], seconds: float) -> bool:
        """Return whether the server has come up within the time limit."""
        deadline = time.monotonic() + seconds
        while is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(OSError, ValueError):
                self.fetch("/health")
                return True
            time.sleep(0.2)
        return False

    def send(self, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}) -> http.client.HTTPConnection:
        timeout = self.timeout if body else min(self.timeout, GET_TIMEOUT)
        connection = CONNECTIONS[self._address.scheme](self._address.netloc, timeout=timeout)
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        headers = {"Content-Type": "application/json", **key, **headers}
        connection.request("POST" if body else "GET", self._address.path + path, body, headers)
        return connection

    def fetch(self, path: str, body: bytes | None = None) -> str:
        with contextlib.closing(self.send(path, body)) as connection:
            return _unless_an_error(path, _accepted(path, connection).read()).decode()

    def events(self, path: str, body: bytes) -> Generator[bytes, None, None]:
        """Yield each chunk of a streamed answer. Closing the generator aborts the request."""
        with contextlib.closing(self.send(path, body)) as connection:
            for line in _accepted(path, connection):
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    return
                if line.startswith(b"data:"):
                    yield _unless_an_error(path, data)
        raise ValueError(f"the server's answer to {path} broke off")

    def metrics(self) -> list[Any]:
        """Return the samples on /metrics, as prometheus_client parses them."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.fetch("/metrics"))
        return [sample for family in families for sample in family.samples]


def _accepted(path: str, connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
    response = connection.getresponse()
    if response.status != 200:
        raise Refused(path, response.status, response.read().decode(errors="replace"))
    return response


def _unless_an_error(path: str, data: bytes) -> bytes:
    if ERROR.match(data):
        raise Refused(path, 200, data.decode(errors="replace"))
    return data


def base_url(url: str) -> str:
    """Return a server's URL without the `/v1` that OpenAI's clients take. Raises ValueError."""
    parts = urlsplit(url)
    if parts.scheme not in CONNECTIONS or not parts.hostname or "@" in parts.netloc or parts.query or parts.port == 0:
        raise ValueError("a server's URL has the form http://HOST:PORT; an API key goes in VLLM_API_KEY")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def chat_body(content: list[dict[str, Any]], **options: Any) -> bytes:
    return json.dumps({"messages": [{"role": "user", "content": content}], "temperature": 0, **options}).encode()


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(file: bytes) -> dict[str, Any]:
    """Wrap an image file for a chat message. vLLM goes by the content, whatever type is named."""
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(file).decode()}}
