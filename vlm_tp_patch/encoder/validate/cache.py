"""Remembers what validation has shown, so that each kind of batch is validated once. It is the same on all ranks."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ...distributed.group import Group
from ...distributed.sync import Retry, Unsupported, run_on_all_ranks

T = TypeVar("T")
# A validation costs a few calls. With these limits, a model that keeps changing is not slowed down for good.
FREE_VALIDATIONS, CALLS_PER_VALIDATION = 64, 200
MAX_FAILED_SHAPES = 3  # on which one validation may raise an error before its refusal is final


class ValidationCache:
    def __init__(self, group: Group) -> None:
        self.group = group
        self._results: dict[Hashable, Any] = {}
        self.on_clear: list[Callable[[], None]] = []  # for state that follows from the results
        self.num_calls = 0
        self._num_validations = 0
        self._refusals: dict[Hashable, str] = {}
        self._failed_shapes: dict[Hashable, set[Hashable]] = {}

    def check(self, key: Hashable, shape: Hashable = None) -> None:
        """Raise the refusal that holds for `key`, if any. One that bad input may have caused holds for its `shape`."""
        failed = self._failed_shapes.get(key, ())
        if key in self._refusals and not (0 < len(failed) < MAX_FAILED_SHAPES and shape not in failed):
            raise Unsupported(self._refusals[key], Retry.NEXT_CALL)

    def validate(self, key: Hashable, shape: Hashable, run: Callable[[], T], findings: Callable[[T], Hashable]) -> T:
        """Return the result for `key`. If there is none, `run` it on all ranks, whose `findings` have to agree."""
        self.check(key, shape)
        if key in self._results:
            return self._results[key]
        if self._num_validations >= FREE_VALIDATIONS + self.num_calls // CALLS_PER_VALIDATION:
            reason = "it has needed too many validations: its options or its attributes keep changing"
            raise Unsupported(reason, Retry.NEXT_CALL)
        self._num_validations += 1
        try:
            result, of_each_rank = run_on_all_ranks(self.group, run, findings)
            if len(set(of_each_rank)) > 1:
                raise Unsupported("the ranks' validations gave different results")
        except Unsupported as refusal:
            if refusal.retry is Retry.NEVER:
                self.refuse(key, str(refusal))
            elif refusal.retry is Retry.OTHER_INPUT:
                self._refusals[key] = str(refusal)
                self._failed_shapes.setdefault(key, set()).add(shape)
            raise Unsupported(str(refusal), Retry.NEXT_CALL) from None
        self._refusals.pop(key, None)
        self._results[key] = result
        return result

    def setdefault(self, key: Hashable, result: T) -> T:
        """Return the result for `key`. If there is none, keep `result`, which all ranks have found by other means."""
        return self._results.setdefault(key, result)

    def pop(self, key: Hashable) -> Any:
        """Return the result for `key` and forget it, so that the next call validates again."""
        return self._results.pop(key)

    def has_result_of(self, kind: type) -> bool:
        return any(isinstance(result, kind) for result in self._results.values())

    def refuse(self, key: Hashable, reason: str) -> None:
        """Refuse `key` until the model changes."""
        self._refusals[key] = reason
        self._failed_shapes.pop(key, None)

    def is_refused(self, key: Hashable) -> bool:
        return key in self._refusals

    def clear(self) -> None:
        """Forget everything, because the model or its weights have changed."""
        self._results.clear()
        self._refusals.clear()
        self._failed_shapes.clear()
        for callback in self.on_clear:
            callback()
