"""Running a pretrained network with its own preprocessing.

Only transformers' own architectures are built, so no code of a repository runs. That is also why
sentence-transformers is not used: it imports the classes that a model's files name.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...errors import InputError
from .hub import Files, Kind

SAFELY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
MAX_TOKENS, MAX_CHARACTERS_IN_A_TOKEN = 512, 50
POOLING_ONLY = ("Transformer", "Pooling", "Normalize")


class Network:
    """Called on a batch of texts or RGB images, it gives a vector of unit length for each."""

    batch_size: int
    example: Any

    def __init__(self, files: Files, device: torch.device) -> None:
        from transformers import AutoModel

        options: dict[str, Any] = {
            "use_safetensors": True,
            "output_loading_info": True,
            "dtype": torch.float32,
        }
        try:  # named here, since a config may name a kernel to download
            loaded = AutoModel.from_pretrained(
                files.folder, attn_implementation="sdpa", **options, **SAFELY
            )
        except ValueError:
            loaded = AutoModel.from_pretrained(
                files.folder, attn_implementation="eager", **options, **SAFELY
            )
        missing = loaded[1]["missing_keys"]
        if untrained := [key for key in missing if "pooler" not in key and "mask_token" not in key]:
            raise ValueError(f"its file lacks {min(untrained)}")
        self.model, self.device = loaded[0].to(device).eval(), device
        self.has_pooler = not any("pooler" in key for key in missing)

    def __call__(self, items: Sequence[Any]) -> Tensor:
        with torch.inference_mode():
            return F.normalize(self._pooled(items).flatten(1).float(), dim=1).cpu()

    def _pooled(self, items: Sequence[Any]) -> Tensor:
        raise NotImplementedError


class TextNetwork(Network):
    batch_size, example = 32, "a"

    def __init__(self, files: Files, device: torch.device) -> None:
        from transformers import AutoTokenizer

        steps = [step["type"].rpartition(".")[2] for step in files.settings("modules.json")]
        if others := [step for step in steps if step not in POOLING_ONLY]:
            raise ValueError(f"it has a {others[0]} module")
        super().__init__(files, device)
        self.model = getattr(self.model, "text_model", self.model)
        if self.model.config.is_encoder_decoder:
            self.model = self.model.get_encoder()
        self.tokenizer = AutoTokenizer.from_pretrained(files.folder, padding_side="right", **SAFELY)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.pooling = files.settings("1_Pooling/config.json")
        positions = getattr(self.model.config, "max_position_embeddings", MAX_TOKENS)
        usual = min(self.tokenizer.model_max_length, positions, MAX_TOKENS)
        self.length = files.settings("sentence_bert_config.json").get("max_seq_length") or usual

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
    batch_size, example = 8, Image.new("RGB", (64, 64))

    def __init__(self, files: Files, device: torch.device, side: int | None) -> None:
        from transformers import AutoImageProcessor

        super().__init__(files, device)
        self.model, self.side = getattr(self.model, "vision_model", self.model), side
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


def load(files: Files, kind: Kind, device: torch.device, side: int | None) -> tuple[Network, int]:
    """The network, and the length of its vectors."""
    try:
        with _quietly():
            network = (
                TextNetwork(files, device) if kind == "text" else ImageNetwork(files, device, side)
            )
            return network, network([network.example]).shape[1]
    except InputError:
        raise
    except Exception as error:  # transformers raises errors of every kind
        reason = " ".join(str(error).split())[:200]
        if "trust_remote_code" in str(error):
            reason = "it needs code from its repository, which is never run"
        remedy = "Try another --image-size, or another" if side else "Choose another"
        raise InputError(
            f"Cannot use {files.name!r} to encode {kind}s: {reason.rstrip('.')}. {remedy} encoder."
        ) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would list the unused weights of a model's own head."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
