"""What every model file shares: safetensors, with one JSON document as its metadata."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .. import __version__
from ..errors import InputError
from ..migrations.models import FORMAT, migrate_model

METADATA_KEY = "pyro_vcl"
CHECKSUM = "sha256"
TABLE_NOTE = "table"
BAD_CONTENTS = (KeyError, IndexError, TypeError, ValueError, AttributeError)


Notes = Mapping[str, Any]
"""Extra JSON in a model's file, so that one atomic write saves it with the model."""


class DamagedModelError(InputError):
    """A model file is cut off, has been altered, or is not ours."""


def _damaged(path: Path, detail: object) -> InputError:
    return DamagedModelError(
        f"{path} is cut off, damaged, or not a pyro-vcl model ({detail}). Restore it from a copy."
    )


def serialise(
    kind: str, document: Mapping[str, Any], tensors: Mapping[str, Tensor], notes: Notes
) -> bytes:
    header = {"format": FORMAT, "written_by": __version__, "kind": kind}
    copies = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    # `default` converts NumPy's scalars. The checksum must see the document as a reader will.
    text = json.dumps({**header, **document, "notes": notes}, default=lambda number: number.item())
    stored = json.loads(text)
    stored[CHECKSUM] = _checksum(stored, copies)
    return safetensors.torch.save(copies, {METADATA_KEY: json.dumps(stored)})


def _checksum(document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """Detects accidental damage. It is no signature, since anyone can compute it again."""
    digest = hashlib.sha256(json.dumps(document).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _from_path(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    with safe_open(path, "pt") as file:
        # Copies: tensors that are mapped from the file would change if it were rewritten.
        return file.metadata() or {}, {n: file.get_tensor(n).clone() for n in file.keys()}  # noqa: SIM118


def _from_bytes(content: bytes) -> tuple[dict[str, str], dict[str, Tensor]]:
    """safetensors reads metadata only from a file. Its header is a length, and then JSON."""
    tensors = safetensors.torch.load(content)
    length = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + length])["__metadata__"], tensors


@dataclass(frozen=True)
class ModelFile:
    """A file's contents, in the newest format."""

    path: Path
    document: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    @torch.inference_mode(False)  # or autograd could not use the tensors
    def read(cls, path: Path, *kinds: str, content: bytes | None = None) -> Self:
        """Read a file of one of these `kinds`, from `content` if its bytes are given."""
        if content is None and not path.is_file():
            raise InputError(f"There is no model file at {path}. Check the path.")
        try:
            metadata, tensors = _from_path(path) if content is None else _from_bytes(content)
            document = json.loads(metadata[METADATA_KEY])
            if CHECKSUM in document and document.pop(CHECKSUM) != _checksum(document, tensors):
                raise _damaged(path, "its checksum does not match")
            migrate_model(path, document, tensors)
            found = document["kind"]
        except InputError:
            raise
        except (SafetensorError, RuntimeError, *BAD_CONTENTS) as error:
            raise _damaged(path, error) from error
        if found not in kinds:
            raise InputError(
                f"{path} holds a {found!s:.20}, not a {kinds[0]}. Use pyro_vcl.{found!s:.20}.load."
            )
        return cls(path, document, tensors)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn whatever goes wrong while using the contents into a message that names the file."""
        try:
            yield
        except InputError as error:
            raise InputError(f"Cannot load {self.path}: {error}") from error
        except BAD_CONTENTS as error:
            raise _damaged(self.path, repr(error)) from error
