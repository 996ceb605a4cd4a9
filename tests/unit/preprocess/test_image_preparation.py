"""Each shortcut of image preparation against the library's own code."""

import contextlib
import io
import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.nn.functional import interpolate
from torchvision.transforms import Compose, Grayscale, Normalize, Resize, ToTensor
from transformers import image_transforms

from vlm_tp_patch.harness.images import photograph
from vlm_tp_patch.patching.edits import Edits
from vlm_tp_patch.preprocess import pillow, threads
from vlm_tp_patch.preprocess.preparer import Preparer
from vlm_tp_patch.preprocess.threads import Threads
from vlm_tp_patch.telemetry import events
from vlm_tp_patch.telemetry.records import Fallback

pytestmark = [pytest.mark.old_timm, pytest.mark.old_transformers]
STEPS = {"rescale": image_transforms.rescale, "normalize": image_transforms.normalize}


class Guest:
    """A preparer with its wrappers in place. It keeps the records, and counts the steps that it took over."""

    def __init__(self, monkeypatch, edits):
        self.divided, self.records, self.errors = 0, [], []
        self.preparer = Preparer(STEPS, self.errors.append)
        self.preparer.wrap(edits.wrap, image_transforms)
        divide = Threads.divide

        def count(own, length, parts, work):
            self.divided += 1
            divide(own, length, parts, work)

        monkeypatch.setattr(Threads, "divide", count)
        monkeypatch.setitem(events.readers, "test", self.records.append)

    @contextlib.contextmanager
    def preparing(self, count=3, insist=True, pixels=10**6):
        with self.preparer.preparing(pixels, count, insist):
            self.divided = 0  # the trials are over
            yield

    def same(self, step, **request):
        """Whether the step was taken over. It has to give stock's result either way."""
        wanted = step()
        with self.preparing(**request):
            ours = self.preparer.on_pixels(step)
        assert describe(ours) == describe(wanted) and not self.errors
        return self.divided > 0


@pytest.fixture
def guest(monkeypatch):
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with Edits() as edits:
        yield Guest(monkeypatch, edits)
    torch.set_num_threads(before)


def describe(x):
    if isinstance(x, Image.Image):
        return x.mode, x.size, x.info, hash(x.tobytes())
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.strides, x.flags.writeable, hash(x.tobytes())
    strides = [stride for stride, size in zip(x.stride(), x.shape) if size > 1]
    return x.dtype, x.shape, strides, hash(x.contiguous().view(torch.uint8).numpy().tobytes())


def side(chance):
    return chance.choice([1, 2, 31, 97, 389, 521, *(chance.randint(200, 800) for _ in range(14))])


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_pillows_resize_at_random_sizes_with_every_filter(guest):
    chance, divided = random.Random(0), 0
    for number in range(100):
        image = photograph(side(chance), side(chance), number).convert(chance.choice(["RGB"] * 6 + ["L", "RGBA", "P"]))
        image.info["dpi"] = (72, number)
        size = [chance.choice([side(chance)] * 3 + [old, old + 3, max(1, old - 7)]) for old in image.size]
        divided += guest.same(partial(image.resize, size, chance.choice([*Image.Resampling, None])))
    assert divided >= 20 and not [record for record in guest.records if isinstance(record, Fallback)]


@pytest.mark.parametrize("options", [{"box": (10, 10, 700, 500)}, {"reducing_gap": 2.0}])
def test_a_resize_with_further_options_is_left_to_pillow(guest, options):
    assert not guest.same(partial(photograph(800, 600).resize, (120, 90), **options))


def test_a_subclass_of_image_is_left_to_itself(guest):
    class Inverted(Image.Image):
        def tobytes(self):
            return bytes(255 - np.frombuffer(super().tobytes(), np.uint8))

    image = Image.new("RGB", (2311, 1831))
    image.__class__ = Inverted
    assert not guest.same(partial(np.asarray, image))


