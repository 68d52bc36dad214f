"""Decoding one image, upright and at its full depth."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ...errors import InputError
from .table import MAX_IMAGE_PIXELS

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")  # none runs another program
NEWER_FORMATS = {".heic": "HEIF", ".heif": "HEIF", ".avif": "AVIF"}  # such a photo is not broken

Picture = list[Image.Image]
"""One RGB image, or for more than 8 bits a plane of floats for each colour, as they were stored."""


def open_picture(path: Path, side: int) -> Picture | None:
    """`None` if it is broken. Transparency becomes white. It may be reduced to `side` pixels."""
    too_large = InputError(f"{path} has over {MAX_IMAGE_PIXELS:,} pixels. Scale it down.")
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as file:
            if file.width * file.height > MAX_IMAGE_PIXELS:
                raise too_large
            file.draft(None, (side, side))  # decodes a large JPEG far faster
            planes = _planes(path, file)
            _turn_upright(planes, file)
            return planes
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except PermissionError:
        raise InputError(f"You may not read {path}. Change its permissions, or move it.") from None
    except Exception:  # Pillow's decoders raise errors of every kind
        if NEWER_FORMATS.get(path.suffix.lower(), "PNG") not in formats:
            raise InputError(f"{path} is in a format that is not read. Save it as JPEG.") from None
        return None


def is_deep(picture: Picture) -> bool:
    """Whether it has more than 8 bits for each colour."""
    return picture[0].mode == "F"


def as_photo(picture: Picture) -> Image.Image:
    """In 8-bit colour. A deep image is stretched from its own darkest value to its brightest."""
    if not is_deep(picture):
        return picture[0]
    grid = np.dstack([np.asarray(plane) for plane in picture])
    known = grid[np.isfinite(grid)]
    low, high = (known.min(), known.max()) if known.size else (0, 0)
    grid = np.nan_to_num((grid - low) * (255 / ((high - low) or 1))).clip(0, 255).round()
    return Image.fromarray(grid.astype(np.uint8).repeat(3 // len(picture), 2))


def _planes(path: Path, file: Image.Image) -> Picture:
    if file.mode.startswith(("I", "F")):
        return [Image.fromarray(np.asarray(file).astype(np.float32))]
    low = _low_bytes(path, file)
    if low is not None:
        colours = 256 * np.asarray(file, np.float32)[..., :3] + low[..., :3]
        return [Image.fromarray(np.ascontiguousarray(colours[..., at])) for at in range(3)]
    if file.mode in ("RGB", "L") and "transparency" not in file.info:
        return [file.convert("RGB")]
    white = Image.new("RGBA", file.size, "white")
    return [Image.alpha_composite(white, file.convert("RGBA")).convert("RGB")]


def _low_bytes(path: Path, file: Image.Image) -> np.ndarray | None:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    tiles: list[Any] = []
    for tile in getattr(file, "tile", ()):
        mode, *rest = tile[3] if isinstance(tile[3], tuple) and tile[3] else (tile[3],)
        if mode not in ("RGB;16B", "RGB;16L", "RGB;16N"):
            return None
        other = "RGB;16L" if mode == "RGB;16B" else "RGB;16B"
        swapped = (*tile[:3], (other, *rest) if rest else other)
        tiles.append(tile._make(swapped) if hasattr(tile, "_make") else swapped)
    if not tiles:
        return None
    with Image.open(path, formats=[str(file.format)]) as again:
        again.tile = tiles
        return np.asarray(again)


def _turn_upright(planes: Picture, file: Image.Image) -> None:
    """Pillow fails on any malformed tag, so each plane is given the orientation alone."""
    with suppress(Exception):
        orientation = file.getexif()[ExifTags.Base.Orientation]
        for plane in planes:
            plane.info.clear()
            plane.getexif()[ExifTags.Base.Orientation] = orientation
            ImageOps.exif_transpose(plane, in_place=True)
