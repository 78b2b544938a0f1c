"""Image folders as people have them, read by `scripts/train.py`."""

import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, features
from torchvision.datasets import ImageFolder

from programs import image_folder
from training.data import load_folder
from training.errors import UserError
from training.images import read_image


@pytest.fixture
def root(tmp_path):
    return image_folder(tmp_path / ".cache" / "data")  # Only names below the root count as hidden.


def add_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), "white").save(path)


def labels(split):
    return [label for _, label in split]


def test_an_ordinary_folder_has_the_order_and_numbers_that_torchvision_gives(root):
    for name in ("2/a.JPG", "10/a.bmp", "Z/a.tif", "red/10.webp", "red/more/a.ppm", "red/a.pgm"):
        add_image(root / "train" / name)
    (root / "train" / "linked").symlink_to(root / "val" / "red")
    assert load_folder(root).train.samples == ImageFolder(root / "train").samples


@pytest.mark.parametrize(("train", "val"), [("train", "val"), ("train", "validation"), ("training", "valid")])
def test_validation_classes_keep_their_training_numbers(root, train, val):
    (root / "train").rename(root / train)
    (root / "val").rename(root / val)
    assert labels(load_folder(root).val) == [1, 1, 1, 2, 2]


def test_empty_folders_and_what_other_programs_leave_behind_change_nothing(root):
    clean = load_folder(root)
    for name in ("val/blue", "val/black", "train/black", "train/__MACOSX"):
        (root / name).mkdir()
    for name in ("train/.ipynb_checkpoints", "val/red/.ipynb_checkpoints", "train/red/@eaDir"):
        add_image(root / name / "0.png")
    for name in ("red/._0.jpg", "__MACOSX/._0.jpg", "red/notes.pdf", "red/features.h5", "red/photo.HEIC"):
        (root / "train" / name).write_text("no image")
    data = load_folder(root)
    assert (data.classes, data.train.samples, data.val.samples) == (
        clean.classes,
        clean.train.samples,
        clean.val.samples,
    )
    assert data.left_out == {"hidden": 5, ".pdf": 1, ".h5": 1, ".heic": 1}


@pytest.mark.parametrize(
    ("emptied", "named"), [(["train/red"], "red is a class"), (["val/red", "val/green"], "no images")]
)
def test_missing_images_are_refused(root, emptied, named):
    for name in emptied:
        shutil.rmtree(root / name)
        (root / name).mkdir()
    with pytest.raises(UserError, match=named):
        load_folder(root)


@pytest.mark.parametrize("suffix", [".jfif", ".gif", ".avif", ".jp2", ".tga"])
def test_less_common_formats_are_read(root, suffix):
    if suffix == ".avif" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    add_image(root / "val" / "red" / f"z{suffix}")
    image, label = load_folder(root).val[5]
    assert label == 2
    assert np.asarray(image).min() >= 250


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_16_bit_grey_keeps_its_shades(tmp_path, suffix):
    shades = np.arange(256, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(shades * 257).save(tmp_path / f"grey{suffix}")
    assert np.array_equal(read_image(tmp_path / f"grey{suffix}"), np.dstack([shades] * 3))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
@pytest.mark.parametrize("white", [255, 1023, 4095])
def test_16_bit_grey_that_fills_few_bits_needs_its_white_level(tmp_path, suffix, white):
    path = tmp_path / f"grey{suffix}"
    Image.fromarray(np.array([[0, white // 3, white]], np.uint16)).save(path)
    with pytest.raises(UserError, match=rf"grey.*from 0 to {white}, .*--white-level"):
        read_image(path)
    assert np.asarray(read_image(path, white))[0, :, 0].tolist() == [0, 85, 255]
    assert np.asarray(read_image(path, 65535)).max() == round(white / 257)
    with pytest.raises(UserError, match="scale of 0 to 100"):
        read_image(path, 100)


def save_16_bit_colour(path, pixel):
    """Pillow cannot write such a PNG."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header, row = struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), struct.pack(">B3H", 0, *pixel)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(row), b"IEND"
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    return path


@pytest.mark.parametrize("white", [255, 4095])
def test_16_bit_colour_is_read_only_on_the_full_scale(tmp_path, white):
    assert read_image(save_16_bit_colour(tmp_path / "a.png", (65535, 100 * 257, 0))).getpixel((0, 0)) == (255, 100, 0)
    dark = save_16_bit_colour(tmp_path / "a.png", (white, 0, 0))
    for level in (None, white):
        with pytest.raises(UserError, match=r"a\.png.*16-bit colour.*Save it with 8 bits"):
            read_image(dark, level)
    assert read_image(dark, 65535).getpixel((0, 0)) == (white // 256, 0, 0)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGBA", ".png"), ("LA", ".png"), ("P", ".png"), ("RGBA", ".gif"), ("RGBA", ".webp"), ("RGBA", ".tif")],
)
@pytest.mark.parametrize("ink", [0, 255], ids=["black", "white"])
def test_a_drawing_on_a_transparent_background_is_visible(tmp_path, mode, suffix, ink):
    drawn = np.eye(8, dtype=bool)
    pixels = np.dstack([np.full((8, 8, 3), ink), drawn * 255]).astype(np.uint8)
    Image.fromarray(pixels).convert(mode).save(tmp_path / f"drawing{suffix}", lossless=True)
    seen = np.asarray(read_image(tmp_path / f"drawing{suffix}"), dtype=int)
    assert np.abs(seen - np.where(drawn, ink, 255 - ink)[..., None]).max() <= 1


@pytest.mark.parametrize(("alpha", "seen"), [(255, (200, 0, 0)), (51, (244, 204, 204)), (0, (200, 0, 0))])
def test_a_colour_is_blended_with_white_unless_nothing_would_be_left(tmp_path, alpha, seen):
    Image.new("RGBA", (2, 2), (200, 0, 0, alpha)).save(tmp_path / "red.png")
    assert read_image(tmp_path / "red.png").getpixel((0, 0)) == seen


@pytest.mark.parametrize("value", [*np.float32([0.5, 1.02, np.nan]), *np.int32([30_000, -1000])], ids=str)
def test_32_bit_grey_is_read_only_on_a_scale_to_255(tmp_path, value):
    Image.fromarray(np.full((2, 2), 100, value.dtype)).save(tmp_path / "grey.tif")
    assert read_image(tmp_path / "grey.tif").getpixel((0, 0)) == (100, 100, 100)
    Image.fromarray(np.full((2, 2), value)).save(tmp_path / "grey.tif")
    with pytest.raises(UserError, match=r"grey\.tif.*0 to 255"):
        read_image(tmp_path / "grey.tif")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_a_photo_is_turned_upright(tmp_path, suffix):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # To be turned clockwise.
    Image.fromarray(np.rot90(upright)).save(tmp_path / f"photo{suffix}", exif=exif)
    assert np.array_equal(np.asarray(read_image(tmp_path / f"photo{suffix}")) > 127, upright > 127)


def test_damaged_exif_data_is_ignored(tmp_path):
    Image.new("RGB", (2, 2), "red").save(tmp_path / "photo.png", exif=b"not EXIF data")
    assert read_image(tmp_path / "photo.png").getpixel((0, 0)) == (255, 0, 0)
