"""Checks installed packages against the hashes in their wheels' RECORD files."""

from __future__ import annotations

import base64
import hashlib
from importlib import metadata


def changed_files(package: str) -> list[str]:
    """Return the package's files that are missing or differ from its wheel."""
    changed = []
    record = metadata.distribution(package)
    for line in (record.read_text("RECORD") or "").splitlines():  # `files` would leave out the missing ones
        name, recorded, _ = line.rsplit(",", 2)
        if not recorded or not name.startswith(f"{package}/"):
            continue
        algorithm, _, wanted = recorded.partition("=")
        digest = hashlib.new(algorithm)
        try:
            with open(str(record.locate_file(name)), "rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        except FileNotFoundError:
            changed.append(name)
            continue
        if wanted not in (base64.urlsafe_b64encode(digest.digest()).decode().rstrip("="), digest.hexdigest()):
            changed.append(name)
    return changed
