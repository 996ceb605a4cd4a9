"""Makes the images and videos of requests. Each copy differs from every other, so that no cache knows it."""

from __future__ import annotations

import base64
import functools
import io
import os
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Union

from ....preprocess import cores
from ... import images

Picture = Union[str, tuple[int, int]]  # a file, or the size of a generated photograph
CORNER = 16  # pixels, which is one JPEG block with its colour


def name_of(picture: Picture) -> str:
    return picture if isinstance(picture, str) else "{}x{}".format(*picture)


@functools.cache
def file_of(picture: Picture) -> bytes:
    if isinstance(picture, str):
        return Path(picture).read_bytes()
    return _saved(images.photograph(*picture), "JPEG", quality=90)


@functools.cache
def screenshot() -> bytes:
    """Return a 1080p PNG with text and a photograph."""
    image = _text((1920, 1080), 18)
    image.paste(images.photograph(500, 400), (1400, 100))
    return _saved(image, "PNG")


@functools.cache
def page() -> bytes:
    """Return a PNG of an A4 page of text at 150 dpi."""
    return _saved(_text((1240, 1754), 24), "PNG")


@functools.cache
def video() -> bytes:
    """Return an MP4 of 10 s at 720p and 30 frames a second, which pans across a photograph."""
    import cv2
    import numpy as np

    scene = np.asarray(images.photograph(1280 + 300, 720))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, (1280, 720))
        for frame in range(300):
            writer.write(np.ascontiguousarray(scene[:, frame : frame + 1280]))
        writer.release()
        return path.read_bytes()


def new_images(file: bytes, count: int) -> list[bytes]:
    """Return copies of an image in its own format and quality, each with other pixels in a corner."""
    from PIL import Image, JpegImagePlugin

    image = Image.open(io.BytesIO(file))
    image.load()
    kind, side, options = image.format or "PNG", min(CORNER, *image.size), dict[str, Any](exif=image.getexif())
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        kind = "JPEG"
        options.update(qtables=image.quantization, subsampling=JpegImagePlugin.get_sampling(image))

    def new(_: int) -> bytes:
        copy = image.copy()
        copy.paste(Image.frombytes("RGB", (side, side), os.urandom(3 * side * side)).convert(image.mode))
        return _saved(copy, kind, **options)

    with ThreadPoolExecutor(cores.usable()) as pool:
        return list(pool.map(new, range(count)))


def new_video_part() -> dict[str, Any]:
    """Return the video as a part of a chat message, with a random `free` box, which decoders skip."""
    file = video() + (24).to_bytes(4, "big") + b"free" + os.urandom(16)
    return {"type": "video_url", "video_url": {"url": "data:video/mp4;base64," + base64.b64encode(file).decode()}}


def _text(size: tuple[int, int], line_height: int) -> Any:
    from PIL import Image, ImageDraw

    image, chance = Image.new("RGB", size, "white"), random.Random(0)
    for top in range(0, size[1], line_height):
        ImageDraw.Draw(image).text((10, top), "".join(chance.choices("etaoin shrdlu cmfw ", k=size[0] // 5)), "black")
    return image


def _saved(image: Any, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
