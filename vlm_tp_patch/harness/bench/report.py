"""How the results of `bench` are printed."""

from __future__ import annotations

from typing import Any

from ..tables import number, table


def text(result: dict[str, Any]) -> str:
    header = (
        "tiles",
        "size",
        "TP",
        "mode",
        "split",
        "stock ms",
        "graphed ms",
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
                "{}x{}".format(*row["size"]) if row["size"] else "own",
                row["tp"],
                row["mode"],
                row["split"],
            ),
            *(number(ms, ".2f") for ms in (row["stock"]["ms"], row["stock"].get("graph_ms"), row["patched"]["ms"])),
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
    lines.append("graphed: stock's tower in a CUDA graph. MB: stock > patched, on one rank. This is the encoder alone.")
    if any(row["basis"] == "projected" for row in result["rows"]):
        lines.append(
            "projected: the busiest rank's compute, measured here, plus published NCCL times for H100s with NVLink."
        )
    return "\n".join(lines)
