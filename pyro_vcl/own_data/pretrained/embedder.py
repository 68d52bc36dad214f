"""What a model remembers of an encoder, and running the encoders of one command."""

import hashlib
import math
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...core.history import Progress
from ...devices import resolve_device
from ...errors import InputError, require_count
from ...files import NO_GROUP, make_private
from .hub import Files, Kind
from .networks import Network, load

MOST_BYTES_IN_MEMORY = 2**24
MAX_IMAGE_SIZE = 1024
CACHE_FILE = "vectors-1.sqlite"  # the number is the version of its layout
LOCK_WAIT_SECONDS = 60


@dataclass(frozen=True)
class Encoder:
    """What a model stores of its encoder: no weights, but hashes that identify it anywhere.

    `digest` is the hash of its weights, and `settings` that of its pooling, prompts, casing and
    preprocessing. With no `settings`, a `TokenNetwork` encodes text, and ignores most of those.
    `processor` is that of its processor's files, which count for nothing if it is `None`.
    """

    kind: Kind
    name: str = field(compare=False)
    revision: str | None = field(compare=False)
    digest: str
    width: int
    image_size: int | None = None
    settings: str | None = None
    processor: str | None = None

    def is_in(self, files: Files) -> bool:
        return (
            files.digest == self.digest
            and self.settings in (None, files.settings_digest)
            and self.processor in (None, files.processor_digest)
        )

    def cache_key(self, key: str) -> bytes:
        identity = self.digest + (self.settings or "") + (self.processor or "")
        text = f"{identity} {self.image_size} {self.kind} {key}"
        return hashlib.sha256(text.encode(errors="replace")).digest()


def layer_gain(width: int) -> float:
    """The factor that scales a unit vector to entries of about 1, as dense layers expect."""
    return width**0.5


@dataclass
class Embedder:
    """Loads and runs the encoders of one model. Pickled estimators hold these fields by name.

    `names` are the encoders that the user gave, either for new columns or because a stored
    encoder has moved. With `is_plain`, a new column's encoder gets no `settings`.
    """

    names: Sequence[str] = ()
    image_size: int | None = None
    cache: Path | None = None
    device: str = "cpu"
    progress: Progress | None = None
    is_plain: bool = False
    _networks: dict[Encoder, Network] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.image_size is not None:
            require_count("--image-size", self.image_size, least=16)
            if self.image_size > MAX_IMAGE_SIZE:
                raise InputError(f"--image-size can be at most {MAX_IMAGE_SIZE}. Try 224.")

    @cached_property
    def _given(self) -> list[Files]:
        return [Files.find(name) for name in self.names]

    def chosen(self, kind: Kind) -> Encoder | None:
        """The given encoder for a new column, preferring one that reads only this kind."""
        suited = [files for files in self._given if kind in files.kinds]
        if not suited:
            return None
        files = min(suited, key=lambda files: len(files.kinds))
        side = self.image_size if kind == "image" else None
        network, width = load(files, kind, resolve_device(self.device), side, self.is_plain)
        hashes = () if self.is_plain else (files.settings_digest, files.processor_digest)
        encoder = Encoder(kind, files.name, files.revision, files.digest, width, side, *hashes)
        self._networks[encoder] = network
        return encoder

    def require_in_use(self, encoders: Sequence[Encoder]) -> None:
        """Refuse an --encoder or an --image-size that would have no effect on these encoders."""
        for files in self._given:
            if any(encoder.is_in(files) for encoder in encoders):
                continue
            for encoder in encoders:
                if encoder.kind in files.kinds:
                    raise _other_encoder(files, encoder)
            flags = " or ".join(f"--{kind}" for kind in files.kinds) or "--text or --image"
            raise InputError(
                f"No column is read by the encoder {files.name!r}. Name one with {flags}, in a "
                "model's first batch or with --add-columns."
            )
        if self.image_size and self.image_size not in [encoder.image_size for encoder in encoders]:
            raise InputError("--image-size is set once, with an image --encoder. Drop it.")

    def vectors(
        self, encoder: Encoder, keys: Sequence[str], item: Callable[[int], Any]
    ) -> np.ndarray:
        """A vector for each key, which is a text or an image's hash. An empty key gets zeros.

        `item(row)` gives the text or image of `keys[row]`, and is called only if it is not cached.
        """
        vectors = _zeros(len(keys), encoder.width)
        with open_cache(self.cache) as store:
            needed = []
            for row in np.flatnonzero([bool(key) for key in keys]).tolist():
                known = store.get(encoder.cache_key(keys[row]), encoder.width) if store else None
                if known is None:
                    needed.append(row)
                else:
                    vectors[row] = known
            if not needed:
                return vectors
            needed.sort(key=lambda row: len(keys[row]))  # so that a batch has little padding
            network = self._network(encoder)
            for done in range(0, len(needed), network.batch_size):
                rows = needed[done : done + network.batch_size]
                found = network([item(row) for row in rows]).numpy()
                if not np.isfinite(found).all():
                    raise InputError(
                        f"{encoder.name!r} gives NaN or infinity. Choose another encoder."
                    )
                vectors[rows] = found
                if store:
                    store.put([encoder.cache_key(keys[row]) for row in rows], found)
                if self.progress:
                    self.progress("encode", done + len(rows), len(needed), math.nan)
        return vectors

    def _network(self, encoder: Encoder) -> Network:
        if encoder not in self._networks:
            given = [files for files in self._given if encoder.is_in(files)]
            # A template that the model learned without would change its vectors.
            stored = encoder.name, encoder.revision, bool(encoder.processor)
            files = given[0] if given else Files.find(*stored)
            if not encoder.is_in(files):
                raise _other_encoder(files, encoder)
            device = resolve_device(self.device)
            self._networks[encoder], _ = load(
                files, encoder.kind, device, encoder.image_size, encoder.settings is None
            )
        return self._networks[encoder]


