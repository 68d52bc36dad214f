"""Tiny random networks stand in for the real encoders, offline."""

import pytest
import torch
from content import FILLER, TOPICS

from pyro_vcl.own_data.pretrained import networks


@pytest.fixture(autouse=True)
def small_heads(few_units, monkeypatch):
    monkeypatch.setattr("pyro_vcl.exact.basis.EMBEDDING_FEATURES", 120)
    monkeypatch.setattr("pyro_vcl.own_data.encoders.batches.NGRAM_INPUTS", 256)
    monkeypatch.delenv("PYRO_VCL_CACHE", raising=False)


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    import transformers as t

    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("encoders")
    size = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *" ".join([FILLER, *TOPICS.values()]).split(),
    ]
    config = t.BertConfig(vocab_size=len(words), intermediate_size=8, **size)
    t.BertModel(config).save_pretrained(root / "text")
    t.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(root / "text")
    config = t.ViTConfig(image_size=32, patch_size=8, intermediate_size=8, **size)
    t.ViTForImageClassification(config).save_pretrained(root / "image")
    t.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(root / "image")
    return root


@pytest.fixture
def encoded(monkeypatch):
    """Everything that reaches an encoder, but for its trial on loading."""
    items, call = [], networks.Network.__call__

    def counting(network, batch):
        items.extend(item for item in batch if item is not network.example)
        return call(network, batch)

    monkeypatch.setattr(networks.Network, "__call__", counting)
    return items
