"""Which files of a class folder are images, and how one becomes RGB."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .errors import blame

FULL = 2**16 - 1
SUFFIXES = {
    suffix for suffix, kind in Image.registered_extensions().items() if Image.MIME.get(kind, "").startswith("image/")
}


def reason_to_leave_out(path: Path) -> str | None:
    """Hidden files are copies and thumbnails that other programs made, such as Jupyter, macOS or a Synology NAS."""
    if any(part.startswith(".") or part == "@eaDir" for part in path.parts):
        return "hidden"
    return None if path.suffix.lower() in SUFFIXES else path.suffix.lower() or "without a suffix"


def read_image(path: str, white_level: float | None = None) -> Image.Image:
    """The image as a viewer shows it: upright, opaque, with 8 bits in each channel."""
    with blame(f"cannot read the image {path}"), Image.open(path) as image:
        deep = re.search(r";16[BLN]", str(image.tile))  # For colour, only the decoder's settings show the depth.
        image.load()
        with suppress(Exception):  # Damaged EXIF data does not spoil the pixels.
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return _scaled_grey(image, white_level)
        if deep and white_level != FULL and (white_level or np.asarray(image.convert("RGB")).max() < 16):
            raise ValueError(
                f"of 16-bit colour Pillow reads only the upper 8 bits, which needs values up to {FULL}. Save it with "
                f"8 bits, or pass --white-level {FULL} if it is meant to be dark."
            )
        return _opaque(image.convert("RGBA")) if image.has_transparency_data else image.convert("RGB")


def _scaled_grey(image: Image.Image, white_level: float | None) -> Image.Image:
    """A file of 16 or 32 bits does not say which value is white: a camera may fill only 8 or 12 of them."""
    sixteen = image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF")  # As a PGM opens.
    white = white_level or (FULL if sixteen else 255)
    values = np.asarray(image, dtype=np.float64)
    low, high = values.min(), values.max()
    fits = -0.1 * white <= low <= high <= 1.1 * white  # Resampling overshoots a little.
    if not fits or (white_level is None and 0 < high < (white + 1) / 16):
        raise ValueError(
            f"its values, from {low:g} to {high:g}, would come out black or white on a scale of 0 to {white:g}. "
            "Pass the value of white as --white-level, such as 4095 for 12 bits, or save it with 8 bits."
        )
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8)).convert("RGB")


def _opaque(image: Image.Image) -> Image.Image:
    """On white, or on black if white would hide the drawing."""
    alpha = image.getchannel("A")
    if alpha.getextrema() in ((0, 0), (255, 255)):  # Some programs fill an unused channel with 0.
        return image.convert("RGB")
    brightness = np.average(np.asarray(image.convert("L")), weights=np.asarray(alpha, dtype=np.float32))
    background = Image.new("RGBA", image.size, "black" if brightness > 224 else "white")
    return Image.alpha_composite(background, image).convert("RGB")
