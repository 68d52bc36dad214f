"""A folder of images, with one subfolder for each class."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ...errors import InputError, listing
from .table import MAX_IMAGE_PIXELS, Table, chunk_rows

FILE_COLUMN, LABEL_COLUMN = "file", "label"
MAX_SIDE = 32  # a dense network gains little from more
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # none runs another program
SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
SUFFIXES |= {
    ".jfif",
    ".avif",
    ".heic",
    ".heif",
    ".svg",
}  # read if possible, else counted as skipped
SAMPLE = 200


@dataclass(frozen=True)
class ImageShape:
    """What every image is converted to. The first batch fixes it."""

    width: int
    height: int
    colour: bool


def _files(folder: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(p.startswith(".") or p == "__MACOSX" for p in path.relative_to(folder).parts)

    # Each class on its own, since rglob does not follow a linked folder.
    found = (p for top in folder.iterdir() for p in (top.rglob("*") if top.is_dir() else [top]))
    return sorted(p for p in found if p.suffix.lower() in SUFFIXES and not is_hidden(p))


def _open(path: Path) -> Image.Image | None:
    """Upright, in RGB, on white where it is transparent; or `None` if it is broken."""
    too_large = InputError(f"{path} has over {MAX_IMAGE_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as file:
            if file.width * file.height > MAX_IMAGE_PIXELS:
                raise too_large
            file.draft(None, (8 * MAX_SIDE, 8 * MAX_SIDE))  # decodes a large JPEG far faster
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
                image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
            white = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError):
        return None


def choose_shape(folder: Path) -> ImageShape:
    """The commonest size, scaled down if it is large, and colour if any image has some."""
    files = _files(folder)
    sizes: Counter[tuple[int, int]] = Counter()
    colour = False
    for image in filter(None, map(_open, files[:: len(files) // SAMPLE + 1])):
        sizes[image.size] += 1
        colour = colour or bool(np.ptp(np.asarray(image.resize((16, 16))), axis=-1).max() > 8)
    width, height = sizes.most_common(1)[0][0] if sizes else (1, 1)
    shrink = min(MAX_SIDE / max(width, height), 1)
    return ImageShape(max(round(width * shrink), 1), max(round(height * shrink), 1), colour)


def read_images(folder: Path, shape: ImageShape) -> Iterator[Table]:
    broken: list[str] = []

    paths = _files(folder)
    if paths and all(len(path.relative_to(folder).parts) > 2 for path in paths):
        warnings.warn(
            f"The classes are the folders directly under {folder}, though every image lies deeper.",
            stacklevel=2,
        )

    def pictures() -> Iterator[tuple[Path, np.ndarray]]:
        for path in paths:
            if (image := _open(path)) is None:
                broken.append(path.relative_to(folder).as_posix())
                continue
            image = image.convert("RGB" if shape.colour else "L")
            resized = image.resize((shape.width, shape.height), Image.Resampling.BILINEAR)
            yield path.relative_to(folder), np.asarray(resized).ravel()

    count = shape.width * shape.height * (3 if shape.colour else 1)
    names = [FILE_COLUMN, LABEL_COLUMN, *(f"pixel{i}" for i in range(count))]
    stream = pictures()
    while chunk := list(islice(stream, chunk_rows(count))):
        files = np.array([path.as_posix() for path, _ in chunk], dtype=object)
        labels = np.array([p.parts[0] if p.parts[1:] else "" for p, _ in chunk], dtype=object)
        pixels = np.stack([values for _, values in chunk], axis=1)
        yield Table(folder, names, [files, labels, *pixels], files, pixel_row=count // shape.height)
    if broken:
        warnings.warn(f"Skipped {len(broken)} unreadable images: {listing(broken)}.", stacklevel=2)
