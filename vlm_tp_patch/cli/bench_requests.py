"""`vlm-tp-patch bench --requests`."""

from __future__ import annotations

import argparse
import json
from typing import Any

from ..harness import environment, images, serving
from ..harness.bench.requests import report, rounds, summary, workloads
from ..harness.bench.requests.rounds import Results, Schedule
from ..harness.bench.requests.server import Deployment
from ..harness.bench.requests.sides import STOCK, Side, own_sides
from ..preprocess import cores
from .long_runs import CANNOT_RUN, OK, begin

DEFAULT_ROUNDS = 3
OLDEST_PROJECTED = 0, 36
Found = dict[Any, list[Results]]  # by TP size, which is None for running servers


def command(args: argparse.Namespace) -> int:
    if not (args.model or args.base_url):
        raise ValueError("--requests needs --model or --base-url")
    if args.tiles or args.mode:
        raise ValueError("--tiles and --mode are for a tower alone; with --requests, set VLM_TP_PATCH_MODE")
    for file in args.image:
        images.check(file)
    chosen = workloads.named(args.workload, list(dict.fromkeys([*args.image, *(args.size or ())])))
    schedule = Schedule(chosen, args.requests, args.rounds or DEFAULT_ROUNDS, args.side_by_side)
    found = _running_servers(args, schedule) if args.base_url else _own_servers(args, schedule)

    sides = [{**side, **_basis(tp)} for tp, everyone in found.items() for side in summary.sides(tp, everyone)]
    if not any(results.rounds or results.errors for everyone in found.values() for results in everyone):
        raise ValueError(
            "; ".join(f"{each['name']} did not start at TP={each['tp']}: {each['error']}" for each in sides)
        )
    result = {
        "model": args.model,
        "vllm": None if args.base_url else environment.version("vllm"),
        "device": None if args.base_url else "GPU" if environment.gpu_count() else "CPU stand-in",
        **{"cores": cores.usable(), "requests": schedule.count, "concurrency": workloads.CONCURRENCY},
        **{"rounds": schedule.rounds, "side_by_side": schedule.is_side_by_side, **_basis(*found), "sides": sides},
        "rows": [{**row, **_basis(tp)} for tp, everyone in found.items() for row in summary.rows(chosen, tp, everyone)],
    }
    print(json.dumps(result, indent=2) if args.json else report.text(result))
    has_failed = any(side["error"] and side["name"] != STOCK for side in sides)
    return CANNOT_RUN if has_failed or any(row["errors"] for row in result["rows"]) else OK


def _own_servers(args: argparse.Namespace, schedule: Schedule) -> Found:
    sides, sizes = own_sides(args.against), args.tp or [1]
    progress, gpus = begin("vllm"), environment.gpu_count()
    if any(map(_is_projected, sizes)) and environment.release() < OLDEST_PROJECTED:
        raise ValueError(
            f"TP={max(sizes)} needs as many GPUs, and this machine has {gpus}; a projection needs vLLM 0.36 or later"
        )
    if gpus and args.side_by_side and not any("kv-cache-memory" in word.replace("_", "-") for word in args.rest):
        raise ValueError(
            "--side-by-side needs --kv-cache-memory-bytes after `--`, or each server counts the others' memory"
        )
    words = [*([f"--dtype={args.dtype}"] if args.dtype else []), *args.rest]
    deployments = [Deployment(args.model, tp, words, _is_projected(tp)) for tp in sizes]
    return {each.tp: rounds.on_own_servers(each, sides, schedule, progress) for each in deployments}


def _is_projected(tp: int | None) -> bool:
    return tp is not None and 0 < environment.gpu_count() < tp


def _basis(*sizes: int | None) -> dict[str, str]:
    return {"basis": "projected" if any(map(_is_projected, sizes)) else "measured"}


def _running_servers(args: argparse.Namespace, schedule: Schedule) -> Found:
    if args.against or args.tp or args.dtype or args.rest or "offline" in args.workload:
        raise ValueError("--base-url starts nothing, so --against, --tp, --dtype, `offline` and `--` can't go with it")
    urls = list(map(serving.base_url, args.base_url))
    if len(set(urls)) < len(urls):
        raise ValueError("--base-url names a server twice")
    sides = [Side(url) for url in urls]
    return {None: rounds.on_running_servers(sides, args.model, schedule, begin("PIL", "prometheus_client"))}
