"""`train` on text and photos."""

import json
import shutil
from pathlib import Path

import pytest
from content import photos, sentence_encoder, tickets
from safetensors.torch import load_file, save_file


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
    Path("run/versions.json").write_text(json.dumps(versions | {"format": 2, "reader": 2}))
    assert json.loads(cli("evaluate run --json").stdout)["nll"] == pytest.approx(expected, rel=1e-3)
