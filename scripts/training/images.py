"""Which files of a class folder are images, and how one becomes RGB."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .errors import blame

SUFFIXES = {
    suffix for suffix, kind in Image.registered_extensions().items() if Image.MIME.get(kind, "").startswith("image/")
}


def reason_to_leave_out(path: Path) -> str | None:
    """Hidden files are copies and thumbnails that other programs made, such as Jupyter, macOS or a Synology NAS."""
    if any(part.startswith(".") or part == "@eaDir" for part in path.parts):
        return "hidden"
    return None if path.suffix.lower() in SUFFIXES else path.suffix.lower() or "without a suffix"


def read_image(path: str) -> Image.Image:
    """The image as a viewer shows it: upright, with 8 bits in each channel."""
    with blame(f"cannot read the image {path}"), Image.open(path) as image:
        image.load()
        with suppress(Exception):  # Damaged EXIF data does not spoil the pixels.
            ImageOps.exif_transpose(image, in_place=True)
        # Pillow would clip 16-bit grey at 255. It opens a 16-bit PGM in its 32-bit mode.
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
        if image.mode in ("I", "F") and (0 < np.asarray(image).max() <= 1 or np.asarray(image).mean() > 255):
            raise ValueError("its 32-bit values would come out black or white. Scale them to the range 0 to 255.")
        return image.convert("RGB")
