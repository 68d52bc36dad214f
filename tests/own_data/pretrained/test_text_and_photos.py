"""Free text and pretrained encoders. Tiny random networks stand in for the real ones, offline."""

import http.server
import io
import json
import os
import pickle
import shutil
import threading
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tables import customers

import pyro_vcl as vcl
from pyro_vcl.exact import solver
from pyro_vcl.own_data.encoders.ngrams import hashed
from pyro_vcl.own_data.pretrained import embedder, networks
from pyro_vcl.own_data.pretrained.hub import RECOMMENDED, Files

TOPICS = {
    "card": "card lost stolen pin chip blocked",
    "loan": "loan rate borrow mortgage repay interest",
    "app": "app login crash password phone update",
}
FILLER = "my the is please help with today"
COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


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


def tickets(seed, topics=tuple(TOPICS), rows=60):
    random = np.random.default_rng(seed)
    labels = random.choice(topics, rows)
    words = [
        [*random.choice(FILLER.split(), 2), *random.choice(TOPICS[t].split(), 3)] for t in labels
    ]
    return pd.DataFrame({"message": map(" ".join, words), "label": labels})


def photos(folder, colours=tuple(COLOURS), count=6, seed=0, side=20):
    random = np.random.default_rng(seed)
    for colour in colours:
        Path(folder, colour).mkdir(parents=True)
        for number in range(count):
            pixels = COLOURS[colour] + random.integers(-25, 25, (side, side, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, colour, f"{number}.png"))
    return Path(folder)


def table_of(result):
    return pd.read_csv(io.StringIO(result.stdout), keep_default_na=False)


def test_ngrams_have_unit_length_and_see_through_case_and_typos():
    usual, loud, typo, other, empty = hashed(
        ["lost my card", "LOST MY CARD", "lost my crad", "借款利率", ""], 4096
    )
    assert usual @ loud == pytest.approx(1) and other @ other == pytest.approx(1)
    assert usual @ typo > 0.5 > 0.1 > abs(usual @ other) and not empty.any()


@pytest.mark.parametrize("way", ["n-grams", "encoder", "network"])
def test_text_is_learned_as_classes_arrive(cli, request, way):
    flags = {"n-grams": [], "network": ["--config new-classes --width 100"]}.get(way)
    flags = ["--encoder", request.getfixturevalue("encoders") / "text"] if flags is None else flags
    for name, frame in {
        "one": tickets(0, ["card", "loan"]),
        "two": tickets(1, ["app"]),
        "test": tickets(2),
    }.items():
        frame.to_csv(f"{name}.csv", index=False)
    cli("learn model one.csv --text message --device cpu", *flags)
    cli("learn model two.csv --device cpu")
    assert json.loads(cli("evaluate model test.csv --json --device cpu").stdout)["accuracy"] > 0.9
    assert "text" in cli("inspect model").stdout
    cli("learn model two.csv --device cpu", fails="same rows")


def test_text_counts_beside_other_columns_and_may_be_empty_or_late():
    def batch(seed):
        frame = customers(seed, 200, True).assign(
            message=(words := tickets(seed, rows=200)).message
        )
        frame.loc[:19, "message"] = None
        return frame.assign(y=frame.y + 3 * (words.label == "card") * frame.message.notna())

    model = vcl.Model("y", regression=True, text="message").learn(batch(0))
    assert model.evaluate(batch(1))["rmse"] < 0.55
    vcl.Model("y", regression=True).learn(customers(2, 10, True)).save("model")
    late = vcl.Model.load("model", text="message").learn(batch(0), add_columns=True)
    assert late.evaluate(batch(1))["rmse"] < 0.55


def test_free_text_and_large_photos_get_told_of_their_flags(cli):
    tickets(0).to_csv("tickets.csv", index=False)
    assert "--text" in cli("learn text tickets.csv").stderr
    result = cli("learn image", photos("large", count=1, side=64), "--epochs 1 --width 2")
    assert f"--encoder {RECOMMENDED['image']}" in result.stderr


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


