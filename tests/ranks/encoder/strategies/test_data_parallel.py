"""Data mode shares a call where a trial shows how, and otherwise runs it whole and says why."""

import copy
import dataclasses
import functools
import random
from collections import namedtuple

import pytest
import timm
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn
from towers import compared, ranks, roughen, vit

import vlm_tp_patch
from vlm_tp_patch.encoder.strategies.data_parallel import tower as data_parallel
from vlm_tp_patch.encoder.validate import cache
from vlm_tp_patch.telemetry import events, records

X = torch.randn(12, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 3}
RANKS = 3


class Around(nn.Module):
    """A ViT's tokens, with a function on each side."""

    def __init__(self, after=None, before=None):
        super().__init__()
        self.vit, self.before, self.after = vit(depth=1), before, after
        self.gate = nn.Parameter(torch.zeros(()))
        self.eval()

    def forward(self, x):
        tokens = self.vit.forward_features(self.before(x) if self.before else x)
        tokens = tokens + self.gate * tokens.mean(0) if self.after == "gated" else tokens
        return self.after(tokens) if callable(self.after) else tokens


class Features(dict):
    def __init__(self, tokens):
        super().__init__(tokens=tokens)
        self.width = tokens.shape[-1]


@dataclasses.dataclass(frozen=True)
class Frozen:
    tokens: torch.Tensor
    name: str = "tokens"


def on(count):
    return lambda model: model(X[:count].clone())


def packed(model, grid, width, **options):
    grid = torch.tensor(grid)
    pixels = torch.randn(int(grid.prod(-1).sum()), width)
    return roughen(model), lambda m: m(pixels, grid_thw=grid, **options)


def qwen3_vl(grid):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}
    config = hf.Qwen3VLVisionConfig(depth=2, deepstack_visual_indexes=[0], num_position_embeddings=16, **sizes)
    return packed(hf.Qwen3VLVisionModel(config), grid, 24, output_hidden_states=True)


def hunyuan(grid):
    from transformers.models.hunyuan_vl.modeling_hunyuan_vl import HunYuanVLVisionTransformer

    sizes = {"num_key_value_heads": 3, "out_hidden_size": 24, "text_hidden_size": 24, "max_image_size": 32}
    config = hf.HunYuanVLVisionConfig(**SMALL, **sizes, patch_size=2)
    return packed(HunYuanVLVisionTransformer._from_config(config), grid, 12)


def in_fours(tokens):
    """Takes a multiple of four images for the frames of clips."""
    if len(tokens) % 4:
        return tokens
    return tokens + tokens.unflatten(0, (-1, 4)).mean(1).repeat_interleave(4, 0)


class Padded(Around):
    def forward(self, x, attention_mask):
        return super().forward(x) * (1 if attention_mask.all() else 2)


def with_padding(model):
    """All masks equal, which is shared; then all with padding, and only then one without."""
    lengths = [2, 2], [1, 1, 2, 1], [1, 2, 3, 3]
    return [model(X[: len(own)], torch.arange(3) < torch.tensor(own)[:, None]) for own in lengths][-1]


def shared_cases():
    local = namedtuple("Local", "tokens count")
    return {
        "tokens first": (Around(lambda y: y.transpose(0, 1)), on(5)),  # 5 items of 5 tokens
        "items last": (Around(lambda y: y.permute(2, 1, 0)), on(5)),
        "a stack of as many layers as ranks": (Around(lambda y: torch.stack([y, -y, 2 * y])), on(3)),
        "tokens of all items in one axis": (Around(lambda y: y.flatten(0, 1)[None]), on(4)),
        "a table that is the same for all": (Around(lambda y: (y, torch.arange(2.0), y.shape[1:])), on(2)),
        "its own constructor, and an idle rank": (Around(Features), on(2)),
        "a frozen dataclass": (Around(Frozen), on(2)),
        "a class that can't be imported": (Around(lambda y: local(y, 7)), on(2)),
        "other types of number": (Around(lambda y: (y.argmax(-1), y > 0, y.double())), on(4)),
        "Qwen3-VL, equal images": qwen3_vl([[1, 4, 4]] * 3),
        "Qwen3-VL, unequal images and a clip": qwen3_vl([[1, 4, 4], [2, 2, 6], [1, 2, 2], [1, 6, 4], [1, 2, 4]]),
        "Hunyuan, equal images": hunyuan([[1, 4, 6]] * 2),
    }


