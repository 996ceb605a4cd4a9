"""`vlm-tp-patch bench --requests`: end-to-end requests through `vllm serve`, stock against patched."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from ... import settings
from ...preprocess import cores
from .. import environment, process
from ..causes import cause
from ..tables import table
from . import load

TIMEOUT = 4 * 3600
STAGES = ("decoding", "preparation", "queue", "prefill", "other")


def run(
    model: str,
    tp_sizes: Sequence[int],
    pictures: Sequence[load.Picture],
    count: int,
    words: Sequence[str],
    progress: Callable[[str], None],
) -> dict[str, Any]:
    gpus, rows = environment.gpu_count(), []
    if 0 < gpus < max(tp_sizes):
        raise ValueError(f"TP={max(tp_sizes)} needs as many GPUs, and this machine has {gpus}")
    for tp in tp_sizes:
        sides = {}
        for side, switch in (("stock", "0"), ("patched", "1")):
            progress(f"TP={tp}: {side}, starting the server and sending {len(pictures) * 5 * count} requests")
            options = [f"--tensor-parallel-size={tp}", *([] if gpus else ["--dtype=float32"]), *words]
            job = load.measure, model, options, pictures, count
            with tempfile.NamedTemporaryFile(dir=environment.scratch()) as stages:
                env = {**_variables(gpus, tp), settings.SWITCH: switch, load.STAGES: stages.name}
                try:
                    sides[side] = process.call(*job, env=env, timeout=TIMEOUT, on_gpu=gpus > 0).value
                except process.RunFailed as failure:
                    raise ValueError(f"the {side} server failed at TP={tp}: {_cause(failure)}") from failure
        for picture, stock, patched in zip(pictures, sides["stock"], sides["patched"]):
            name = picture if isinstance(picture, str) else "{}x{}".format(*picture)
            speedup = stock["first_token_ms"] / patched["first_token_ms"]
            rows.append({"image": name, "tp": tp, "speedup": speedup, "stock": stock, "patched": patched})
    device = "GPU" if gpus else "CPU stand-in"
    facts = {"model": model, "vllm": environment.version("vllm"), "device": device, "cores": cores.usable()}
    return {**facts, "requests": count, "concurrency": load.CONCURRENCY, "basis": "measured", "rows": rows}


def _variables(gpus: int, tp: int) -> dict[str, str]:
    env = {environment.RECORDS: "", "VLLM_API_KEY": ""}
    if not gpus and not settings.is_set(settings.THREADS):  # the stand-in's OMP_NUM_THREADS=1 is not the user's
        env[settings.THREADS] = str(cores.spare(tp + (tp > 1), 1))
    return env


def _cause(failure: process.RunFailed) -> str:
    """Return why the server failed. argparse refuses without a traceback."""
    return next((line for line in failure.log.splitlines() if ": error: " in line), "") or cause(failure)


def text(result: dict[str, Any]) -> str:
    lines = [f"{result['model']}, vLLM {result['vllm']}, measured on the {result['device']}, {result['cores']} cores"]
    for row in result["rows"]:
        stock, patched = ({**row[side], **row[side]["stages_ms"]} for side in ("stock", "patched"))
        names = {"first_token_ms": "first token, ms", **{stage: f"  {stage}" for stage in STAGES}}
        names.update(images_per_s="under load: images/s", p99_ms="under load: 99th percentile, ms")
        cells = []
        for key, name in names.items():
            if key in stock and key in patched:
                low, high = (stock[key], patched[key]) if key == "images_per_s" else (patched[key], stock[key])
                gain = f"{high / low:.2f}x" if min(low, high) >= 0.05 else "-"
                cells.append((name, f"{stock[key]:.1f}", f"{patched[key]:.1f}", gain))
        lines += ["", table((f"{os.path.basename(row['image'])}, TP={row['tp']}", "stock", "patched", "gain"), cells)]
    lines.append(
        f"\nThe first token is a median of {result['requests']} requests in turn, and its stages are means; prefill "
        f"includes the encoder.\nUnder load: {4 * result['requests']} requests, up to {result['concurrency']} at once."
    )
    return "\n".join(lines)