def sentence_encoder(encoders, name, pooling="mean", prompt="", lower=False, last="Normalize"):
    """The tiny network as a model of sentence-transformers, with a tokenizer that keeps case."""
    folder = shutil.copytree(encoders / "text", Path(name).resolve())
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Last": last}
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    files = {
        "modules.json": [
            {"name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (path, kind) in enumerate(kinds.items())
        ],
        "1_Pooling/config.json": {"embedding_dimension": 32, "pooling_mode": pooling},
        "config_sentence_transformers.json": {"prompts": {"p": prompt}, "default_prompt_name": "p"},
        "sentence_bert_config.json": {"max_seq_length": 64, "do_lower_case": lower},
        "tokenizer_config.json": tokenizer | {"do_lower_case": False},
    }
    (folder / "1_Pooling").mkdir()
    for file, contents in files.items():
        (folder / file).write_text(json.dumps(contents))
    return folder


def vectors_from(folder, texts, cache=None):
    ours = embedder.Embedder([str(folder)], cache=cache)
    return ours.vectors(ours.chosen("text"), texts, texts.__getitem__)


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


def test_photos_are_encoded_once_and_the_cache_goes_by_content(cli, encoders, encoded):
    cli(
        "learn model",
        photos("spring", ["red", "green"]),
        "--device cpu --image-size 16 --encoder",
        encoders / "image",
    )
    Path(photos("summer", ["blue"]), "blue", "broken.jpg").write_text("junk")
    assert "Skipped 1 unreadable" in cli("learn model summer --device cpu --cache vectors").stderr
    assert len(encoded) == 18 and "16 pixels" in cli("inspect model").stdout
    shutil.copytree("summer/blue", "flat")
    predicted = table_of(cli("predict model flat --device cpu --cache vectors"))
    assert predicted.prediction.tolist() == ["blue"] * 6 and len(encoded) == 18
    one = table_of(cli("predict model flat/3.png --device cpu"))
    pd.testing.assert_frame_equal(one, predicted[3:4].reset_index(drop=True), rtol=1e-3)
    assert Path("model").stat().st_size < 200_000
    Path("vectors/vectors-1.sqlite").write_text("junk" * 1000)
    cli("predict model flat --device cpu --cache vectors", fails="Delete it, or drop --cache")


def test_a_column_of_paths_is_an_input_beside_text(cli, encoders):
    frame = tickets(0, rows=18).assign(
        photo=[f"../{path}" for path in sorted(photos("all").glob("*/*"))]
    )
    frame["label"] = frame.photo.str.split("/").str[2]
    Path("tables").mkdir()
    frame.to_csv("tables/rows.csv", index=False)
    both = ["--encoder", encoders / "image", "--encoder", encoders / "text"]
    cli("learn model tables/rows.csv --image photo --text message --device cpu", *both)
    predicted = table_of(cli("predict model tables/rows.csv --device cpu")).prediction
    assert predicted.tolist() == frame.label.tolist()

    cli("learn alone tables/rows.csv --image photo --ignore message --device cpu", *both[:2])
    cli("learn alone", photos("more", seed=1), "--device cpu")
    assert table_of(cli("predict alone all/red/0.png --device cpu")).prediction.item() == "red"
    Path("all/blue/1.png").write_text("junk")
    cli("predict model tables/rows.csv --device cpu", fails="row 3, column 'photo'")
    Path("all/blue/1.png").unlink()
    cli("predict model tables/rows.csv --device cpu", fails="is not a file")


@pytest.mark.parametrize("kind", ["n-grams", "text", "image"])
def test_unlearn_merge_suggest_and_pickles_work_on_content(encoders, kind):
    if kind == "image":
        groups = [["red", "green"], ["blue"], ["red", "blue"], COLOURS]
        batches, options = [photos(str(n), group, seed=n) for n, group in enumerate(groups)], {}
    else:
        groups = [["card", "loan"], ["app"], ["card", "app"], list(TOPICS)]
        batches, options = (
            [tickets(n, group) for n, group in enumerate(groups)],
            {"text": "message"},
        )
    first, north, south, test = batches
    base = vcl.Model(**options, encoder=() if kind == "n-grams" else encoders / kind).learn(first)
    copies = [pickle.loads(pickle.dumps(base)).learn(batch) for batch in (north, south)]
    merged, in_turn = vcl.Model.merge(copies, base=base), deepcopy(copies[0]).learn(south)

    def assert_alike(ours, theirs):
        ours, theirs = (model.predict(test).filter(like="probability") for model in (ours, theirs))
        assert (ours - theirs).abs().mean(axis=None) < 0.04

    assert_alike(merged, in_turn)
    assert_alike(merged.unlearn(north), copies[1])
    pool = test if kind == "image" else test.drop(columns="label")
    assert merged.suggest(pool, 4).row.nunique() == 4


def test_novelty_tells_an_unknown_class_and_can_abstain(cli):
    vcl.Model(text="message").learn(tickets(0, ["card", "loan"], 200)).save("model")
    (test := tickets(1)).to_csv("test.csv", index=False)
    predicted, is_new = (
        table_of(cli("predict model test.csv --max-novelty 0.5")),
        test.label == "app",
    )
    assert predicted.novelty[is_new].min() > predicted.novelty[~is_new].max()
    assert predicted.prediction.tolist() == test.label.where(~is_new, "").tolist()
    table = vcl.Model("y").learn(customers(0))
    far = table.predict(pd.concat([customers(1, 1), customers(1, 1, shift=50)]), max_novelty=0.5)
    assert (far.prediction == "").tolist() == [False, True] and "novelty" not in table.predict(
        customers(1)
    )


def test_a_large_heads_estimates_find_the_prior_that_the_inverse_does(monkeypatch):
    def head():
        return vcl.Model(text="message").learn(tickets(0, rows=300))._model.learner.heads["default"]

    exact = head()
    monkeypatch.setattr(solver, "MAX_INVERTED", 0)
    estimated = head()
    assert estimated.solution.determined_shares.sum().item() == pytest.approx(
        estimated.solution.determined.trace().item(), rel=0.05
    )
    assert estimated.mean_leverage == pytest.approx(exact.mean_leverage, rel=0.15)


def test_other_weights_are_refused_and_the_same_ones_may_move(cli, encoders):
    shutil.copytree(encoders / "text", "mine")
    tickets(0).to_csv("data.csv", index=False)
    cli("learn model data.csv --text message --encoder mine --device cpu")
    weights = load_file("mine/model.safetensors")
    save_file({name: w + 1 for name, w in weights.items()}, "mine/other")
    Path("mine/other").replace("mine/model.safetensors")
    for flags in ("", "--encoder mine"):
        cli("predict model data.csv --device cpu", flags, fails="has other weights")
    shutil.rmtree("mine")
    cli("predict model data.csv --device cpu", fails="no encoder's folder")
    assert (
        len(table_of(cli("predict model data.csv --device cpu --encoder", encoders / "text"))) == 60
    )


def test_no_pickle_is_loaded_and_no_code_of_an_encoder_runs(cli, encoders):
    tickets(0).to_csv("data.csv", index=False)
    shutil.copytree(encoders / "text", "mine")
    Path("mine/custom.py").write_text("open('ran', 'w')")
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "custom.A", "AutoModel": "custom.B"}}
    Path("mine/config.json").write_text(json.dumps(config))
    cli("learn model data.csv --text message --encoder mine --device cpu", fails="never run")
    Path("mine/model.safetensors").rename("mine/pytorch_model.bin")
    cli("learn model data.csv --text message --encoder mine --device cpu", fails="are pickles")
    assert not Path("ran").exists() and not Path("model").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text mesage", "Did you mean 'message'"),
        ("--text message --ignore message", "both --text and --ignore"),
        ("--image message", f"Add --encoder {RECOMMENDED['image']}"),
        ("--ignore message --encoder TEXT", "Name one with --text"),
        ("--text message --encoder IMAGE", "Name one with --image"),
        ("--text message --image-size 64", "with an image --encoder"),
        ("--text message --image-size 2", "at least 16"),
        ("--text message --encoder ./absent", "no encoder's folder"),
        ("--text message --encoder a/b/c", "neither a folder nor a model"),
    ],
)
def test_mistaken_flags_are_refused(cli, encoders, flags, message):
    tickets(0).assign(n=range(60)).to_csv("data.csv", index=False)
    words = [encoders / word.lower() if word.isupper() else word for word in flags.split()]
    cli("learn model data.csv --device cpu", *words, fails=message)


