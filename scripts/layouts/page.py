"""The results as Markdown."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path
from typing import Any

from .checkpoints import CHECKPOINTS, Config

INTRO = """\
# TP sizes of popular checkpoints

<!-- Written by scripts/layouts.py. -->

The tensor parallel sizes from 1 to 8 at which {count} popular checkpoints start, as stock and with the shim. The choice
of checkpoints is ours, not a ranking by downloads. For another one, run `vlm-tp-patch plan`.

"Starts" means that `plan` builds the first rank's model on the meta device, with vLLM {vllm} on the CPU stand-in and
default engine options. No weights are read and no kernel runs, so the table doesn't say whether a model fits in memory.
The configs have the real widths, head counts and depths. They are transcribed from public copies and from
Transformers' defaults, except for what is [assumed](#assumed). Tokenizers are small substitutes.

`python scripts/layouts.py [NAME ...]` writes this page, or the named rows of it."""
SIZES = """\
## Sizes that start

Heads are query heads / KV heads × head width; for linear attention, key heads / value heads.

| Checkpoint | Heads | MLP width | Vision tower | Stock | With the shim |
| --- | --- | --- | --- | --- | --- |"""
PADDING = """\
## The cost of padding

What padding adds, as a share of the same part without it. Sizes that need no padding have no row.

| Checkpoint | TP | Padded | Attention | MLP | KV cache | Recurrent state |
| --- | --- | --- | --- | --- | --- | --- |"""
COSTS = "attention", "mlp", "kv_cache", "state"


def update(page: Path, name: str, plan: dict[str, Any]) -> None:
    """Replace one checkpoint's rows, and keep those that the page has for the others."""
    text, vision = (CHECKPOINTS[name].config[part] for part in ("text_config", "vision_config"))
    sizes = [_row(name, _heads(text), _mlp(text), _tower(vision), *sizes_that_work(plan))]
    costs = [
        _row(name, str(size), padding["changes"], *(_percent(padding[part]) for part in COSTS))
        for size, padding in plan["padding_by_size"].items()
    ]
    before = page.read_text(encoding="utf-8") if page.exists() else ""
    old_sizes, _, old_costs = before.partition(PADDING.splitlines()[0])
    parts = [
        INTRO.format(count=len(CHECKPOINTS), vllm=metadata.version("vllm")),
        _table(SIZES, old_sizes, name, sizes),
        _table(PADDING, old_costs, name, costs),
        "## Assumed",
        "\n".join(f"- {other}: {own.assumed}." for other, own in CHECKPOINTS.items() if own.assumed),
    ]
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def sizes_that_work(plan: dict[str, Any]) -> list[str]:
    return [", ".join(map(str, plan[side]["sizes_that_work"])) or "none" for side in ("stock", "patched")]


def _table(head: str, old: str, name: str, new: list[str]) -> str:
    rows = {other: [row for row in old.splitlines() if row.startswith(f"| {other} |")] for other in CHECKPOINTS}
    rows[name] = new
    return "\n".join([head, *(row for own in rows.values() for row in own)])


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _percent(share: float) -> str:
    return f"+{share:.1%}" if share else "0"


def _heads(text: Config) -> str:
    heads, kv_heads = text["num_attention_heads"], text["num_key_value_heads"]
    kinds = [f"{heads}/{kv_heads} × {text.get('head_dim', text['hidden_size'] // heads)}"]
    if "global_head_dim" in text:
        kinds.append(f"global {heads}/{text.get('num_global_key_value_heads', kv_heads)} × {text['global_head_dim']}")
    if "linear_num_key_heads" in text:
        kinds.append("linear {linear_num_key_heads}/{linear_num_value_heads} × {linear_key_head_dim}".format(**text))
    return ", ".join(kinds)


def _mlp(text: Config) -> str:
    count = text.get("num_experts") or text.get("n_routed_experts")
    if not count:
        return str(text["intermediate_size"])
    inner = text["moe_intermediate_size"]
    kinds = [f"{count} experts of {inner}"]
    if shared := text.get("shared_expert_intermediate_size") or text.get("n_shared_experts", 0) * inner:
        kinds.append(f"shared {shared}")
    if text.get("enable_moe_block") or text.get("first_k_dense_replace"):  # the others have no dense MLP
        kinds.append(f"dense {text['intermediate_size']}")
    return ", ".join(kinds)


def _tower(vision: Config) -> str:
    heads = vision.get("num_heads") or vision["num_attention_heads"]
    width = vision.get("embed_dim") or vision["hidden_size"]
    return f"{heads} heads, width {width}"
