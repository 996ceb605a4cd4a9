"""Inputs for vLLM's processors, and their results in a form that can be compared between processes."""

import base64
import dataclasses
import hashlib
import io
from collections.abc import Mapping

from vlm_tp_patch.harness import environment, images, serving


def digest(value):
    import torch

    if isinstance(value, torch.Tensor):
        data = value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return str(value.dtype), tuple(value.shape), hashlib.sha1(data).hexdigest()
    if isinstance(value, Mapping):
        return {key: digest(own) for key, own in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: digest(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, (list, tuple)):
        return list(map(digest, value))
    return repr(value)


def as_people_save_them():
    """Decoded by vLLM's server code."""
    from PIL import Image

    photo, turned = images.photograph(701, 523), Image.Exif()
    turned[0x0112] = 6
    files = {
        "grey.jpg": (photo.convert("L"), {}),
        "palette.png": (photo.convert("P"), {"transparency": 3}),
        "alpha.png": (Image.merge("RGBA", [*photo.split(), photo.convert("L")]), {}),
        "cmyk.jpg": (photo.convert("CMYK"), {}),
        "16-bit.png": (photo.convert("L").convert("I").point(lambda x: 257 * x).convert("I;16"), {}),
        "turned.jpg": (photo, {"exif": turned}),
        "progressive.jpg": (photo, {"progressive": True}),
        "lossy.webp": (photo, {}),
    }
    for name, (image, options) in files.items():
        image.save(environment.scratch() / name, **options)
    return [images.load(environment.scratch() / name) for name in files]


def outcome(request, processor):
    try:
        result = request(processor)
    except Exception as error:
        return type(error).__name__, str(error).partition(" at 0x")[0]
    return digest(result)


def part(seed, size=(640, 480), kind="JPEG"):
    images.photograph(*size, seed).save(file := io.BytesIO(), kind)
    return serving.image_part(file.getvalue())


def short_video(first_seed=0):
    import cv2
    import numpy as np

    path = environment.scratch() / "clip.mp4"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 4, (160, 96))
    for seed in range(12):
        writer.write(np.array(images.photograph(160, 96, first_seed + seed)))
    writer.release()
    url = "data:video/mp4;base64," + base64.b64encode(path.read_bytes()).decode()
    return {"type": "video_url", "video_url": {"url": url}}
