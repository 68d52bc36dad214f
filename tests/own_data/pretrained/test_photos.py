"""Folders of photos, and columns of their paths."""

import shutil
from pathlib import Path

import pandas as pd
from content import photos, table_of, tickets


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
