"""Finding a pretrained network's files, on Hugging Face or in a folder."""

import hashlib
import json
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self

from ...errors import InputError
from ...files import user_path

Kind = Literal["text", "image"]
RECOMMENDED = {"text": "sentence-transformers/all-MiniLM-L6-v2", "image": "facebook/dinov2-small"}
# Only these are fetched, so no code and no pickle ever is.
WEIGHTS = "model*.safetensors"
FETCHED = [WEIGHTS, "*_Dense/model.safetensors", "*.json", "*.txt", "*.model"]
OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]
TOKENIZERS = ("tokenizer.json", "tokenizer_config.json", "vocab.txt")
# What shapes a vector besides the weights. Models store a hash of these, so the list is fixed.
SETTINGS = (
    "config.json",
    "config_sentence_transformers.json",
    "modules.json",
    "preprocessor_config.json",
    "sentence_*_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
PROCESSOR, TEMPLATE = "processor_config.json", "chat_template.jinja"  # hashed apart from those
VERSION_STAMPS = ("__version__", "transformers_version")


@dataclass(frozen=True)
class Files:
    """An encoder's files. `name` is its name on the hub, with a `revision`, or a folder's path."""

    name: str
    revision: str | None
    folder: Path

    @classmethod
    def find(cls, name: str, revision: str | None = None, needs_template: bool = True) -> Self:
        if not find_spec("sentence_transformers"):
            raise InputError(
                f"The encoder {name!r} needs the extra `pretrained`. Run: "
                'pip install "pyro-vcl[pretrained]"'
            )
        folder = user_path(name)
        if not revision and folder.is_dir():
            files = cls(str(folder.resolve()), None, folder.resolve())
        elif folder.is_absolute() or name.startswith((".", "~")) or not name:
            raise InputError(f"There is no encoder's folder at {name}. Give its path as --encoder.")
        else:
            folder = _download(name, revision, [*FETCHED, TEMPLATE] if needs_template else FETCHED)
            files = cls(name, folder.name, folder)
        if not files._has_safetensors():
            raise InputError(
                f"The encoder {name!r} has no model.safetensors with a config.json. Other weights "
                "are pickles, which can run code. Choose another, or convert it."
            )
        return files

    @cached_property
    def digest(self) -> str:
        """The hash of the network's weights."""
        shards = [file_hash(path) for path in sorted(self.folder.glob(WEIGHTS))]
        return shards[0] if len(shards) == 1 else _text_hash("".join(shards))

    @cached_property
    def settings_digest(self) -> str:
        """The hash of its pooling, prompts, casing and preprocessing, and of any later layers."""
        modules = [self.folder / module["path"] for module in self.modules[1:]]
        paths = [path for pattern in SETTINGS for path in sorted(self.folder.glob(pattern))]
        settings = [self.json(path) for path in paths + [m / "config.json" for m in modules]]
        for document in settings:
            if isinstance(document, dict):
                for stamp in VERSION_STAMPS:
                    document.pop(stamp, None)
        layers = [file_hash(path) for module in modules for path in module.glob(WEIGHTS)]
        return _text_hash(json.dumps([settings, layers], sort_keys=True))

    @cached_property
    def processor_digest(self) -> str:
        """The hash of its processor's settings and its chat template, or nothing if it has none."""
        template = self.folder / TEMPLATE
        parts = [self.json(PROCESSOR), template.is_file() and file_hash(template)]
        return _text_hash(json.dumps(parts, sort_keys=True)) if any(parts) else ""

    @cached_property
    def modules(self) -> list[dict[str, str]]:
        """The steps of a sentence encoder, each with a `type` and a `path`. Others have none."""
        try:
            listed = self.json("modules.json")
            return [{key: str(module[key]) for key in ("type", "path")} for module in listed]
        except (KeyError, TypeError):
            raise InputError(f"{self.folder}/modules.json is damaged. Fetch it again.") from None

    @cached_property
    def kinds(self) -> list[Kind]:
        """What it can encode."""
        kinds: list[Kind] = []
        if any((self.folder / name).is_file() for name in TOKENIZERS):
            kinds.append("text")
        is_timm = "pretrained_cfg" in self.json("config.json")
        has_processor = "image_processor" in self.json(PROCESSOR)
        if is_timm or has_processor or self.json("preprocessor_config.json"):
            kinds.append("image")
        return kinds

    def json(self, name: str | Path) -> Any:
        """A JSON file's contents, which are empty if there is no such file."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Fetch it again.") from None

    def _has_safetensors(self) -> bool:
        config = self.json("config.json")
        if not config or not any(self.folder.glob(WEIGHTS)):
            return False
        # transformers opens any file that the config or an index names, even a pickle.
        named = [*self.json("model.safetensors.index.json").get("weight_map", {}).values()]
        named.append(config.get("transformers_weights") or WEIGHTS)
        return all(name.endswith(".safetensors") for name in named)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    snapshot = partial(
        snapshot_download,
        name,
        revision=revision,
        allow_patterns=patterns,
        ignore_patterns=OTHER_RUNTIMES,
    )
    copy = None
    with suppress(OSError, ValueError):
        copy = Path(snapshot(local_files_only=True))
    is_here = copy is not None and any(copy.glob(WEIGHTS))
    if copy and is_here and revision:  # a revision never changes, so the hub need not be asked
        return copy
    is_quiet = is_here or not sys.stderr.isatty()
    if hides_bars := is_quiet and not utils.are_progress_bars_disabled():
        utils.disable_progress_bars()
    try:
        return Path(snapshot())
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
    finally:
        if hides_bars:
            utils.enable_progress_bars()
