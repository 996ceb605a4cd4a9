"""Draw docs/performance.png: `vlm-tp-patch bench --json | python scripts/chart.py`. Needs matplotlib."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

result = json.load(sys.stdin)
counts = list(dict.fromkeys(row["tiles"] for row in result["rows"]))
figure, panels = plt.subplots(1, len(counts), figsize=(9, 3.8), squeeze=False, layout="constrained")
for panel, tiles in zip(panels[0], counts):
    auto, weights = ([r for r in result["rows"] if (r["tiles"], r["mode"]) == (tiles, m)] for m in ("auto", "weights"))
    for label, rows, value, colour, style in (
        ("stock", auto, lambda row: row["stock"]["ms"], "0.2", "o-"),
        ("stock in a CUDA graph", auto, lambda row: row["stock"]["graph_ms"], "0.6", "o--"),
        ("weights mode", weights, lambda row: row["patched"]["ms"], "tab:orange", "s-"),
        ("default mode", auto, lambda row: row["patched"]["ms"], "tab:blue", "D-"),
        ("floor", auto, lambda row: row["floor_ms"], "0.6", ":"),
    ):
        panel.plot([str(row["tp"]) for row in rows], list(map(value, rows)), style, color=colour, label=label)
    panel.set(title=f"{tiles} tiles", xlabel="TP size (above 1: projected)", ylabel="encoder time, ms", ylim=0)
    panel.spines[["top", "right"]].set_visible(False)
figure.suptitle(f"{result['model']}, {result['dtype']}, {result['device']}", fontsize=10)
figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
figure.savefig(Path(__file__).resolve().parent.parent / "docs/performance.png", dpi=110)
