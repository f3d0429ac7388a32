"""From an image file to the pixels that a viewer would show."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from batching.errors import InvalidRequest

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"  # Pillow opens some of the others with outside programs
_MOST_SIDE = 1_000_000  # libpng's limit. Each row, and each column in a resize, costs far more than a pixel does.


def decode(data: bytes, most_pixels: int) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. An animation gives its first frame."""
    too_large = InvalidRequest(f"it has more than {most_pixels:,} pixels (--max-image-pixels).")
    try:
        picture: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if picture.width * picture.height > most_pixels:
            raise too_large
        if max(picture.size) > _MOST_SIDE:
            raise InvalidRequest(f"it has a side of more than {_MOST_SIDE:,} pixels.")
        picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
            picture = picture.point(lambda value: value / 257).convert("L")
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise InvalidRequest(f"it is not one of {', '.join(_FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InvalidRequest(f"it is damaged ({error}).") from None
