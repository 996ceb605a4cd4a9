"""How many threads this process prepares images on."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from ...patching.patch import APPLIED, PENDING
from ...patching.registry import registry
from ...preprocess import cores
from ...preprocess.threads import Threads
from ..compat import processing

PATCH = "image-preparation"


def is_switched_on() -> bool:
    """Skipping this patch, or asking for one thread, leaves all of the front end as stock."""
    return registry.state(PATCH) in (APPLIED, PENDING) and registry.settings.threads != 1


class ThreadCount:
    """The default is the cores that the last configured engine leaves, up to OMP_NUM_THREADS."""

    def __init__(self) -> None:
        # Read now, because vLLM sets the variable itself as it starts its workers.
        given = 0 if processing.OMP_IS_VLLMS in os.environ else processing.omp_threads()
        self._limit = given or sys.maxsize
        self._spare = cores.spare(engine_processes=1, front_ends=1)

    def learn(self, config: Any) -> None:
        self._spare = cores.spare(*processing.processes(config))

    def threads(self) -> Threads:
        chosen = registry.settings.threads
        return _shared(chosen or min(self._limit, self._spare), may_rest=not chosen)


_shared = functools.cache(Threads)
count = ThreadCount()
