"""Finding a pretrained network's files, on Hugging Face or in a folder."""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self

from ...errors import InputError

Kind = Literal["text", "image"]
RECOMMENDED = {"text": "sentence-transformers/all-MiniLM-L6-v2", "image": "facebook/dinov2-small"}
# No code and no pickles are ever fetched.
WEIGHTS, SETTINGS = ["model*.safetensors"], ["*.json", "*.txt", "*.model"]
OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]
TOKENIZERS = ("tokenizer.json", "tokenizer_config.json", "vocab.txt")


@dataclass(frozen=True)
class Files:
    """`name` is a model's on the hub, with the `revision` that it had, or a folder's full path."""

    name: str
    revision: str | None
    folder: Path

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        if not all(map(find_spec, ("transformers", "huggingface_hub"))):
            raise InputError(
                f"The encoder {name!r} needs the extra `pretrained`. Run: "
                'pip install "pyro-vcl[pretrained]"'
            )
        if not revision and (folder := Path(name).expanduser()).is_dir():
            files = cls(str(folder.resolve()), None, folder.resolve())
        elif Path(name).is_absolute() or name.startswith((".", "~")) or not name:
            raise InputError(f"There is no encoder's folder at {name}. Give its path as --encoder.")
        else:
            folder = _downloaded(name, revision)
            files = cls(name, folder.name, folder)
        if not files._matching(WEIGHTS) or not files.settings("config.json"):
            raise InputError(
                f"The encoder {name!r} has no model.safetensors with a config.json. Other weights "
                "are pickles, which can run code. Choose another, or convert it."
            )
        return files

    @cached_property
    def digest(self) -> str:
        """Of the weights."""
        return _digest(self._matching(WEIGHTS))

    @cached_property
    def kinds(self) -> list[Kind]:
        is_timm = "pretrained_cfg" in self.settings("config.json")
        reads: dict[Kind, bool] = {
            "text": any((self.folder / name).is_file() for name in TOKENIZERS),
            "image": is_timm or bool(self.settings("preprocessor_config.json")),
        }
        return [kind for kind, does in reads.items() if does]

    def settings(self, name: str) -> Any:
        """A JSON file's contents, which are empty if there is none."""
        try:
            return json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise InputError(
                f"{self.folder / name} is damaged ({error}). Fetch it again."
            ) from None

    def _matching(self, patterns: Iterable[str]) -> list[Path]:
        return sorted(path for pattern in patterns for path in self.folder.glob(pattern))


def _digest(paths: Iterable[Path]) -> str:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return (
        digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    )


@contextmanager
def _bars_shown(are_wanted: bool) -> Iterator[None]:
    from huggingface_hub import utils

    if are_wanted or utils.are_progress_bars_disabled():
        yield
        return
    utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.enable_progress_bars()


def _local_copy(name: str, revision: str | None, patterns: dict[str, Any]) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, revision=revision, local_files_only=True, **patterns))
    except (OSError, ValueError):
        return None
    return folder if any(folder.glob(WEIGHTS[0])) else None


def _downloaded(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    patterns: Any = {"allow_patterns": WEIGHTS + SETTINGS, "ignore_patterns": OTHER_RUNTIMES}
    if (copy := _local_copy(name, revision, patterns)) and revision:  # which never changes
        return copy
    try:
        with _bars_shown(not copy and sys.stderr.isatty()):
            return Path(snapshot_download(name, revision=revision, **patterns))
    except Exception as error:  # the hub's client and its HTTP library share no base class
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        is_unknown = getattr(response, "status_code", 0) in (401, 403, 404)
        if is_unknown or isinstance(error, errors.HFValidationError):
            raise InputError(
                f"{name!r} is neither a folder nor a model that Hugging Face lets you read. Check "
                f"the name: such as {RECOMMENDED['text']} for text, or {RECOMMENDED['image']} for "
                "images. A private model needs HF_TOKEN."
            ) from None
        if isinstance(error, OSError) and error.filename:
            raise  # a full disk, say
        raise InputError(
            f"Cannot reach Hugging Face to fetch {name!r}, and there is no copy here. Connect, or "
            "download it elsewhere and give its folder as --encoder."
        ) from None