def test_another_order_of_passes_is_noticed(guest, monkeypatch):
    monkeypatch.setattr(pillow, "ORDERS", [lambda old, new: new[1] < old[1]])
    assert not guest.same(partial(photograph(800, 600).resize, (300, 500)))
    assert "Pillow's resize is left as stock" in guest.records[0].describe()


def test_a_resize_has_no_size_limit_that_pillows_lacks(guest, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    assert guest.same(partial(photograph(800, 600).resize, (900, 700)))


@pytest.mark.parametrize("convert", [np.asarray, np.array])
def test_a_large_image_becomes_the_same_array(guest, convert):
    assert guest.same(partial(convert, photograph(211, 199).resize((2311, 1831), Image.Resampling.NEAREST)))


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float16, np.float32, np.float64])
def test_hugging_faces_numpy_steps(guest, layout, dtype):
    image = pixels(401, 353, 3).numpy().astype(dtype)
    image = image if layout == "channels_last" else image.transpose(2, 0, 1)
    assert guest.same(lambda: image_transforms.rescale(image, 1 / 255))
    assert guest.same(lambda: image_transforms.normalize(image, [0.4, 9, 0.1], (0.3, 0.7, 3), None, layout))
    assert not guest.same(lambda: image_transforms.rescale(image, 1 / 255, "channels_first"))
    assert not guest.same(lambda: image_transforms.rescale(image, np.linspace(0, 1, image.shape[-1])))
    assert not guest.same(lambda: image_transforms.normalize(image, 0.4, 0.3, input_data_format=layout))


def test_torchs_resize_at_random_sizes(guest):
    chance, divided = random.Random(0), 0
    for _ in range(60):
        images = pixels(
            chance.choice([1, 2, 4, 7]), chance.choice([3] * 5 + [1, 4]), side(chance), 2 * side(chance) - 1
        )
        images = images.contiguous(memory_format=chance.choice([torch.contiguous_format] * 5 + [torch.channels_last]))
        size = [chance.choice([side(chance)] * 3 + [old]) for old in images.shape[2:]]
        divided += guest.same(
            partial(interpolate, images, size, mode=chance.choice(["bilinear", "bicubic"]), antialias=True)
        )
    assert divided >= 12


