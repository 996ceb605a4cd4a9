"""What is recorded and replayed has the bits that torch and Pillow compute. All else is refused, or computed."""

import contextlib
import gc
import os
import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.nn.functional import interpolate, pad

from vlm_tp_patch.preprocess import graph, pillow, shared_memory
from vlm_tp_patch.preprocess.graph import Unrecordable
from vlm_tp_patch.preprocess.recording.image import as_tensor, core_of, defer_canvas, deferred_image
from vlm_tp_patch.preprocess.recording.plan import DeferCanvases, Plan, detach_item
from vlm_tp_patch.preprocess.recording.tensor import Deferred, Pixels, unpack
from vlm_tp_patch.preprocess.replay import cut, device, operations, program, resize_weights, validation
from vlm_tp_patch.preprocess.replay.validation import same_bits
from vlm_tp_patch.preprocess.threads import Threads

CPU, ROOM, THREADS = torch.device("cpu"), 1 << 30, Threads(3)
CHANNELS = torch.tensor([0.3, 0.27, 7.0]).view(3, 1, 1)


def recorded(function, *arrays, room=ROOM):
    """Return the items that `function` gives for arrays (height, width, 3), as they would be sent."""
    pixels = Pixels(object())
    with DeferCanvases(pixels):
        items = function(
            *(Deferred.of(graph.source(n, x.shape), pixels).permute(2, 0, 1) for n, x in enumerate(arrays))
        )
    items = [items] if isinstance(items, torch.Tensor) else list(items)
    return [detach_item(item, room) for item in Plan(items, items, room).outputs(arrays, THREADS)]


def replayed(item):
    item = pickle.loads(pickle.dumps(item))
    return device.replay(item.node, item.inputs(), CPU) if isinstance(item, Deferred) else item


def sent_bytes(item):
    return sum(x.nbytes for x in item.packed()[1]) if isinstance(item, Deferred) else item.nbytes


def computed(function, *arrays):
    return function(*(torch.from_numpy(x.copy()).permute(2, 0, 1) for x in arrays))


def resized(x, *size, mode="bicubic"):
    return interpolate(x[None], size, mode=mode, antialias=True)[0]


def through_a_view(x):
    y = x.float()
    before, alias = y.clone(), y[1:, 3:9].transpose(1, 2)
    alias.mul_(2)
    y[0, :, 5] = 7
    return torch.cat([before, y])


def onto_a_canvas(x):
    canvas = torch.zeros(2, 3, 80, 96)
    canvas[1, :, 4:64, :84] = x
    return canvas.squeeze_().unsqueeze_(0).to(torch.bfloat16).to(torch.uint8)


def copies_are_not_aliases(x):
    y = x.float()  # the channels stay last, so `contiguous` copies
    y.contiguous().sub_(1)
    z = y.contiguous()
    z.contiguous().sub_(2)
    return torch.stack([y, z])


