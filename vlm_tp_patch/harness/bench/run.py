"""`vlm-tp-patch bench`: a tower's time with the shim, as a ratio to stock's at the same TP size."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ... import settings
from .. import engine_options, environment, process
from ..ranks import on_ranks
from . import variants

DEEPSEEK_TOWER = "vit_so400m_patch14_siglip_384.webli"
Figures = dict[str, Any]
Say = Callable[[str], None]
FAILED: Figures = {"ms": None, "split": "-"}
PEERS = {variants.DATA: "data_flag", variants.GRAPHS: "graph", variants.DATA_GRAPHS: "data_flag_graph"}
PEER_KEYS = {"ms", "replayed"}  # a peer's figures stand among stock's, after its prefix


def run(
    model: str,
    tp_sizes: Sequence[int],
    tiles: Sequence[int],
    modes: Sequence[str],
    dtype: str | None,
    progress: Say,
    sizes: Sequence[tuple[int, int] | None] = (),
    words: Sequence[str] = (),
) -> dict[str, Any]:
    """Time a model's tower at each TP size, as stock and in each mode. `words` are vLLM's arguments."""
    import torch

    from .subject import PACKED_SIZE, Load, Subject

    gpus = environment.gpu_count()
    subject = Subject(model, dtype or ("bfloat16" if gpus else "float32"), "cuda" if gpus else "cpu")
    tp_sizes = tp_sizes or ((1, 2, 4, 8) if gpus else (1, 2))
    engine_args = None if subject.is_timm else _native_engine_args(subject, words, gpus)
    if engine_args:
        loads = [Load(count, size) for size in sizes or [PACKED_SIZE] for count in tiles or ((1, 8) if gpus else (2,))]
        rows, errors = _in_vllm(engine_args, tp_sizes, loads, modes, progress, gpus)
    else:
        loads = [Load(count, size) for size in sizes or [None] for count in tiles or ((10, 2) if gpus else (2,))]
        rows, errors = _standalone(subject, tp_sizes, loads, modes, progress, gpus), []
    return {
        "model": model,
        "dtype": subject.dtype,
        "device": torch.cuda.get_device_name() if gpus else "CPU, one thread for each rank",
        "gpus": gpus,
        "torch": torch.__version__,
        "vllm": environment.version("vllm") if engine_args else None,
        "rows": rows,
        "errors": errors,
    }


def _row(load: Any, tp: int, mode: str, basis: str, before: Figures, after: Figures, floor: Any = None) -> Figures:
    facts = {"tiles": load.items, "size": load.size, "tp": tp, "mode": mode, "split": after["split"], "basis": basis}
    speedup = before["ms"] and after["ms"] and before["ms"] / after["ms"]
    return {**facts, "speedup": speedup, "floor_ms": floor, "stock": before, "patched": after}


def _native_engine_args(subject: Any, words: Sequence[str], gpus: int) -> dict[str, Any] | None:
    """Return the engine's arguments for a native tower, or else None: Transformers may still read the model."""
    if not environment.version("vllm"):
        return None
    given = process.call(engine_options.parse, words, on_gpu=gpus > 0).value if words else {}
    engine_args = {"model": subject.name, "dtype": subject.dtype, **given}
    from . import native

    with contextlib.suppress(process.RunFailed):
        return engine_args if process.call(native.has_native_tower, engine_args, on_gpu=gpus > 0).value else None
    return None


def _in_vllm(
    engine_args: dict[str, Any], sizes: Sequence[int], loads: list[Any], modes: Sequence[str], progress: Say, gpus: int
) -> tuple[list[Figures], list[str]]:
    """Time a native tower. Return the rows, and the variants' failures."""
    from . import native

    def run_cells(mode: str, cells: list[variants.Cell], journal: Path) -> None:
        env, job = {environment.RECORDS: "", settings.MODE: mode}, (engine_args, loads, cells, journal)
        if gpus:
            process.call(native.projected, *job, env=env, timeout=3600, on_gpu=True)
        else:
            process.call(on_ranks, cells[0][1], native.measure, *job, env=env)

    found: dict[str, dict[variants.Cell, Any]] = {mode: {} for mode in modes}
    errors: list[str] = []
    for mode in modes:
        progress(f"{mode}{' and stock' * (mode == modes[0])}, in vLLM's native class")
        for together in [sizes] if gpus else [[tp] for tp in sizes]:
            figures, failures = variants.collect(partial(run_cells, mode), variants.cells(together, mode == modes[0]))
            found[mode].update({cell: by_load for cell, by_load in figures.items() if by_load})
            errors += failures
    if not any(found.values()):
        raise ValueError(f"{engine_args['model']} can't be timed: {errors[0]}")
    rows = []
    for mode, (number, load), tp in itertools.product(modes, enumerate(loads), sizes):
        stock = {variant: by_load[number] for (variant, size), by_load in found[modes[0]].items() if size == tp}
        before = dict(stock.get(variants.STOCK, FAILED))
        for variant in PEERS.keys() & stock.keys():
            before.update({f"{PEERS[variant]}_{key}": stock[variant][key] for key in PEER_KEYS & stock[variant].keys()})
        after = found[mode].get((variants.PATCHED, tp), [FAILED] * len(loads))[number]
        rows.append(_row(load, tp, mode, "projected" if gpus and tp > 1 else "measured", before, after))
    return rows, errors


def _standalone(
    subject: Any, sizes: Sequence[int], loads: list[Any], modes: Sequence[str], progress: Say, gpus: int
) -> list[Figures]:
    """Time a timm or Transformers tower outside vLLM."""
    from . import timing

    subject.check(loads)
    floors = timing.floors_ms(subject, loads) if gpus else [None] * len(loads)
    rows: dict[tuple[str, Any], list[Figures]] = {(mode, load): [] for mode in modes for load in loads}
    for tp in sizes:
        progress(f"TP={tp}: stock")
        stock = _measure(subject, tp, timing.STOCK, loads, gpus)
        for mode in (mode for mode in modes if tp > 1 or mode != "weights" or len(modes) == 1):
            progress(f"TP={tp}: {mode}")
            is_left_alone = tp == 1 and not subject.is_timm  # its split; fast-kernels needs vLLM
            patched = stock if is_left_alone else _measure(subject, tp, mode, loads, gpus)
            for load, floor, before, after in zip(loads, floors, stock, patched):
                basis = "projected" if 0 < gpus < tp else "measured"
                rows[mode, load].append(_row(load, tp, mode, basis, before, after, floor and floor / tp))
    return [row for by_tp in rows.values() for row in by_tp]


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
    return [max(figures, key=lambda of_rank: of_rank["ms"]) for figures in zip(*ranks)]
