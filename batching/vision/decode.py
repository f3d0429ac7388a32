"""Decodes an image file into the pixels that a viewer would show. Errors are phrased to follow the image's name."""

import io
import re

from PIL import ExifTags, Image, UnidentifiedImageError

from batching.errors import InvalidRequest

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"  # Pillow opens some of the others with outside programs
_MAX_SIDE = 1_000_000  # libpng's limit. Each row, and each column in a resize, costs far more than a pixel does.
_JPEG_EXIF_SEGMENT = re.compile(rb"(\xff\xe1..)Exif(?=\x00\x00)", re.DOTALL)  # its marker, its length and its name
_MAX_EXIF_SEGMENTS = 64
# What turns an image upright, by its EXIF orientation.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(data: bytes, max_pixels: int) -> Image.Image:
    """The image upright, in RGB, and on white where it is transparent. An animation gives its first frame."""
    too_large = InvalidRequest(f"it has more than {max_pixels:,} pixels (--max-image-pixels).")
    try:
        image = _open(data)
        if image.width * image.height > max_pixels:
            raise too_large
        if max(image.size) > _MAX_SIDE:
            raise InvalidRequest(f"it has a side of more than {_MAX_SIDE:,} pixels.")
        image = _upright(image)
        if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
            image = image.point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise InvalidRequest(f"it is not one of {', '.join(_FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InvalidRequest(f"it is damaged ({error}).") from None


def _open(data: bytes) -> Image.Image:
    """Reads only the header."""
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:  # as for a JPEG whose EXIF data has a damaged resolution
        without_exif = _JPEG_EXIF_SEGMENT.sub(rb"\1Skip", data, count=_MAX_EXIF_SEGMENTS)
        return Image.open(io.BytesIO(without_exif), formats=["JPEG"])


def _upright(image: Image.Image) -> Image.Image:
    """Damaged metadata counts as none. Pillow's `exif_transpose` also rewrites it, which fails on any damaged tag."""
    image.load()  # first, so that damaged pixels are not taken for damaged metadata
    try:
        transpose = _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's reader raises errors of many types
        return image
    return image if transpose is None else image.transpose(transpose)
