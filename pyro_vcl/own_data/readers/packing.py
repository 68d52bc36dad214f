"""Opening a file that may be compressed or damaged."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from ...errors import InputError, listing
from .table import require_unpacked

# What the libraries raise on a damaged file. A SyntaxError comes from the XML of a workbook.
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException),
    *(EOFError, LookupError, SyntaxError, ValueError, OSError, NotImplementedError),
)
UNPACKERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
ZIP = b"PK\x03\x04"


@dataclass(frozen=True)
class Source:
    """Where the bytes are, and what messages call them. The two differ for standard input."""

    file: Path
    name: Path

    def start(self) -> bytes:
        with self.file.open("rb") as file:
            return file.read(8)

    @contextmanager
    def explained(self, kind: str, *also: type[Exception]) -> Iterator[None]:
        try:
            yield
        except (InputError, PermissionError):
            raise
        except (*DAMAGE, *also) as error:
            raise InputError(
                f"{self.name} is not a whole {kind} file ({error!s:.200}). Save it again."
            ) from None

    @contextmanager
    def unpacked(self) -> Iterator[IO[bytes]]:
        """The format of compression is known by its first bytes."""
        start = self.start()
        unpack = next((u for magic, u in UNPACKERS.items() if start.startswith(magic)), None)
        with self.file.open("rb") as file:
            if start.startswith(ZIP):
                with self.explained("zip", RuntimeError), zipfile.ZipFile(file) as archive:
                    yield archive.open(self._only_member(archive))
            elif unpack:
                with self.explained("compressed"), unpack(file) as stream:
                    yield stream
            else:
                yield file

    def require_small_archive(self) -> int:
        """The size of a zip archive's contents."""
        with zipfile.ZipFile(self.file) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require_unpacked(self.name, size)
        return size

    def _only_member(self, archive: zipfile.ZipFile) -> str:
        files = (name for name in archive.namelist() if not name.endswith("/"))
        names = [n for n in files if not Path(n).name.startswith(".")]
        if len(names) != 1:
            raise InputError(
                f"{self.name} holds {len(names)} files, not one table: {listing(names)}. Unpack "
                "it, or save a spreadsheet as xlsx or CSV."
            )
        return names[0]