STEPS = {
    "patches": lambda x: x.reshape(3, 5, 12, 6, 14).permute(1, 3, 0, 2, 4)[:, :, :, None].expand(-1, -1, -1, 2, -1, -1),
    "tiles": lambda x: x.unfold(1, 20, 20).unfold(2, 28, 28).contiguous().view(3, -1, 20, 28),
    "normalize": lambda x: x.to(torch.float32).sub_(CHANNELS).div_(CHANNELS).to(torch.bfloat16),
    "rescale": lambda x: (x * (1 / 255) + 0.1).div(3).half(),
    "integers divided": lambda x: x / 255,
    "pad": lambda x: pad(x.float(), (1, 2, -3, 4), value=0.5).flip(-1),
    "repeat": lambda x: x.repeat(2, 1, 2, 1)[:, :, ::3],
    "parts": lambda x: torch.cat([*x.split(50, -1)[::-1], torch.stack(x.unbind(0)[::-1]), x.chunk(2, 2)[1]], -1),
    "frames": lambda x: x[[2, 0, 0, 1]],
    "a mask": lambda x: torch.ones_like(x, dtype=torch.int64),
    "two resizes": lambda x: resized(resized(x, 91, 70), 120, 131, mode="bilinear"),
    **{step.__name__: step for step in (through_a_view, onto_a_canvas, copies_are_not_aliases)},
}
REFUSED = {
    "a value": lambda x: x * x.max().item(),
    "a list": lambda x: x.tolist(),
    "an array": lambda x: np.asarray(x),
    "an address": lambda x: x.data_ptr(),
    "a resize of floats": lambda x: resized(x.float(), 30, 40),
    "a resize without antialiasing": lambda x: interpolate(x[None], (30, 40), mode="bilinear"),
    "arithmetic in half precision": lambda x: x.half() * 0.1,
    "arithmetic in doubles": lambda x: x.float() * CHANNELS.double(),
    "arithmetic on integers": lambda x: x + 1,
    "a fused product": lambda x: x.float().sub(CHANNELS, alpha=2),
    "rounding": lambda x: x.float().div(7, rounding_mode="floor"),
    "floats to integers": lambda x: (x * 1.5).to(torch.uint8),
    "other bits": lambda x: x.float().contiguous().view(torch.int32),
    "a write with gaps": lambda x: x.float()[:, ::2].mul_(2),
    "a write into a plain tensor": lambda x: torch.rand(3, 60, 84).copy_(x),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", STEPS)
def test_a_replay_gives_torchs_bits(name, mode):
    pixels = pillow.noise(60, 84, 3)
    with mode():
        (item,) = recorded(STEPS[name], pixels)
    wanted = computed(STEPS[name], pixels)
    assert same_bits(replayed(item), wanted) and same_bits(item, wanted)
    assert isinstance(item, Deferred) == (wanted.nbytes >= pixels.nbytes)


@pytest.mark.parametrize("name", REFUSED)
def test_what_might_differ_on_a_gpu_or_reads_a_value_is_refused(name):
    with pytest.raises(Unrecordable):
        recorded(REFUSED[name], pillow.noise(60, 84, 3))


def test_an_item_is_computed_for_any_other_use():
    pixels = pillow.noise(60, 84, 3)
    (item,), wanted = recorded(STEPS["rescale"], pixels), computed(STEPS["rescale"], pixels)
    row = item[1]
    assert item.max() == wanted.max() and row.tolist() == wanted[1].tolist()
    assert item.clamp_(0, 0.2) is item and same_bits(row, wanted.clamp(0, 0.2)[1])
    assert item.packed() is None and same_bits(pickle.loads(pickle.dumps(item)), wanted.clamp(0, 0.2))


def test_two_requests_on_one_graph_are_not_mixed_up():
    text, (pixels,) = recorded(STEPS["tiles"], pillow.noise(60, 84, 3))[0].packed()
    a, b = unpack(text, [pixels]), unpack(text, [255 - pixels])
    assert same_bits(torch.cat([a, b])[3:], 255 - unpack(text, [pixels]))


def test_an_item_does_not_share_the_callers_memory():
    pixels = pillow.noise(60, 84, 3)
    (item,), wanted = recorded(STEPS["tiles"], pixels), computed(STEPS["tiles"], pixels)
    pixels[:] = 0
    assert same_bits(replayed(item), wanted)


@pytest.mark.parametrize("kernel", resize_weights.SUPPORT)
@pytest.mark.parametrize("library", [resize_weights.PILLOW, resize_weights.TORCH])
def test_resizes_at_random_sizes(library, kernel):
    if library == resize_weights.TORCH and not hasattr(torch.ops.aten, f"_upsample_{kernel}2d_aa"):
        kernel = "bicubic"
    chance, on_device = random.Random(library + kernel), 0
    for _ in range(40):
        old, new = ([chance.choice([1, 2, 64, *chance.sample(range(3, 300), 9)]) for _ in "hw"] for _ in "ab")
        pixels, source = pillow.noise(*old, 3), graph.source(0, (*old, 3))
        if library == resize_weights.PILLOW:
            wanted = torch.tensor(
                np.asarray(Image.fromarray(pixels).resize(new[::-1], Image.Resampling[kernel.upper()]))
            )
        else:
            wanted = computed(lambda x: resized(x, *new, mode=kernel), pixels).permute(1, 2, 0)  # noqa: B023
        if device.can_resize(node := graph.resize(source, *new, library, kernel)):
            on_device += 1
            assert same_bits(device.replay(node, {source: torch.from_numpy(pixels)}, CPU), wanted), (old, new)
    assert on_device >= 15


def test_a_resize_whose_weights_are_in_doubt_stays_on_the_host(monkeypatch):
    stock = resize_weights.weights
    monkeypatch.setattr(device, "weights", lambda *args: stock(*args)._replace(is_certain=False))
    (item,) = recorded(lambda x: resized(x, 90, 100).float(), pillow.noise(60, 84, 3))
    assert "resize" not in item.packed()[0]


def test_the_devices_check_notices_a_wrong_weight(monkeypatch):
    assert validation.mismatch(CPU) == ""
    monkeypatch.setattr(device, "_table", lambda *args, stock=device._table: (stock(*args)[0], stock(*args)[1] + 1))
    assert validation.mismatch(CPU) == "pillow's bilinear resize"


def test_pillows_python_code_runs_on_an_image_without_pixels():
    def tile(image, canvas):
        canvas.paste(ImageOps.contain(image.convert("RGB"), (150, 150)), (0, 20))
        return canvas.crop((10, 0, 140, 150)).resize((160, 170), Image.Resampling.NEAREST)

    image, pixels = Image.fromarray(pillow.noise(60, 84, 3)), Pixels(object())
    canvas = Image.new("RGB", (150, 150), (1, 2, 3))
    wanted = np.array(tile(image, canvas.copy()))
    defer_canvas(canvas, pixels)
    stand_in = deferred_image(graph.source(0, (60, 84, 3)), pixels)
    item = as_tensor(core_of(tile(stand_in, canvas)))
    assert np.array_equal(replayed(detach_item(Plan(item, [item], ROOM).outputs([image], THREADS), ROOM)), wanted)
    for read in stand_in.getextrema, lambda: stand_in.load()[0, 0], lambda: stand_in.crop((-1, 0, 5, 5)):
        with pytest.raises(Unrecordable):
            read()


def batch(*images):
    alike = torch.stack([resized(x, 70, 90) for x in images]).float().sub(CHANNELS)
    return alike.view(-1, 90).half().split(3 * 70)


@pytest.mark.parametrize("count", [3, 30])
def test_an_item_has_only_its_own_pixels_and_work(count):
    arrays = [pillow.noise(60 + n, 84, 3) for n in range(count)]
    items, (alone,) = recorded(batch, *arrays), recorded(batch, arrays[1])
    assert all(map(same_bits, map(replayed, items), computed(batch, *arrays)))
    assert list(map(sent_bytes, items)) == [x.nbytes for x in arrays]
    assert len(items[1].packed()[0]) < 1.5 * len(alone.packed()[0])


def test_an_item_of_two_images_is_computed_on_the_host():
    arrays = pillow.noise(60, 84, 3), pillow.noise(60, 84, 3)[::-1].copy()
    (item,) = recorded(lambda a, b: a.float() + b, *arrays)
    assert type(item) is torch.Tensor and same_bits(item, computed(lambda a, b: a.float() + b, *arrays))


def test_a_large_source_is_resized_on_the_host():
    def tower(x):
        return resized(resized(x, 200, 260), 256, 256).float()

    pixels = pillow.noise(900, 1300, 3)
    (item,) = recorded(tower, pixels)
    assert sent_bytes(item) == 200 * 260 * 3 and same_bits(replayed(item), computed(tower, pixels))


@pytest.mark.parametrize("name", STEPS)
def test_the_peak_is_an_upper_bound_and_is_kept_within_the_room(name):
    pixels = pillow.noise(60, 84, 3)
    (item,) = recorded(lambda x: STEPS[name](x).float(), pixels)
    known = item.inputs()
    bound = operations.peak_bytes(item.node, tuple(known))
    assert cut.leaves(item.node, bound) == tuple(known) != cut.leaves(item.node, bound - 1)
    if "resize" not in name:  # the CPU's stand-in for that kernel has temporaries of its own
        with torch.profiler.profile(profile_memory=True) as profile:
            device.replay(item.node, known, CPU)
        changes = [each.nbytes() for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
        assert 0 < np.cumsum(changes).max() <= bound + 64


def test_a_program_holds_only_operations_of_the_list():
    with pytest.raises(ValueError, match="'system' is not an operation"):
        program.loads('[["system", [], ["true"], [], "torch.uint8"]]')


def test_shared_pixels_are_pickled_as_a_reference_and_leave_no_file_open(monkeypatch):
    monkeypatch.setattr(shared_memory, "MAX_OPEN", 1)
    values, before = torch.from_numpy(pillow.noise(700, 600, 3)), len(os.listdir("/proc/self/fd"))
    shared = shared_memory.share(values)
    message = pickle.dumps(shared)
    assert len(message) < 300 and shared_memory.share(values) is values
    mapped = pickle.loads(message)
    del shared
    gc.collect()
    assert same_bits(mapped, values) and len(os.listdir("/proc/self/fd")) == before
    other = shared_memory.share(values + 1)  # it takes the same descriptor
    with pytest.raises(FileNotFoundError):
        pickle.loads(message)
    assert same_bits(pickle.loads(pickle.dumps(other)), values + 1)
