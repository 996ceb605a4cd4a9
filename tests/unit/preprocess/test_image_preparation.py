"""Pillow's fast paths against the library's own code."""

import functools
import io
import random
import threading
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageOps

from vlm_tp_patch.harness.images import photograph
from vlm_tp_patch.patching.edits import Edits
from vlm_tp_patch.preprocess import pillow, pillow_memory, threads
from vlm_tp_patch.preprocess.preparer import Preparer
from vlm_tp_patch.preprocess.threads import Threads
from vlm_tp_patch.telemetry import events
from vlm_tp_patch.telemetry.records import Fallback

pytestmark = [pytest.mark.old_timm, pytest.mark.old_transformers]
THREE = Threads(3)


class Guest:
    """A preparer with its wrappers in place. It keeps the records, and counts the steps that it took over."""

    def __init__(self, monkeypatch, edits):
        self.divided, self.records, self.errors = 0, [], []
        self.preparer = Preparer(self.errors.append)
        self.preparer.wrap(edits.wrap)
        pillow.is_columns_first((1, 1), (1, 1)), pillow_memory.can_export()  # their checks are not counted
        for holder, name in (Threads, "divide"), (pillow_memory, "export"):
            edits.wrap(holder, name, self.count)
        monkeypatch.setattr(pillow, "MIN_PIXELS", 1 << 19)
        monkeypatch.setitem(events.readers, "test", self.records.append)

    def count(self, original, *args):
        self.divided += 1
        return original(*args)

    def preparing(self, threads=THREE, pixels=10**6):
        self.divided = 0
        return self.preparer.preparing(pixels, threads)

    def same(self, step):
        """Whether the step was taken over. It has to give stock's result either way."""
        wanted = step()
        with self.preparing():
            ours = step()
        assert describe(ours) == describe(wanted) and not self.errors
        return self.divided > 0


@pytest.fixture
def guest(monkeypatch):
    with Edits() as edits:
        yield Guest(monkeypatch, edits)


def describe(x):
    if isinstance(x, Image.Image):
        return x.mode, x.size, x.info, hash(x.tobytes())
    return x.dtype, x.shape, x.strides, x.flags.writeable, hash(x.tobytes())


def side(chance):
    return chance.choice([1, 2, 31, 97, 389, 521, *(chance.randint(400, 1000) for _ in range(14))])


def test_pillows_resize_at_random_sizes_with_every_filter(guest):
    chance, divided = random.Random(0), 0
    for number in range(60):
        image = photograph(side(chance), side(chance), number).convert(chance.choice(["RGB"] * 6 + ["L", "RGBA", "P"]))
        image.info["dpi"] = (72, number)
        size = [chance.choice([side(chance)] * 3 + [old, old + 3, max(1, old - 7)]) for old in image.size]
        divided += guest.same(partial(image.resize, size, chance.choice([*Image.Resampling, None])))
    assert divided >= 10 and not [record for record in guest.records if isinstance(record, Fallback)]


@pytest.mark.parametrize("options", [{"box": (10, 10, 700, 500)}, {"reducing_gap": 2.0}])
def test_a_resize_with_further_options_is_left_to_pillow(guest, options):
    assert not guest.same(partial(photograph(900, 600).resize, (120, 90), **options))


def test_a_subclass_of_image_is_left_to_itself(guest):
    class Inverted(Image.Image):
        def tobytes(self):
            return bytes(255 - np.frombuffer(super().tobytes(), np.uint8))

    image = Image.new("RGB", (2311, 1831))
    image.__class__ = Inverted
    assert not guest.same(partial(np.asarray, image))


def test_another_order_of_passes_is_noticed(guest, monkeypatch):
    monkeypatch.setattr(pillow, "ORDERS", [lambda old, new: new[1] < old[1]])
    monkeypatch.setattr(pillow, "_order", functools.cache(pillow._order.__wrapped__))
    assert pillow.is_columns_first((900, 600), (300, 500)) is None
    assert not guest.same(partial(photograph(900, 600).resize, (300, 500)))
    assert "Pillow's resize is left as stock" in guest.records[0].describe()


