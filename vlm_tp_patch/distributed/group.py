"""A process group, with the few collectives that the encoder needs."""

from __future__ import annotations

import functools
import pickle
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

STARTUP_TIMEOUT = timedelta(minutes=5)  # for a peer that builds the same model
FAILURE_TIMEOUT = timedelta(seconds=15)  # for a peer that may be about to raise the same error
MESSAGE_BYTES = 4096  # bytes for each rank's message; a longer one takes a second round
HEADER = 8
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its earlier name
_TAGS = {"start-up": 0x766C01, "failing": 0x766C02}  # unlike any that the host program would use


class OutOfStep(RuntimeError):
    """The ranks reported to each other from different steps. All of them raise it, after that same all-gather."""


class PeerLost(OutOfStep):
    """A peer is absent or waits in another collective, so nothing more can be agreed with it."""


class Group:
    """One rank's view of its process group. The base class is a group of one."""

    def __init__(self, rank: int = 0, world_size: int = 1) -> None:
        self.rank, self.world_size = rank, world_size

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Sum `x` over the ranks. It may be overwritten."""
        return x

    def all_gather_into(self, rows: torch.Tensor, local: torch.Tensor) -> None:
        """Fill flat `rows` with every rank's equally long `local`. It allocates nothing, so no rank fails alone."""
        rows.copy_(local)

    def all_gather_object(self, message: Any) -> list[Any]:
        """Return every rank's `message`, a small Python object."""
        return [message]

    def clock(self) -> float:
        """Return the time in seconds, for measuring the collectives."""
        return time.perf_counter()

    def barrier(self, timeout: timedelta = STARTUP_TIMEOUT) -> None:
        """Wait for every rank, with a time limit. At start-up it goes before each message."""

    def all_are_failing(self) -> bool:
        """Return whether every peer calls this too, within seconds. If not, the group is unusable afterwards."""
        return self.world_size == 1

    def abort(self, error: Exception, peers_wait: bool) -> None:
        """Release the peers of this rank, which is about to raise `error`. `peers_wait`: in an all-reduce."""

    def forbid_collectives(self) -> AbstractContextManager[None]:
        """Make vLLM's collectives on this thread raise Unsupported, in code that only some ranks run."""
        return nullcontext()

    def on_collective(self, callback: Callable[[], None] | None) -> AbstractContextManager[None]:
        """Call `callback` before each of vLLM's collectives on this thread."""
        return nullcontext()

    def as_single_rank(self) -> AbstractContextManager[None]:
        """Give vLLM's code on this thread a TP group of one."""
        return nullcontext()

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        return self  # a copy of a model lives in the same group


class TorchGroup(Group):
    """A torch.distributed process group; None is the default group."""

    def __init__(self, group: Any = None) -> None:
        if dist.get_rank(group) < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the given process group")
        super().__init__(dist.get_rank(group), dist.get_world_size(group))
        self.process_group = group
        backends = dist.get_backend_config(group)
        self.on_gloo, self.on_cpu = "cpu:gloo" in backends, "cpu:" in backends

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        dist.all_reduce(x, group=self.process_group)
        return x

    def all_gather_into(self, rows: torch.Tensor, local: torch.Tensor) -> None:
        all_gather_into(self.process_group, rows, local)

    def all_gather_object(self, message: Any) -> list[Any]:
        """Send it through the current GPU if the group has no CPU backend."""
        if self.on_cpu:
            return all_gather_object(self.process_group or dist.group.WORLD, message)
        with torch.cuda.stream(_side_stream(torch.cuda.current_device())):  # or it would wait for the tower's kernels
            return all_gather_object(self.process_group or dist.group.WORLD, message, "cuda")

    def barrier(self, timeout: timedelta = STARTUP_TIMEOUT) -> None:
        if self.on_gloo:  # NCCL has a watchdog of its own
            barrier(self.process_group or dist.group.WORLD, timeout)

    def abort(self, error: Exception, peers_wait: bool) -> None:
        if peers_wait and self.on_gloo:
            all_are_failing(self.process_group or dist.group.WORLD)


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def all_gather_into(group: Any, rows: torch.Tensor, local: torch.Tensor) -> None:
    with torch.inference_mode(False):
        if rows.is_inference():  # gloo's thread may not write to it, but to another tensor on its memory
            rows = rows.new_empty(0).set_(rows.untyped_storage(), rows.storage_offset(), rows.shape, (1,))
        _all_gather(rows, local, group=group)


def all_gather_object(group: Any, message: Any, device: str = "cpu") -> list[Any]:
    """All-gather `message` in one collective, where torch's function takes two."""
    payload, slot = pickle.dumps(message), MESSAGE_BYTES
    framed = len(payload).to_bytes(HEADER, "big") + payload
    while True:
        frames = _all_gather_bytes(group, framed[:slot].ljust(slot), device)
        longest = HEADER + max(int.from_bytes(frame[:HEADER], "big") for frame in frames)
        if longest <= slot:
            return [pickle.loads(frame[HEADER:]) for frame in frames]
        slot = longest


def _all_gather_bytes(group: Any, payload: bytes, device: str) -> list[bytearray]:
    received = bytearray(len(payload) * group.size())
    with torch.inference_mode(False):
        on_cpu = torch.frombuffer(received, dtype=torch.uint8)
        copies = torch.frombuffer(bytearray(payload * group.size()), dtype=torch.uint8)
        if device == "cpu":  # gloo's all-gather goes round a ring, which takes two to five times as long
            dist.all_to_all_single(on_cpu, copies, group=group)
        else:
            rows = on_cpu.to(device)
            _all_gather(rows, copies[: len(payload)].to(device), group=group)
            on_cpu.copy_(rows)
    return [received[start : start + len(payload)] for start in range(0, len(received), len(payload))]


def barrier(group: Any, timeout: timedelta) -> None:
    absent = _first_absent(group, "start-up", timeout)
    if absent is not None:
        raise PeerLost(
            f"rank {absent} has ended, or did not join rank {group.rank()} within {timeout.total_seconds():.0f} s "
            "while vlm_tp_patch set up the model; its own log has the cause"
        )


def all_are_failing(group: Any) -> bool:
    """Return whether every peer calls this too. If not, gloo closes its connections, so that waiting peers raise."""
    return _first_absent(group, "failing", FAILURE_TIMEOUT) is None


def _first_absent(group: Any, occasion: str, timeout: timedelta) -> int | None:
    """Return the first peer that misses a roll call. Only gloo's point-to-point waits have a time limit everywhere."""
    peer, waits = -1, []
    try:
        with torch.inference_mode(False):
            for peer in range(group.size()):
                for post in (group.recv, group.send) if peer != group.rank() else ():
                    token = torch.zeros(1, dtype=torch.uint8, device="cpu")
                    waits.append((peer, post([token], peer, _TAGS[occasion])))
        for peer, work in waits:  # noqa: B007  (the handler names the peer)
            work.wait(timeout)
    except RuntimeError:
        return peer
    return None
