"""Appends each of the shim's records to the file that VLM_TP_HARNESS_RECORDS names, for `process.call`."""

import os
import pickle
import sys
from types import SimpleNamespace
from typing import Any

import wrapt


def _write(record: Any) -> None:
    path = os.environ.get("VLM_TP_HARNESS_RECORDS")
    if path:
        with open(path, "ab", buffering=0) as file:  # one write, so that ranks don't interleave
            file.write(pickle.dumps(record) + _local_shard(record))


def _local_shard(record: Any) -> bytes:
    """Return this rank and its number of items after a data-parallel call, whose record does not name the rank."""
    distributed = sys.modules.get("torch.distributed")
    if getattr(record, "split", None) != "items" or not (distributed and distributed.is_initialized()):
        return b""
    return pickle.dumps(SimpleNamespace(rank=distributed.get_rank(), items=record.local_items))


wrapt.register_post_import_hook(lambda module: module.readers.update(harness=_write), "vlm_tp_patch.telemetry.events")
