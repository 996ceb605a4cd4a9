"""Image files, checked at once and decoded the way vLLM's server decodes them."""

from __future__ import annotations

import base64
import io
import os
import random
import warnings
from pathlib import Path
from typing import IO, Any


def check(path: str | os.PathLike[str]) -> None:
    """Raise ValueError, naming the file, unless it is a complete image of a size that Pillow accepts."""
    if os.path.exists(path) and not os.path.isfile(path):  # reading a named pipe may never end
        raise ValueError(f"image {path} is not a regular file")
    check_bytes(path, f"image {path}")


def check_bytes(file: str | os.PathLike[str] | IO[bytes], name: str) -> None:
    """Raise ValueError, beginning with `name`, unless Pillow decodes all of `file`."""
    from PIL import Image

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(file) as image:
                image.load()
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise ValueError(f"{name} is too large: over {Image.MAX_IMAGE_PIXELS:,} pixels") from None
    except FileNotFoundError:
        raise ValueError(f"{name} does not exist") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ValueError(f"{name} can't be read: {error}") from None


def load(image: Any) -> Any:
    """Decode a file with the installed vLLM, since releases differ in transparency and EXIF rotation."""
    if not isinstance(image, (str, os.PathLike)):
        return image
    from vllm.multimodal.utils import fetch_image

    check(image)
    decoded = fetch_image("data:image/png;base64," + base64.b64encode(_in_8_bits(Path(image))).decode())
    return getattr(decoded, "media", decoded)  # later releases wrap it


def _in_8_bits(path: Path) -> bytes:
    """Return the file. Stock would see a 16-bit grey one as white, so all sides get that as the shim scales it."""
    from PIL import Image

    from ..preprocess.bit_depth import to_8_bits

    with Image.open(path) as image:
        if (scaled := to_8_bits(image)) is image:
            return path.read_bytes()
        scaled.save(file := io.BytesIO(), "PNG", exif=image.getexif())
    return file.getvalue()


def pattern(width: int, height: int, seed: int) -> Any:
    """Draw smooth random colours, so that each tile and patch differs from every other."""
    from PIL import Image

    coarse = Image.frombytes("RGB", (24, 24), random.Random(seed).randbytes(24 * 24 * 3))
    return coarse.resize((width, height), Image.Resampling.BICUBIC)


def photograph(width: int, height: int, seed: int = 0) -> Any:
    """Draw smooth colours with grain: that compresses like a photograph, and a pixel in the wrong place shows."""
    from PIL import Image

    grain = Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(width * height * 3))
    return Image.blend(pattern(width, height, seed), grain, 0.1)
