"""Hints for models whose structure does not speak for itself. Plain data, so they travel to workers."""

from __future__ import annotations

from typing import NamedTuple


class Plan(NamedTuple):
    tower: str | None = None  # the path of the vision tower
    heads: str | None = None  # the attribute that holds the head count
    widths: tuple[str, ...] = ()  # those that hold the inner width


PLANS: dict[str, Plan] = {}  # by class name


def plan_for(module: object) -> Plan | None:
    return PLANS.get(type(module).__name__)
