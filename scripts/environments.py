"""Virtual environments: one with the official wheel of each vLLM release that is tested, and one without vLLM."""

from __future__ import annotations

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("VENVS", ROOT / ".venvs"))

_0_5 = ["transformers==4.44.2", "numpy==1.26.4", "datasets==2.21.0", "pyarrow==17.0.0", "setuptools<80"]
_OLDEST = ["timm==0.9.10", "wrapt==1.16.0"]
# Release -> what it needs beside it. Later transformers releases break each of the older ones.
RELEASES = {
    "0.5.3.post1": [*_0_5, *_OLDEST],
    "0.5.4": [*_0_5, *_OLDEST],
    "0.5.5": [*_0_5, *_OLDEST],
    "0.8.5.post1": ["transformers==4.53.3", "timm==1.0.15"],
    "0.9.2": ["transformers==4.53.3", "timm"],
    "0.10.0": ["transformers==4.53.3", "timm"],
    "0.11.0": ["transformers==4.57.1", "timm"],
    "0.19.1": ["transformers==5.5.4", "timm"],
    "0.28.0": ["transformers==5.15.0", "timm"],
    "0.35.0": ["transformers==5.25.1", "timm"],
    "0.36.0": ["transformers==5.27.1", "timm", "tensorizer==2.12.1", "ray"],
}
NEWEST = "0.36.0"
# The versions that the newest release uses, so that the two share their downloads.
_PLAIN = ["torch==2.14.0", "transformers==5.27.1", "timm", "packaging", "psutil"]


def uv() -> str:
    tools = HOME / "uv"
    if not (tools / "bin/uv").exists():
        venv.create(tools, with_pip=True)
        subprocess.run([tools / "bin/python", "-m", "pip", "install", "-q", "uv"], check=True)
    return str(tools / "bin/uv")


def interpreter(version: str) -> str:
    """pyenv's, if it has one. Given a bare version, uv finds or fetches one."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    return str(next(iter(sorted(pyenv.glob(f"versions/{version}.*/bin/python"))), version))


def _install(name: str, python_version: str, arguments: list[str]) -> Path:
    python = HOME / name / "bin/python"
    env = {"UV_HTTP_TIMEOUT": "600", "UV_NATIVE_TLS": "1", **os.environ}
    if not python.exists():
        subprocess.run([uv(), "venv", "-q", "-p", interpreter(python_version), HOME / name], check=True, env=env)
    subprocess.run([uv(), "pip", "install", "-q", "-p", python, *arguments], check=True, env=env)
    return python


def create(release: str, *options: str) -> Path:
    """Install `release` and this checkout, and return the environment's Python."""
    print(f"installing vLLM {release}", file=sys.stderr, flush=True)
    if release.startswith("0.5."):
        options += ("--override", str(ROOT / "scripts/override-0.5.txt"))
    python_version = "3.9" if release == "0.5.4" else "3.11" if release.startswith("0.5.") else "3.12"
    return _install(release, python_version, [*options, f"vllm=={release}", *RELEASES[release], "-e", f"{ROOT}[test]"])


def create_plain() -> Path:
    """Install torch, timm, transformers, the linters and this checkout, and return the environment's Python."""
    return _install("plain", "3.12", [*_PLAIN, "-e", f"{ROOT}[test,lint]"])
