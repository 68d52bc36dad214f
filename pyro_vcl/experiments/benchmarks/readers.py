"""Reading the benchmarks' files. Nothing here writes to a folder that already has the data."""

import gzip
import hashlib
import io
import math
import struct
import tarfile
import warnings
import zlib
from functools import partial
from pathlib import Path, PurePath

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...catalogue import BENCHMARKS
from ...errors import InputError
from ...networks.rows.batches import Rows
from .download import OnBytes, Remote, download
from .tasks import Dataset, hold_out

DIGITS = BENCHMARKS["split-mnist"].classes
LETTERS = BENCHMARKS["split-notmnist"].classes
CIFAR_CLASSES = BENCHMARKS["split-cifar100"].classes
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


def idx_remotes(family: str) -> list[Remote]:
    from torchvision import datasets  # slow to import, and needed only for its addresses

    source = getattr(datasets, family)
    return [Remote(name, [m + name for m in source.mirrors], md5) for name, md5 in source.resources]


def idx_dataset(family: str, root: Path, on_download: OnBytes | None) -> Dataset:
    """MNIST or FashionMNIST, in torchvision's layout, compressed or not."""
    folder = root / family / "raw"

    def locate(name: str) -> Path:
        return folder / name if (folder / name).is_file() else folder / f"{name}.gz"

    missing = [f"{name}.gz" for name in IDX_FILES if not locate(name).is_file()]
    if missing:
        remotes = [remote for remote in idx_remotes(family) if remote.name in missing]
        download(remotes, folder, on_download)
    paths = [locate(name) for name in IDX_FILES]
    return Dataset(_idx_rows(*paths[:2]), _idx_rows(*paths[2:]), DIGITS, GLYPH_SHAPE)


mnist = partial(idx_dataset, "MNIST")
fashion_mnist = partial(idx_dataset, "FashionMNIST")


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


def _files_in(archive: Path) -> dict[PurePath, bytes]:
    """The contents of each file in a .tar.gz archive."""
    contents = {}
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            for member in tar:
                file = tar.extractfile(member) if member.isfile() else None
                if file:
                    contents[PurePath(member.name)] = file.read()
            stream.read()  # gzip notices a cut or a wrong CRC only at the end
    except UNPACKING_ERRORS as error:
        raise _damaged(archive, error) from error
    return contents


def cifar100(root: Path, on_download: OnBytes | None) -> Dataset:
    """The publisher's binary version, unpacked or not. The other version is a pickle."""
    folder = root / "CIFAR100"
    paths = [folder / name for name in CIFAR_FILES]
    if all(path.is_file() for path in paths):
        train, test = (_cifar_rows(path, path.read_bytes()) for path in paths)
    else:
        download([CIFAR100], folder, on_download)
        archive = folder / CIFAR100.name
        contents = _files_in(archive)
        for name in CIFAR_FILES:
            if PurePath(name) not in contents:
                raise _damaged(archive, f"it lacks {name}")
        train, test = (_cifar_rows(archive, contents[PurePath(name)]) for name in CIFAR_FILES)
    return Dataset(train, test, CIFAR_CLASSES, CIFAR_SHAPE)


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
    and keeps the hundreds of duplicates on one side.
    """
    source = root / "notMNIST" / "notMNIST_small"
    contents: dict[PurePath, bytes]
    if source.is_dir():
        contents = {path: path.read_bytes() for path in source.glob("*/*") if _is_glyph(path)}
    else:
        download([NOTMNIST], source.parent, on_download)
        source = source.with_name(NOTMNIST.name)
        contents = _files_in(source)
    train: list[tuple[bytes, int]] = []
    test: list[tuple[bytes, int]] = []
    paths = sorted(filter(_is_glyph, contents), key=lambda path: path.parts[-2:])
    for path in paths:
        if pixels := _glyph(contents[path]):
            number = int(hashlib.md5(pixels, usedforsecurity=False).hexdigest(), 16)
            split = test if number % 10 == 0 else train
            split.append((pixels, LETTERS.index(path.parent.name)))
    if skipped := len(paths) - len(train) - len(test):
        warnings.warn(f"Skipped {skipped} unreadable images in {source}.", stacklevel=2)
    if not train or not test:
        raise _damaged(source, "it has too few images under the folders A to J")
    return Dataset(_stacked(train), _stacked(test), LETTERS, GLYPH_SHAPE)


def _is_glyph(path: PurePath) -> bool:
    return path.parent.name in LETTERS and path.suffix == ".png" and not path.name.startswith(".")


def _glyph(content: bytes) -> bytes | None:
    """The grey pixels of a PNG file, if it is readable and has the right size."""
    try:
        with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            return image.convert("L").tobytes() if image.size == (SIDE, SIDE) else None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return None


def _stacked(glyphs: list[tuple[bytes, int]]) -> Rows:
    pixels = bytearray().join(image for image, _ in glyphs)
    x = torch.frombuffer(pixels, dtype=torch.uint8).view(-1, SIDE * SIDE).clone()
    return x, torch.tensor([label for _, label in glyphs])
