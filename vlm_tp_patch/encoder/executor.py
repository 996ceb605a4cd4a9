"""Runs the calls of a split tower: choose a split, run it, and record what was done."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn

from ..distributed import scheduled
from ..distributed.group import Group, OutOfStep, PeerLost
from ..distributed.ragged import Packet
from ..distributed.sync import Outdated, Unsupported, is_on_local_shard, run_on_all_ranks, without_tensors
from ..telemetry.events import TowerEvents
from ..telemetry.records import ITEMS, NONE, ONE_RANK, RUNS_WHOLE, WEIGHTS, TowerPlan
from . import timer
from .call import Call
from .cost_model import spread_evenly
from .inspect.items import assign_items
from .local_runner import Hooked, LocalRunner
from .options import Options
from .overrides import Override, apply_overrides, remove_overrides
from .strategies import data_parallel as items_split
from .strategies.choice import Choice, Chooser, circumstances, with_one_blank
from .strategies.sequence_parallel import forward, mixed
from .validate import same_inputs
from .validate.randomness import RandomState
from .validate.user_hooks import all_hook_tables

TRIES = 3  # after new trials of a model that has changed, and with the items alone if the tokens fail
MOST_UNEVEN, MOST_UNEVEN_IF_DIVISIBLE = 1.25, 1.1  # the busiest rank's load over the mean
MOST_REMEMBERED = 256  # shapes of calls
_inside: ContextVar[bool] = ContextVar("inside a tower", default=False)


class Runner:
    def __init__(self, model: nn.Module, plan: TowerPlan, group: Group, journal: TowerEvents, options: Options) -> None:
        self.model, self.group, self.journal, self.in_engine = model, group, journal, options.in_engine
        self.is_sharded = bool(plan.split_layers)
        self.shares_items = plan.mode == "data" and group.world_size > 1
        self.chooser = Chooser(model, group, journal, options)
        self.computer = LocalRunner(model, journal, options, self.chooser.graphed_divided)
        self.has_run = False  # on all ranks together
        self.overrides: list[Override] = []  # without them, an unsharded tower runs stock's code
        self._on_error = options.on_error
        self._contract_broken = self._has_failed = self._is_stock = False
        self._hook_tables: list[dict[int, Any]] = []
        # What earlier calls sent, by their shape. All ranks remember alike, so the next such call saves a message.
        self._packets: dict[Hashable, Packet | None] = {}
        self._schedules: dict[Hashable, scheduled.Schedule] = {}

    @property
    def device(self) -> torch.device:
        return next((param.device for param in self.model.parameters()), torch.device("cpu"))

    @property
    def can_share(self) -> bool:
        """Whether items that came now could be shared out among the ranks."""
        return self.shares_items and not (is_on_local_shard() or self._has_failed)

    def run(self, call: Call, stock: Callable[[], Any]) -> Any:
        """Return the output of `call`. `stock` makes the same call of the method as it was before the split."""
        if self._is_stock:
            return stock()
        if _inside.get():  # one of the tower's methods calls another
            return call.run()
        token = _inside.set(True)
        try:
            with self._working():
                if not self.in_engine and self.group.world_size > 1:
                    same_inputs.check(self.group, call.method, {**call.arguments, **circumstances(self.model)})
                if self.in_engine and not (self.is_sharded or is_on_local_shard()):
                    return self._run_or_stock(call, stock)
                with self._timed():
                    return self._run(call)
        finally:
            _inside.reset(token)

    def spreads(self, costs: Sequence[int]) -> bool:
        """Whether such items load the ranks so evenly that the tower could do little better with their parts."""
        return spread_evenly(
            costs, self.group.world_size, MOST_UNEVEN_IF_DIVISIBLE if self.chooser.divides else MOST_UNEVEN
        )

    def share(
        self, costs: Sequence[int], encode: Callable[[list[int]], Any], host: nn.Module | None = None
    ) -> list[torch.Tensor] | None:
        """One tensor for each item, from the host's `encode(item numbers)`, which may run more than the tower.

        The caller vouches that the items are independent, and that `encode` works on copies of its input. On None,
        which all ranks get alike, it has to encode them all itself. `host` holds all modules that `encode` runs.
        """
        if not self.can_share or len(costs) < 2 or self._contract_broken:
            return None

        def attempt() -> list[torch.Tensor]:
            self._hook_tables = self._hook_tables or all_hook_tables(host or self.model)
            with self._timed():
                outputs = items_split.share_by_contract(self.group, costs, encode, self.device, self._hook_tables)
            self.journal.ran("encoder", ITEMS, len(costs), self._own_count(costs))
            return outputs

        with self._working():
            try:
                return run_on_all_ranks(self.group, attempt)[0]
            except Unsupported as reason:
                self._contract_broken = True
                self.journal.fell_back(f"the code around the tower {RUNS_WHOLE}", str(reason))
                return None
            except PeerLost:
                raise
            except Exception as error:
                failure = without_tensors(error)
            self._has_failed = True
            outputs, _ = run_on_all_ranks(self.group, lambda: list(encode(list(range(len(costs))))))
        self.fail(failure)  # only now, since the input is at fault if that has failed too
        return outputs

    def fail(self, error: Exception) -> None:
        """Run stock's code from the next call on. All ranks call it together."""
        self._has_failed = True
        self._on_error(error)

    def _run_or_stock(self, call: Call, stock: Callable[[], Any]) -> Any:
        """Run `call`, and after an error on any rank, `stock` on all. If that fails too, the input is at fault."""

        def attempt() -> Any:
            with self._timed():
                return self._run(call)

        failure = None
        if not self._has_failed:
            try:
                return run_on_all_ranks(self.group, attempt)[0]
            except PeerLost:
                raise
            except Exception as error:
                failure = without_tensors(error)
        remove_overrides(self.overrides)
        self._is_stock = True
        try:
            output, _ = run_on_all_ranks(self.group, stock)
        except Exception:
            apply_overrides(self.overrides)
            self._is_stock = False
            raise
        if failure is not None:
            self.fail(failure)
        return output

    def _run(self, call: Call) -> Any:
        is_profiled = self.in_engine and not self.has_run
        choice = self._choose(call, is_profiled)
        divided = choice.recipe and forward.sequence_parallel_call(
            call, choice.recipe, self.group.rank, self.group.world_size
        )
        self.computer.prepare(call, divided, memory_is_counted=self.in_engine and self.has_run)
        self.has_run |= (
            not is_on_local_shard()
        )  # an idle rank must not be the only one to take a later call for the first
        tries_left = TRIES
        while choice.split not in (NONE, WEIGHTS):
            tries_left -= 1
            try:
                output = self._run_split(call, choice)
            except scheduled.Broke as reason:
                return self._run_whole_after(reason, call, choice)
            except Hooked as reason:
                self._schedules.clear()  # so that the next call finds out before it sends anything
                choice = self.chooser.without_dividing(call, choice, str(reason))
            except Unsupported as reason:
                self._learn(reason, choice)
                choice = self._choose(call, False) if tries_left > 0 else Choice(NONE, str(reason), choice.items)
            else:
                if is_profiled and call.pixels.is_cuda:
                    self.computer.eagerly(call)  # any later call may have to run whole, so the engine must see that
                return output
        output = self._run_sharded(call) if self.is_sharded else self.computer.whole(call)
        self._record_whole(call, choice)
        return output

    def _choose(self, call: Call, warm_up: bool) -> Choice:
        if self.is_sharded:
            return Choice(WEIGHTS)
        if not self.can_share:
            return Choice(NONE, ONE_RANK if self.group.world_size == 1 else "none of its layers could be split")
        return self.chooser.choose(call, self, warm_up)

    def _run_split(self, call: Call, choice: Choice) -> Any:
        items, layout, divided = choice.items, choice.layout, choice.divided
        assert items is not None and layout is not None
        if len(items) == 0:
            return items_split.run_empty(with_one_blank(call, items), layout)
        shape = choice.question, call.pixels.shape, tuple(items.extents), divided
        shared = [item for item in range(len(items)) if item not in divided]
        outputs = []
        if divided:
            schedule = self._schedules.get(shape)
            output, schedule = scheduled.run_scheduled(
                self.group, call.pixels.device, schedule, lambda: self._part(call, choice)
            )
            outputs.append(output)
            _remember(self._schedules, shape, schedule)
        if shared:
            sharing = items_split.Sharing(items, shared, layout, self._packets.get(shape))
            output, packet = items_split.share_call(self.group, call, sharing, partial(self.computer.share, self.group))
            outputs.append(output)
            _remember(self._packets, shape, packet)
        if len(outputs) > 1:
            del output
            output = mixed.join(self.group, outputs, [divided, shared], items.costs, layout)
        own = len(divided) + self._own_count(items.only(shared).costs)
        self.journal.ran(call.method, choice.split, len(items), own)
        return output

    def _part(self, call: Call, choice: Choice) -> Any:
        """This rank's tokens of the items that are divided."""
        assert choice.items is not None and choice.recipe is not None
        call = choice.items.call_for(call, choice.divided)
        return self.computer.divided(
            forward.sequence_parallel_call(call, choice.recipe, self.group.rank, self.group.world_size)
        )

    def _learn(self, reason: Unsupported, choice: Choice) -> None:
        self._schedules.clear()
        if isinstance(reason, Outdated):
            self.chooser.forget()
            self.computer.forget_trials()
        else:
            self.chooser.reject(choice, reason)

    def _run_whole_after(self, reason: scheduled.Broke, call: Call, choice: Choice) -> Any:
        """If this fails too, the input is at fault, and later calls are still divided."""
        output, _ = run_on_all_ranks(self.group, lambda: self.computer.whole(call))
        self._learn(reason, choice)
        self._record_whole(call, Choice(NONE, str(reason), choice.items))
        return output

    def _run_sharded(self, call: Call) -> Any:
        """The ranks sum their parts of one computation, so any random numbers in it must be the same on all."""
        if self.in_engine:  # which seeds its ranks alike
            return self.computer.whole(call)
        before = RandomState(self.device)
        output = self.computer.whole(call)
        if before.has_moved():
            same_inputs.check(self.group, call.method, {"the seed of its random numbers": before.states})
        return output

    def _record_whole(self, call: Call, choice: Choice) -> None:
        if not is_on_local_shard():
            count = len(choice.items or ())
            self.journal.ran(call.method, choice.split, count, count, choice.reason)

    def _own_count(self, costs: Sequence[int]) -> int:
        return len(assign_items(costs, self.group.world_size)[self.group.rank])

    def _timed(self) -> AbstractContextManager[None]:
        return timer.timing(self.device) if self.in_engine and not is_on_local_shard() else nullcontext()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """On the tower's device, whichever the caller has set. A failure frees the peers."""
        device = self.device
        try:
            with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                yield
        except Exception as error:
            if not is_on_local_shard():  # there, the protocol reports it
                self.group.abort(error, peers_wait=self.is_sharded or isinstance(error, OutOfStep))
            raise


def _remember(memory: dict[Hashable, Any], shape: Hashable, sent: Any) -> None:
    memory[shape] = sent
    if len(memory) > MOST_REMEMBERED:
        del memory[next(iter(memory))]
