"""Opening a file that may be compressed or damaged."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import pyarrow as pa

from ...errors import InputError, listing
from .table import require_unpacked

# What the libraries raise on a damaged file. A SyntaxError comes from the XML of a workbook.
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException),
    *(EOFError, LookupError, SyntaxError, ValueError, OSError, NotImplementedError),
)
# A pipe has no name to go by, so a format is known by its first three bytes.
ARROW_CODECS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f": "zstd"}
XZ, ZIP = b"\xfd7z", b"PK\x03"  # Arrow unpacks neither


@dataclass(frozen=True)
class Source:
    """Where the bytes are, and what messages call them. The two differ for standard input."""

    file: Path
    name: Path

    def first_bytes(self, count: int) -> bytes:
        with self.file.open("rb") as file:
            return file.read(count)

    @contextmanager
    def reporting_damage(self, kind: str, *other_errors: type[Exception]) -> Iterator[None]:
        try:
            yield
        except (InputError, PermissionError):
            raise
        except (*DAMAGE, *other_errors) as error:
            raise InputError(
                f"{self.name} is not a whole {kind} file ({error!s:.200}). Save it again."
            ) from None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The bytes, unpacked if they are compressed."""
        magic = self.first_bytes(3)
        with self.file.open("rb") as file:
            if magic not in (*ARROW_CODECS, XZ, ZIP):
                yield file
                return
            with self.reporting_damage("compressed", RuntimeError):  # as for a zip's password
                if magic == ZIP:
                    yield self._open_only_member(zipfile.ZipFile(file))
                elif magic == XZ:
                    with lzma.open(file) as stream:
                        yield stream
                else:
                    yield io.BufferedReader(pa.input_stream(file, compression=ARROW_CODECS[magic]))

    def archive_size(self) -> int:
        """The size of a zip archive's contents, which must be within the limit."""
        with zipfile.ZipFile(self.file) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require_unpacked(self.name, size)
        return size

    def _open_only_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        files = (name for name in archive.namelist() if not name.endswith("/"))
        names = [name for name in files if not Path(name).name.startswith(".")]
        if len(names) != 1:
            raise InputError(
                f"{self.name} holds {len(names)} files, not one table: {listing(names)}. Unpack "
                "it, or save a spreadsheet as xlsx or CSV."
            )
        return archive.open(names[0])