def _other_encoder(files: Files, encoder: Encoder) -> InputError:
    what = "weights"
    if files.digest == encoder.digest:
        what = "settings (pooling, prompts, casing or preprocessing)"
    revision = f" at revision {encoder.revision[:12]}" if encoder.revision else " as it was then"
    remedy = "Drop --encoder" if encoder.revision else "Give a folder with those as --encoder"
    return InputError(
        f"{files.name!r} has other {what} than the model learned with, which are those of "
        f"{encoder.name!r}{revision}. {remedy}, or start a new model."
    )


def _zeros(rows: int, width: int) -> np.ndarray:
    """An array of zeros. A large one is kept in a temporary file, not in memory."""
    if 4 * rows * width <= MOST_BYTES_IN_MEMORY:
        return np.zeros((rows, width), np.float32)
    with tempfile.TemporaryFile() as file:
        for _ in range(rows):  # a sparse file would crash the process when the disk filled
            file.write(bytes(4 * width))
        file.flush()
        return np.memmap(file, np.float32, "r+", shape=(rows, width))


class Cache(sqlite3.Connection):
    """Vectors that have been computed before, in a file that processes can share."""

    def get(self, key: bytes, width: int) -> np.ndarray | None:
        """The stored vector, unless its size or its length shows that it is damaged."""
        row = self.execute("SELECT vector FROM vectors WHERE key = ?", [key]).fetchone()
        if row is None or len(row[0]) != 4 * width:
            return None
        vector = np.frombuffer(row[0], "<f4")
        return vector if abs(np.linalg.norm(vector) - 1) < 1e-3 else None

    def put(self, keys: Sequence[bytes], vectors: np.ndarray) -> None:
        """Each batch is committed, so an interrupted run keeps its work."""
        with self:
            rows = zip(keys, map(bytes, vectors.astype("<f4")), strict=True)
            self.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)


@contextmanager
def open_cache(folder: Path | None) -> Iterator[Cache | None]:
    if folder is None:
        yield None
        return
    try:
        # A vector can reveal its text, and the folder may have been there, open to all.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not (folder / CACHE_FILE).exists():
            (folder / CACHE_FILE).touch(0o600)
        make_private(folder / CACHE_FILE, frozenset({("", NO_GROUP)}))
    except OSError as error:
        raise InputError(
            f"Cannot make the cache {folder}: {error.strerror}. Check --cache."
        ) from None
    try:
        with closing(Cache(folder / CACHE_FILE, LOCK_WAIT_SECONDS)) as cache:
            cache.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
            yield cache
    except sqlite3.Error as error:
        raise InputError(
            f"Cannot use the cache {folder / CACHE_FILE}: {error}. Delete it, or drop --cache."
        ) from None
