"""Where a table's rows are: titles, headers and quotes. And how its text is encoded."""

import numpy as np
import pytest
from tables import as_csv, labels_of, later, read, save, values_of

from pyro_vcl import InputError
from pyro_vcl.own_data.readers import delimited

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BODY = [[n + 0.5, n % 5, "ab"[n % 2]] for n in range(12)]
HEADER = ["v", "b", "label"]


def assert_whole(batch):
    assert values_of(batch, "v") == [row[0] for row in BODY]
    assert labels_of(batch) == [row[2] for row in BODY]


@pytest.mark.parametrize(
    "title",
    [
        "Class,Year 5\nTeacher,Smith\n\n",
        "Class,Year 5\n",
        "Class,Year 5,\nYear,2024,\n",
        "Target: b\n\n",
        "input,input,output\n",
        ",Inputs,,Output\n",
    ],
)
def test_a_title_that_holds_a_columns_name_is_not_the_header(title):
    assert_whole(read(save(title + as_csv([HEADER, *BODY])), None))


@pytest.mark.parametrize("value", ["y", "class"])
def test_a_row_of_words_does_not_replace_a_header_with_an_unnamed_index(value):
    path = save(f",kind,label\nr1,{value},cat\nr2,other,dog\n")
    with pytest.warns(UserWarning, match="has no name"):
        assert labels_of(read(path, None)) == ["cat", "dog"]


def test_a_value_y_in_a_row_with_a_note_does_not_replace_the_header():
    path = save("v,paid,y,\n1,n,a,\n2,y,b,check this\n3,y,a,\n")
    with pytest.warns(UserWarning, match="has no name"):
        assert values_of(read(path, "y"), "v") == [1, 2, 3]


@pytest.mark.parametrize("label", [None, "species", "a"])
def test_a_missing_header_is_noticed_and_no_row_is_lost(label):
    path = save(as_csv(BODY))
    with pytest.raises(InputError, match=r"seems to have no header.*--no-header.*column3"):
        read(path, label)
    first = read(path, "column3", header=False)
    assert len(first.y) == len(later(first, path).y) == 12
    assert len(later(first, save(as_csv([["column1", "column2", "column3"], *BODY]))).y) == 12


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Survey\n\nred,class\nblue,other\nred,class\n", "seems to have no header: row 3"),
        ("Class,Year 5\n" + as_csv(BODY), "row 2: it has 3 cells"),
    ],
)
def test_a_missing_header_is_noticed_under_a_title(content, message):
    with pytest.raises(InputError, match=message):
        read(save(content), "class")


def test_numbers_may_be_names():
    noted = [[*row, "see below" * (n == 1)] for n, row in enumerate([[1, 2, "label"], *BODY])]
    with pytest.warns(UserWarning, match="has no name"):
        assert len(read(save("Report\n" + as_csv(noted)), None).y) == 12
    assert len(read(save(as_csv([[2023, 2024, "label"], *BODY])), None).y) == 12
    assert len(read(save(as_csv([[0, 1, 2], *BODY])), "2").y) == 12


@pytest.mark.parametrize("delimiter", ",\t ")
def test_row_names_as_r_writes_them(delimiter):
    rows = [[f"row {n}", *row] for n, row in enumerate(BODY)]
    with pytest.warns(UserWarning, match="one more cell than its header|has no name"):
        assert_whole(read(save(as_csv([HEADER, *rows], delimiter, quoting=2)), None))


@pytest.mark.parametrize(
    "notes", [{2: '"big', 8: 'small"'}, {2: '"big', 3: 'small"'}, {2: '"big'}, {2: '"big" one'}]
)
@pytest.mark.parametrize("place", [0, 3])
def test_stray_quotes_get_a_message_and_swallow_no_rows(notes, place):
    rows = [[*HEADER, "note"], *([*map(str, r), notes.get(n, "ok")] for n, r in enumerate(BODY))]
    lines = (",".join([*row[:place], row[3], *row[place:3]]) + "\n" for row in rows)
    with pytest.raises(InputError, match=r"rows? 4\b.*a quote is not closed.*Remove it"):
        read(save("".join(lines)), None)


def test_quotes_may_follow_spaces_as_people_type_them():
    path = save('v, "a note", label\n1, "x,  y", "a"\n2,   5" nail, b\n')
    batch = read(path, None)
    assert (values_of(batch, "a note"), labels_of(batch)) == (["x, y", '5" nail'], ["a", "b"])


def test_columns_may_be_aligned_with_spaces():
    assert_whole(read(save("".join(f"{v:>6}{b:>4}  {c}\n" for v, b, c in [HEADER, *BODY])), None))


def test_a_cell_whose_second_line_has_a_rows_width_is_still_one_cell():
    address = "Flat 2\n12, High Street, Leeds, UK"
    rows = [[*row, address if n == 3 else "none"] for n, row in enumerate(BODY)]
    assert_whole(read(save(as_csv([[*HEADER, "address"], *rows])), None))


