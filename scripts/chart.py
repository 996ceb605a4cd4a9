"""Draw docs/performance.png from files that `vlm-tp-patch bench --requests --json` wrote. Needs matplotlib."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

STAGES = {"decoding": "0.45", "preparation": "tab:orange", "prefill": "tab:blue", "queue": "0.8", "other": "0.8"}
LABELS = {"decoding": "image decoding", "preparation": "preprocessing", "prefill": "encoder and prefill"}
SIDES = {"stock": "stock", "patched": "patched", "best-flags": "stock with flags"}  # a row need not have the last

results = [json.loads(Path(file).read_text(encoding="utf-8")) for file in sys.argv[1:]]
rows = [(f"{Path(result['model']).name}\n{row['title']}", row) for result in results for row in result["rows"]]
rows = [(name, row) for name, row in rows if "stages_ms" in row["stock"]]
figure, panel = plt.subplots(figsize=(9, 1.0 * len(rows) + 1.2), layout="constrained")
for place, (_, row) in enumerate(rows):
    for number, side in enumerate(side for side in SIDES if side in row):
        offset, end, stages = 0.28 * (number - 1), 0, row[side]["stages_ms"]
        for stage, colour in STAGES.items():
            width = 100 * stages.get(stage, 0) / sum(row["stock"]["stages_ms"].values())
            label = LABELS.get(stage, stage) if (place, side) == (0, "stock") and stage != "queue" else None
            panel.barh(place + offset, width, 0.25, end, color=colour, label=label)
            end += width
        text = f"{SIDES[side]}, {row[side]['first_token_ms']:.0f} ms"
        panel.text(end + 1, place + offset, text, va="center", fontsize=9)
panel.set_yticks(range(len(rows)), [name for name, _ in rows])
panel.set(xlabel="time to first token, % of stock's", xlim=(0, 120), ylim=(len(rows) - 0.5, -0.5))
panel.spines[["top", "right"]].set_visible(False)
figure.suptitle(f"vLLM {results[0]['vllm']}, measured on the {results[0]['device']}", fontsize=10)
figure.legend(loc="outside lower center", ncols=4, frameon=False)
figure.savefig(Path(__file__).resolve().parent.parent / "docs/performance.png", dpi=110)