def whole_cases():
    """With a part of the reason."""
    norm = functools.partial(nn.BatchNorm2d, track_running_stats=False)
    frames = hf.XCLIPVisionModel(hf.XCLIPVisionConfig(**SMALL, image_size=16, patch_size=8, num_frames=4))
    large = lambda model: model(X[:4].repeat(1, 1, 4, 4))  # noqa: E731
    mixed, apart = "items affect each other", "not one part for each item"
    return {
        "batch statistics": (roughen(timm.create_model("test_resnet", norm_layer=norm)), large, mixed),
        "frames that attend to each other": (roughen(frames), on(8), "synthetic items"),
        "frames only in some counts": (Around(in_fours), lambda m: (m(X[:3]), m(X[:8]))[1], mixed),
        "another path if no item is padded": (Padded(), with_padding, mixed),
        "a faint mean of the batch": (Around(lambda y: y + 1e-4 * y.mean(0)), on(4), mixed),
        "a gate that is shut for now": (Around("gated"), on(4), mixed),
        "the place in the batch": (Around(lambda y: y + torch.arange(len(y))[:, None, None]), on(4), mixed),
        "last item first": (Around(lambda y: y.flip(0)), on(4), mixed),
        "views one after another": (Around(lambda y: torch.cat([y, -y])), on(4), mixed),
        "a threshold on the batch": (Around(None, lambda x: x / 255 if x.max() > 99 else x), on(4), "branches"),
        "a scalar of the batch": (Around(lambda y: (y, y.mean())), on(4), apart),
        "a flag that happens to be equal": (Around(lambda y: (y, y.abs().max() < 1e9)), on(4), apart),
        "items against items": (Around(lambda y: y[:, 0] @ y[:, 0].T), on(4), apart),
        "the count": (Around(lambda y: (y, len(y))), on(4), "structure of its output"),
        "an array": (
            Around(lambda y: (y, y.detach().sum().new_ones(len(y)).tolist())),
            on(4),
            "structure of its output",
        ),
        "torch's random numbers": (Around(lambda y: y + torch.rand(())), on(4), "random numbers"),
        "Python's random numbers": (Around(lambda y: y + 0 * random.random()), on(4), "random numbers"),
        "an input changed in place": (Around(None, lambda x: x.sub_(0.5)), on(4), "changes its input in place"),
        "Hunyuan, unequal images": (*hunyuan([[1, 4, 6], [1, 8, 2], [1, 2, 2]]), apart),
    }


def run_cases():
    torch.manual_seed(0)
    cases = {**shared_cases(), **whole_cases()}
    return {
        name: compared(call, vlm_tp_patch.parallelize(copy.deepcopy(model), mode="data"), model)
        for name, (model, call, *_) in cases.items()
    }


@pytest.fixture(scope="module")
def outcomes():
    everyone = ranks(RANKS, run_cases)
    return {name: [own[name] for own in everyone] for name in everyone[0]}


@pytest.mark.parametrize("name", shared_cases())
def test_shared(name, outcomes):
    assert [(own.difference, own.fallbacks) for own in outcomes[name]] == [(None, "")] * RANKS
    shares = [own.share for own in outcomes[name]]
    assert max(shares) <= 0.55 and sum(shares) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("name", "reason"), [(name, case[-1]) for name, case in whole_cases().items()])
def test_whole(name, reason, outcomes):
    for own in outcomes[name]:
        assert own.difference is None and own.share > 0.8 and reason in own.fallbacks


