"""Makes the shim's own functions raise. It needs Python 3.12."""

import sys
from pathlib import Path

import torch.distributed as dist

import vlm_tp_patch

PACKAGE = Path(vlm_tp_patch.__file__).parent


class Injected(Exception):
    pass


def inject(*places, rank=None):
    """From now on, in this process and its forks. A place is "file:qualified name", below the package's folder.

    It goes by the code that runs, so it also reaches nested functions, and names that were imported earlier.
    """
    wanted = {(str(PACKAGE / place.partition(":")[0]), place.partition(":")[2]) for place in places}

    def on_start(code, _):
        if (code.co_filename, code.co_qualname) not in wanted:
            return sys.monitoring.DISABLE
        if rank is None or (dist.is_initialized() and dist.get_rank() == rank):
            raise Injected(code.co_qualname)

    tool, start = sys.monitoring.DEBUGGER_ID, sys.monitoring.events.PY_START
    sys.monitoring.use_tool_id(tool, "faults")
    sys.monitoring.register_callback(tool, start, on_start)
    sys.monitoring.set_events(tool, start)
