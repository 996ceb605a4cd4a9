"""Properties that hold for any items, on seeded random ones."""

import random
from fractions import Fraction

import pytest
import torch

from vlm_tp_patch.distributed.ragged import RaggedLayout, TensorSpec
from vlm_tp_patch.distributed.sync import Unsupported
from vlm_tp_patch.encoder.inspect.items import assign_items, take
from vlm_tp_patch.encoder.inspect.joins import Concat
from vlm_tp_patch.encoder.standalone.same_inputs import crc_of

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8, torch.bool


@pytest.fixture(params=range(4))
def draws(request):
    torch.manual_seed(request.param)
    return [random.Random(100 * request.param + case) for case in range(50)]


def random_costs(draw):
    return [draw.randint(1, top) for top in [draw.choice([1, 3, 50])] * draw.randint(1, 20)]


def test_each_item_is_dealt_once_and_loads_are_within_one_item(draws):
    for draw in draws:
        costs, size = random_costs(draw), draw.randint(1, 9)
        shares = assign_items(costs, size)
        assert len(shares) == size and sorted(sum(shares, [])) == list(range(len(costs)))
        assert all(share == sorted(share) for share in shares) and shares[0]
        loads = [sum(costs[item] for item in share) for share in shares]
        assert max(loads) - min(loads) <= max(costs)


def test_images_are_dealt_by_size():
    costs = [4, 48, 8, 12, 20, 4]
    assert [sum(costs[i] for i in share) for share in assign_items(costs, 2)] == [48, 48]


def test_joining_undoes_taking_along_any_axis(draws):
    for draw in draws:
        costs, axis, merged = random_costs(draw), draw.randrange(3), draw.choice([1, 4])
        whole, shares = torch.randn(sum(costs), 2, 3), list(filter(None, assign_items(costs, draw.randint(1, 9))))
        pieces = [take(whole, costs, share).movedim(0, axis) for share in shares]
        joined = Concat(axis, Fraction(1, merged)).join(pieces, shares, [cost * merged for cost in costs])
        assert torch.equal(joined, whole.movedim(0, axis))


def test_a_piece_of_the_wrong_length_is_never_joined(draws):
    for draw in draws:
        costs = [*random_costs(draw), 1]
        shares = list(filter(None, assign_items(costs, draw.randint(2, 9))))
        for join, rows in (Concat(0, Fraction(1)), costs), (Concat(0), [2] * len(costs)):
            pieces, odd = [take(torch.ones(sum(rows), 2), rows, share) for share in shares], draw.randrange(len(shares))
            pieces[odd] = draw.choice([pieces[odd][1:], pieces[odd][:, 1:], pieces[odd][None]])
            with pytest.raises(Unsupported):
                join.join(pieces, shares, costs)


def test_what_is_taken_is_a_copy():
    tensor, nested = torch.zeros(3, 2), [[torch.zeros(2)], [torch.zeros(2)]]
    take(tensor, [1, 2], [1]).add_(1), take(nested, [1, 1], [0])[0][0].add_(1)
    assert not tensor.any() and not nested[0][0].any()


def random_tensor(draw):
    shape = [draw.choice([0, 1, 1, 3, 7]) for _ in range(draw.randint(0, 3))]
    tensor = (torch.rand(shape) * 5).floor().to(draw.choice(DTYPES))
    return tensor.transpose(0, -1) if draw.random() < 0.5 else tensor


def test_unpacking_undoes_packing(draws):
    for draw in draws:
        sent = [[random_tensor(draw) for _ in range(draw.randint(0, 4))] for _ in range(draw.randint(1, 5))]
        packet = RaggedLayout([list(map(TensorSpec.of, own)) for own in sent], torch.device("cpu"))
        received = packet.unpack(torch.stack([packet.pack(rank, own) for rank, own in enumerate(sent)]))
        assert list(map(len, received)) == list(map(len, sent))
        assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(sum(received, []), sum(sent, [])))


def test_a_checksum_notices_one_value_and_one_swap(draws):
    for draw in draws:
        x = torch.randn(draw.randint(2, 5), draw.randint(1, 3000)).to(draw.choice(DTYPES[:4]))
        changed = x.clone()
        changed.view(-1)[draw.randrange(x.numel())] += 1
        assert crc_of(x) == crc_of(x.T.contiguous().T)
        assert len({crc_of(y) for y in (x, changed, x.flip(0), -x)}) == 4
