"""Reading the benchmarks' files. Nothing here writes to a folder that already has the data."""

import gzip
import hashlib
import io
import math
import struct
import tarfile
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...catalogue import BENCHMARKS
from ...errors import InputError
from ...networks.rows.batches import Rows
from .download import OnBytes, Remote, download
from .tasks import Dataset, hold_out

DIGITS, LETTERS, CIFAR_CLASSES = (
    BENCHMARKS[f"split-{name}"].classes for name in ("mnist", "notmnist", "cifar100")
)
SIDE = 28
GLYPH_SHAPE, CIFAR_SHAPE = (1, SIDE, SIDE), (3, 32, 32)
IDX_FILES = [
    f"{split}-{kind}-ubyte"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]
NOTMNIST = Remote(
    "notMNIST_small.tar.gz",
    ["http://yaroslavvb.com/upload/notMNIST/notMNIST_small.tar.gz"],
    "c9890a473a9769fda4bdf314aaf500dd",
)
CIFAR100 = Remote(
    "cifar-100-binary.tar.gz",
    ["https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz"],
    "03b5dce01913d631647c71ecec9e9cb8",
)
CIFAR_FILES = ("cifar-100-binary/train.bin", "cifar-100-binary/test.bin")
UNPACKING_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, tarfile.TarError)


def _damaged(path: Path, detail: object) -> InputError:
    return InputError(
        f"{path} is cut off or damaged ({detail}). Replace it, or delete it to download it again."
    )


def digits(root: Path, on_download: OnBytes | None) -> Dataset:
    """scikit-learn's 8×8 digits, with every fifth of each class for testing."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    rows = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y, dtype=torch.long)
    return Dataset(*hold_out(rows, 5), DIGITS, (1, 8, 8))


def mnist(root: Path, on_download: OnBytes | None) -> Dataset:
    return idx_dataset(root, "MNIST", on_download)


def fashion_mnist(root: Path, on_download: OnBytes | None) -> Dataset:
    return idx_dataset(root, "FashionMNIST", on_download)


def idx_remotes(family: str) -> list[Remote]:
    from torchvision import datasets  # slow to import, and needed only for its addresses

    source = getattr(datasets, family)
    return [Remote(name, [m + name for m in source.mirrors], md5) for name, md5 in source.resources]


def idx_dataset(root: Path, family: str, on_download: OnBytes | None) -> Dataset:
    """MNIST or FashionMNIST, in torchvision's layout, compressed or not."""
    folder = root / family / "raw"

    def locate(name: str) -> Path:
        return folder / name if (folder / name).is_file() else folder / f"{name}.gz"

    if missing := [f"{name}.gz" for name in IDX_FILES if not locate(name).is_file()]:
        download([r for r in idx_remotes(family) if r.name in missing], folder, on_download)
    paths = [locate(name) for name in IDX_FILES]
    return Dataset(_idx_rows(*paths[:2]), _idx_rows(*paths[2:]), DIGITS, GLYPH_SHAPE)


def _idx_rows(images: Path, labels: Path) -> Rows:
    x, y = _read_idx(images, 3), _read_idx(labels, 1).long()
    if x.shape[1:] != (SIDE, SIDE):
        raise _damaged(images, f"its images are not {SIDE}×{SIDE}")
    if len(x) != len(y) or (y >= len(DIGITS)).any():
        raise _damaged(labels, f"it should hold {len(x):,} labels from 0 to 9")
    return x.flatten(1), y


def _read_idx(path: Path, dimensions: int) -> Tensor:
    content = path.read_bytes()
    try:
        if content.startswith(b"\x1f\x8b"):  # browsers unpack files without renaming them
            content = gzip.decompress(content)
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", content)
    except (*UNPACKING_ERRORS, struct.error) as error:
        raise _damaged(path, error) from error
    offset = 4 * (dimensions + 1)
    if magic != 0x800 + dimensions or len(content) != offset + math.prod(shape):
        raise _damaged(path, "its size or type does not match its header")
    return torch.tensor(np.frombuffer(content, np.uint8, offset=offset).reshape(shape))


