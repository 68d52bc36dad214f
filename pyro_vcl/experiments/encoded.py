"""A benchmark's images, as the vectors of a pretrained encoder."""

import hashlib
import os
from pathlib import Path

import torch
from PIL import Image
from platformdirs import user_cache_path
from torch import Tensor

from ..catalogue import BENCHMARKS
from ..config.run import RunConfig
from ..errors import InputError
from ..networks.rows.batches import Rows
from ..own_data.pretrained.embedder import Embedder, layer_gain
from ..own_data.pretrained.hub import RECOMMENDED, Files
from .benchmarks.tasks import Task
from .monitor import Resources


def embedder_of(config: RunConfig, resources: Resources, is_plain: bool = False) -> Embedder:
    """A benchmark is public, so its vectors are always cached. The user's own are only if asked."""
    folder = os.environ.get("PYRO_VCL_CACHE")
    cache = Path(folder) if folder else None
    if cache is None and config.tasks in BENCHMARKS:
        cache = user_cache_path("pyro-vcl")
    names = [config.encoder] if config.encoder else []
    progress = resources.monitor.step
    return Embedder(names, config.image_size, cache, resources.device, progress, is_plain)


def digest_of(config: RunConfig) -> str | None:
    return Files.find(config.encoder).digest if config.encoder else None


def processor_digest_of(config: RunConfig) -> str | None:
    return Files.find(config.encoder).processor_digest if config.encoder else None


def settings_digest_of(config: RunConfig) -> str | None:
    return Files.find(config.encoder).settings_digest if config.encoder else None


def encoded(tasks: list[Task], embedder: Embedder) -> list[Task]:
    encoder = embedder.chosen("image")
    if encoder is None:
        raise InputError(
            f"{embedder.names[0]!r} does not encode images. Try --encoder {RECOMMENDED['image']}."
        )

    def vectors(rows: Rows) -> Rows:
        x, y = rows
        keys = [hashlib.sha256(image.numpy().tobytes()).hexdigest() for image in x]
        found = embedder.vectors(encoder, keys, lambda at: _photo(x[at]))
        return torch.tensor(found) * layer_gain(encoder.width), y

    return [Task(t.name, t.head, t.classes, vectors(t.train), vectors(t.test)) for t in tasks]


def _photo(image: Tensor) -> Image.Image:
    pixels = (255 * image).round().byte() if image.is_floating_point() else image
    return Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
