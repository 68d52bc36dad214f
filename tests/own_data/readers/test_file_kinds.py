"""One table, saved in every format; and random tables in random dialects."""

import csv
import gzip
import io
import json
import os
import re
import warnings
import zipfile
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pyro_vcl_cli.main import main
from tables import as_csv, is_same, labels_of, later, read, save, values_of

import pyro_vcl as vcl
from pyro_vcl import InputError
from pyro_vcl.own_data.readers import delimited

pytestmark = pytest.mark.usefixtures("few_units")

RANDOM = np.random.default_rng(0)
SALES = pd.DataFrame(
    {
        "day": pd.date_range("2024-01-01", periods=40, freq="2D"),
        "price": RANDOM.uniform(1, 3000, 40).round(2),
        "ratio": RANDOM.normal(size=40),
        "shop": RANDOM.choice(["nord", "côte"], 40),
        "paid": RANDOM.random(40) < 0.5,
        "grade": RANDOM.choice(["a", "b"], 40),
    }
)


def german(path):
    money = SALES.price.map("{:,.2f} €".format).str.translate(str.maketrans(".,", ",."))
    options = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "encoding": "cp1252"}
    SALES.assign(price=money).to_csv(path, index=False, **options)


def american(path):
    money = SALES.price.map("${:,.2f}".format)
    SALES.assign(price=money).to_csv(path, index=False, date_format="%m/%d/%Y")


def zstd(path):
    with pa.CompressedOutputStream(path, "zstd") as stream:
        stream.write(SALES.to_csv(index=False).encode())


def json_lines(path):
    lines = SALES.assign(day=SALES.day.map(pd.Timestamp.isoformat)).to_dict("records")
    text = "".join(f"{json.dumps(line)}\n" for line in lines).encode()
    save(gzip.compress(text) if path.endswith("gz") else text, path)


def parts(path):
    SALES.to_parquet(path, partition_cols=["shop"], index=False)
    save("", f"{path}/_SUCCESS")


def xlsx(path):
    pytest.importorskip("openpyxl")
    SALES.to_excel(path, index=False)


WRITERS = {
    **{
        f"sales.csv.{ending}": lambda path: SALES.to_csv(path, index=False)
        for ending in ("gz", "bz2", "xz", "zip")
    },
    "sales.csv.zst": zstd,
    "german.csv": german,
    "american.csv": american,
    "sales.jsonl": json_lines,
    "sales.jsonl.gz": json_lines,
    "sales.parquet": SALES.to_parquet,
    "zoned.parquet": SALES.assign(day=SALES.day.dt.tz_localize("Asia/Tokyo")).to_parquet,
    "dates.parquet": SALES.assign(day=SALES.day.dt.date).astype({"shop": "category"}).to_parquet,
    "parts": parts,
    "sales.xlsx": xlsx,
}


@pytest.fixture
def clean():
    return read(save(SALES.to_csv(index=False), "clean.csv"))


@pytest.mark.filterwarnings("ignore:.*has decimal commas, and is read so")
@pytest.mark.parametrize("name", WRITERS)
def test_dates_money_and_categories_read_alike_in_every_format(clean, name):
    WRITERS[name](name)
    first, again = read(name), later(clean, name)
    assert is_same(first, clean) and is_same(again, clean)
    np.testing.assert_allclose(first.x[:].sum(0), clean.x[:].sum(0), atol=1e-4)
    if Path(name).is_file() and not name.endswith("csv"):
        save(Path(name).read_bytes()[:-30], name)
        with pytest.raises(InputError, match="not a whole"):
            read(name)


def test_a_dataframe_of_any_types_is_the_same_batch(cli, clean):
    cli("learn model clean.csv --label grade")
    for frame in (SALES, SALES.convert_dtypes(), SALES.astype(object), SALES.astype("category")):
        with pytest.raises(InputError, match="same rows"):
            vcl.Model.load("model").learn(frame)


@pytest.mark.parametrize("name", ["german.csv", "sales.csv.gz", "sales.parquet", "sales.jsonl"])
def test_standard_input(cli, name):
    WRITERS[name](name)
    content = Path(name).read_bytes()
    learned = CliRunner().invoke(main, ["learn", "model", "-", "--label", "grade"], content)
    assert learned.exit_code == 0, learned.output
    piped = CliRunner().invoke(main, ["predict", "model", "-"], content)
    assert piped.stdout == cli("predict model", name).stdout
    cli("learn model", name, fails="update 1 (standard input)")
    cli("predict model -", fails="standard input is empty")
    cli("predict model", os.devnull, fails="a device")


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(np.arange(40) ** 2, name="order"),
        pd.RangeIndex(100, 180, 2, name="order"),
        pd.Index([f"r{n}" for n in range(40)]),
        pd.RangeIndex(40),
    ],
)
def test_a_parquet_index_can_be_the_id(cli, clean, index):
    cli("learn model clean.csv --label grade")
    SALES.set_axis(index).to_parquet("new.parquet")
    output = cli("predict model new.parquet --id", index.name or "index").stdout
    assert pd.read_csv(io.StringIO(output)).iloc[:, 0].tolist() == index.tolist()


@pytest.mark.parametrize(
    ("kind", "most"),
    [(pa.date32(), 2**31 - 1), *((pa.timestamp(unit), 2**63 - 1) for unit in ("ms", "us", "ns"))],
)
def test_a_date_at_its_types_maximum_counts_as_missing(kind, most):
    days = pa.array([0, 0, most], pa.int32() if most < 2**31 else pa.int64()).view(kind)
    pq.write_table(pa.table({"day": days, "grade": ["a", "b", "a"]}), "data.parquet")
    with pytest.warns(UserWarning, match="row 3, column 'day'.*counts as missing"):
        np.testing.assert_equal(values_of(read("data.parquet"), "day"), [0, 0, np.nan])


