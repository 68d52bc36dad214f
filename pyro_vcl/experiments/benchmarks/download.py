"""Fetching a data set's files: from each mirror in turn, checked, and only then moved in."""

import hashlib
import http.client
import time
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError

from ...errors import VCLError
from ...files import replacing

# With no network, connecting fails soon. A connection that was made gets far more patience.
CONNECT_SECONDS, STALL_SECONDS = 5, 60
PAUSE_SECONDS = (0, 1, 4)  # before each round of the mirrors
MAX_BYTES = 300_000_000  # the largest file is 169 MB

OnBytes = Callable[[str, int, int | None], None]


@dataclass(frozen=True)
class Remote:
    name: str
    urls: Sequence[str]
    md5: str


class _WrongContentError(Exception):
    pass


class _Patient(urllib.request.AbstractHTTPHandler):
    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> Any:
        class Connection(http_class):
            def connect(self) -> None:
                super().connect()
                self.sock.settimeout(STALL_SECONDS)

        return super().do_open(Connection, req, **options)


class _PatientHttp(_Patient, urllib.request.HTTPHandler):
    pass


class _PatientHttps(_Patient, urllib.request.HTTPSHandler):
    pass


def download(files: Sequence[Remote], folder: Path, on_bytes: OnBytes | None = None) -> None:
    for number, remote in enumerate(files):
        if failures := _from_any_mirror(remote, folder, on_bytes):
            lines = [
                f"Could not download {remote.name}:",
                *(f"  {url}: {getattr(error, 'reason', error)}" for url, error in failures.items()),
                f"Put {', '.join(file.name for file in files[number:])} in {folder}, or name the "
                "folder that has the data with --data-dir or PYRO_VCL_DATA. The benchmark "
                "split-digits needs no download.",
            ]
            raise VCLError("\n".join(lines))


def _from_any_mirror(
    remote: Remote, folder: Path, on_bytes: OnBytes | None
) -> dict[str, Exception]:
    """Each mirror's last failure, or nothing once one has worked."""
    failures: dict[str, Exception] = {}
    for pause in PAUSE_SECONDS:
        urls = [url for url in remote.urls if url not in failures or _may_pass(failures[url])]
        time.sleep(pause if urls else 0)
        for url in urls:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with replacing(folder / remote.name) as scratch:
                    _fetch(url, remote, scratch, on_bytes)
                return {}
            except (OSError, http.client.HTTPException, _WrongContentError) as error:
                failures[url] = error
    return failures


def _may_pass(error: Exception) -> bool:
    """A busy server or a broken transfer is worth another try. No network or no file is not."""
    if isinstance(error, URLError):
        return isinstance(error, HTTPError) and (error.code >= 500 or error.code in (408, 429))
    return isinstance(error, TimeoutError | ConnectionError | http.client.HTTPException)


def _fetch(url: str, remote: Remote, target: Path, on_bytes: OnBytes | None) -> None:
    digest, received = hashlib.md5(usedforsecurity=False), 0
    request = urllib.request.Request(url, headers={"User-Agent": "pyro-vcl"})
    opener = urllib.request.build_opener(_PatientHttp, _PatientHttps)
    with target.open("wb") as file, opener.open(request, None, CONNECT_SECONDS) as reply:
        size = reply.length
        while received <= MAX_BYTES and (block := reply.read(2**16)):
            file.write(block)
            digest.update(block)
            received += len(block)
            if on_bytes:
                on_bytes(remote.name, received, size)
    if size is not None and received < size:
        raise http.client.HTTPException(f"cut off after {received:,} of {size:,} bytes")
    if digest.hexdigest() != remote.md5:
        raise _WrongContentError("wrong checksum, so perhaps an error page")
