"""What cells mean: amounts, decimal marks, dates, codes and gaps."""

import warnings
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tables import as_csv, is_same, labels_of, later, read, save, values_of

import pyro_vcl as vcl
from pyro_vcl import InputError

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.usefixtures("few_units"),
]


def table(delimiter=",", **columns):
    rows = zip(*columns.values(), strict=True)
    return save(
        as_csv([[*columns, "grade"], *([*r, "ab"[n % 2]] for n, r in enumerate(rows))], delimiter)
    )


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$1,200.50", "-$3", "($4.25)", "$ -", "7"], [1200.5, -3, -4.25, 0, 7]),
        (["1.200,50 €", "−3 €", "4,25 EUR"], [1200.5, -3, 4.25]),
        (["(30) EUR", "€(4)", "5-", "€-6"], [-30, -4, -5, -6]),
        (["CHF 1’200.50", "CHF 3"], [1200.5, 3]),
        (["₹1,23,456.50", "₹7"], [123456.5, 7]),
        (["12%", "0.5 %", "0", "n/a"], [0.12, 0.005, 0, np.nan]),
        (["12 kg", "0.5kg", "3 KG"], [12, 0.5, 3]),
        (["1 year", "2 years"], [1, 2]),
        (["-3.5 °C", "20 °C"], [-3.5, 20]),
        (["80 m²", "95.5 m²"], [80, 95.5]),
    ],
)
def test_a_currency_or_a_unit_leaves_a_number(cells, values):
    np.testing.assert_allclose(values_of(read(table(a=cells)), "a"), values)


@pytest.mark.parametrize(
    "cells",
    [
        ["1st", "2nd"],
        ["4th", "5th"],
        ["3A", "4A"],
        ["A1", "A2"],
        ["1 year", "2 years", "10+ years"],
        ["1.2.3", "1.2.10"],
        ["1. Yes", "1. Yes"],
        ["2-High", "2-High"],
        ["5. kg", "6- kg"],  # which no rule can tell from the items of a list
    ],
)
def test_names_that_hold_numbers_stay_names(cells):
    assert values_of(read(table(a=cells)), "a") == [cell.lower() for cell in cells]


def test_units_that_differ_get_a_message():
    with pytest.warns(UserWarning, match="row 30, column 'a': '28 lb' is not a number in 'kg'"):
        read(table(a=[f"{n % 25} kg" for n in range(28)] + ["28 lb"]))
    with pytest.raises(InputError, match="row 3, column 'a': '12' is not in '%'"):
        read(table(a=["5%", "12", "7%"]))
    first = read(table(a=["1 kg", "2 kg"], b=["1%", "2%"], c=[1, 2]))
    assert values_of(later(first, table(a=[3], b=[0.5], c=["$4"])), "a") == [3]
    with pytest.raises(InputError, match="it is in 'lb', and the model learned it in 'kg'"):
        later(first, table(a=["3 lb"], b=["1%"], c=[1]))
    for cells in (["2 High"], ["1 Low", "2 High"]):
        with pytest.raises(InputError, match="If they are names, start a new model"):
            later(read(table(a=["1 Low"] * 2)), table(a=cells))
    with pytest.raises(InputError, match=r"row 3, column 'b'.*12% or 1200%"):
        later(first, table(a=[3, 4], b=[0.5, 12], c=[1, 2]))
    with pytest.raises(InputError, match=r"column 'c': 12% is read as 0.12"):
        later(first, table(a=[3], b=["1%"], c=["1%"]))
    assert values_of(later(read(table(a=[0.1, 0.4])), table(a=["25%"])), "a") == [0.25]
    with pytest.warns(UserWarning, match="the unit 'kg' is new"):
        later(first, table(a=[3], b=["1%"], c=["1 kg"]))


