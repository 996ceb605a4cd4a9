"""Appends each of the shim's records to the file that VLM_TP_HARNESS_RECORDS names, for `process.call`."""

import os
import pickle
from typing import Any

import wrapt


def _write(record: Any) -> None:
    path = os.environ.get("VLM_TP_HARNESS_RECORDS")
    if path:
        with open(path, "ab", buffering=0) as file:  # one write, so that ranks don't interleave
            file.write(pickle.dumps(record))


wrapt.register_post_import_hook(lambda module: module.readers.update(harness=_write), "vlm_tp_patch.observe.journal")
