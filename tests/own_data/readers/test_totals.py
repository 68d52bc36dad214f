"""A row is left out only if it is labelled as a total and adds up exactly."""

import io

import numpy as np
import pandas as pd
import pytest
from tables import as_csv, labels_of, read, save, values_of

import pyro_vcl as vcl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HEADER = ["shop", "v", "b", "label"]
BODY = [[f"shop {n % 3}", n + 0.5, n % 5, "ab"[n % 2]] for n in range(12)]
TOTALS = ["Total", 72, 21, "a"]


@pytest.mark.parametrize("ignore", [[], ["shop"]])
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    "totals",
    [TOTALS, ["", 72, "", "Grand total:"], ["", "SUM", 21, ""], ["Summe", "$72.00", "", ""]],
)
def test_a_labelled_row_of_exact_sums_is_left_out(totals, is_first, ignore):
    rows = [totals, *BODY] if is_first else [*BODY, totals]
    with pytest.warns(UserWarning, match=f"row {2 if is_first else 14} holds the totals"):
        batch = read(save(as_csv([HEADER, *rows])), None, ignore=ignore)
    assert values_of(batch, "v") == [row[1] for row in BODY]


@pytest.mark.parametrize(
    "suspect",
    [
        ["Total", 72.01, 21, "a"],
        ["Total", 72, 20, "a"],
        ["Average", 6, 1.75, "a"],
        ["shop 1", 72, 21, "a"],
    ],
)
def test_a_row_that_only_looks_like_a_total_is_kept_with_a_warning(suspect):
    with pytest.warns(UserWarning, match="row 14 may be a summary"):
        batch = read(save(as_csv([HEADER, *BODY, suspect])), None)
    assert values_of(batch, "v") == [row[1] for row in [*BODY, suspect]]


@pytest.mark.parametrize("name", ["Average", "Total", "All"])
def test_a_class_with_the_name_of_a_summary_keeps_its_rows(name):
    places = np.random.default_rng(0).normal([47.5, -122.2], 0.1, (90, 2)).round(3)
    labels = ["Poor", "Good", name] * 30
    rows = [[*place, label] for place, label in zip(places, labels, strict=True)]
    assert labels_of(read(save(as_csv([["north", "east", "label"], *rows])), None)) == labels


def test_a_title_that_starts_with_total_is_learned_and_predicted():
    path = save("title,year,label\nNorth Road,1980,a\nLow Tide,2000,b\nTotal Eclipse,1990,a\n")
    assert labels_of(read(path, None)) == ["a", "b", "a"]
    with pytest.warns(UserWarning) as caught:
        read(save(path.read_text() + "Total,5,a\n", "suspect.csv"), None)
    assert [str(warning.message)[:18] for warning in caught] == ["suspect.csv, row 5"]
    assert len(vcl.Model().learn(path).predict(path)) == 3


def test_a_dataframe_and_a_file_to_predict_keep_their_totals():
    frame = pd.DataFrame([*BODY, TOTALS], columns=HEADER)
    model = vcl.Model().learn(frame)
    assert model.summary()["updates"][0]["rows"] == 13
    assert len(model.predict(frame)) == 13
    assert len(model.predict(save(frame.to_csv(index=False)))) == 13


def test_a_blank_row_between_two_chunks_is_announced(monkeypatch):
    model = vcl.Model().learn(pd.DataFrame(BODY, columns=HEADER))
    monkeypatch.setattr("pyro_vcl.own_data.readers.table.chunk_rows", lambda columns: 6)
    path = save(as_csv([HEADER, *BODY[:6], [""] * 4, *BODY[6:]]))
    with pytest.warns(UserWarning, match="Blank rows get no prediction"):
        model.write_predictions(path, io.StringIO())
