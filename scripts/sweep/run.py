"""Chooses the towers, and takes them through the ranks a batch at a time."""

from __future__ import annotations

import contextlib
import gc
import itertools
import logging
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

import vlm_tp_patch

from . import timm_towers, transformers_towers
from .ranks import Ranks
from .subjects import NotTried
from .verdicts import MODES, RANK_COUNTS, Outcome, judge

LIBRARIES = {"timm": timm_towers, "transformers": transformers_towers}
TOWERS_PER_FORK = 64
TIME_LIMIT = 60  # seconds for one split, or for one call and its repeat


@dataclass
class Result:
    name: str
    library: str
    not_tried: str | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by mode
    calls_left_out: dict[str, str] = field(default_factory=dict)  # the unsplit tower fails on them


def choose(only: Sequence[str] = (), sample: int | None = None, seed: int = 0) -> dict[str, str]:
    """Each chosen tower's library, by the tower's name."""
    towers = {name: library for library, module in LIBRARIES.items() for name in module.names()}
    if unknown := [name for name in only if name not in towers]:
        raise LookupError(f"not in the sweep: {', '.join(unknown)}")
    names = list(only or towers)
    if sample is not None:
        names = random.Random(seed).sample(names, min(sample, len(names)))
    return {name: library for name, library in towers.items() if name in names}


def sweep(towers: dict[str, str], time_limit: float = TIME_LIMIT) -> Iterator[Result]:
    everything = [Result(name, library) for name, library in towers.items()]
    with _quiet_and_on_one_thread():
        vlm_tp_patch.parallelize(torch.nn.Linear(1, 1))  # its imports then happen once, and not in each rank
        for start in range(0, len(everything), TOWERS_PER_FORK):
            yield from _sweep_batch(everything[start : start + TOWERS_PER_FORK], time_limit)


@contextlib.contextmanager
def _quiet_and_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # torch's thread pool does not survive a fork
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
        torch.set_num_threads(threads)


def _sweep_batch(results: list[Result], time_limit: float) -> Iterator[Result]:
    """The subjects are built once, here, and the ranks inherit them."""
    subjects = {}
    for result in results:
        try:
            subjects[result.name] = LIBRARIES[result.library].subject(result.name)
        except NotTried as reason:
            result.not_tried = str(reason)
    groups = {mode: [Ranks(size, list(subjects.values()), time_limit) for size in RANK_COUNTS] for mode in MODES}
    with contextlib.ExitStack() as cleanup:
        gc.freeze()  # or each rank's collector would walk, and so copy, all the memory that it inherits
        cleanup.callback(gc.unfreeze)
        for ranks in itertools.chain(*groups.values()):
            cleanup.callback(ranks.close)
        for result in results:
            if subject := subjects.get(result.name):
                result.outcomes = {mode: judge(subject, mode, groups[mode]) for mode in MODES}
                result.calls_left_out = subject.calls_left_out
            yield result