@pytest.mark.parametrize(
    ("learned", "given", "is_refused"),
    [
        (["+01:00"], "+02:00", False),  # summer time
        (["+01:00", "+02:00"], "Z", True),
        (["Z"], "-0500", True),
        ([" UTC"], "+05:30", True),
        (["-05:00"], "", False),
        ([""], "+09:00", False),
        (["-05:00", "+01:00"], "+09:00", False),  # each row has its own local time
    ],
)
def test_a_column_that_had_one_time_zone_stays_in_it(learned, given, is_refused):
    def times(zones):
        return table(t=[f"2024-03-0{n + 1} 14:30{zone}" for n, zone in enumerate(zones * 2)])

    vcl.Model("grade", progress=False).learn(times(learned)).save("model")
    model = vcl.Model.load("model")
    if is_refused:
        with pytest.raises(InputError, match=r"row 2, column 't'.*another time zone"):
            model.predict(times([given]))
    else:
        pd.testing.assert_frame_equal(model.predict(times([given])), model.predict(times([""])))


def test_one_typo_does_not_turn_a_column_into_thousands():
    with pytest.raises(InputError, match="row 7, column 'a': '1,5' is not a number"):
        read(table(a=["1.025"] * 5 + ["1,5"]))


def test_a_model_remembers_the_mark():
    commas = read(table("\t", a=["1,5", "2,5"]))
    with pytest.warns(UserWarning, match="thousands. It is read with decimal commas"):
        assert values_of(later(commas, table("\t", a=["1,234"])), "a") == [1.234]
    with pytest.raises(InputError, match="earlier files had decimal commas"):
        later(commas, table("\t", a=["1.234"]))
    with pytest.warns(UserWarning, match="has decimal points, and is read so"):
        assert values_of(later(commas, table("\t", a=["1.5"])), "a") == [1.5]
    assert values_of(later(commas, table("\t", a=["1.234"]), decimal=","), "a") == [1234]
    assert values_of(later(read(table(a=["1.5", "2"])), table(a=["1.234"])), "a") == [1.234]


MOMENTS = [datetime(2024, 1, 31, 14, 30), datetime(2024, 2, 3, 0, 5), datetime(2024, 12, 9, 12, 0)]


def days_of(moments):
    return [(moment - datetime(1970, 1, 1)) / timedelta(days=1) for moment in moments]


@pytest.mark.parametrize(
    "spelling",
    [
        *(
            "%Y-%m-%d",
            "%Y/%m/%d",
            "%Y.%m.%d",
            "%Y%m%d",
            "%Y年%m月%d日",
            "%y-%m-%d",
            "%Y-%m",
            "%m/%Y",
        ),
        *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d.%m.%y", "%d-%m-%Y", "%m/%d/%y", "%b %Y"),
        *("%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%A, %d %B %Y", "%Y-%m-%d %H:%M"),
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f+01:00", "%m/%d/%Y %I:%M %p"),
        *("%d.%m.%Y %H:%M:%S", "%a, %d %b %Y %H:%M:%S GMT"),
    ],
)
def test_dates_in_the_usual_spellings(spelling):
    cells = [moment.strftime(spelling) for moment in MOMENTS]
    expected = [datetime.strptime(cell, spelling) for cell in cells]
    batch = read(table(a=[*cells, ""]), dates="ymd" if spelling == "%y-%m-%d" else None)
    np.testing.assert_allclose(values_of(batch, "a"), [*days_of(expected), np.nan], rtol=1e-12)


def test_an_ambiguous_date_is_asked_about_and_the_answer_remembered():
    path, (february, january) = table(a=["01/02/2024"] * 2), (date(2024, 2, 1), date(2024, 1, 2))
    days = {day: (day - date(1970, 1, 1)).days for day in (february, january)}
    with pytest.raises(InputError, match=r"row 2, column 'a'.*--dates dmy.*--dates mdy"):
        read(path)
    assert values_of(read(path, dates="dmy"), "a")[0] == days[february]
    first = read(path, dates="mdy")
    with pytest.warns(UserWarning, match="the month first, as the model's earlier files"):
        assert values_of(later(first, path), "a")[0] == days[january]
    beside = read(table(a=["01/02/2024"] * 2, b=["01/31/2024"] * 2))
    assert values_of(beside, "a")[0] == days[january]
    assert values_of(read(table(a=["01.02.2024"] * 2)), "a")[0] == days[february]
    with pytest.raises(InputError, match=r"--dates ymd"):
        read(table(a=["24-01-30", "24-01-31"]))
    with pytest.raises(InputError, match="row 4, column 'a': '02/30/2024' is not a date"):
        read(table(a=["31/01/2024", "13/02/2024", "02/30/2024"]))