def test_cells_with_line_breaks_keep_later_rows_numbers_right(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 200)
    monkeypatch.setattr(delimited, "MAX_BLOCK_CHARACTERS", 200)
    notes = ["ok", '5" nail', "1 Main St, Apt 2, x, y\nSpringfield, IL, USA, z", "ok", "ok"]
    rows = [[n, notes[2 if n % 50 == 0 else n % 2], n % 3, "ab"[n % 2]] for n in range(300)]
    batch = read(save(as_csv([["v", "note", "b", "label"], *rows])), None)
    assert values_of(batch, "v") == list(range(300))
    rows[280][0] = "oops"
    with pytest.raises(InputError, match="row 282, column 'v'"):
        read(save(as_csv([["v", "note", "b", "label"], *rows])), None)


@pytest.mark.parametrize("row", [0, 11])
def test_a_very_long_cell_in_an_ignored_column(row):
    blob = "a,b ".ljust(1000, "c") * 12_000
    rows = [[*cells, blob * (n == row)] for n, cells in enumerate(BODY)]
    assert_whole(read(save(as_csv([[*HEADER, "blob"], *rows])), None, ignore=["blob"]))


def test_a_column_may_change_its_spelling_from_block_to_block(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 100)
    monkeypatch.setattr(delimited, "MAX_BLOCK_CHARACTERS", 100)
    cells = ["0.5"] * 120 + ["1.025"] * 100 + ["?", "$1,200.50"] + ["7"] * 100
    batch = read(save(as_csv([["v", "label"], *([cell, "a"] for cell in cells)])), None)
    expected = [0.5] * 120 + [1.025] * 100 + [np.nan, 1200.5] + [7] * 100
    np.testing.assert_equal(values_of(batch, "v"), expected)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["кошка", "собака"]),
        ("koi8_r", ["да", "нет"]),
        ("cp1250", ["Łódź", "Gdańsk"]),
        ("cp1250", ["Plzeň", "Třebíč"]),
        ("cp1250", ["Győr", "Pécs"]),
        ("gb18030", ["是", "否"]),
        ("big5", ["台北", "高雄"]),
        ("shift_jis", ["ねこ", "犬"]),
        ("euc_jp", ["東京", "大阪"]),
        ("mac_roman", ["côte", "nord"]),
    ],
)
def test_a_code_page_gets_a_message_that_names_the_flag(encoding, names):
    rows = [["v", "label"], *([n, names[n % 2]] for n in range(6))]
    path = save(as_csv(rows).encode(encoding))
    with pytest.raises((InputError, UserWarning), match="--encoding"):
        read(path, None)
    first = read(path, None, encoding=encoding)
    for batch in (first, later(first, path), later(first, save(as_csv(rows), "unicode.csv"))):
        assert labels_of(batch) == names * 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("cp1251", "да"),
        ("cp1253", "Αθήνα"),
        ("shift_jis", "はい"),
        ("gbk", "男"),
        ("euc_kr", "서울"),
    ],
)
def test_another_script_is_refused_without_the_flag(encoding, name):
    path = save(as_csv([["v", "label"], [1, name], [2, "other"]]).encode(encoding))
    with pytest.raises(InputError, match=r"neither UTF-8 nor Western European.*--encoding"):
        read(path, None)


@pytest.mark.parametrize("rows_between", [0, 20_000])
def test_a_file_that_turns_to_utf_8_is_refused(rows_between):
    start = "v,label\n1,thé\n" + "2,tea\n" * rows_between
    with pytest.raises(InputError, match=r"parts of it seem to be.*--encoding"):
        read(save(start.encode("cp1252") + "3,café\n".encode()), None)


def test_western_text_needs_no_flag():
    names = ["Müller", "café", "£5", "5 m³", "été", "€€€", "à", "niño", "ação", "„Fuß“", "3 €/m²"]
    path = save(as_csv([["v", "label"], *enumerate(names)]).encode("cp1252"))
    with pytest.warns(UserWarning, match="read as Windows-1252, which gives '0,Müller"):
        first = read(path, None)
    assert labels_of(first) == labels_of(read(path, None, encoding="cp1252")) == names


def test_the_flag_is_obeyed_for_a_code_page_of_ascii_bytes():
    path = save("v,label\n1,東京\n2,大阪\n".encode("iso2022_jp"))
    assert labels_of(read(path, None, encoding="iso2022_jp")) == ["東京", "大阪"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_the_first_accent_may_come_late(encoding):
    names = ["a"] * 20_000 + ["é"]
    path = save(as_csv([["v", "label"], *enumerate(names)]).encode(encoding))
    assert labels_of(read(path, None, encoding="cp1252")) == names


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_unicode_is_read_wherever_its_sample_ends(monkeypatch, encoding):
    names = ["a", "😊😊😊😊😊😊", "東京", "é"]
    path = save(as_csv([["v", "label"], *enumerate(names)]).encode(encoding))
    for size in range(36, 64, 4):
        monkeypatch.setattr("pyro_vcl.own_data.readers.decoding.SAMPLE_BYTES", size)
        assert labels_of(read(path, None)) == names


def test_a_cell_that_names_an_encoding_is_only_text():
    names = ["<meta charset=windows-1252>", "a café in the old town"]
    assert labels_of(read(save(as_csv([["v", "label"], *enumerate(names)])), None)) == names
