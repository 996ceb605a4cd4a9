"""Hints for models whose structure does not speak for itself. Plain data, so they travel to workers."""

from __future__ import annotations

from typing import NamedTuple


class Plan(NamedTuple):
    tower: str | None = None
    heads: str | None = None
    widths: tuple[str, ...] = ()


PLANS: dict[str, Plan] = {}


def plan_for(module: object) -> Plan | None:
    return PLANS.get(type(module).__name__)
