"""How a plan is printed."""

from __future__ import annotations

from typing import Any

from ...telemetry.records import DATA_PARALLEL, SEQUENCE_PARALLEL, STOCK, TENSOR_PARALLEL, UNSPLIT, Padded
from ..tables import number, table

SPLITS = {
    UNSPLIT: "every rank runs all of it",
    STOCK: "as on stock",
    DATA_PARALLEL: "data parallel, if the tower passes validation and that is faster",
    SEQUENCE_PARALLEL: "sequence parallel, if the tower passes validation and that is faster",
    TENSOR_PARALLEL: "tensor parallel",
}


def text(plan: dict[str, Any]) -> str:
    lines = [f"{plan['model']} at TP={plan['tp']}: vLLM {plan['vllm']} uses {plan['model_class']}", ""]
    sides = {side: plan[side] for side in ("stock", "patched")}
    cells = [
        (
            side,
            "yes" if result["starts"] else "NO",
            number(result["weight_bytes"] and result["weight_bytes"] / 1e6, ",.1f"),
            " ".join(map(str, result["sizes_that_work"])) or "none",
        )
        for side, result in sides.items()
    ]
    lines += [table(("", "starts", "weights/rank, MB", "TP sizes that work"), cells), ""]
    lines += [f"{side} does not start: {result['cause']}" for side, result in sides.items() if not result["starts"]]
    for name, action in plan["patches"].items():
        lines.append(f"{name}: {action}")
        if name == "head-padding" and plan["padding"]:
            lines.append(f"  {Padded(plan['tp'], **plan['padding']).cost()}.")
    if plan["why_unsplit"]:
        lines.append(f"{'No tower is split' if plan['patches'] else 'Nothing to do'}, because {plan['why_unsplit']}.")
    for tower in plan["towers"]:
        lines += ["", *_tower(tower)]
    return "\n".join(lines).rstrip()


def _tower(tower: dict[str, Any]) -> list[str]:
    lines = [
        f"{tower['name']}: {tower['bytes_per_rank'] / 1e6:,.1f} of {tower['whole_bytes'] / 1e6:,.1f} MB on each rank",
        f"  one image or tile: {SPLITS[tower['one_item']]}",
        f"  several: {SPLITS[tower['several_items']]}",
        *(f"  some layers stay replicated: {reason}" for reason in dict.fromkeys(tower["left_whole"].values())),
    ]
    if (tower["weights_mode_below_bytes"] or 0) > 1e9:
        lines.append(f"  on a GPU with less than {tower['weights_mode_below_bytes'] / 1e9:.1f} GB: weights mode")
    return lines
