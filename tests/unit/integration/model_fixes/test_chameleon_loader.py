import pytest
import torch

from vlm_tp_patch.integration.model_fixes.chameleon import head_loader


@pytest.mark.parametrize("heads, size", [(32, 2), (32, 8), (8, 4), (8, 8), (8, 16), (2, 8), (1, 2)])
def test_the_head_loader_gives_each_rank_the_heads_of_its_queries(heads, size):
    whole, queries = torch.randn(heads, 128), 64
    for rank in range(size):
        param = torch.empty(max(1, heads // size), 128)
        head_loader("norm", heads, 128, rank, size)(param, whole)
        own = range(rank * queries // size, (rank + 1) * queries // size)
        assert torch.equal(param, whole[sorted({query * heads // queries for query in own})])
