"""A row of totals is neither learned nor dropped on a guess."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest
from tables import as_csv, labels_of, read, save, values_of

import pyro_vcl as vcl
from pyro_vcl.config.run import RunConfig
from pyro_vcl.experiments.monitor import Resources, Rules
from pyro_vcl.experiments.setup import load_tasks
from pyro_vcl.migrations.runs import migrate_versions

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HEADER = ["shop", "v", "b", "label"]
BODY = [[f"shop {n % 3}", n + 0.5, n % 5, "ab"[n % 2]] for n in range(12)]
TOTALS = ["Total", 72, 21, "a"]


@pytest.mark.parametrize("ignore", [[], ["shop"]])
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    "totals",
    [
        TOTALS,
        ["", 72, "", "Grand total:"],
        ["Summe", "$72.00", "", "a"],
        ["Total", 72.01, 1.75, "a"],
        ["", 72, 21, "a"],
    ],
)
def test_a_row_of_sums_is_refused(totals, is_first, ignore):
    rows = [totals, *BODY] if is_first else [*BODY, totals]
    with pytest.raises(vcl.InputError, match=f"row {2 if is_first else 14} seems.*Delete it"):
        read(save(as_csv([HEADER, *rows])), None, ignore=ignore)


def test_totals_with_no_label_are_skipped_as_any_such_row_is():
    with pytest.warns(UserWarning, match="no label, from row 14"):
        batch = read(save(as_csv([HEADER, *BODY, ["", "SUM", 21, ""]])), None)
    assert values_of(batch, "v") == [row[1] for row in BODY]


@pytest.mark.parametrize(
    "rows",
    [
        [*BODY, ["Total", 3, 2, "a"]],
        [*BODY, ["shop 1", 72, 2, "a"]],
        [*BODY[:6], TOTALS, *BODY[6:]],
    ],
)
def test_any_other_row_is_learned(rows):
    assert values_of(read(save(as_csv([HEADER, *rows])), None), "v") == [row[1] for row in rows]


def with_subtotals(name, is_above=False, cell=float, seed=0):
    random, rows = np.random.default_rng(seed), [HEADER]
    for region in ("North", "South", "East", "West"):
        group = [
            [region, random.integers(1, 9), n % 3, "ab"[n % 2]]
            for n in range(random.integers(2, 7))
        ]
        total = [name.format(region), sum(row[1] for row in group), 1, "a"]
        rows += [total, *group] if is_above else [*group, total]
    return [HEADER, *([shop, cell(v), *others] for shop, v, *others in rows[1:]), BODY[0]]


@pytest.mark.parametrize("cell", [float, "${:,.2f}".format])
@pytest.mark.parametrize("is_above", [False, True])
@pytest.mark.parametrize("name", ["Subtotal", "{} Total", "Total", "Zwischensumme {}", ""])
def test_subtotals_are_refused(name, is_above, cell):
    path = save(as_csv(with_subtotals(name, is_above, cell)))
    for ignore in [[], ["shop"]] if name else [[]]:
        with pytest.raises(vcl.InputError, match="seems to hold the totals of other rows"):
            read(path, None, ignore=ignore)


@pytest.mark.parametrize("name", ["total loss", ""])
def test_a_category_or_a_gap_whose_rows_add_up_by_chance_is_learned(name):
    for seed in range(20):
        random = np.random.default_rng(seed)
        rows = (
            random.choice([name, "dent", "scratch", "theft"], 60),
            *random.integers(0, 3, (3, 60)),
        )
        assert len(read(save(as_csv([HEADER, *zip(*rows, strict=True)])), None).y) == 60


def test_a_batch_with_subtotals_that_was_learned_can_be_unlearned():
    header, *rows = with_subtotals("Subtotal")
    model = vcl.Model().learn(pd.DataFrame(BODY, columns=header))
    with warnings.catch_warnings(action="ignore"):
        model.learn(pd.DataFrame(rows, columns=header))
    assert "unlearned" in model.unlearn(save(as_csv([header, *rows]))).summary()["updates"][1]


@pytest.mark.parametrize(("last", "rows"), [(TOTALS, 12), (["Total", 72.01, 21, "a"], 13)])
def test_a_released_run_keeps_the_rows_that_it_was_trained_on(last, rows):
    rules = Rules(**migrate_versions("run", {"format": 2, "reader": 3})["rules"])
    config = RunConfig(tasks=str(save(as_csv([HEADER, *BODY, last]))))
    [task] = load_tasks(config, Resources(), rules)
    assert len(task) + len(task.test[1]) == rows


@pytest.mark.parametrize("name", ["Average", "Total", "All"])
def test_a_class_with_the_name_of_a_summary_keeps_its_rows(name):
    places = np.random.default_rng(0).normal([47.5, -122.2], 0.1, (90, 2)).round(3)
    labels = ["Poor", "Good", name] * 30
    rows = [[*place, label] for place, label in zip(places, labels, strict=True)]
    assert labels_of(read(save(as_csv([["north", "east", "label"], *rows])), None)) == labels


def test_a_title_that_starts_with_total_is_learned_and_predicted():
    path = save("title,year,label\nNorth Road,1980,a\nLow Tide,2000,b\nTotal Eclipse,1990,a\n")
    assert labels_of(read(path, None)) == ["a", "b", "a"]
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
