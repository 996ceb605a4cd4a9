"""Time the default mode's choice beside each fixed split and stock, on one GPU that plays the busiest rank.

python scripts/grid.py measure cells.json    # about four minutes on an H100
python scripts/grid.py write cells.json      # rewrites docs/reference/grid.md
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import tempfile
from pathlib import Path
from unittest import mock

PAGE = Path(__file__).resolve().parent.parent / "docs/reference/grid.md"
MARKER = "<!-- The rest is written by scripts/grid.py. -->"
COUNTS = (1, 2, 3, 8, 9)
SECONDS_PER_FIGURE = 0.12
FIXED = ("items", "tokens", "weights")
TOWERS = ("DeepSeek-VL2", "Gemma 3", "Qwen3-VL")


def subjects(folder):
    """For each tower: its name for `bench`, and its loads by label and number of images."""
    import transformers as hf

    from vlm_tp_patch.harness.bench.run import DEEPSEEK_TOWER
    from vlm_tp_patch.harness.bench.subject import Load

    gemma = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    hf.SiglipVisionConfig(**gemma, patch_size=14, image_size=896, vision_use_head=False).save_pretrained(folder / "g")
    qwen = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2560}
    hf.Qwen3VLConfig(vision_config={**qwen, "deepstack_visual_indexes": [5, 11, 17]}).save_pretrained(folder / "q")
    tiled = {(label, n): Load(n * tiles) for label, tiles in (("1 tile", 1), ("10 tiles", 10)) for n in COUNTS}
    sizes = [((640, 480), COUNTS), ((2048, 1536), COUNTS), ((4032, 3024), [1])]
    packed = {("{}x{}".format(*size), n): Load(n, size) for size, counts in sizes for n in counts}
    return {
        "DeepSeek-VL2": (DEEPSEEK_TOWER, tiled),
        "Gemma 3": (str(folder / "g"), {("896x896", n): Load(n) for n in COUNTS}),
        "Qwen3-VL": (str(folder / "q"), packed),
    }


@contextlib.contextmanager
def forcing(split):
    from vlm_tp_patch.encoder.cost_model import CostModel
    from vlm_tp_patch.encoder.strategies.sequence_parallel import strategy

    def best_mix(_, sizes):
        return 0 if split == "tokens" else float("inf"), tuple(range(len(sizes)))

    with mock.patch.object(CostModel, "best_mix", best_mix), mock.patch.object(strategy, "MIN_IMBALANCE", 0):
        yield


def time_variant(subject, tp, variant, loads):
    """Yields (link, load's key, name of the figure, its value). One timing serves both links, which only add to it."""
    from vlm_tp_patch.encoder.cost_model import CostModels
    from vlm_tp_patch.harness.bench import projection, timing

    links = {"NVLink": projection.NVLINK, "PCIe": projection.PCIE}
    ranks = projection.ProjectedGroup(tp)
    rig = timing.Rig(subject, ranks, variant)
    with forcing("tokens"):  # so that every split has its graphs
        rig.warm_up(next(iter(loads.values())))

    def wait_on(name, inputs):
        ranks.link, before = links[name], ranks.link_seconds
        rig.split_of(inputs)
        return (ranks.link_seconds - before) * 1000

    def timed(inputs):
        waits = {name: wait_on(name, inputs) for name in reversed(links)}
        compute = rig.milliseconds(inputs, SECONDS_PER_FIGURE) - waits["NVLink"]
        return {name: compute + wait for name, wait in waits.items()}

    for split in ("items", "tokens") if variant == "auto" and tp > 1 else () if variant == "auto" else (variant,):
        for key, load in loads.items():
            with forcing(split):
                for link, ms in timed(subject.inputs(rig.model, load)).items():
                    yield link, key, split, ms
    for link in links if variant == "auto" else ():
        ranks.link = links[link]
        rig.tower.executor.state.cost_models = CostModels(ranks)
        for key, load in loads.items():
            inputs = subject.inputs(rig.model, load)
            yield link, key, "chosen", rig.split_of(inputs)
            yield link, key, "auto", rig.milliseconds(inputs, SECONDS_PER_FIGURE)


def measure(file, towers, tp_sizes):
    import torch

    from vlm_tp_patch.harness.bench.subject import Subject

    cells = {}
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        for tower, (name, loads) in subjects(Path(folder)).items():
            subject = Subject(name, "bfloat16", "cuda")
            for tp in (tp for tp in tp_sizes if tower in towers and (tp > 1 or subject.is_timm)):
                for variant in ("stock", "auto", "weights")[: 2 + (tp > 1)]:
                    for link, (image, count), figure, value in time_variant(subject, tp, variant, loads):
                        place = {"link": link, "tower": tower, "image": image, "count": count, "tp": tp}
                        cells.setdefault(tuple(place.values()), place)[figure] = value
                    gc.collect()
                file.write_text(json.dumps(list(cells.values()), indent=1))


def write(file):
    cells, parts = json.loads(file.read_text()), [PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER]
    for link in dict.fromkeys(cell["link"] for cell in sorted(cells, key=lambda cell: cell["link"])):
        own = [cell for cell in cells if cell["link"] == link]
        by_gain = sorted(own, key=lambda cell: cell["stock"] / cell["auto"])
        notable = {"Worst": by_gain[0], "Best": by_gain[-1], "Furthest from the best fixed split": max(own, key=regret)}
        parts += [f"## {link}", table([([label], cell) for label, cell in notable.items()], [""])]
        parts += ["<details><summary>All cells</summary>", table([([], cell) for cell in own], []), "</details>"]
    PAGE.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def regret(cell):
    return cell["auto"] / min(cell.get(split, cell["auto"]) for split in FIXED)


def table(rows, first):
    header = [*first, "Tower", "Image", "Images", "TP", "Stock", *FIXED, "auto", "Chosen", "Gain", "Over the best"]
    lines = [header, ["---"] * len(header)]
    for label, cell in rows:
        times = [f"{cell[name]:.1f}" if name in cell else "" for name in ("stock", *FIXED, "auto")]
        place = [str(cell[name]) for name in ("tower", "image", "count", "tp")]
        ratios = f"{cell['stock'] / cell['auto']:.2f}x", f"{regret(cell) - 1:+.0%}"
        lines.append([*label, *place, *times, cell["chosen"], *ratios])
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("measure", "write"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--tower", nargs="+", choices=TOWERS, default=TOWERS)
    parser.add_argument("--tp", type=int, nargs="+", default=(1, 2, 4, 8))
    options = parser.parse_args()
    measure(options.file, options.tower, options.tp) if options.action == "measure" else write(options.file)