def test_listed_codes_keep_their_spelling():
    codes = ["3.1", "3.10", "007", "7", "7.0", "1e3"]
    first = read(table(v=codes), categorical=["v"])
    assert values_of(first, "v") == ["3.1", "3.10", "007", "7", "7", "1e3"]
    assert values_of(later(first, table(v=["3.10", "007"])), "v") == ["3.10", "007"]
    with pytest.warns(UserWarning, match="'3.1', '3.10' count as one number.*--categorical"):
        read(table(v=["3.1", "3.10", "alpha", "beta", "gamma"]))


def test_a_flag_says_what_is_missing():
    path = save("a,grade\n1,NA\nNA,EU\n-999,NA\n4,EU\n")
    with pytest.raises(InputError, match=r"row 2, column 'grade': 'NA' could be.*--missing NA"):
        read(path)
    with pytest.warns(UserWarning, match="Skipped 2 of 4"):
        assert labels_of(read(path, missing="NA")) == ["EU", "EU"]
    with pytest.warns(UserWarning, match="Skipped 1 of 3"):
        assert labels_of(read(save("a,grade\n1,NA\n2,0\n3,1\n", "numbers.csv"))) == ["0", "1"]
    first = read(path, missing="-999")
    for batch in (first, later(first, path)):
        assert labels_of(batch) == ["NA", "EU"] * 2
        np.testing.assert_equal(values_of(batch, "a"), [1, np.nan, np.nan, 4])


def test_an_infinite_label_is_no_class():
    with pytest.raises(InputError, match="row 4, column 'grade': 'inf' is infinite"):
        read(save("a,grade\n1,0\n2,1\n3,inf\n"))
    with pytest.raises(InputError, match=r"row 2.*infinite"):
        vcl.Model().learn(pd.DataFrame({"a": [1, 2, 3], "y": [0, 1, -np.inf]}))
    assert labels_of(read(save("a,grade\n1,inf\n2,sup\n"))) == ["inf", "sup"]


def test_repeats_are_judged_on_exact_values():
    times = 1_700_000_000 + np.arange(12)
    first = read(table(t=times))
    assert is_same(later(first, table(t=times[::-1][np.arange(12) ^ 1])), first)
    assert not is_same(later(first, table(t=times + 12)), first)

    values = np.random.default_rng(0).normal(size=5000)
    first = read(table(x=values))
    assert is_same(later(first, table(x=[f"{value:.15g}" for value in values])), first)
    values[7] *= 1 + 1e-9
    assert not is_same(later(first, table(x=values)), first)


def test_the_flags_are_remembered_in_the_models_file(cli):
    rows = [[f"0{n}/02/2024", f"{n},{n}25", "NA" if n % 2 else "Юг"] for n in range(1, 9)] * 2
    save(as_csv(rows, "\t").encode("cp1251"))
    flags = "--no-header --label column3 --dates dmy --decimal , --missing ? --encoding cp1251"
    cli("learn model data.csv", flags)
    with warnings.catch_warnings(action="default"):
        output = cli("predict model data.csv").stdout.splitlines()
        cli("learn model data.csv", fails="same rows")
    assert len(output) == 17 and "probability_NA,probability_Юг" in output[0]
    cli("learn other data.csv --encoding klingon", fails="Unknown encoding")
    assert not Path("other").exists()
    with warnings.catch_warnings(action="ignore"):  # one epoch learns nothing
        assert "NA/Юг" in cli("train --tasks data.csv --epochs 1 --width 2", flags).stdout
