"""Decodes images, wherever they are stored."""

import io
import re
from collections.abc import Collection

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from elf.errors import ConfigError

_SUFFIXES = re.compile(r".*\.(avif|bmp|gif|heic|jfif|jpe?g|p[gp]m|png|tiff?|webp)", re.IGNORECASE | re.DOTALL)


def is_image(name: str) -> bool:
    return bool(_SUFFIXES.fullmatch(name))


def is_rgb(field: str, rgb_fields: Collection[str]) -> bool:
    return field in rgb_fields or "*" in rgb_fields


def decode(content: bytes, where: str, *, as_rgb: bool = True) -> np.ndarray:
    """Returns the pixels as `[height, width, 3]` in uint8, or without `as_rgb` as the values that the file stores.

    `where` names the image in a message.
    """
    try:
        with Image.open(io.BytesIO(content)) as opened:
            return np.asarray(_as_viewed(opened)) if as_rgb else _as_stored(opened)
    except UnidentifiedImageError:
        raise ConfigError(
            f"cannot read the image {where} (Pillow does not know its format). Fix or remove it."
        ) from None
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(f"cannot read the image {where} ({error}). Fix or remove it.") from None


def _as_stored(opened: Image.Image) -> np.ndarray:
    """Returns the upright image with its own channels and type. That of a palette has the colours' numbers."""
    pixels = np.asarray(ImageOps.exif_transpose(opened))
    if pixels.dtype == bool:  # Pillow stores true as the byte 255, which is no valid boolean to NumPy or JAX.
        return pixels.view(np.uint8) > 0
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _as_viewed(opened: Image.Image) -> Image.Image:
    """Returns the image as a viewer shows it: upright, in 8-bit RGB, and on a white background.

    Transparent pixels often store black, so dropping the alpha channel would hide a black drawing.
    """
    if opened.mode == "F" or (opened.mode == "I" and opened.format == "TIFF"):
        raise ValueError("its pixels have no fixed range; save it with 8 or 16 bits")
    image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):  # These pixels have 16 bits, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