CHANNELS = torch.tensor([0.3, 0.27, 7.0]).view(3, 1, 1)
DIVIDED = {
    "channels first": lambda x: x.view(896, 1680, 3).permute(2, 0, 1).contiguous(),
    "channels last": lambda x: x.permute(1, 2, 0).contiguous(),
    "patches": lambda x: x.view(3, 64, 14, 120, 14).permute(1, 3, 0, 2, 4).reshape(-1, 588),
    "repeated frames": lambda x: x.view(3, 1, -1, 14).expand(3, 2, -1, 14).reshape(3, -1),
    "normalize": lambda x: x.to(torch.float32).sub_(CHANNELS).div_(CHANNELS).to(dtype=torch.bfloat16),
    "rescale": lambda x: x.float().div(255).mul(0.1).mul_(3).to(torch.float16),
    "divide by zero": lambda x: x.float().div_(0).to(torch.bfloat16),
    "stack": lambda x: torch.stack([x[:, :448, :420], x[:, 448:, 1260:]] * 16),
    "cat": lambda x: torch.cat([x.type(torch.float32)[None]], dim=0),
}
LEFT = {
    "a view": lambda x: x[:, ::2].reshape(3, 448, 2, 840),
    "no cast": lambda x: x.to(),
    "a copy": lambda x: x.to(torch.float32, copy=True),
    "to integers": lambda x: x.to(torch.int32),
    "integers": lambda x: x.div(3),
    "alpha": lambda x: x.type(torch.float32).sub(CHANNELS, alpha=2),
    "rounding": lambda x: x.type(torch.float32).div(7, rounding_mode="floor"),
    "promotion": lambda x: x.type(torch.float32).sub(CHANNELS.double()),
    "mixed types": lambda x: torch.cat([x, x.type(torch.float32)]),
    "another axis": lambda x: torch.stack([x] * 4, 1),
    "stays channels last": lambda x: torch.cat([x.view(1, 896, 1680, 3).permute(0, 3, 1, 2)] * 4),
    "stays channels last, with gaps": lambda x: torch.cat([x.view(1, 896, 840, 6)[..., ::2].permute(0, 3, 1, 2)] * 8),
    "a lazy negation": lambda x: torch._neg_view(x.type(torch.float32)).mul(2),
    "a format": lambda x: x[None].contiguous(memory_format=torch.channels_last),
    "zeros": lambda x: torch.zeros(2, *x.shape, device="cpu"),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", [*DIVIDED, *LEFT])
def test_torchs_other_steps(guest, name, mode):
    with mode():
        assert guest.same(partial({**DIVIDED, **LEFT}[name], pixels(3, 896, 1680))) == (name in DIVIDED)


def test_results_have_torchs_strides_for_any_order_of_axes(guest):
    chance, divided = random.Random(0), 0
    steps = [
        lambda x: x.float().sub(CHANNELS).div_(CHANNELS).mul(2).to(torch.bfloat16),
        lambda x: torch.stack([x, x]),
        lambda x: torch.cat([x, x]),
        lambda x: interpolate(x, (1100, 1000), mode="bicubic", antialias=True),
    ]
    for _ in range(60):
        shape, order = (chance.choice([1, 1, 2]), 3, 431, 457), chance.sample(range(4), 4)
        x = pixels(*(shape[axis] for axis in order)).permute(*np.argsort(order).tolist())
        divided += guest.same(partial(chance.choice(steps), x))
    assert divided >= 20


def test_normalized_pixels_are_looked_up(guest, monkeypatch):
    monkeypatch.setattr(guest.preparer, "on_pixels", lambda step: step())  # as in vLLM's own processors
    image, last = photograph(400, 300), [ToTensor(), Normalize((0.4, 0.5, 0.1), (0.3, 0.27, 7))]
    assert guest.same(partial(Compose(last), image))
    assert guest.same(partial(Compose([Resize((200, 210)), *last]), image))
    assert not guest.same(partial(Compose([Grayscale(), ToTensor(), Normalize(0.4, 0.3)]), image))
    assert not guest.same(partial(Compose(last), np.array(image)))
    assert not guest.same(partial(Compose([ToTensor(), Normalize(torch.rand(3, 300, 400), 0.3)]), image))
    last[1].register_forward_hook(lambda _, given, output: output.flip(1))
    assert not guest.same(partial(Compose(last), image))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("size", [1280 * 960, 4032 * 3024])
@pytest.mark.parametrize(
    ("name", "always"), [("patches", True), ("channels first", True), ("normalize", False), ("stack", False)]
)
def test_two_threads_only_reorder_the_tensors_of_an_ordinary_image(guest, name, always, size, mode):
    with mode():
        divided = guest.same(partial(DIVIDED[name], pixels(3, 896, 1680)), count=2, pixels=size)
    assert divided == (always or size > 1280 * 960)


@pytest.mark.parametrize("size", [1280 * 960, 4032 * 3024])
def test_two_threads_look_up_only_a_large_requests_pixels(guest, monkeypatch, size):
    monkeypatch.setattr(guest.preparer, "on_pixels", lambda step: step())
    step = partial(Compose([ToTensor(), Normalize(0.4, 0.3)]), photograph(400, 300))
    assert guest.same(step, count=2, pixels=size) == (size > 1280 * 960)


@pytest.mark.parametrize(("kind", "orientation"), [("JPEG", 1), ("JPEG", 6), ("PNG", 1)])
def test_an_upright_jpeg_is_not_copied(kind, orientation):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    photograph(80, 60).save(file, kind, exif=exif)
    wanted, opened = ImageOps.exif_transpose(Image.open(file)), Image.open(file)
    with pillow.without_a_copy(opened):
        ours = ImageOps.exif_transpose(opened)
    assert describe(ours) == describe(wanted) and type(ours) is type(wanted)
    assert (ours.im is opened.im) == (kind == "JPEG" and orientation == 1)


@pytest.mark.parametrize("kind", ["resize", "cast", "table"])
def test_a_shortcut_that_raises_is_replaced_by_stocks_step(guest, monkeypatch, kind):
    steps = {
        "resize": partial(photograph(900, 700).resize, (448, 448)),
        "cast": pixels(3, 896, 1680).float,
        "table": partial(Compose([ToTensor(), Normalize(0.4, 0.3)]), photograph(900, 700)),
    }
    wanted = steps[kind]()
    with guest.preparing():
        monkeypatch.setattr(Threads, "divide", lambda *_: 1 / 0)
        ours = guest.preparer.on_pixels(steps[kind])
    assert describe(ours) == describe(wanted) and list(map(type, guest.errors)) == [ZeroDivisionError]


def test_views_and_steps_in_place_still_share_their_memory(guest):
    x = pixels(3, 896, 1680).float()
    steps = lambda: (x.contiguous(), x.to(torch.float32), x.sub_(1), x[:, ::2].reshape(3, 448, 2, 840))  # noqa: E731
    with guest.preparing():
        *same, view = guest.preparer.on_pixels(steps)
    assert all(own is x for own in same) and view.data_ptr() == x.data_ptr() and x._version == 1


@pytest.mark.parametrize(
    "bad",
    [
        lambda: photograph(800, 600).resize((0, 500)),
        lambda: photograph(800, 600).resize((400, 500), 77),
        lambda: photograph(800, 600).resize((400, 500), size=(400, 500)),
        lambda: photograph(800, 600).resize((400, 500), filter=None),
        lambda: image_transforms.rescale(pixels(401, 353, 3).numpy()),
        lambda: image_transforms.normalize(pixels(401, 353, 3).numpy(), [1] * 3, [1] * 3, None, ["channels_last"]),
        lambda: pixels(3, 896, 1680).permute(1, 2, 0).reshape(11, -1),
        lambda: torch.stack([pixels(3, 896, 1680), pixels(3, 896, 1681)] * 2),
        lambda: pixels(3, 896, 1680).float().sub_(torch.ones(2, 1, 1)),
        lambda: image_transforms.normalize(pixels(401, 353, 3).numpy(), [1, 2], [1, 2], None, "channels_last"),
    ],
)
def test_bad_calls_get_stocks_error(guest, bad):
    with pytest.raises(Exception) as stocks:
        bad()
    with pytest.raises(stocks.type) as ours, guest.preparing():
        guest.preparer.on_pixels(bad)
    assert str(ours.value) == str(stocks.value)


def test_other_threads_are_left_alone(guest):
    def work():
        photograph(800, 600).resize((400, 500))
        guest.preparer.on_pixels(DIVIDED["normalize"], pixels(3, 896, 1680))

    with guest.preparing():
        other = threading.Thread(target=work)
        other.start(), other.join()
    assert guest.divided == 0 and torch.get_num_threads() == 1


def test_a_small_request_is_left_alone(guest):
    small = photograph(224, 224)
    with guest.preparer.preparing(224 * 224, 3, insist=True):
        small.resize((896, 896))
    assert guest.divided == 0 and [record.threads for record in guest.records] == [1]


def test_threads_rest_while_they_do_not_overlap(guest, monkeypatch):
    monkeypatch.setattr(threads, "EVIDENCE", 0)
    monkeypatch.setattr(threads, "LEAST_OVERLAP", 100)
    monkeypatch.setattr(threads, "REST", 1000)
    for insist in (False, False, True):
        with guest.preparing(insist=insist):
            photograph(800, 600).resize((400, 500))
    assert [record.threads for record in guest.records] == [3, 1, 3]
