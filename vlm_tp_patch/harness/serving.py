"""`vllm serve` on loopback, and a client for it."""

from __future__ import annotations

import base64
import contextlib
import http.client
import json
import socket
import subprocess
import time
import weakref
from collections.abc import Mapping
from typing import Any

HOST = "127.0.0.1"


class Client:
    def __init__(self, timeout: float = 3600) -> None:
        holder = socket.socket()  # bound, but not listening: the server can have the port, and no one gets it by chance
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        weakref.finalize(self, holder.close)
        self.port, self.timeout = holder.getsockname()[1], timeout

    @property
    def server_options(self) -> list[str]:
        return [f"--host={HOST}", f"--port={self.port}"]

    def wait_for(self, server: subprocess.Popen[Any]) -> bool:
        """Return whether the server has come up within the time limit."""
        deadline = time.monotonic() + self.timeout
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, ValueError):
                self.fetch("/health")
                return True
            time.sleep(0.5)
        return False

    def send(self, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(HOST, self.port, timeout=self.timeout)
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json", **headers})
        return connection

    def fetch(self, path: str, body: bytes | None = None) -> str:
        with contextlib.closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise ValueError(f"the server answered {path} with {response.status}: {text[:500]}")
        return text

    def metrics(self) -> list[Any]:
        """Return the samples on /metrics, as prometheus_client parses them."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.fetch("/metrics"))
        return [sample for family in families for sample in family.samples]


def chat_body(content: list[dict[str, Any]], **options: Any) -> bytes:
    return json.dumps({"messages": [{"role": "user", "content": content}], "temperature": 0, **options}).encode()


def image_part(file: bytes) -> dict[str, Any]:
    """Wrap an image file for a chat message. vLLM goes by the content, whatever type is named."""
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(file).decode()}}