def test_a_resize_has_no_size_limit_that_pillows_lacks(guest, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    assert guest.same(partial(photograph(900, 600).resize, (900, 700)))


@pytest.mark.parametrize("convert", [np.asarray, np.array])
def test_a_large_image_becomes_the_same_array(guest, convert):
    assert guest.same(partial(convert, photograph(211, 199).resize((2311, 1831), Image.Resampling.NEAREST)))


@pytest.mark.parametrize(("kind", "orientation"), [("JPEG", 1), ("JPEG", 6), ("PNG", 1)])
def test_an_upright_image_is_not_copied(kind, orientation):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    photograph(80, 60).save(file, kind, exif=exif)
    wanted, opened = ImageOps.exif_transpose(Image.open(file)), Image.open(file)
    with pillow_memory.without_a_copy(opened):
        ours = ImageOps.exif_transpose(opened)
    assert describe(ours) == describe(wanted) and type(ours) is type(wanted)
    assert (ours.im is opened.im) == (orientation == 1)


def test_a_copy_on_write_leaves_the_original_alone():
    image = photograph(80, 60).copy()
    wanted, shared = describe(image), pillow_memory.copy_on_write(image)
    assert shared.im is image.im
    shared.paste((1, 2, 3), (0, 0, 9, 9)), shared.thumbnail((20, 20))
    assert describe(image) == wanted


def test_a_shortcut_that_raises_is_replaced_by_stocks_step(guest, monkeypatch):
    step = partial(photograph(900, 700).resize, (448, 448))
    wanted = step()
    with guest.preparing():
        monkeypatch.setattr(pillow, "resize", lambda *_: 1 / 0)
        ours = step()
    assert describe(ours) == describe(wanted) and list(map(type, guest.errors)) == [ZeroDivisionError]


@pytest.mark.parametrize(
    "bad",
    [
        lambda: photograph(900, 600).resize((0, 500)),
        lambda: photograph(900, 600).resize((400, 500), 77),
        lambda: photograph(900, 600).resize((400, 500), size=(400, 500)),
        lambda: photograph(900, 600).resize((400, 500), filter=None),
    ],
)
def test_bad_calls_get_stocks_error(guest, bad):
    with pytest.raises(Exception) as stocks:
        bad()
    with pytest.raises(stocks.type) as ours, guest.preparing():
        bad()
    assert str(ours.value) == str(stocks.value)


def test_other_threads_are_left_alone(guest):
    def work():
        photograph(900, 600).resize((400, 500))

    with guest.preparing():
        other = threading.Thread(target=work)
        other.start(), other.join()
    assert guest.divided == 0


def test_a_small_request_is_left_alone(guest):
    small = photograph(224, 224)
    with guest.preparing(pixels=224 * 224):
        small.resize((896, 896))
    assert guest.divided == 0 and [record.threads for record in guest.records] == [1]


def test_threads_rest_while_they_do_not_overlap(guest, monkeypatch):
    monkeypatch.setattr(threads, "EVIDENCE", 0)
    monkeypatch.setattr(threads, "LEAST_OVERLAP", 100)
    monkeypatch.setattr(threads, "REST", 1000)
    resting = Threads(3, may_rest=True)
    for own in resting, resting, Threads(3):
        with guest.preparing(own):
            photograph(900, 600).resize((400, 500))
    assert [record.threads for record in guest.records] == [3, 1, 3]


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 1), (3, 2), (300_000, 2), (701, 523)])
def test_rows_are_exported_without_touching_their_neighbours(size):
    pixels, out = pillow.noise(*size[::-1], 3), np.full((size[1] + 2, size[0], 3), 7, np.uint8)
    pillow_memory.export(Image.fromarray(pixels), out=out[1:-1])
    assert np.array_equal(out[1:-1], pixels) and (out[[0, -1]] == 7).all()
