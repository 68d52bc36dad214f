"""What a model's files give away, and to whom."""

import os
import stat
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from tables import customers, model_of

import pyro_vcl as vcl
from pyro_vcl.files import barriers_of, make_output_private, write_atomically
from pyro_vcl.own_data.pretrained.embedder import CACHE_FILE, open_cache

pytestmark = [
    pytest.mark.usefixtures("few_units"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
POSIX = pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
FEW = settings(max_examples=6, suppress_health_check=list(HealthCheck))


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def batch_file(path, mode, seed=0):
    path, frame = Path(path), customers(seed, 30)
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_csv(path, index=False)
    path.chmod(mode)
    return path


@POSIX
@FEW
@given(
    st.lists(st.sampled_from([0o600, 0o400, 0o640, 0o660, 0o644, 0o444]), min_size=1, max_size=3),
    st.sampled_from(["csv", "parquet"]),
)
@example([0o644, 0o600, 0o644], "csv")
@example([0o444], "csv")
def test_a_model_is_read_by_those_who_may_read_all_its_batches(tmp_path_factory, modes, suffix):
    folder, model, expected = tmp_path_factory.mktemp("case"), vcl.Model(), 0o644
    for number, mode in enumerate(modes):
        model.learn(batch_file(folder / f"{number}.{suffix}", mode, number))
        deepcopy(model).save(folder / "model")
        model, expected = vcl.Model.load(folder / "model"), expected & (mode | 0o200)
        assert mode_of(folder / "model") == expected
    model.save(folder / "copy")
    assert mode_of(folder / "copy") == expected


@POSIX
def test_the_commands_keep_a_private_batch_private(cli):
    cli("learn base", batch_file("open.csv", 0o644))
    for copy in "ab":
        vcl.Model.load("base").save(copy)
    cli("report a")
    assert mode_of("a.html") == 0o644
    with pytest.warns(UserWarning, match="now as private as"):
        vcl.Model.load("a").learn(batch_file("closed.csv", 0o600, 1)).save("a")
    cli("merge b a --base base --out merged")
    cli("learn b closed.csv")
    cli("report a")
    assert {mode_of(name) for name in ("a", "b", "a.html", "merged")} == {0o600}
    cli("train --tasks closed.csv --epochs 1 --width 2 --out run")
    assert not any(mode_of(path) & 0o077 for path in [Path("run"), *Path("run").glob("[!.]*")])


@POSIX
@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_a_sweeps_report_is_as_private_as_its_data(cli, mode):
    data = batch_file("data.csv", mode)
    Path("study.toml").write_text(f'tasks = "{data}"\nepochs = 1\nwidth = 2\n[grid]\nseed = [0]')
    cli("sweep study.toml --out out --jobs 1")
    files = [*Path("out").glob("re*.*"), *Path("out/figures").iterdir()]
    assert len(files) > 3 and set(map(mode_of, files)) == {mode}


@POSIX
def test_a_closed_folder_a_closed_part_or_another_group_counts_too():
    Path("closed").mkdir(0o700)
    barriers = barriers_of([batch_file("closed/a.csv", 0o644)])
    for name, mode in (("outside", 0o600), ("closed/inside", 0o644)):
        write_atomically(Path(name), "", barriers)
        assert mode_of(name) == mode
    Path("parts").mkdir()
    batch_file("parts/0.parquet", 0o600)
    vcl.Model().learn("parts").save("model")
    write_atomically(Path("other"), "", frozenset({("", Path("model").stat().st_gid + 1)}))
    assert mode_of("model") == mode_of("other") == 0o600


@POSIX
def test_redirected_predictions_and_the_cache_are_private(monkeypatch):
    Path("log").write_text("shared")
    for name, mode in (("new", 0o600), ("log", 0o644)):
        with Path(name).open("a") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            make_output_private(batch_file("a.csv", 0o600))
        assert mode_of(name) == mode
    Path("open").mkdir()
    with open_cache(Path("open")):
        assert mode_of(Path("open", CACHE_FILE)) == 0o600


@FEW
@given(st.integers(5, 260), st.sampled_from(["object", "category"]), st.booleans(), st.booleans())
@example(20, "object", False, True)
def test_a_text_is_stored_only_once_three_rows_have_it(rows, dtype, regression, is_network):
    def batch(seed):
        frame = customers(seed, rows, regression).assign(mail=[f"p{n}@x.org" for n in range(rows)])
        return frame.astype({"mail": dtype})

    config = {"epochs": 1, "width": 2} if is_network and rows < 30 else None
    model = model_of(batch(0), config=config).learn(batch(1)[:3])
    assert b"@x.org" not in bytes(model)
    test = batch(3)[:2]
    model = deepcopy(model).learn(batch(2)[:1])
    assert bytes(model).count(b"@x.org") == (rows <= 200)  # with more, all share hashed inputs
    pd.testing.assert_frame_equal(deepcopy(model).predict(test), model.predict(test), atol=0.5)


def test_a_hashed_category_predicts_as_its_name_would_and_a_merge_matches_the_two(monkeypatch):
    first, test = customers(0), customers(3, shops="abde")
    few, many = customers(1).assign(shop=list("dde" + "a" * 117)), customers(2, shops="ad")
    base = model_of(first)
    merged = vcl.Model.merge([deepcopy(base).learn(batch) for batch in (few, many)], base=base)
    *named, hashed = merged.summary()["columns"][0]["categories"]
    assert named == list("abcd") and hashed.startswith("hash:")
    found = model_of(first, few).predict(test)
    monkeypatch.setattr("pyro_vcl.own_data.encoders.features.LEAST_NAMED_ROWS", 1)
    pd.testing.assert_frame_equal(found, model_of(first, few).predict(test))


@FEW
@given(st.integers(6, 90), st.booleans(), st.sampled_from([1, "auto"]), st.booleans())
def test_nothing_that_an_unlearned_batch_alone_brought_is_left(rows, regression, forget, is_last):
    gone = customers(1, rows, regression, shops="as", shift=0.3).replace({"s": "secret shop"})
    gone["secret column"] = np.arange(rows) / 7
    if not regression:
        gone.loc[0, "y"] = "secret class"
    gone.to_parquet("secret file.parquet")
    model = model_of(customers(0, regression=regression), forget=forget)
    model.learn("secret file.parquet", add_columns=is_last)
    if not is_last:
        model.learn(customers(2, regression=regression))
    before, numbers = (
        bytes(model),
        [repr(v).encode() for v in gone.select_dtypes(float).stack() if v % 1],
    )
    assert b"secret shop" in before or rows < 20
    assert any(number in before for number in numbers)
    content = bytes(model.unlearn(gone[::-1]))
    assert b"secret" not in content and not any(number in content for number in numbers)
    assert model.summary()["columns"][0]["categories"] == list("abc")
    scores = deepcopy(model).evaluate(customers(3, 300, regression))
    assert scores["rmse"] < 0.3 if regression else scores["accuracy"] > 0.88


def test_unlearning_can_erase_the_previous_version_too(cli):
    for seed in range(2):
        cli("learn model", batch_file(f"{seed}.csv", 0o644, seed))
    assert "is deleted" in cli("unlearn model 1.csv --erase").stdout
    assert [path.name for path in Path().glob("model*")] == ["model"]
    cli("restore model", fails="no previous version")
