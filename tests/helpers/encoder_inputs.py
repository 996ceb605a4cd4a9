"""Name `Extension` as `worker_extension_cls`, and each worker writes a digest of every item that its encoder gets.

It also lets a CPU worker replay pixels, as if it had a GPU's memory.
"""

import json
import os

import torch
from outcomes import digest
from vllm.multimodal import utils

FILE = "ENCODER_INPUTS"


def _batch(items, *, device=None, stock=utils._batch_mm_items, **options):
    """For Qwen-VL, whose grids give each item's rows."""
    inputs = [x for item in items for element in item.values() for x in _leaves(element.data)]
    is_mapped = any(_is_mapped(x.data_ptr()) for x in inputs)
    batch = stock(items, device=device, **options)
    for pixels, grid in ("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw"):
        for rows in batch[pixels].split(batch[grid].prod(-1).tolist()) if device and pixels in batch else ():
            with open(os.environ[FILE], "a") as file:
                print(json.dumps([torch.distributed.get_rank(), repr(digest(rows)), is_mapped]), file=file)
    return batch


def _leaves(data):
    return data.inputs().values() if hasattr(data, "inputs") else [data] if isinstance(data, torch.Tensor) else []


def _is_mapped(address):
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "memfd:vlm_tp_patch" in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


class Extension:
    pass


utils._batch_mm_items = _batch
if not torch.cuda.is_available():
    import vllm.v1.worker.gpu.model_runner  # noqa: F401
    from vllm.v1.worker.cpu_worker import CPUWorker

    from vlm_tp_patch.integration.worker import pixel_replay
    from vlm_tp_patch.patching.edits import Edits

    Edits().after(CPUWorker, "load_model", lambda worker: pixel_replay.admit(worker.model_runner, 1 << 30))
