"""Running a pretrained network with its own preprocessing.

Only the libraries' own classes are built, from safetensors, so no code of a repository runs.
"""

import inspect
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...errors import InputError
from .hub import Files, Kind

SAFELY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
# These overrule an encoder's own files, which could ask for a pickle or a kernel from the hub.
WEIGHT_OPTIONS: dict[str, Any] = {
    "dtype": torch.float32,
    "use_safetensors": True,
    "weights_only": True,
    "variant": None,
    "attn_implementation": None,
    "use_kernels": False,
    "kernel_config": None,
}
NEEDS_CODE = "it needs code from its repository, which is never run"
MAX_TOKENS = 512  # for a network that states no limit of its own
MAX_CHARACTERS_IN_A_TOKEN = 50  # so that a huge text is cut before it is tokenized


class Network:
    """Called on a batch of texts or RGB images, it gives a vector of unit length for each."""

    batch_size: int = 32
    example: Any = "a"

    def __call__(self, items: Sequence[Any]) -> Tensor:
        with torch.inference_mode():
            return F.normalize(self._pooled(items).flatten(1).float(), dim=1).cpu()

    def _pooled(self, items: Sequence[Any]) -> Tensor:
        raise NotImplementedError


def _transformer(files: Files) -> tuple[Any, bool]:
    """The network, and whether its pooler is trained. Other missing weights are an error."""
    from transformers import AutoModel

    model, report = AutoModel.from_pretrained(
        files.folder, output_loading_info=True, **WEIGHT_OPTIONS, **SAFELY
    )
    missing = report["missing_keys"]  # transformers has filled these with random numbers
    needed = [key for key in missing if not re.search("pooler|mask_token|^decoder", key)]
    if needed:
        raise ValueError(f"its file lacks {min(needed)}")
    return model.eval(), not any("pooler" in key for key in missing)


class SentenceNetwork(Network):
    """A model of sentence-transformers, with its own pooling, default prompt and casing."""

    def __init__(self, files: Files, device: torch.device) -> None:
        from sentence_transformers import SentenceTransformer

        _require_safe_modules(files)
        _transformer(files)  # sentence-transformers does not report missing weights
        self.model = SentenceTransformer(
            str(files.folder),
            device=str(device),
            model_kwargs=dict(WEIGHT_OPTIONS),
            processor_kwargs={"padding_side": "right"},  # so that padding moves no token
            **SAFELY,
        )
        tokenizer = self.model.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def _pooled(self, items: Sequence[str]) -> Tensor:
        limit = MAX_CHARACTERS_IN_A_TOKEN * (self.model.max_seq_length or MAX_TOKENS)
        # A bare string that looks like the address of an image could be fetched as one.
        texts: Any = [{"text": text[:limit]} for text in items]
        return self.model.encode(texts, convert_to_tensor=True, show_progress_bar=False)


def _require_safe_modules(files: Files) -> None:
    """sentence-transformers imports what an encoder's files name, and may load pickles."""
    if files.json("adapter_config.json"):
        raise ValueError("it has an adapter that is not merged into its weights")
    for place, module in enumerate(files.modules):
        package, kind = module["type"].split(".")[0], module["type"].split(".")[-1]
        if package != "sentence_transformers":
            raise ValueError(NEEDS_CODE)
        allowed = ("Pooling", "Dense", "Normalize") if place else ("Transformer",)
        if kind not in allowed:
            raise ValueError(f"it has a {kind} module")
        folder = files.folder / module["path"]
        if kind == "Transformer" and folder != files.folder:
            raise ValueError(f"its network is in the subfolder {module['path']}")
        if kind == "Dense" and not (folder / "model.safetensors").is_file():
            raise ValueError("its Dense module has no model.safetensors, and pickles can run code")
        activation = files.json(folder / "config.json").get("activation_function", "torch.nn.")
        if kind == "Dense" and not activation.startswith("torch.nn."):
            raise ValueError(NEEDS_CODE)