def test_json_lines_may_lack_keys_and_nest_them():
    lines = '{"a": 1, "grade": "x"}\n\n{"b": {"c": 1.025}, "a": null, "grade": "y"}\n'
    batch = read(save(lines, "data.jsonl"))
    np.testing.assert_equal(
        [values_of(batch, n) for n in ("a", "b.c")], [[1, np.nan], [np.nan, 1.025]]
    )
    with pytest.raises(InputError, match="row 4: it is not a whole JSON object"):
        read(save(lines + "[1]", "data.jsonl"))


def test_a_workbook_with_an_empty_fill_and_a_formula_that_has_no_value():
    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    for row in (["day", "a", "grade"], [date(1970, 1, 3), 1, "x"], [date(1970, 1, 4), "=B2", "y"]):
        book.active.append(row)
    book.save("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as plain, zipfile.ZipFile("odd.xlsx", "w") as odd:
        for name in plain.namelist():
            odd.writestr(name, re.sub(rb"<fill>.*?</fill>", b"<fill/>", plain.read(name)))
    with pytest.raises(InputError, match="cell B3: its formula has no saved value"):
        read("plain.xlsx")
    assert values_of(read("plain.xlsx", ignore=["a"]), "day") == [2, 3]
    with pytest.raises(InputError, match=r"not a whole xlsx file.*Save it again"):
        read("odd.xlsx")


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("readers.table.MAX_BATCH_CELLS", "Split it, and learn the parts"),
        ("readers.table.MAX_BATCH_BYTES", "of memory, the limit for one batch"),
        ("encoders.schema.MAX_COLUMNS", "list some of 'day' in --ignore"),
        ("encoders.schema.MAX_NETWORK_CELLS", "Split it, or list some of 'day' in --ignore"),
    ],
)
def test_each_limit_has_its_own_remedy(monkeypatch, clean, limit, message):
    monkeypatch.setattr(f"pyro_vcl.own_data.{limit}", 10)
    with pytest.raises(InputError, match=message):
        read("clean.csv", layers=[{"width": 2}])


NAMES = st.text("abé ,;|\t\"'\n-", min_size=1, max_size=8).map("k{}k".format)
ROWS = st.tuples(
    st.none() | st.integers(-(10**9), 10**9).map(lambda n: n / 1000),
    st.dates(date(1970, 1, 1), date(2060, 1, 1)),
    NAMES,
    st.sampled_from(["yes", "no"]),
)


@settings(max_examples=100, phases=[Phase.generate, Phase.shrink])
@given(
    rows=st.lists(ROWS, min_size=2, max_size=20).filter(lambda rows: rows[0][0] is not None),
    order=st.permutations(range(4)),
    number=st.sampled_from(["{!r}", "{:,.3f}", "${:,.3f}", "{:.3f} kg", "{:.12e}"]),
    has_commas=st.booleans(),
    day=st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y"]),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\r\n\r\n"]),
    title=st.sampled_from(["", "Report\n", "Grade,5\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    block=st.sampled_from([1, 60, 2**21]),
)
def test_a_random_table_reads_back_equal_or_is_refused(
    tmp_path_factory,
    rows,
    order,
    number,
    has_commas,
    day,
    title,
    encoding,
    block,
    ending,
    delimiter,
    quoting,
):
    marks = str.maketrans(".,", ",." if has_commas else ".,")
    cells = [
        ["" if x is None else number.format(x).translate(marks), when.strftime(day), name, label]
        for x, when, name, label in rows
    ]
    grid = [[row[at] for at in order] for row in (["x", "when", "name", "grade"], *cells)]
    text = title + as_csv(grid, delimiter, quoting=quoting, lineterminator=ending)
    path = save(text.encode(encoding), tmp_path_factory.getbasetemp() / "random.csv")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(delimited, "MAX_BLOCK_CHARACTERS", block)
        patch.setattr(delimited, "BLOCK_CHARACTERS", 150)  # so that most rows come in blocks
        try:
            batch = read(path)
        except InputError as error:
            assert re.search("--decimal|--dates|--encoding", str(error))
            batch = read(
                path,
                decimal=".,"[has_commas],
                encoding=encoding,
                dates="mdy" if day[1] == "m" else "dmy",
            )
    xs, days, names, labels = zip(*rows, strict=True)
    np.testing.assert_allclose(values_of(batch, "x"), np.array(xs, float), rtol=1e-12)
    assert values_of(batch, "when") == [(when - date(1970, 1, 1)).days for when in days]
    assert values_of(batch, "name") == [" ".join(name.split()) for name in names]
    assert labels_of(batch) == list(labels)


def test_a_second_sheet_of_the_table_is_refused_and_a_narrower_one_is_passed_over():
    def workbook(second):
        with pd.ExcelWriter("book.xlsx") as writer:
            pd.DataFrame({"a": [1, 2], "b": 3, "grade": ["x", "y"]}).to_excel(
                writer, sheet_name="May", index=False
            )
            pd.DataFrame(second).to_excel(writer, sheet_name="June", index=False)
        return "book.xlsx"

    with pytest.raises(InputError, match="several sheets: 'May', 'June'"):
        read(workbook({"a": [5], "b": 3, "grade": "x"}))
    assert values_of(read(workbook({"grade": ["x", "y"], "count": 1})), "a") == [1, 2]
