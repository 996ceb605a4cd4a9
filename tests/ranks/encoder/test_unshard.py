"""Gathering the ranks' shards gives the full weights."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from towers import ranks

from vlm_tp_patch.distributed.group import TorchGroup
from vlm_tp_patch.encoder import unshard


@torch.no_grad()
def _gathered(dtype):
    """As vLLM cuts them: q, k and v of unequal widths along the outputs, and a projection along its inputs."""
    torch.manual_seed(0)
    unshard.MAX_GATHER_BYTES, rank, size = 2 * 24 * 5 * 4, dist.get_rank(), dist.get_world_size()
    fulls = [{"qkv": torch.randn(24, 5), "bias": torch.randn(24), "out": torch.randn(5, 12)} for _ in range(3)]
    fulls = [{name: x.to(dtype) for name, x in full.items()} for full in fulls]

    def shard_of(name, x):
        if name == "out":
            return x.chunk(size, 1)[rank].clone()
        return torch.cat([section.chunk(size)[rank] for section in x.split([12, 6, 6])])

    layers = [nn.ParameterDict({name: shard_of(name, x) for name, x in full.items()}) for full in fulls]
    cuts = {"qkv": (0, (4, 2, 2)), "bias": (0, (4, 2, 2)), "out": (1, (4,))}
    shards = [unshard.Shard(layer, name, *cut) for layer in layers for name, cut in cuts.items()]
    weights, addresses = unshard.FullWeights(TorchGroup(), shards), []
    for sign in 1, -1:
        weights.gather()
        for layer, full in zip(layers, fulls):
            assert all(torch.equal(weights.tensors[layer, name], sign * x) for name, x in full.items())
            for shard in layer.values():
                shard.neg_()
        addresses.append([x.data_ptr() for x in weights.tensors.values()])
    return addresses[0] == addresses[1], [tuple(layers[0][name].shape) for name in cuts]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_full_weights_follow_the_shards_and_keep_their_memory(dtype):
    assert ranks(3, _gathered, dtype) == [(True, [(8, 5), (8,), (5, 4)])] * 3
