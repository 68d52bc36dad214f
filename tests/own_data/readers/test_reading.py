"""Each format, and each way that people save a table, against the clean file."""

import csv
import io
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables import as_csv, is_same, later, read, save, values_of

from pyro_vcl import InputError

ROWS = [
    ["length", "mass", "région", "grade"],
    ["1.5", "1200.25", "nord", "1"],
    ["-0.25", "", "côte", "2"],
    ["3", "980.5", "nord", "1"],
    ["2.125", "1010", "", "2.5"],
]


def text(rows=ROWS, **dialect):
    return as_csv(rows, **dialect)


def assert_clean(path):
    """As a first batch and as a later one."""
    clean = read(save(text(), "clean.csv"))
    with warnings.catch_warnings(action="ignore"):  # that the decimal mark has changed
        again = later(clean, path)
    assert again.target == clean.target
    for batch in (read(path), again):
        np.testing.assert_allclose(batch.x[:], clean.x[:], atol=1e-6)
        assert batch.y.tolist() == clean.y.tolist() and is_same(batch, clean)


def test_the_clean_file_by_hand():
    batch = read(save(text()))
    length, mass = np.array([1.5, -0.25, 3, 2.125]), np.array([1200.25, 980.5, 1010])
    expected = [
        (length - length.mean()) / length.std(),
        np.insert((mass - mass.mean()) / mass.std(), 1, 0),
        *([0, 1, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0], [1, 0, 1, 0]),  # no mass; no région; côte; nord
    ]
    np.testing.assert_allclose(batch.x[:].T, expected, rtol=1e-6)
    assert (batch.y.tolist(), list(batch.target.classes.values())) == (
        [0, 1, 0, 2],
        ["1", "2", "2.5"],
    )


def commas(value):
    return value.replace(".", ",")


SAVED = {
    "tabs": text(delimiter="\t"),
    "pipes": text(delimiter="|"),
    "semicolons": text(delimiter=";"),
    "semicolons and decimal commas": text(delimiter=";", cell=commas),
    "tabs and decimal commas": text(delimiter="\t", cell=commas),
    "quoted decimal commas": text(cell=commas),
    "thousands": text().replace("1200.25", '"1,200.25"').replace("1010", '"1,010"'),
    "european thousands": text(delimiter=";", cell=commas)
    .replace("1200", "1.200")
    .replace("1010", "1\u00a0010"),
    **{
        name: text().encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
    },
    "crlf": text(lineterminator="\r\n"),
    "cr": text(lineterminator="\r"),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "blank rows": "\n" + text().replace("\n", "\n\n,,,\n  \n"),
    "a title": "Samples, by grade; June\n\n" + text(),
    "a padded title that names the label": "Grade;;;\n" + text(delimiter=";", cell=commas),
    "excel's separator line": "sep=;\n" + text(delimiter=";"),
    "a trailing separator": text().replace("\n", ",\n"),
    "stray spaces": text(cell=lambda value: f" {value}  "),
    "letter case": text([[name.upper() for name in ROWS[0]], *ROWS[1:]]),
    "decomposed accents": text().replace("é", "e\u0301").replace("ô", "o\u0302"),
    **{
        f"missing as {word}": text(cell=lambda v, word=word: v or word)
        for word in ("NA", "n/a", "NaN", "NULL")
    },
    "labels as floats": text().replace(",1\n", ",1.0\n").replace(",2\n", ",2.00\n"),
    "other column order": text([row[::-1] for row in ROWS]),
    "full-width characters": text().replace("980.5", "９８０．５").replace("nord", "ｎord", 1),
    "a minus sign and an exponent": text().replace("-0.25", "−2.5E-1"),
}


@pytest.mark.parametrize("way", SAVED)
def test_ways_of_saving_give_the_clean_result(way):
    assert_clean(save(SAVED[way]))


@pytest.mark.parametrize("kind", ["parquet", "xlsx", "npz"])
def test_other_formats_give_the_clean_result(kind):
    frame, path = pd.read_csv(io.StringIO(text())), Path(f"data.{kind}")
    if kind == "parquet":
        frame.set_axis([9, 7, 8, 3]).to_parquet(path)
    elif kind == "xlsx":
        pytest.importorskip("openpyxl")
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"notes": ["see the next sheet"]}).to_excel(
                book, sheet_name="about", index=False
            )
            frame.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    else:
        columns = {name: frame[name].to_numpy() for name in frame}
        np.savez(path, **columns | {"région": np.array(frame["région"].fillna(""), str)})
    assert_clean(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="not a whole"):
        read(path)


