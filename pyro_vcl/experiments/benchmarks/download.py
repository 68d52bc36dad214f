"""Fetching a data set's files with pooch, from each mirror in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.client import IncompleteRead
from pathlib import Path
from typing import Any

from ...errors import VCLError

CONNECT_SECONDS, STALL_SECONDS = 5, 60
RETRIES = 2

OnBytes = Callable[[str, int, int | None], None]


@dataclass(frozen=True)
class Remote:
    """A file, and the address of each mirror that has it."""

    name: str
    urls: Sequence[str]
    md5: str


@dataclass
class _Progress:
    """The part of tqdm's interface through which pooch reports bytes."""

    name: str
    on_bytes: OnBytes
    total: int = 0  # pooch sets it, to 0 if the server does not say
    received: int = 0

    def update(self, count: int) -> None:
        self.received += count
        if self.total:  # pooch counts the last chunk as a whole one
            self.received = min(self.received, self.total)
        self.on_bytes(self.name, self.received, self.total or None)

    def reset(self) -> None:
        """Nothing to do: pooch calls this, and `close`, when a transfer ends."""

    close = reset


def download(files: Sequence[Remote], folder: Path, on_bytes: OnBytes | None = None) -> None:
    """Fetch the files that `folder` lacks. Each appears only once its checksum has matched."""
    files = [remote for remote in files if not (folder / remote.name).is_file()]
    for number, remote in enumerate(files):
        failures = []
        for url in remote.urls:
            try:
                _fetch(url, remote, folder, on_bytes)
                break
            except (OSError, ValueError) as error:
                failures.append(f"  {url}: {_reason(error)}")
        else:
            missing = ", ".join(file.name for file in files[number:])
            remedy = (
                f"Put {missing} in {folder}, or name the folder that has the data with --data-dir "
                "or PYRO_VCL_DATA. The benchmark split-digits needs no download."
            )
            raise VCLError("\n".join([f"Could not download {remote.name}:", *failures, remedy]))


def _fetch(url: str, remote: Remote, folder: Path, on_bytes: OnBytes | None) -> None:
    import pooch  # slow to import

    def transfer(*arguments: Any) -> None:
        """One attempt, with a count of bytes that starts from zero."""
        pooch.HTTPDownloader(
            progressbar=_Progress(remote.name, on_bytes) if on_bytes else False,
            chunk_size=2**16,
            timeout=(CONNECT_SECONDS, STALL_SECONDS),
            headers={"User-Agent": "pyro-vcl", "Accept-Encoding": "identity"},
        )(*arguments)

    pooch.get_logger().setLevel("WARNING")  # or it would print over the progress bar
    source = pooch.Pooch(
        folder,
        base_url="",
        registry={remote.name: f"md5:{remote.md5}"},
        urls={remote.name: url},
        retry_if_failed=RETRIES,
    )
    path = Path(source.fetch(remote.name, downloader=transfer))
    # pooch leaves the file private. Whoever may read the folder should be able to read it.
    path.chmod(folder.stat().st_mode & 0o666)


def _reason(error: BaseException) -> str:
    """The first cause of a failure, which requests wraps in several others."""
    if not isinstance(error, OSError):
        return "wrong checksum, so perhaps an error page"
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, IncompleteRead):
        return "the transfer was cut off"
    return getattr(error, "strerror", None) or str(error).partition(" for url")[0]
