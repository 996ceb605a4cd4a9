"""A 16-bit grey image reaches the model as the 8-bit one that it looks like."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from faults import inject
from PIL import Image
from support import OFF

import vlm_tp_patch
from vlm_tp_patch.harness import environment, images, process

pytestmark = pytest.mark.vllm("newest", "0.9.2", "0.8.5", "0.5.4")
GREY = np.asarray(images.photograph(90, 60).convert("L"))
DEEP = GREY.astype(np.uint16) * 256 + GREY[::-1]  # the low bytes are another picture


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pairs():
    """Each file, and the 8-bit file that has to give the same pixels."""
    deep, grey, turned = Image.fromarray(DEEP), Image.fromarray(GREY), Image.Exif()
    turned[0x0112] = 6
    holes = Image.fromarray(np.dstack([GREY, 255 * (DEEP != DEEP[0, 0]).astype(np.uint8)]))
    big_endian = Image.frombytes("I;16B", deep.size, DEEP.astype(">u2").tobytes())
    plain = saved(grey, "PNG")
    return {
        **{kind: (saved(deep, kind), plain) for kind in ("PNG", "TIFF", "PPM", "JPEG2000")},
        "big-endian": (saved(big_endian, "TIFF"), plain),
        "turned": (saved(deep, "PNG", exif=turned), saved(grey, "PNG", exif=turned)),
        "transparent": (saved(deep, "PNG", transparency=int(DEEP[0, 0])), saved(holes, "PNG")),
    }


def fetched(file):
    from vllm.multimodal.utils import fetch_image

    return np.asarray(fetch_image("data:image/png;base64," + base64.b64encode(file).decode()))


def _through_the_server():
    def loaded(file):
        (path := Path(environment.scratch(), "image")).write_bytes(file)
        return np.asarray(images.load(path))

    same = [np.array_equal(fetched(deep), fetched(grey)) for deep, grey in pairs().values()]
    for_verify = [np.array_equal(loaded(deep), fetched(grey)) for deep, grey in pairs().values()]
    low = saved(Image.fromarray(GREY).convert("I"), "TIFF"), saved(Image.fromarray(GREY.astype(np.uint16)), "PNG")
    shallow = all(np.array_equal(fetched(file)[..., 0], GREY) for file in low)
    with pytest.raises((OSError, ValueError), match="truncated"):
        fetched(pairs()["PNG"][0][:-2000])
    state = next(status.state for status in vlm_tp_patch.status() if status.name == "16-bit-grey")
    return set(same), set(for_verify), shallow, state


@pytest.mark.parametrize(("env", "is_same", "state"), [({}, True, "applied"), (OFF, False, "skipped")])
def test_a_file_gives_the_pixels_of_its_8_bit_version(env, is_same, state):
    assert process.call(_through_the_server, env=env).value == ({is_same}, {True}, True, state)


def _with_an_error():
    inject("preprocess/bit_depth.py:to_8_bits")
    return fetched(pairs()["PNG"][0]).mean()


@pytest.mark.vllm("newest")
def test_an_error_leaves_the_image_as_on_stock():
    finished = process.call(_with_an_error)
    assert finished.value > 250 and "patch 16-bit-grey is failed" in finished.log


def _through_the_parser():
    from vllm.multimodal.parse import MultiModalDataParser

    def parsed(values):
        image = Image.fromarray(values)
        items = MultiModalDataParser().parse_mm_data({"image": [image, image], "video": [[image, image]]})
        return np.asarray(items["image"].get(1)), np.asarray(items["video"].get(0))

    return list(map(np.array_equal, parsed(DEEP), parsed(GREY)))


@pytest.mark.vllm("newest", "0.9.2", "0.8.5")
@pytest.mark.parametrize(("env", "is_same"), [({}, True), (OFF, False)])
def test_so_does_an_image_or_a_frame_that_is_passed_to_llm(env, is_same):
    assert process.call(_through_the_parser, env=env).value == [is_same] * 2