def after_changes():
    """Each follows a call that was shared."""

    def replace_forward(model):
        model.vit.norm.forward = lambda y: y - y.mean(0)

    def in_place_and_unequal(model):  # no trial sees it: only real pixels are this wide
        model.before = lambda x: x.sub_(1) if x.shape[-1] == 24 else x
        model.after = lambda y: y[:, : len(y)] if y.shape[1] == 7 else y
        model(X[:5]), model(X[:5])

    wide = torch.randn(5, 3, 16, 24, generator=torch.Generator().manual_seed(0))
    changes = {
        "an attribute": (lambda model: setattr(model, "after", lambda y: y.flip(0)), on(4)),
        "a forward": (replace_forward, on(4)),
        "a hook": (lambda model: model.vit.norm.register_forward_hook(lambda _, __, y: y - y.mean(0)), on(4)),
        "in place": (lambda model: model.vit.norm.register_forward_hook(lambda _, __, y: y.sub_(y.mean(0))), on(4)),
        "a real call": (in_place_and_unequal, lambda model: model(wide.clone())),
        "harmless": (lambda model: setattr(model, "after", lambda y: 2 * y), on(4)),
    }
    found = {}
    for name, (change, call) in changes.items():
        whole = Around()
        model = vlm_tp_patch.parallelize(copy.deepcopy(whole), mode="data")
        model(X[:4])
        change(whole), change(model)
        found[name] = compared(call, model, whole)
    return found


def test_what_a_trial_has_not_seen_falls_back_on_untouched_input():
    for found in ranks(2, after_changes):
        assert {name: own.difference for name, own in found.items()} == dict.fromkeys(found)
        assert found.pop("harmless").share < 0.55
        assert "changes values" in found["a hook"].fallbacks and "in step" in found["a real call"].fallbacks
        assert all(own.share >= 1 and "runs unsplit" in own.fallbacks for own in found.values())


def changed_on_one_rank():
    whole = Around()
    model, calls = vlm_tp_patch.parallelize(copy.deepcopy(whole), mode="data"), []
    model(X[:4])
    if dist.get_rank():
        model.note = "only here"
    outcome = compared(on(4), model, whole)

    cache.FREE_VALIDATIONS = 4
    events.readers["test"] = calls.append
    for step in range(6):
        model.step = step
        model(X[:4])
    return outcome, [call.split for call in calls if isinstance(call, records.CallRecord)]


def test_ranks_try_again_together_and_not_for_ever():
    for outcome, splits in ranks(2, changed_on_one_rank):
        assert outcome == (None, pytest.approx(0.5, abs=0.05), "") and splits == ["items"] * 2 + ["none"] * 4


def side_effects():
    model, seen = Around(), []
    model.vit.norm.register_forward_hook(lambda _, __, y: seen.append(len(y)))
    weights = copy.deepcopy(model.state_dict())
    torch.manual_seed(5)
    wanted = torch.rand(1)
    torch.manual_seed(5)
    with torch.inference_mode():
        vlm_tp_patch.parallelize(model, mode="data")(X[:4])
    unchanged = all(torch.equal(weights[name], now) for name, now in model.state_dict().items())
    return seen, unchanged, bool(torch.rand(1) == wanted)


def test_a_trial_is_not_seen_by_hooks_weights_or_random_numbers():
    assert ranks(2, side_effects) == [([2], True, True)] * 2


def hidden_states(in_rounds):
    torch.manual_seed(0)
    data_parallel.MAX_GATHER_BYTES = 2000 if in_rounds else data_parallel.MAX_GATHER_BYTES
    vision = hf.CLIPVisionConfig(**SMALL, image_size=16, patch_size=8)
    whole = roughen(hf.LlavaModel(hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**SMALL))))
    model = vlm_tp_patch.parallelize(copy.deepcopy(whole), mode="data")
    return compared(lambda m: m.get_image_features(X[:5]), model, whole)


@pytest.mark.parametrize("in_rounds", [False, True])
def test_the_model_around_a_tower_gets_every_hidden_state(in_rounds):
    assert all(own.difference is None and own.share < 0.7 for own in ranks(2, hidden_states, in_rounds))
