"""The bookkeeping kernels of vLLM's CPU model runners. `rows` maps a batch to request slots."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch


def _requests(rows: Any, starts: Any) -> Iterator[tuple[int, int, slice]]:
    bounds = starts.tolist()
    for index, row in enumerate(rows.tolist()):
        yield index, row, slice(bounds[index], bounds[index + 1])


def gather_block_table_cpu(table: Any, out: Any, rows: Any, counts: Any, *_: Any) -> None:
    for index, row in enumerate(rows.tolist()):
        out[index, : counts[row]] = table[row, : counts[row]]


def compute_slot_mapping_cpu(
    table: Any, slots: Any, rows: Any, starts: Any, positions: Any, size: int, on: bool, pad: int
) -> None:
    slots[:] = pad
    for _, row, span in _requests(rows, starts) if on else ():
        slots[span] = table[row, positions[span] // size] * size + positions[span] % size


def prepare_prefill_inputs_cpu(ids: Any, _: Any, rows: Any, starts: Any, history: Any, prompt: Any, done: Any) -> None:
    for _, row, span in _requests(rows, starts):
        if done[row] < prompt[row]:
            ids[span] = history[row, done[row] :][: span.stop - span.start]


def prepare_pos_seq_lens_cpu(rows: Any, starts: Any, done: Any, positions: Any, lengths: Any) -> None:
    lengths[:] = 0
    for index, row, span in _requests(rows, starts):
        lengths[index] = done[row] + span.stop - span.start
        positions[span] = torch.arange(done[row], lengths[index])


def prepare_mrope_positions_cpu(
    positions: Any, known: Any, deltas: Any, rows: Any, starts: Any, prompt: Any, done: Any
) -> None:
    """`known` has each request's positions in its prompt, one row for each axis. Later ones count on from a delta."""
    axes = len(positions)
    for _, row, span in _requests(rows, starts):
        places = int(done[row]) + torch.arange(span.stop - span.start)
        in_prompt = done[row] < prompt[row]
        positions[:, span] = known[row * axes : (row + 1) * axes, places] if in_prompt else places + deltas[row]


def combine_sampled_and_draft_tokens_cpu(
    ids: Any, rows: Any, last: Any, starts: Any, lengths: Any, prompt: Any, *_: Any
) -> Any:
    ends = starts[1 : len(rows) + 1].long() - 1
    decoding = lengths[: len(rows)] > prompt[rows]
    ids[ends[decoding]] = last[rows[decoding], 0].to(ids.dtype)
    return ends


def post_update_cpu(
    rows: Any,
    done: Any,
    last: Any,
    seen: Any,
    sampled: Any,
    kept: Any,
    rejected: Any,
    starts: Any,
    history: Any,
    total: Any,
) -> None:
    if starts is None:  # an earlier pipeline stage, told of the sampled tokens later
        starts = torch.zeros(len(rows) + 1, dtype=torch.int32)
    for index, row, span in _requests(rows, starts):
        if row < 0:
            continue
        done[row] += span.stop - span.start - rejected[index]
        for token in sampled[index, : kept[index]].tolist():
            history[row, total[row]] = last[row] = token
            total[row] += 1
            if seen is not None:
                seen[row, token] += 1


def gumbel_sample_cpu(logits: Any, rows: Any, temperature: Any, *_: Any) -> Any:
    if temperature[rows].any():
        raise NotImplementedError("the CPU stand-in decodes greedily: use temperature 0")
    return logits.argmax(-1)


def compute_slot_mapping_kernel_impl(starts: Any, positions: Any, table: Any, slots: Any, size: int) -> None:
    for _, row, span in _requests(torch.arange(len(starts) - 1), starts):
        slots[span] = table[row, positions[span] // size] * size + positions[span] % size


def rejection_greedy_sample_kernel_impl(
    out: Any, ends: Any, drafts: Any, best: Any, bonus: Any, *_: Any, **__: Any
) -> None:
    """Keep the target's tokens up to the first that the draft got wrong, and the bonus if there is none."""
    bounds = [0, *ends.tolist()]
    for row, (a, b) in enumerate(zip(bounds, bounds[1:])):
        tokens = [*best[a:b].tolist(), int(bonus[row])]
        right = next((i for i, draft in enumerate(drafts[a:b].tolist()) if draft != tokens[i]), b - a)
        out[row, : right + 1] = torch.tensor(tokens[: right + 1])
