"""How the results of `bench` are printed."""

from __future__ import annotations

from typing import Any

from ..tables import number, table

PEERS = {"graph": "graphed ms", "data_flag": "data flag ms", "data_flag_graph": "both ms"}
NATIVE_LEGEND = (
    "graphed: stock with cudagraph_mm_encoder (*: no graph fits, so it ran eagerly). "
    "data flag: stock with --mm-encoder-tp-mode data"
)


def text(result: dict[str, Any]) -> str:
    in_vllm = result["vllm"] is not None
    peers = PEERS if in_vllm else {"graph": PEERS["graph"]}
    header = (
        "images" if in_vllm else "tiles",
        "size",
        "TP",
        "mode",
        "split",
        "stock ms",
        *peers.values(),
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
            number(row["stock"]["ms"], ".2f"),
            *(_peer(row["stock"], peer) for peer in peers),
            number(row["patched"]["ms"], ".2f"),
            *(f"{row['speedup']:.2f}x" if row["speedup"] else "-", number(row["floor_ms"], ".2f")),
            *(
                " > ".join(number(row[side].get(key), ".0f") for side in ("stock", "patched"))
                for key in ("weights_mb", "peak_mb")
            ),
            row["basis"],
        )
        for row in result["rows"]
    ]
    lines = [f"{result['model']}, {result['dtype']}, {result['device']}", table(header, cells)]
    legend = NATIVE_LEGEND if in_vllm else "graphed: stock's tower in a CUDA graph"
    lines.append(f"{legend}. MB: stock > patched, on one rank. This is the encoder alone.")
    if any(row["basis"] == "projected" for row in result["rows"]):
        lines.append(
            "projected: the busiest rank's compute, measured here, plus published NCCL times for H100s with NVLink."
        )
    return "\n".join([*lines, *result["errors"]])


def _peer(stock: dict[str, Any], name: str) -> str:
    return number(stock.get(f"{name}_ms"), ".2f") + "*" * (stock.get(f"{name}_replayed") is False)
