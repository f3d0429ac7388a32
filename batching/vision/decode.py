"""Decodes an image file into the pixels that a viewer would show. Errors are phrased to follow the image's name."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from batching.errors import InvalidRequest

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"  # Pillow opens some of the others with outside programs
_MAX_SIDE = 1_000_000  # libpng's limit. Each row, and each column in a resize, costs far more than a pixel does.


def decode(data: bytes, max_pixels: int) -> Image.Image:
    """The image upright, in RGB, and on white where it is transparent. An animation gives its first frame."""
    too_large = InvalidRequest(f"it has more than {max_pixels:,} pixels (--max-image-pixels).")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)  # which reads only the header
        if image.width * image.height > max_pixels:
            raise too_large
        if max(image.size) > _MAX_SIDE:
            raise InvalidRequest(f"it has a side of more than {_MAX_SIDE:,} pixels.")
        image = ImageOps.exif_transpose(image)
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
