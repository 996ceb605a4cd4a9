"""The few collectives that a split tower needs."""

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

START_UP = timedelta(minutes=5)  # for a peer that builds the same model
FAILING = timedelta(seconds=15)  # for a peer that may be about to raise the same error
SLOT = 4096  # bytes for each rank's message; a longer one takes a second round
HEADER = 8
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its earlier name
_TAGS = {"start-up": 0x766C01, "failing": 0x766C02}  # unlike any that the host program would use


class OutOfStep(RuntimeError):
    """The ranks met in an exchange, but came from different steps. All of them raise it, from that same exchange."""


class PeerLost(OutOfStep):
    """A peer is absent or waits in another collective, so nothing more can be agreed with it."""


class Group:
    """One rank's view of its group. The base class stands alone and talks to nobody."""

    def __init__(self, rank: int = 0, world_size: int = 1) -> None:
        self.rank, self.world_size = rank, world_size

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Sum `x` over the ranks. It may be overwritten."""
        return x

    def all_gather_into(self, rows: torch.Tensor, own: torch.Tensor) -> None:
        """Fill flat `rows` with every rank's equally long `own`. It allocates nothing, so it can't fail on one rank."""
        rows.copy_(own)

    def all_gather_object(self, message: Any) -> list[Any]:
        """Swap small Python objects."""
        return [message]

    def clock(self) -> float:
        """In seconds, for timing the collectives."""
        return time.perf_counter()

    def barrier(self, patience: timedelta = START_UP) -> None:
        """Wait for every rank, with a time limit. At start-up it goes before each exchange."""

    def all_are_failing(self) -> bool:
        """Return whether every peer calls this too, within seconds. If not, the group is unusable afterwards."""
        return self.world_size == 1

    def abort(self, error: Exception, peers_wait: bool) -> None:
        """Release the peers of this rank, which is about to raise `error`. `peers_wait`: in the tower's all-reduce."""

    def forbid_collectives(self) -> AbstractContextManager[None]:
        """For the host's code, run by some ranks only: its collectives raise Unsupported, where they would hang."""
        return nullcontext()

    def notice_gathers(self, notice: Callable[[], None]) -> AbstractContextManager[object]:
        """Inside, each all-gather of the host's calls `notice`."""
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

    def all_gather_into(self, rows: torch.Tensor, own: torch.Tensor) -> None:
        all_gather_into(self.process_group, rows, own)

    def all_gather_object(self, message: Any) -> list[Any]:
        """Without a CPU backend it goes through the current GPU, which the tower sets to its own."""
        if self.on_cpu:
            return all_gather_object(self.process_group or dist.group.WORLD, message)
        with torch.cuda.stream(_side_stream(torch.cuda.current_device())):  # or it would wait for the tower's kernels
            return all_gather_object(self.process_group or dist.group.WORLD, message, "cuda")

    def barrier(self, patience: timedelta = START_UP) -> None:
        if self.on_gloo:  # NCCL has a watchdog of its own
            barrier(self.process_group or dist.group.WORLD, patience)

    def abort(self, error: Exception, peers_wait: bool) -> None:
        if peers_wait and self.on_gloo:
            all_are_failing(self.process_group or dist.group.WORLD)


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def all_gather_into(group: Any, rows: torch.Tensor, own: torch.Tensor) -> None:
    with torch.inference_mode(False):
        if rows.is_inference():  # gloo's thread may not write to it, but to another tensor on its memory
            rows = rows.new_empty(0).set_(rows.untyped_storage(), rows.storage_offset(), rows.shape, (1,))
        _all_gather(rows, own, group=group)


def all_gather_object(group: Any, message: Any, device: str = "cpu") -> list[Any]:
    """In one collective, where torch's all_gather_object takes two."""
    payload, slot = pickle.dumps(message), SLOT
    framed = len(payload).to_bytes(HEADER, "big") + payload
    while True:
        frames = _swap_bytes(group, framed[:slot].ljust(slot), device)
        longest = HEADER + max(int.from_bytes(frame[:HEADER], "big") for frame in frames)
        if longest <= slot:
            return [pickle.loads(frame[HEADER:]) for frame in frames]
        slot = longest


def _swap_bytes(group: Any, mine: bytes, device: str) -> list[bytearray]:
    received = bytearray(len(mine) * group.size())
    with torch.inference_mode(False):
        on_host = torch.frombuffer(received, dtype=torch.uint8)
        copies = torch.frombuffer(bytearray(mine * group.size()), dtype=torch.uint8)
        if device == "cpu":  # gloo's all-gather goes round a ring, which takes two to five times as long
            dist.all_to_all_single(on_host, copies, group=group)
        else:
            rows = on_host.to(device)
            _all_gather(rows, copies[: len(mine)].to(device), group=group)
            on_host.copy_(rows)
    return [received[start : start + len(mine)] for start in range(0, len(received), len(mine))]


def barrier(group: Any, patience: timedelta) -> None:
    absent = _first_absent(group, "start-up", patience)
    if absent is not None:
        raise PeerLost(
            f"rank {absent} has ended, or did not join rank {group.rank()} within {patience.total_seconds():.0f} s "
            "while vlm_tp_patch set up the model; its own log has the cause"
        )


def all_are_failing(group: Any) -> bool:
    """If not, gloo has closed the group's connections, so the peers that wait on it raise too."""
    return _first_absent(group, "failing", FAILING) is None


def _first_absent(group: Any, occasion: str, patience: timedelta) -> int | None:
    """A roll call over gloo. Only its point-to-point waits take a time limit on every rank and every release."""
    peer, waits = -1, []
    try:
        with torch.inference_mode(False):
            for peer in range(group.size()):
                for post in (group.recv, group.send) if peer != group.rank() else ():
                    token = torch.zeros(1, dtype=torch.uint8, device="cpu")
                    waits.append((peer, post([token], peer, _TAGS[occasion])))
        for peer, work in waits:  # noqa: B007  (the handler names the peer)
            work.wait(patience)
    except RuntimeError:
        return peer
    return None
