"""How the results of `bench` are printed."""

from __future__ import annotations

from typing import Any

from ..tables import number, table


def text(result: dict[str, Any]) -> str:
    in_vllm = result["vllm"] is not None
    peer = "data_flag_ms" if in_vllm else "graph_ms"
    header = (
        "images" if in_vllm else "tiles",
        "size",
        "TP",
        "mode",
        "split",
        "stock ms",
        "data flag ms" if in_vllm else "graphed ms",
        "patched ms",
        "speed-up",
        "floor ms",
        "weights MB",
        "peak MB",
        "basis",
    )
    cells = [
        (
            *(
                row["tiles"],
                "{}x{}".format(*row["size"]) if row["size"] else "default",
                row["tp"],
                row["mode"],
                row["split"],
            ),
            *(number(ms, ".2f") for ms in (row["stock"]["ms"], row["stock"].get(peer), row["patched"]["ms"])),
            *(f"{row['speedup']:.2f}x", number(row["floor_ms"], ".2f")),
            *(
                " > ".join(number(row[side].get(key), ".0f") for side in ("stock", "patched"))
                for key in ("weights_mb", "peak_mb")
            ),
            row["basis"],
        )
        for row in result["rows"]
    ]
    lines = [f"{result['model']}, {result['dtype']}, {result['device']}", table(header, cells)]
    legend = "data flag: stock with --mm-encoder-tp-mode data" if in_vllm else "graphed: stock's tower in a CUDA graph"
    lines.append(f"{legend}. MB: stock > patched, on one rank. This is the encoder alone.")
    if any(row["basis"] == "projected" for row in result["rows"]):
        lines.append(
            "projected: the busiest rank's compute, measured here, plus published NCCL times for H100s with NVLink."
        )
    return "\n".join(lines)
