"""Judges an architecture by its three runs. Nothing is run here."""

from __future__ import annotations

from typing import NamedTuple

from sweep.compare import difference

from vlm_tp_patch.telemetry.records import CallRecord, ModelBuilt

SHARED, LEFT_ALONE, WRONG, NOT_TRIED = "shared", "left alone", "wrong", "not tried"
REGROUPED = "on stock an item's features depend on the others in its call; these equal stock's for a part of the call"
MOST_SHARE = 0.8  # of the unsplit encoder's tokens, up to which the busiest rank counts as relieved


class Result(NamedTuple):
    name: str
    verdict: str
    remarks: str = ""
    shares: dict = {}  # by modality: the busiest rank's part of the tokens, in a call of several items
    log: str = ""


def judge(
    name: str, alone, stock: list | str, patched: list | str, left_out: dict, parts: dict | None = None
) -> Result:
    """`alone` is stock's run on one rank. The others are each rank's run, or why there is none.

    `parts` has stock's outputs for parts of each call. They excuse a difference that stock shows with other traffic.
    """
    remarks = [f"not tried with {what}: {why}" for what, why in left_out.items()]
    stocks_fault, fault = _fault(stock, alone), _fault(patched, alone)
    if stocks_fault:
        remarks.append(f"stock at TP=2: {stocks_fault}")
    if fault and parts and all(_as_in_some_part(rank, parts) for rank in patched) and not _fault(patched, patched[0]):
        remarks.append(REGROUPED)
    elif fault and not (isinstance(patched, str) and patched == stock):  # other features are wrong, even if stock's
        return Result(name, WRONG, "; ".join([fault, *remarks]))
    if isinstance(patched, str):
        return Result(name, NOT_TRIED, "; ".join(remarks))
    shares = {
        call.removeprefix("several ").removesuffix("s"): max(rank.rows[call] for rank in patched) / alone.rows[call]
        for call in patched[0].rows
        if call.startswith("several ")
    }
    if not shares:
        return Result(name, NOT_TRIED, "; ".join(remarks))
    whole: dict[str, list[str]] = {}  # a reason -> the modalities that it keeps from being shared
    for modality in (modality for modality, share in shares.items() if share > MOST_SHARE):
        whole.setdefault(_why(patched[0].records, modality), []).append(modality)
    remarks[:0] = [f"no {' or '.join(modalities)} is shared, because {why}" for why, modalities in whole.items()]
    return Result(name, SHARED if min(shares.values()) <= MOST_SHARE else LEFT_ALONE, "; ".join(remarks), shares)


def _fault(ranks: list | str, reference) -> str | None:
    if isinstance(ranks, str):
        return ranks
    found = (
        difference(output, reference.outputs[call], call) for rank in ranks for call, output in rank.outputs.items()
    )
    return next(filter(None, found), None)


def _as_in_some_part(rank, parts: dict) -> bool:
    right = {
        (call, number)
        for (call, numbers), outputs in parts.items()
        if not isinstance(outputs, str)
        for number, output in zip(numbers, outputs)
        if not difference(rank.outputs[call][number], output)
    }
    return right == {(call, number) for call, outputs in rank.outputs.items() for number in range(len(outputs))}


def _why(records: list, modality: str) -> str:
    calls = [record.reason for record in records if isinstance(record, CallRecord) and record.method == modality]
    builds = [record.why_unsplit for record in records if isinstance(record, ModelBuilt)]
    return next(filter(None, [*calls, *builds]), "no reason is given")
