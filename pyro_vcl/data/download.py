"""Fetching a data set's files: from each mirror in turn, checked, and only then moved in."""

import hashlib
import http.client
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import VCLError
from ..files import replacing

TIMEOUT_SECONDS = 4
MAX_BYTES = 100_000_000  # the largest file is 26 MB

OnBytes = Callable[[str, int, int | None], None]


@dataclass(frozen=True)
class Remote:
    name: str
    urls: Sequence[str]
    md5: str


class _WrongContentError(Exception):
    pass


def download(files: Sequence[Remote], folder: Path, on_bytes: OnBytes | None = None) -> None:
    for number, remote in enumerate(files):
        failures = []
        for url in remote.urls:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with replacing(folder / remote.name) as scratch:
                    _fetch(url, remote, scratch, on_bytes)
                break
            except (OSError, http.client.HTTPException, _WrongContentError) as error:
                failures.append(f"  {url}: {getattr(error, 'reason', error)}")
        else:
            raise VCLError(
                "\n".join(
                    [
                        f"Could not download {remote.name}:",
                        *failures,
                        f"Put {', '.join(file.name for file in files[number:])} in {folder}, or "
                        "name the folder that has the data with --data-dir or PYRO_VCL_DATA. "
                        "The benchmark split-digits needs no download.",
                    ]
                )
            )


def _fetch(url: str, remote: Remote, target: Path, on_bytes: OnBytes | None) -> None:
    digest, received = hashlib.md5(usedforsecurity=False), 0
    request = urllib.request.Request(url, headers={"User-Agent": "pyro-vcl"})
    with target.open("wb") as file, urllib.request.urlopen(request, None, TIMEOUT_SECONDS) as reply:
        size = reply.length
        while received <= MAX_BYTES and (block := reply.read(2**16)):
            file.write(block)
            digest.update(block)
            received += len(block)
            if on_bytes:
                on_bytes(remote.name, received, size)
    if size is not None and received < size:
        raise _WrongContentError(f"cut off after {received:,} of {size:,} bytes")
    if digest.hexdigest() != remote.md5:
        raise _WrongContentError("wrong checksum, so perhaps an error page")