@pytest.mark.filterwarnings("ignore:Column .* has categories")
def test_columns_match_by_name_and_rows_in_any_order_are_the_same_batch():
    clean = read(save(text()))
    shuffled = later(clean, save(text([r[::-1] for r in (ROWS[0], *ROWS[:0:-1])])))
    assert shuffled.x[::-1].equal(clean.x[:]) and is_same(shuffled, clean)
    for change in (("1.5", "1.6"), ("côte", "sud"), (",2\n", ",1\n")):
        assert not is_same(later(clean, save(text().replace(*change))), clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text().replace("1.5", "1.5o"), "data.csv, row 2, column 'length': '1.5o' is not a number"),
        (text().replace("1.5", "1_5"), "row 2, column 'length'"),
        (text().replace("1.5", '"1,5"'), "row 2, column 'length'"),
        ("Title\n\n" + text().replace("980.5", "-inf"), "row 6, column 'mass': '-inf' is infinite"),
        (text().replace("980.5", "1e999"), "infinite"),
        (text().replace("grade", "grades"), "no column 'grade'. Did you mean 'grades'"),
        (text().replace("mass", "Length"), "several columns named 'length'"),
        (text() + "1,2", "row 6: it has 2 cells"),
        (text() + "1,2,a,1,more", "row 6: it has 5 cells"),
        (text() + '1,2,"open,1', "row 6.*quotes"),
        ("price,grade\n$1.50,a\n$3,a\n€2,b", "row 4, column 'price': '€2' is not in '\\$'"),
        ("a;grade\n1.234;x\n2.500;y", "row 2, column 'a'.*--decimal"),
        ('a,grade\n"1,234",x\n"2,500",y', "--decimal"),
        (text() + text(), "row 6: it repeats the header"),
        ((text() + "1,2,a,1\n" * 9000).encode() + "1,2,côte,1".encode("cp1252"), "--encoding"),
        ("", "is empty"),
        (text(ROWS[:1]), "is empty"),
        ("grade\na\nb", "no columns to learn from"),
        (b"\x89PNG\0\0\0\rIHDR" * 9, "not text"),
        (
            text([["a", "grade"], *([n % 3, n + 0.5] for n in range(99))], cell=str),
            "column 'grade'.*--regression",
        ),
        ("grade," + ",".join(f"c{n}" for n in range(20_001)), "above the limit of 20,000"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_tables_name_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        read(save(content))


@pytest.mark.parametrize("rows", ["1.5,class,a\n2,b,c", "u,y,a\nv,n,a"])
def test_a_value_that_looks_like_a_labels_name_is_not_the_header(rows):
    with pytest.raises(InputError, match="--label: 'a', 'b', 'c'"):
        read(save("a,b,c\n" + rows), None)


def test_labels_that_are_one_number_get_a_warning():
    with pytest.warns(UserWarning, match="count as one"):
        read(save(text([["a", "grade"], *enumerate(["1.1", "1.10", "2"])], cell=str)))


def test_options_settle_what_is_ambiguous():
    path = save("a;grade\n1.234;x\n2.500;y")
    offsets = [read(path, decimal=mark).schema.features[0].offset for mark in ".,"]
    assert offsets == pytest.approx([1.867, 1867])
    schema = read(save("rooms,grade\n1,x\n2.0,y\n3+,y"), categorical=["Rooms"]).schema
    assert schema.features[0].categories == ["1", "2", "3+"]


@given(st.floats(-1e29, 1e29), st.sampled_from(".,"), st.sampled_from(["r", ",.3f"]))
def test_any_number_reads_back_under_either_mark(number, mark, style):
    cell = repr(number) if style == "r" else format(number, style)
    written = cell.translate(str.maketrans(".,", ",.")) if mark == "," else cell
    path = save(f"a;grade\n{written};x\nNA;y")
    assert values_of(read(path, decimal=mark), "a")[0] == float(cell.replace(",", ""))


def test_a_constant_column_and_a_new_category_do_not_break_a_networks_later_batches():
    first = read(save("a,b,grade\n0,p,x\n0,q,y"), layers=[{"width": 2}])
    with pytest.warns(UserWarning, match="categories that the model has not learned"):
        batch = later(first, save("a,b,grade\n1e9,new,z\n,P,x"))
    np.testing.assert_allclose(batch.x[:], [[5 + np.log(1e9 - 4), 0, 0], [0, 1, 0]], rtol=1e-6)
    assert batch.y.tolist() == [2, 0]


def test_pixel_columns_share_one_scale():
    pixels = np.zeros((4, 5, 8))
    pixels[0, :2], pixels[1, 4, 7] = 255, 51
    np.savez("images.npz", x=pixels, grade=[0, 1, 0, 1])
    batch = read(Path("images.npz"))
    assert np.unique(batch.x[:]) == pytest.approx([0, 0.2, 1])
    assert {source.name: source.place for source in batch.schema.inputs}["x39"] == (0.9, 7.5 / 8)


def test_unsafe_and_oversized_archives_are_refused(monkeypatch):
    np.savez("objects.npz", x=np.array([{}, {}]), y=[0, 1])
    with pytest.raises(InputError, match="Python objects"):
        read(Path("objects.npz"), "y")
    monkeypatch.setattr("pyro_vcl.own_data.readers.table.MAX_UNPACKED_BYTES", 1000)
    for name in ("big.npz", "big.xlsx"):
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("x.npy", bytes(2000))
        with pytest.raises(InputError, match=r"above the limit|extra `xlsx`"):
            read(Path(name), "y")