def cifar100(root: Path, on_download: OnBytes | None) -> Dataset:
    """The publisher's binary version, unpacked or not. The other version is a pickle."""
    folder = root / "CIFAR100"
    if all((folder / name).is_file() for name in CIFAR_FILES):
        train, test = (_cifar_rows(folder / n, (folder / n).read_bytes()) for n in CIFAR_FILES)
    else:
        if not (folder / CIFAR100.name).is_file():
            download([CIFAR100], folder, on_download)
        train, test = _cifar_archive(folder / CIFAR100.name)
    return Dataset(train, test, CIFAR_CLASSES, CIFAR_SHAPE)


def _cifar_archive(path: Path) -> list[Rows]:
    found = {}
    try:
        with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                name = PurePosixPath(member.name).as_posix()
                if (
                    name in CIFAR_FILES
                    and member.isfile()
                    and (file := archive.extractfile(member))
                ):
                    found[name] = _cifar_rows(path, file.read())
            stream.read()  # gzip checks its CRC only at the end
    except UNPACKING_ERRORS as error:
        raise _damaged(path, error) from error
    if missing := [name for name in CIFAR_FILES if name not in found]:
        raise _damaged(path, f"it lacks {missing[0]}")
    return [found[name] for name in CIFAR_FILES]


def _cifar_rows(path: Path, content: bytes) -> Rows:
    """A record is a coarse label, a fine label, and then the planes of red, green and blue."""
    length = 2 + math.prod(CIFAR_SHAPE)
    if not content or len(content) % length:
        raise _damaged(path, f"it should hold records of {length:,} bytes")
    records = np.frombuffer(content, np.uint8).reshape(-1, length)
    if records[:, 1].max() >= len(CIFAR_CLASSES):
        raise _damaged(path, "its labels should run from 0 to 99")
    return torch.tensor(records[:, 2:]), torch.tensor(records[:, 1]).long()


def notmnist(root: Path, on_download: OnBytes | None) -> Dataset:
    """The small set, which has no official split.

    An image is for testing when the MD5 of its pixels is divisible by 10. That needs no seed,
    and keeps the hundreds of exact twins on one side.
    """
    folder = root / "notMNIST"
    source = folder / "notMNIST_small"
    if not source.is_dir():
        source = folder / NOTMNIST.name
        if not source.is_file():
            download([NOTMNIST], folder, on_download)
    splits: tuple[list[tuple[bytes, int]], ...] = ([], [])
    skipped = 0
    for (letter, _), content in sorted(_glyph_files(source)):
        if (pixels := _glyph(content)) is None:
            skipped += 1
            continue
        is_test = int(hashlib.md5(pixels, usedforsecurity=False).hexdigest(), 16) % 10 == 0
        splits[is_test].append((pixels, LETTERS.index(letter)))
    if skipped:
        warnings.warn(f"Skipped {skipped} unreadable images in {source}.", stacklevel=2)
    if not all(splits):
        raise _damaged(source, "it has too few images under the folders A to J")
    train, test = (_stacked(split) for split in splits)
    return Dataset(train, test, LETTERS, GLYPH_SHAPE)


def _glyph_files(source: Path) -> Iterator[tuple[tuple[str, ...], bytes]]:
    def is_glyph(path: PurePosixPath | Path) -> bool:
        return path.parent.name in LETTERS and path.suffix == ".png" and path.name[0] != "."

    if source.is_dir():
        yield from ((p.parts[-2:], p.read_bytes()) for p in source.glob("*/*") if is_glyph(p))
        return
    try:
        # Unpacked whole first: tarfile alone would stop quietly at a cut between two members.
        with tarfile.open(fileobj=io.BytesIO(gzip.decompress(source.read_bytes()))) as archive:
            for member in archive:
                path = PurePosixPath(member.name)
                if member.isfile() and is_glyph(path) and (file := archive.extractfile(member)):
                    yield path.parts[-2:], file.read()
    except UNPACKING_ERRORS as error:
        raise _damaged(source, error) from error


def _glyph(content: bytes) -> bytes | None:
    try:
        with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            return image.convert("L").tobytes() if image.size == (SIDE, SIDE) else None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return None


def _stacked(glyphs: list[tuple[bytes, int]]) -> Rows:
    pixels = bytearray().join(image for image, _ in glyphs)
    x = torch.frombuffer(pixels, dtype=torch.uint8).view(-1, SIDE * SIDE).clone()
    return x, torch.tensor([label for _, label in glyphs])
