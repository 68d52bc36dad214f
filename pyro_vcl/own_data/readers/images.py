"""A folder of images, with one subfolder for each class."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from ...errors import InputError, listing
from .columns import text_of
from .pictures import Picture, is_deep, open_picture
from .table import Table, chunk_rows

FILE_COLUMN, LABEL_COLUMN, IMAGE_COLUMN = "file", "label", "image"
MAX_SIDE = 32  # a dense network gains little from more
DRAFT_SIDE = 8 * MAX_SIDE  # a JPEG need not be decoded any larger
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".pgm", ".ppm", ".heic", ".heif", ".svg"}  # the last three only for a message
TRAIN_FOLDERS = ("train", "training")
TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")  # the first that exists is used
SAMPLE = 200
PATHS_AS_CELLS = 500  # for the size of a chunk, a path counts as the embedding that it becomes
WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1, 2**32 - 1)
LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class ImageShape:
    """What every image is converted to. The first batch fixes it.

    Attributes:
        levels: The values that count as black and as white in images of more than 8 bits.
        column: For an encoder, the images are not converted, and their paths go in this column.
    """

    width: int
    height: int
    colour: bool
    levels: Sequence[float] | None = None
    column: str | None = None


def as_paths(column: str) -> ImageShape:
    return ImageShape(0, 0, colour=True, column=column)


def split_folders(folder: Path) -> tuple[Path, Path | None] | None:
    """The folders to train and to test on, if the classes lie inside such folders."""
    inner = [p for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "__"))]
    found = {path.name.casefold(): path for path in inner}
    train, test = (
        [found[n] for n in names if n in found] for names in (TRAIN_FOLDERS, TEST_FOLDERS)
    )
    if not train or len(train + test) < len(inner) or not _has_subfolders(train[0]):
        return None
    return train[0], next(filter(_has_subfolders, test), None)


def _has_subfolders(folder: Path) -> bool:
    return any(path.is_dir() for path in folder.iterdir())


def require_one_split(folder: Path) -> None:
    if folders := split_folders(folder):
        raise InputError(
            f"{folder} is divided into training and test images, which are not classes. Give one "
            f"of its folders, such as {folders[0]}."
        )


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def _image_files(folder: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(p.startswith(".") or p == "__MACOSX" for p in path.relative_to(folder).parts)

    # Each class on its own, since rglob does not follow a linked folder.
    found = (p for top in folder.iterdir() for p in (top.rglob("*") if top.is_dir() else [top]))
    return sorted(p for p in found if p.suffix.lower() in SUFFIXES and not is_hidden(p))


def choose_shape(folder: Path, advice: str = "") -> ImageShape:
    """The commonest size, scaled down if it is large, and colour if any image has some.

    The `advice` is given as a warning, if they are scaled down to half their size or less.
    """
    files, sizes = _image_files(folder), Counter[tuple[int, int]]()
    sample = files[:: len(files) // SAMPLE + 1]
    colour, has_8_bits, extremes = False, False, []
    for picture in filter(None, (open_picture(path, DRAFT_SIDE) for path in sample)):
        sizes[picture[0].size] += 1
        small, white = _resized(picture, (16, 16)), 255
        known = small[np.isfinite(small)]
        if is_deep(picture) and known.size:
            extremes += [known.min(), known.max()]
            white = np.ptp(known)
        has_8_bits |= not is_deep(picture)
        colour = colour or bool(np.ptp(small, axis=-1).max() > 8 / 255 * white)
    width, height = sizes.most_common(1)[0][0] if sizes else (1, 1)
    shrink, levels = min(MAX_SIDE / max(width, height), 1), None
    if advice and shrink <= 0.5:
        message = f"The images are shrunk to {MAX_SIDE} pixels, which loses much. {advice}"
        warnings.warn(message, stacklevel=2)
    if extremes:
        low, high = float(min(extremes)), float(max(extremes))
        # Beside images of 8 bits, white must mean the same in both.
        nearest = next((float(white) for white in WHITES if white >= high), high)
        levels = (0.0, nearest) if has_8_bits or low == high else (low, high)
    return ImageShape(max(round(width * shrink), 1), max(round(height * shrink), 1), colour, levels)


def _resized(picture: Picture, size: tuple[int, int], how: int | None = None) -> np.ndarray:
    return np.dstack([np.asarray(plane.resize(size, how)) for plane in picture])


def _pixels(picture: Picture, shape: ImageShape) -> np.ndarray:
    """From 0 to 255. A deep image keeps its fractions, and any values beyond the levels."""
    size, how = (shape.width, shape.height), Image.Resampling.BILINEAR
    if not is_deep(picture):
        return np.asarray(picture[0].convert("RGB" if shape.colour else "L").resize(size, how))
    planes = [np.asarray(plane) for plane in picture]
    if shape.levels is None:  # the model has met only 8 bits, so the full range is assumed
        is_fraction = all(np.nanmax(plane) <= 1 for plane in planes)
        grid = np.dstack(planes) * 255 if is_fraction else np.dstack(planes) // 257
        as_8_bits = np.nan_to_num(grid).clip(0, 255).astype(np.uint8)
        return _pixels([Image.fromarray(as_8_bits.repeat(3 // len(planes), 2))], shape)
    low, high = shape.levels
    scaled = (np.nan_to_num((p - low) * (255 / (high - low)), posinf=255, neginf=0) for p in planes)
    grid = _resized(list(map(Image.fromarray, scaled)), size, how)
    if shape.colour:
        return grid.repeat(3 // len(planes), 2)
    return grid @ np.array(LUMA, np.float32) if len(planes) == 3 else grid


def read_images(source: Path, shape: ImageShape) -> Iterator[Table]:
    """A folder, or one image."""
    folder, paths = (source, _image_files(source)) if source.is_dir() else (source.parent, [source])
    broken = list[str]()
    if paths and all(len(path.relative_to(folder).parts) > 2 for path in paths):
        warnings.warn(
            f"The classes are the folders directly under {folder}, though every image lies deeper.",
            stacklevel=2,
        )

    def pictures() -> Iterator[tuple[Path, np.ndarray]]:
        for path in paths:
            name = path.relative_to(folder)
            picture = open_picture(path, 1 if shape.column else DRAFT_SIDE)
            if picture is None:
                broken.append(name.as_posix())
                continue
            if shape.column:
                yield name, np.empty(0)
                continue
            pixels = _pixels(picture, shape).ravel()
            if _is_off_scale(picture, pixels, shape):
                raise InputError(
                    f"{path} seems to have another bit depth than the model's first batch, so its "
                    "brightness is off that scale. Convert such images to that depth."
                )
            yield name, pixels

    count = shape.width * shape.height * (3 if shape.colour else 1)
    names = [FILE_COLUMN, LABEL_COLUMN, *(f"pixel{i}" for i in range(count))]
    if shape.column:
        names.append(shape.column)
    stream = pictures()
    while chunk := list(islice(stream, chunk_rows(count or PATHS_AS_CELLS))):
        files = [path.as_posix() for path, _ in chunk]
        labels = text_of([path.parts[0] if path.parts[1:] else "" for path, _ in chunk])
        columns = [text_of(files), labels, *np.stack([values for _, values in chunk], axis=1)]
        if shape.column:
            columns.append(text_of([folder.absolute() / file for file in files]))
        rows, pixel_row = np.array(files, object), count // (shape.height or 1)
        yield Table(source, names, columns, rows, pixel_row=pixel_row, has_images=True)
    if broken:
        warnings.warn(f"Skipped {len(broken)} unreadable images: {listing(broken)}.", stacklevel=2)


def _is_off_scale(picture: Picture, pixels: np.ndarray, shape: ImageShape) -> bool:
    if not is_deep(picture):
        return shape.levels is not None and (shape.levels[0] != 0 or shape.levels[1] not in WHITES)
    if shape.levels is None:
        return bool(pixels.max() < 16) and np.nanmax(np.asarray(picture[0])) > 255
    return bool(np.abs(pixels).max() > 8 * 255)
