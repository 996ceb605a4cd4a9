"""Pretended collectives take their published times, and a variant that fails costs no other its figures."""

import time

import pytest
import torch

from vlm_tp_patch.harness import process
from vlm_tp_patch.harness.bench import projection, variants


def test_a_spinning_group_takes_real_time_and_a_projected_one_only_moves_its_clock():
    x, published = torch.empty(2**25, dtype=torch.uint8), 38854e-6
    projected, spinning = (kind(8, projection.PCIE) for kind in (projection.ProjectedGroup, projection.SpinningGroup))
    projected.all_reduce(x)
    start = time.perf_counter()
    spinning.all_reduce(x)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    assert time.perf_counter() - start >= 0.9 * published and spinning.link_seconds == 0
    assert projected.link_seconds == pytest.approx(published)


@pytest.mark.parametrize(
    ("failing", "lost"),
    [
        (variants.PATCHED, {variants.PATCHED}),
        (variants.GRAPHS, {variants.GRAPHS}),
        (variants.DATA, {variants.DATA, variants.DATA_GRAPHS}),
    ],
)
def test_a_failure_loses_only_the_variants_that_depend_on_it(failing, lost):
    def run(cells, journal):
        for cell in cells:
            if cell == (failing, 2):
                raise process.RunFailed("the process died", "")
            variants.note(journal, cell, [{"ms": 1}])

    cells = variants.cells([1, 2, 4], with_stock=True)
    found, errors = variants.collect(run, cells)
    assert set(found) == {(variant, tp) for variant, tp in cells if tp == 1 or variant not in lost}
    assert errors == [f"{failing} failed at TP=2: the process died"]