class TokenNetwork(Network):
    """Any other network for text: the mean of its tokens, or else its first or its last.

    Stored models rely on its results, so those must not change.
    """

    def __init__(self, files: Files, device: torch.device) -> None:
        from transformers import AutoTokenizer

        model, _ = _transformer(files)
        self.device = device
        self.model = getattr(model, "text_model", model).to(device)
        if self.model.config.is_encoder_decoder:
            self.model = self.model.get_encoder()
        self.tokenizer = AutoTokenizer.from_pretrained(files.folder, padding_side="right", **SAFELY)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.pooling = files.json("1_Pooling/config.json")
        positions = getattr(self.model.config, "max_position_embeddings", MAX_TOKENS)
        usual = min(self.tokenizer.model_max_length, positions, MAX_TOKENS)
        self.length = files.json("sentence_bert_config.json").get("max_seq_length") or usual

    def _pooled(self, items: Sequence[str]) -> Tensor:
        texts = [text[: MAX_CHARACTERS_IN_A_TOKEN * self.length] for text in items]
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self.length, return_tensors="pt"
        ).to(self.device)
        states, mask = self.model(**tokens).last_hidden_state, tokens["attention_mask"]
        mode = self.pooling.get("pooling_mode")
        if mode == "cls" or self.pooling.get("pooling_mode_cls_token"):
            return states[:, 0]
        if mode == "lasttoken" or self.pooling.get("pooling_mode_lasttoken"):
            return states[torch.arange(len(states), device=self.device), mask.sum(1) - 1]
        return (states * mask[..., None]).sum(1)


class ImageNetwork(Network):
    """A network for images, which are resized to `side` pixels if that is given."""

    batch_size = 8
    example = Image.new("RGB", (64, 64))

    def __init__(self, files: Files, device: torch.device, side: int | None) -> None:
        from transformers import AutoImageProcessor

        model, self.has_pooler = _transformer(files)
        self.model = getattr(model, "vision_model", model).to(device)
        self.device, self.side = device, side
        self.processor = AutoImageProcessor.from_pretrained(files.folder, **SAFELY)
        can_stretch = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if side and can_stretch else {}

    def _pooled(self, items: Sequence[Image.Image]) -> Tensor:
        pixels = self.processor(images=list(items), return_tensors="pt")["pixel_values"].float()
        if self.side and pixels.shape[2:] != (self.side, self.side):
            pixels = F.interpolate(pixels, self.side, mode="bilinear", antialias=True)
        output = self.model(pixel_values=pixels.to(self.device), **self.options)
        if self.has_pooler and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output
        states = output.last_hidden_state
        return states[:, 0] if states.ndim == 3 else states.mean((2, 3))


def load(
    files: Files, kind: Kind, device: torch.device, side: int | None, is_plain: bool = False
) -> tuple[Network, int]:
    """The network, and the length of its vectors."""
    network: Network
    try:
        with _quietly():
            if kind == "image":
                network = ImageNetwork(files, device, side)
            elif files.modules and not is_plain:
                network = SentenceNetwork(files, device)
            else:
                network = TokenNetwork(files, device)
            return network, network([network.example]).shape[1]
    except InputError:
        raise
    except Exception as error:  # transformers raises errors of every kind
        reason = " ".join(str(error).split())[:200]
        if "trust_remote_code" in str(error):
            reason = NEEDS_CODE
        remedy = "Try another --image-size, or another" if side else "Choose another"
        raise InputError(
            f"Cannot use {files.name!r} to encode {kind}s: {reason.rstrip('.')}. {remedy} encoder."
        ) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep the libraries from listing unused weights and settings while they load."""
    from transformers.utils import logging as transformers_logging

    loggers = [logging.getLogger(name) for name in ("transformers", "sentence_transformers")]
    with ExitStack() as restore:
        for logger in loggers:
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if transformers_logging.is_progress_bar_enabled():
            restore.callback(transformers_logging.enable_progress_bar)
            transformers_logging.disable_progress_bar()
        yield
