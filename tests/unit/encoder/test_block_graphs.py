"""What a list of blocks does before it touches the GPU."""

import torch
from torch import nn

from vlm_tp_patch.encoder.cuda_graph.block_graphs import MIN_BUDGET, BlockGraphs
from vlm_tp_patch.encoder.overrides import overridden
from vlm_tp_patch.telemetry import events


def test_no_capture_is_attempted_if_the_attempt_alone_could_use_up_the_budget(monkeypatch):
    blocks, published = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), []
    graphs = BlockGraphs("blocks", blocks, events.TowerEvents("test", "tower"), lambda: object(), published.append)
    monkeypatch.setitem(events.readers, "test", published.append)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    with overridden(graphs.overrides()):
        blocks[1](blocks[0](torch.randn(9, 4)))
        assert graphs.capture(MIN_BUDGET - 1) == 0
    assert [record.reason for record in published] == ["the KV cache can spare 268 MB"]
