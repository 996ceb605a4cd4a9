"""`vlm-tp-patch bench`: a tower's time with the shim, as a ratio to stock's at the same TP size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import environment, process
from ..ranks import on_ranks

DEEPSEEK_TOWER = "vit_so400m_patch14_siglip_384.webli"


def run(
    model: str,
    tp_sizes: Sequence[int],
    tiles: Sequence[int],
    modes: Sequence[str],
    dtype: str | None,
    progress: Callable[[str], None],
    sizes: Sequence[tuple[int, int] | None] = (),
) -> dict[str, Any]:
    import torch

    from . import timing
    from .subject import Load, Subject

    gpus = environment.gpu_count()
    subject = Subject(model, dtype or ("bfloat16" if gpus else "float32"), "cuda" if gpus else "cpu")
    loads = [Load(count, size) for size in sizes or [None] for count in tiles or ((10, 2) if gpus else (2,))]
    subject.check(loads)
    floors = timing.floors_ms(subject, loads) if gpus else [None] * len(loads)
    rows: dict[tuple[str, Load], list[dict[str, Any]]] = {(mode, load): [] for mode in modes for load in loads}
    for tp in tp_sizes or ((1, 2, 4, 8) if gpus else (1, 2)):
        progress(f"TP={tp}: stock")
        stock = _measure(subject, tp, timing.STOCK, loads, gpus)
        for mode in (mode for mode in modes if tp > 1 or mode != "weights" or len(modes) == 1):
            progress(f"TP={tp}: {mode}")
            is_left_alone = tp == 1 and not subject.is_timm  # as in a server
            patched = stock if is_left_alone else _measure(subject, tp, mode, loads, gpus)
            for load, floor, before, after in zip(loads, floors, stock, patched):
                rows[mode, load].append(
                    {
                        "tiles": load.items,
                        "size": load.size,
                        "tp": tp,
                        "mode": mode,
                        "split": after["split"],
                        "basis": "projected" if 0 < gpus < tp else "measured",
                        "speedup": before["ms"] / after["ms"],
                        "floor_ms": floor and floor / tp,
                        "stock": before,
                        "patched": after,
                    }
                )
    device = torch.cuda.get_device_name() if gpus else "CPU, one thread for each rank"
    return {
        "model": model,
        "dtype": subject.dtype,
        "device": device,
        "gpus": gpus,
        "torch": torch.__version__,
        "rows": [row for own in rows.values() for row in own],
    }


def _measure(subject: Any, tp: int, variant: str, loads: list[Any], gpus: int) -> list[dict[str, Any]]:
    from .timing import measure

    if gpus and (gpus < tp or tp == 1):
        return measure(subject, tp, variant, loads)
    job = _on_real_ranks, "nccl" if gpus else "gloo", subject, tp, variant, loads
    env = {environment.RECORDS: "", **({} if gpus else {"OMP_NUM_THREADS": "1"})}
    return process.call(*job, env=env, timeout=3600, on_gpu=True).value


def _on_real_ranks(backend: str, subject: Any, tp: int, variant: str, loads: list[Any]) -> list[dict[str, Any]]:
    from .timing import measure

    ranks = on_ranks(tp, measure, subject, tp, variant, loads, backend=backend)
    return [max(figures, key=lambda own: own["ms"]) for figures in zip(*ranks)]
