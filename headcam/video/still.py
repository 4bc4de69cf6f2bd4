"""A still image, stored as a video's frame would be."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from headcam.schemas.settings import FrameSettings

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")


class BadImageError(Exception):
    """The argument says why."""


def as_jpeg(data: bytes, settings: FrameSettings) -> bytes:
    """Upright, in RGB over white, with no metadata, and with at most the short side."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about broken EXIF, mostly
            image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
            image.draft(None, (2 * settings.short_side,) * 2)
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I;16"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            scale = min(settings.short_side / min(image.size), 1)
            size = (round(image.width * scale), round(image.height * scale))
            image = image.convert("RGB").resize(size, Image.Resampling.BICUBIC)
            image.info = {}
            image.save(jpg := io.BytesIO(), "JPEG", quality=settings.quality)
    except UnidentifiedImageError as error:
        raise BadImageError("not an image; get the file again") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadImageError(f"unreadable ({error}); get the file again") from error
    return jpg.getvalue()
