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
) -> dict[str, Any]:
    import torch

    from . import timing

    gpus = environment.gpu_count()
    subject = timing.Subject(model, dtype or ("bfloat16" if gpus else "float32"), "cuda" if gpus else "cpu")
    tiles = list(tiles or ((10, 2) if gpus else (2,)))
    floor = timing.floor_ms_per_tile(subject) if gpus else None
    rows: list[dict[str, Any]] = []
    for tp in tp_sizes or ((1, 2, 4, 8) if gpus else (1, 2)):
        projected, figures = 0 < gpus < tp, {}
        for variant in ("stock", *(mode for mode in modes if tp > 1 or mode != "weights" or len(modes) == 1)):
            progress(f"TP={tp}: {variant}")
            if projected or (gpus and tp == 1):
                figures[variant] = timing.measure(subject, tp, variant, tiles)
            else:
                job = _on_real_ranks, "nccl" if gpus else "gloo", subject, tp, variant, tiles
                env = {environment.RECORDS: "", **({} if gpus else {"OMP_NUM_THREADS": "1"})}
                figures[variant] = process.call(*job, env=env, timeout=3600, on_gpu=True).value
        for mode, own in list(figures.items())[1:]:
            for count, stock, patched in zip(tiles, figures["stock"], own):
                rows.append(
                    {
                        "tiles": count,
                        "tp": tp,
                        "mode": mode,
                        "basis": "projected" if projected else "measured",
                        "speedup": stock["ms"] / patched["ms"],
                        "floor_ms": floor and floor * count / tp,
                        "stock": stock,
                        "patched": patched,
                    }
                )
    device = torch.cuda.get_device_name() if gpus else "CPU, one thread for each rank"
    rows.sort(key=lambda row: (modes.index(row["mode"]), tiles.index(row["tiles"])))
    return {
        "model": model,
        "dtype": subject.dtype,
        "device": device,
        "gpus": gpus,
        "torch": torch.__version__,
        "rows": rows,
    }


def _on_real_ranks(backend: str, subject: Any, tp: int, variant: str, tiles: list[int]) -> list[dict[str, float]]:
    from .timing import measure

    ranks = on_ranks(tp, measure, subject, tp, variant, tiles, backend=backend)
    return [max(figures, key=lambda own: own["ms"]) for figures in zip(*ranks)]
