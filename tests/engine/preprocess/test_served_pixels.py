"""Through `vllm serve` and `LLM`, each rank's encoder gets stock's bits, and each client stock's answers."""

import pytest
from served_pixels import offline, served

from vlm_tp_patch.telemetry.records import GaveUp, TookShortcut

pytestmark = pytest.mark.vllm("newest", "0.35")
SHORTCUTS = {"gpu_preprocessing", "recorded_preprocessing", "concurrent_preprocessing", "known_file"}


def inputs(seen, rank=0):
    return {bits for own, bits, _ in seen if own == rank}


@pytest.mark.parametrize("cache", ["lru", pytest.param("shm", marks=pytest.mark.slow)])
def test_a_server_on_two_ranks_with_a_burst_aborts_and_a_tiny_cache(cache):
    *wanted, stocks, _ = served(False)
    *answers, seen, shortcuts = served(True, 2, mm_processor_cache_type=cache)
    assert answers == wanted and inputs(seen) == inputs(seen, 1) == inputs(stocks) and len(inputs(stocks)) == 10
    assert SHORTCUTS <= shortcuts.keys()
    assert {rank for rank, _, is_mapped in seen if is_mapped} == ({0, 1} if cache == "lru" else set())


@pytest.mark.parametrize("in_process", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_offline_batch(in_process):
    (wanted, stocks, _), (answers, seen, records) = offline(False), offline(True, in_process)
    assert answers == wanted and inputs(seen) == inputs(stocks)
    assert SHORTCUTS - {"known_file"} <= {record.name for record in records if isinstance(record, TookShortcut)}


def test_errors_of_ours_leave_a_batch_served():
    faults = "integration/frontend/batches.py:_has_media", "integration/worker/pixel_transport.py:_shared"
    (wanted, stocks, _), (answers, seen, records) = offline(False), offline(True, faults=faults)
    assert answers == wanted and inputs(seen) == inputs(stocks)
    failed = {record.patch for record in records if isinstance(record, GaveUp)}
    assert failed == {"concurrent-preprocessing-offline", "gpu-preprocessing-engine"}
