"""Damaged metadata does not make an image damaged."""

import io
import random
import struct

import pytest
from PIL import ExifTags, Image, ImageOps

from batching.errors import InvalidRequest
from batching.vision.decode import decode

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about the metadata

PICTURE = Image.frombytes("RGB", (24, 16), random.Random(0).randbytes(24 * 16 * 3))
HEADER = b"Exif\0\0"
JUNK = [b"junk and more junk", b"", b"II*\0", b"II*\0\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff", b"II+\0\x08\0\0\0"]
FORMATS = [("JPEG", {"dpi": (300, 300)}), ("JPEG", {}), ("PNG", {}), ("WEBP", {})]


def saved(format, **options):
    PICTURE.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decoded(data):
    image = decode(data, 10_000)
    return image.size, image.tobytes()


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    tags[ExifTags.Base.XResolution] = 72.0
    tags[ExifTags.Base.ResolutionUnit] = 2
    tags[ExifTags.Base.Make] = "A camera"
    return tags.tobytes()


@pytest.mark.parametrize(("format", "options"), FORMATS)
def test_junk_counts_as_no_exif(format, options):
    for junk in JUNK:
        assert decoded(saved(format, exif=HEADER + junk, **options)) == decoded(saved(format, **options)), junk


@pytest.mark.parametrize(("format", "options"), FORMATS)
def test_no_change_to_the_exif_makes_an_image_unusable(format, options):
    rng = random.Random(0)
    for _ in range(300):
        block = bytearray(exif(6))
        for _ in range(rng.randint(1, 3)):
            block[rng.randrange(len(HEADER), len(block))] = rng.choice([*range(14), 255])
        assert sorted(decoded(saved(format, exif=bytes(block), **options))[0]) == [16, 24]


@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_as_pillow_turns_it(orientation):
    data = saved("JPEG", exif=exif(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert decoded(data) == (expected.size, expected.tobytes())


def test_an_orientation_holds_beside_a_damaged_tag():
    rational, text = (struct.pack(">HH", ExifTags.Base.XResolution, kind) for kind in (5, 2))
    assert rational in exif(6)
    data = saved("JPEG", exif=exif(6).replace(rational, text), dpi=(72, 72))
    assert decoded(data) == decoded(saved("JPEG", exif=exif(6)))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_damaged_pixels_are_still_refused(format):
    with pytest.raises(InvalidRequest, match="damaged"):
        decoded(saved(format)[:-150])
