"""The version, and what tells apart two builds of it, however each was installed."""

from __future__ import annotations

import functools
from pathlib import Path

VERSION = "0.3.0"
DIGITS = 8


@functools.cache
def build_id() -> str:
    """Return the version and a digest of the package's modules, such as `0.3.0+1a2b3c4d`."""
    import hashlib  # here, so that importing the package stays quick

    root, digest = Path(__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        parts = path.relative_to(root).with_suffix("").parts
        if all(part.isidentifier() for part in parts):  # an editor's backup is no module
            digest.update(repr((parts, path.read_bytes())).encode())
    return f"{VERSION}+{digest.hexdigest()[:DIGITS]}"
