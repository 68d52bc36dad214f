"""What a model remembers of an encoder, and running the encoders of one command."""

import hashlib
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...devices import resolve_device
from ...errors import InputError, require_count
from ...networks.recursion import Progress
from . import cache
from .hub import Files, Kind
from .networks import Network, load

MOST_BYTES_IN_MEMORY = 2**24
MAX_IMAGE_SIZE = 1024


@dataclass(frozen=True)
class Encoder:
    """It holds no weights. Their `digest` identifies them, wherever they are kept."""

    kind: Kind
    name: str = field(compare=False)
    revision: str | None = field(compare=False)
    digest: str
    width: int
    image_size: int | None = None


def layer_gain(width: int) -> float:
    """What gives a vector of unit length entries of about 1, as a network's layers expect."""
    return width**0.5


@dataclass
class Embedder:
    """`names` are the encoders that the user gave: for new columns, or a new place for old ones."""

    names: Sequence[str] = ()
    image_size: int | None = None
    cache: Path | None = None
    device: str = "cpu"
    progress: Progress | None = None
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
        """For a new column. One that reads only this kind comes before one that reads both."""
        suited = sorted((f for f in self._given if kind in f.kinds), key=lambda f: len(f.kinds))
        if not suited:
            return None
        files, side = suited[0], self.image_size if kind == "image" else None
        network, width = load(files, kind, resolve_device(self.device), side)
        encoder = Encoder(kind, files.name, files.revision, files.digest, width, side)
        self._networks[encoder] = network
        return encoder

    def require_in_use(self, encoders: Sequence[Encoder]) -> None:
        """An option that would have no effect is a mistake."""
        for files in self._given:
            if any(encoder.digest == files.digest for encoder in encoders):
                continue
            if rivals := [encoder for encoder in encoders if encoder.kind in files.kinds]:
                raise _other_weights(files, rivals[0])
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
        """One for each key, which is a text or an image's hash. An empty key gets zeros.

        `item` gives what to encode for the key at some place.
        """
        vectors, salt = _zeros(len(keys), encoder.width), f"{encoder.digest} {encoder.image_size} "

        def cache_key(at: int) -> bytes:
            return hashlib.sha256(
                f"{salt}{encoder.kind} {keys[at]}".encode(errors="replace")
            ).digest()

        with cache.opened(self.cache) as store:
            needed = []
            for at in (at for at, key in enumerate(keys) if key):
                if store and (known := store.get(cache_key(at), encoder.width)) is not None:
                    vectors[at] = known
                else:
                    needed.append(at)
            needed.sort(key=lambda at: len(keys[at]))  # so that a batch of texts has little padding
            size = self._network(encoder).batch_size if needed else 1
            for done in range(0, len(needed), size):
                places = needed[done : done + size]
                vectors[places] = found = self._network(encoder)([*map(item, places)]).numpy()
                if not np.isfinite(found).all():
                    raise InputError(
                        f"{encoder.name!r} gives NaN or infinity. Choose another encoder."
                    )
                if store:
                    store.put([*map(cache_key, places)], found)
                if self.progress:
                    self.progress("encode", done + len(places), len(needed), math.nan)
        return vectors

    def _network(self, encoder: Encoder) -> Network:
        if encoder not in self._networks:
            moved = (files for files in self._given if files.digest == encoder.digest)
            files = next(moved, None) or Files.find(encoder.name, encoder.revision)
            if files.digest != encoder.digest:
                raise _other_weights(files, encoder)
            device = resolve_device(self.device)
            self._networks[encoder], _ = load(files, encoder.kind, device, encoder.image_size)
        return self._networks[encoder]


def _other_weights(files: Files, encoder: Encoder) -> InputError:
    revision = f" at revision {encoder.revision[:12]}" if encoder.revision else " as it was then"
    remedy = "Drop --encoder" if encoder.revision else "Give a folder with those as --encoder"
    return InputError(
        f"{files.name!r} has other weights than the model learned with, which are those of "
        f"{encoder.name!r}{revision}. {remedy}, or start a new model."
    )


def _zeros(rows: int, width: int) -> np.ndarray:
    """A large array lies in a temporary file, so that memory need not hold it."""
    if 4 * rows * width <= MOST_BYTES_IN_MEMORY:
        return np.zeros((rows, width), np.float32)
    with tempfile.TemporaryFile() as file:
        for _ in range(rows):  # written out, so that a full disk is an error and not a crash
            file.write(bytes(4 * width))
        file.flush()
        return np.memmap(file, np.float32, "r+", shape=(rows, width))
