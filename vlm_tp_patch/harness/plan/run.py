"""Tries a model at each TP size, as stock and with the shim."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import engine_options, environment, model_level, process, runners
from ..causes import cause
from ..ranks import on_ranks

SIZES = range(1, 9)
OF_THE_SHIM: dict[str, Any] = {"patches": {}, "padding": None, "towers": [], "why_unsplit": ""}  # if nothing is built


def run(
    model: str, tp: int, words: Sequence[str], progress: Callable[[str], None], sizes: Sequence[int] = SIZES
) -> dict[str, Any]:
    progress(f"building {model} without weights, at each TP size")
    job = _try_sizes, model, sorted({1, tp, *sizes}), list(words)
    try:
        stock, patched = process.call(*job, env={environment.RECORDS: ""}).value
    except process.RunFailed as failure:
        raise ValueError(f"{model}: {cause(failure).removeprefix('ValueError: ')}") from failure
    at_tp = patched[tp]
    return {
        "model": model,
        "vllm": environment.version("vllm"),
        "tp": tp,
        "padding_by_size": {size: found["padding"] for size, found in patched.items() if found.get("padding")},
        "model_class": next(found["model_class"] for found in (at_tp, *patched.values()) if found["starts"]),
        **{name: at_tp.get(name, empty) for name, empty in OF_THE_SHIM.items()},
        **{
            side: {
                **{name: found[tp].get(name) for name in ("starts", "cause", "weight_bytes")},
                "sizes_that_work": [size for size in found if found[size]["starts"]],
            }
            for side, found in (("stock", stock), ("patched", patched))
        },
    }


def _try_sizes(model: str, sizes: list[int], words: list[str]) -> list[dict[int, dict[str, Any]]]:
    """Return stock's result at each size, and the shim's. It needs a process of its own."""
    from . import build

    args = {"model": model, **engine_options.parse(words)}
    if (args.get("data_parallel_size") or 1) > 1:
        raise ValueError("a plan is for one engine, so leave out --data-parallel-size")
    try:
        config = runners.engine_config({**args, "pipeline_parallel_size": 1})
    except Exception as error:
        raise ValueError(engine_options.refusal_text(error)) from error
    build.warm_up(args)
    found = [
        {size: on_ranks(1, _attempt, config, args, size, patched)[0] for size in sizes} for patched in (False, True)
    ]
    if not any(result["starts"] for result in found[1].values()):
        raise ValueError(f"it can't be built at any TP size, at least not without a GPU: {found[1][1]['cause']}")
    return found


def _attempt(config_for_one: Any, args: Mapping[str, Any], size: int, patched: bool) -> dict[str, Any]:
    from . import build

    with model_level.current(config_for_one):
        model_level.join_groups()
    return build.attempt(args, size, patched)
