"""Finding an encoder in a folder or on the hub, and refusing the wrong one."""

import http.server
import json
import os
import shutil
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from content import table_of, tickets
from PIL import Image
from safetensors.torch import load_file, save_file

import pyro_vcl as vcl
from pyro_vcl.own_data.pretrained.embedder import Embedder
from pyro_vcl.own_data.pretrained.hub import RECOMMENDED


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


def test_an_image_encoder_may_keep_its_settings_with_its_processors(encoders):
    def vector(folder):
        ours = Embedder([str(folder)])
        return ours.vectors(ours.chosen("image"), ["key"], lambda _: Image.new("RGB", (9, 9)))

    own = shutil.copytree(encoders / "image", Path("mine")) / "preprocessor_config.json"
    settings = {"image_processor": json.loads(own.read_text())}
    own.unlink()
    Path("mine/processor_config.json").write_text(json.dumps(settings))
    assert (vector("mine") == vector(encoders / "image")).all()


def test_a_template_is_fetched_unless_the_model_learned_without_it(encoders, monkeypatch):
    remote = shutil.copytree(encoders / "text", Path("remote"))
    (remote / "chat_template.jinja").write_text("{{ messages }}")

    def download(name, allow_patterns, local_files_only=False, **_):
        if local_files_only:
            raise FileNotFoundError
        folder = Path(tempfile.mkdtemp(dir="."))
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            shutil.copy(path, folder)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    encoder = Embedder(["some/name"]).chosen("text")
    for stored in (encoder, replace(encoder, processor=None)):
        Embedder().vectors(stored, ["card"], lambda _: "card")
        assert len([*Path().glob("tmp*/chat_template.jinja")]) == 2


@pytest.fixture
def real_hub(monkeypatch):
    """Skips a test only if the hub's own client fails to get the files, and on no error of ours."""
    if not os.environ.get("PYRO_VCL_TEST_ENCODERS"):
        pytest.skip("set PYRO_VCL_TEST_ENCODERS to download real encoders")
    from huggingface_hub import errors, snapshot_download

    def download(name, **options):
        try:
            return snapshot_download(name, **options)
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            if options.get("local_files_only"):
                raise
            pytest.skip(f"the hub did not serve it: {error}")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)


@pytest.mark.usefixtures("real_hub")
def test_the_recommended_text_encoder_carries_meaning_to_unseen_words():
    words = {
        "pet": ["dog", "kitten", "hamster", "puppy"],
        "fruit": ["apple", "pear", "mango", "cherry"],
    }
    frame = pd.DataFrame(words).melt(var_name="label", value_name="word")
    model = vcl.Model(text="word", encoder=RECOMMENDED["text"]).learn(frame)
    assert model.predict(pd.DataFrame({"word": ["banana", "cat"]})).prediction.tolist() == [
        "fruit",
        "pet",
    ]
    assert len(model.summary()["columns"][0]["encoder"]["revision"]) == 40


@pytest.mark.usefixtures("real_hub")
def test_the_recommended_image_encoder_carries_meaning_to_unseen_views():
    from sklearn.datasets import load_sample_images

    for name, pixels in zip(["temple", "flower"], load_sample_images().images, strict=True):
        Path("photos", name).mkdir(parents=True)
        for shift in range(3):
            Image.fromarray(pixels[40 * shift :, 60 * shift :]).save(f"photos/{name}/{shift}.jpg")
        Image.fromarray(pixels[:, ::-1]).convert("L").save(f"{name}.jpg")
    vcl.Model(encoder=RECOMMENDED["image"], image_size=112).learn("photos").save("model")
    model = vcl.Model.load("model")
    assert [model.predict(f"{n}.jpg").prediction.item() for n in ("temple", "flower")] == [
        "temple",
        "flower",
    ]
