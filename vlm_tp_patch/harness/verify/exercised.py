"""What a run really did, read from its records."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from ...telemetry.records import STOCK, UNSPLIT, CallRecord, GaveUp, TowerPlan
from ..runners import EngineStarted


@dataclass
class Exercised:
    images: int = 0
    calls: dict[str, int] = field(default_factory=dict)  # of the towers, by split
    why_unsplit: str = ""  # empty if a call was split
    skipped_patches: dict[str, str] = field(default_factory=dict)  # name -> why
    engine_arguments: dict[str, Any] = field(default_factory=dict)
    videos: int = 0
    audios: int = 0
    items_by_rank: list[int] = field(default_factory=list)  # those that each encoded in data-parallel calls

    def facts(self) -> dict[str, str]:
        splits = [f"{count} by {split}" for split, count in self.calls.items() if split not in (UNSPLIT, STOCK)]
        sometimes = {"videos sent": self.videos, "audios sent": self.audios}
        by_rank = {"items on each rank": ", ".join(map(str, self.items_by_rank))} if self.items_by_rank else {}
        return {
            "images sent": str(self.images),
            **{name: str(count) for name, count in sometimes.items() if count},
            "calls split": ", ".join(splits) or f"none. No call was split, because {self.why_unsplit}",
            **by_rank,
            "calls unsplit": str(self.calls.get(UNSPLIT, 0)),
            "patches skipped": ", ".join(f"{name} ({why})" for name, why in self.skipped_patches.items()) or "none",
            "engine arguments": " ".join(f"{name}={value}" for name, value in self.engine_arguments.items()),
        }


def read(records: Sequence[Any], asked: Exercised, tp: int) -> Exercised:
    """Add a run's records to `asked`, which was known before. Start-up calls don't count: no answer shows them."""
    start = max((at for at, record in enumerate(records) if isinstance(record, EngineStarted)), default=0)
    calls = [record for record in records[start:] if isinstance(record, CallRecord)]
    counts = {split: math.ceil(count / tp) for split, count in Counter(call.split for call in calls).items()}
    given_up = {record.patch: f"{record.state}: {record.reason}" for record in records if isinstance(record, GaveUp)}
    if any(split not in (UNSPLIT, STOCK) for split in counts):
        why = ""
    elif asked.why_unsplit:
        why = asked.why_unsplit
    elif not any(isinstance(record, TowerPlan) for record in records):
        why = "no patch split a tower of this model; `vlm-tp-patch plan` says why"
    else:
        why = "; ".join(dict.fromkeys(call.reason for call in calls)) or "no call reached a split tower"
    shards = [record for record in records[start:] if isinstance(record, SimpleNamespace)]  # from record_file.py
    ranks = sorted({shard.rank for shard in shards})
    by_rank = [sum(shard.items for shard in shards if shard.rank == rank) for rank in ranks]
    skipped = {**asked.skipped_patches, **given_up}
    return replace(asked, calls=counts, why_unsplit=why, skipped_patches=skipped, items_by_rank=by_rank)


def fraction_of_weights(records: Sequence[Any]) -> float | None:
    plans = {record.name: record for record in records if isinstance(record, TowerPlan)}.values()
    total = sum(plan.total_bytes for plan in plans)
    return sum(plan.bytes_per_rank for plan in plans) / total if total else None
