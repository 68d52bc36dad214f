"""A text's vector, and the settings of sentence-transformers that decide it."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from content import sentence_encoder, tickets
from safetensors.torch import save_file

import pyro_vcl as vcl
from pyro_vcl.own_data.pretrained import embedder
from pyro_vcl.own_data.pretrained.hub import Files


def vectors_from(folder, texts, cache=None):
    ours = embedder.Embedder([str(folder)], cache=cache)
    return ours.vectors(ours.chosen("text"), texts, texts.__getitem__)


def test_a_texts_vector_is_its_tokens_mean_whatever_is_beside_it(encoders, monkeypatch):
    import transformers as t

    monkeypatch.setattr(embedder, "MOST_BYTES_IN_MEMORY", 0)
    texts, ours = (
        ["my card is lost today", "", "loan", "app " * 2000],
        embedder.Embedder([str(encoders / "text")]),
    )
    vectors = ours.vectors(ours.chosen("text"), texts, texts.__getitem__)
    model, tokenizer = (
        kind.from_pretrained(encoders / "text") for kind in (t.BertModel, t.BertTokenizer)
    )
    for at in (0, 2):
        mean = model(**tokenizer(texts[at], return_tensors="pt")).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(vectors[at], (mean / mean.norm()).detach(), atol=1e-5)
    assert not vectors[1].any() and np.linalg.norm(vectors[3]) == pytest.approx(1)


def test_a_sentence_encoders_own_settings_count_and_keep_its_cached_vectors_apart(encoders):
    import transformers as t

    model = t.BertModel.from_pretrained(encoders / "text").requires_grad_(False)
    tokenizer = t.BertTokenizer.from_pretrained(encoders / "text")

    def states(text):
        return model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]

    plain = states("[UNK] card")
    cases = [
        ({}, plain.mean(0)),
        ({"pooling": "max"}, plain.amax(0)),
        ({"pooling": "weightedmean"}, torch.arange(1.0, 5) @ plain),
        ({"prompt": "help "}, states("help [UNK] card").mean(0)),
        ({"lower": True}, states("lost card").mean(0)),
    ]
    for number, (settings, expected) in enumerate(cases):
        folder = sentence_encoder(encoders, str(number), **settings)
        found = vectors_from(folder, ["LOST card", "app " * 2000], Path("cache"))[0]
        np.testing.assert_allclose(found, expected / expected.norm(), atol=1e-5)


def test_the_same_weights_with_other_settings_are_another_encoder(encoders):
    folder, batch = sentence_encoder(encoders, "mine"), tickets(0)
    model = vcl.Model(text="message", encoder=folder).learn(batch)
    model.save("model")
    moved = shutil.copytree(folder, Path("moved"))
    stamped = json.loads((moved / "config.json").read_text()) | {"transformers_version": "5.0.0"}
    (moved / "config.json").write_text(json.dumps(stamped, sort_keys=True))
    assert vcl.Model.load("model", encoder=moved).predict(batch).equals(model.predict(batch))
    shutil.rmtree(folder)
    sentence_encoder(encoders, "mine", pooling="cls")
    for given in ((), folder):
        with pytest.raises(vcl.InputError, match="has other settings"):
            vcl.Model.load("model", encoder=given).predict(batch)


@pytest.mark.parametrize("file", ["chat_template.jinja", "processor_config.json"])
def test_a_processors_files_count_for_a_model_that_recorded_them(encoders, file):
    folder = sentence_encoder(encoders, "mine")
    encoder = embedder.Embedder([str(folder)]).chosen("text")
    (folder / file).write_text('{"a": 1}')
    files = Files.find(str(folder))
    assert not encoder.is_in(files) and replace(encoder, processor=None).is_in(files)
    assert replace(encoder, processor=files.processor_digest).cache_key("a") != encoder.cache_key(
        "a"
    )


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_cached_vectors_are_private_in_a_folder_that_is_not(encoders):
    Path("cache").mkdir(0o755)
    vectors_from(encoders / "text", ["card"], Path("cache"))
    assert [path.stat().st_mode & 0o777 for path in Path("cache").iterdir()] == [0o600]


def test_a_format_5_model_keeps_the_vectors_that_it_was_trained_on():
    """Its encoder has max pooling, a default prompt and lower-casing, which its release ignored."""
    folder = Path(__file__).parents[2] / "fixtures" / "format-5" / "sentences"
    rows, expected = pd.read_csv(folder / "rows.csv"), pd.read_csv(folder / "expected.csv")
    vcl.Model.load(folder / "model.safetensors", encoder=folder / "encoder").save("again")
    for path in (folder / "model.safetensors", "again"):
        found = vcl.Model.load(path, encoder=folder / "encoder").predict(rows)
        pd.testing.assert_frame_equal(found, expected, rtol=1e-3, atol=1e-5, check_dtype=False)


def test_a_dense_module_is_read_from_safetensors_only_and_is_part_of_the_identity(encoders):
    folder = sentence_encoder(encoders, "mine", last="Dense")
    (dense := folder / "2_Last").mkdir()
    (dense / "config.json").write_text('{"in_features": 32, "out_features": 2, "bias": false}')
    weights = {"linear.weight": torch.eye(2, 32)}
    torch.save(weights, dense / "pytorch_model.bin")
    with pytest.raises(vcl.InputError, match="pickles can run code"):
        vectors_from(folder, ["card"])
    save_file(weights, dense / "model.safetensors")
    first = vectors_from(folder, ["card"], Path("cache"))
    save_file({"linear.weight": -torch.eye(2, 32)}, dense / "model.safetensors")
    assert first.shape == (1, 2)
    np.testing.assert_allclose(vectors_from(folder, ["card"], Path("cache")), -first, atol=1e-6)
    (dense / "config.json").write_text('{"activation_function": "custom.Activation"}')
    with pytest.raises(vcl.InputError, match="never run"):
        vectors_from(folder, ["card"])
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(vcl.InputError, match="has an adapter"):
        vectors_from(folder, ["card"])


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("modules.json", "sentence_transformers.models.Pooling", "custom.Pooling", "never run"),
        ("modules.json", "Normalize", "LSTM", "it has a LSTM module"),
        ("modules.json", '"type"', '"kind"', "modules.json is damaged"),
        ("config.json", '"num_hidden_layers": 1', '"num_hidden_layers": 2', "its file lacks"),
        ("config.json", "{", '{"transformers_weights": "adapter_model.bin",', "are pickles"),
    ],
)
def test_an_unsafe_or_incomplete_sentence_encoder_is_refused(encoders, file, old, new, message):
    folder = sentence_encoder(encoders, "mine")
    (folder / "custom.py").write_text("open('ran', 'w')")
    (folder / file).write_text((folder / file).read_text().replace(old, new, 1))
    with pytest.raises(vcl.InputError, match=message):
        vectors_from(folder, ["card"])
    assert not Path("ran").exists()