def test_an_unknown_name_no_network_and_no_extra_each_get_one_message(cli, monkeypatch):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        def log_message(self, *_):
            pass

    def require(message):
        result = cli("learn model data.csv --text message --encoder nobody/nothing", fails=message)
        assert len(result.stderr.splitlines()) == 1

    tickets(0).to_csv("data.csv", index=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        monkeypatch.setattr(
            "huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{hub.server_port}"
        )
        threading.Thread(target=hub.serve_forever).start()
        try:
            require("Check the name")
        finally:
            hub.shutdown()
    require("Cannot reach Hugging Face")
    monkeypatch.setattr("pyro_vcl.own_data.pretrained.hub.find_spec", lambda name: None)
    require("pyro-vcl[pretrained]")


def recommended(kind):
    if not os.environ.get("PYRO_VCL_TEST_ENCODERS"):
        pytest.skip("set PYRO_VCL_TEST_ENCODERS to download real encoders")
    try:
        return Files.find(RECOMMENDED[kind]).name
    except vcl.InputError as error:
        pytest.skip(f"the hub did not serve it: {error}")


def test_the_recommended_text_encoder_carries_meaning_to_unseen_words():
    words = {
        "pet": ["dog", "kitten", "hamster", "puppy"],
        "fruit": ["apple", "pear", "mango", "cherry"],
    }
    frame = pd.DataFrame(words).melt(var_name="label", value_name="word")
    model = vcl.Model(text="word", encoder=recommended("text")).learn(frame)
    assert model.predict(pd.DataFrame({"word": ["banana", "cat"]})).prediction.tolist() == [
        "fruit",
        "pet",
    ]
    assert len(model.summary()["columns"][0]["encoder"]["revision"]) == 40


def test_the_recommended_image_encoder_carries_meaning_to_unseen_views():
    from sklearn.datasets import load_sample_images

    for name, pixels in zip(["temple", "flower"], load_sample_images().images, strict=True):
        Path("photos", name).mkdir(parents=True)
        for shift in range(3):
            Image.fromarray(pixels[40 * shift :, 60 * shift :]).save(f"photos/{name}/{shift}.jpg")
        Image.fromarray(pixels[:, ::-1]).convert("L").save(f"{name}.jpg")
    vcl.Model(encoder=recommended("image"), image_size=112).learn("photos").save("model")
    model = vcl.Model.load("model")
    assert [model.predict(f"{n}.jpg").prediction.item() for n in ("temple", "flower")] == [
        "temple",
        "flower",
    ]


def test_train_encodes_a_benchmark_once_and_notices_other_weights(cli, encoders, encoded):
    shutil.copytree(encoders / "image", "vit")
    cli("train --order 0/1 --encoder vit --guide exact --width 200 --out run")
    first = len(encoded)
    assert first == 360
    scores = json.loads(cli("evaluate run --json").stdout)
    assert scores["average_accuracy"] > 0.7 and len(encoded) == first
    weights = load_file("vit/model.safetensors")
    save_file({name: 2 * w for name, w in weights.items()}, "vit/model.safetensors")
    cli("evaluate run", fails="other weights")
    cli("train --encoder", encoders / "text", fails="does not encode images")


def test_train_encodes_the_users_photos_and_text(cli, encoders):
    photos("photos", count=10)
    tickets(0).to_csv("tickets.csv", index=False)
    for flags in (
        ["--tasks photos --encoder", encoders / "image"],
        ["--tasks tickets.csv --text message --encoder", encoders / "text"],
        ["--tasks tickets.csv --text message"],
    ):
        output = cli("train --guide exact --width 200 --json", *flags).stdout
        assert json.loads(output)["average_accuracy"] > 0.8


def test_a_run_folder_keeps_the_encoding_that_it_was_trained_with(cli, encoders):
    folder = sentence_encoder(encoders, "mine")
    tickets(0).to_csv("tickets.csv", index=False)
    cli(
        "train --tasks tickets.csv --text message --encoder mine --guide exact --width 50 --out run"
    )
    expected = json.loads(cli("evaluate run --json").stdout)["nll"]
    shutil.rmtree(folder)
    sentence_encoder(encoders, "mine", pooling="max")
    cli("evaluate run", fails="other settings")
    # Version 0.1.0 stored no settings, and took the mean in place of the maximum.
    versions = json.loads(Path("run/versions.json").read_text())
    del versions["encoder_settings"]
    Path("run/versions.json").write_text(json.dumps(versions | {"reader": 2}))
    assert json.loads(cli("evaluate run --json").stdout)["nll"] == pytest.approx(expected, rel=1e-3)
