"""What a model's files give away, and to whom."""

import os
import stat
import sys
from copy import deepcopy
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from tables import customers

import pyro_vcl as vcl
from pyro_vcl.files import barriers_of, make_output_private, write_atomically
from pyro_vcl.own_data.pretrained import cache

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
    with cache.opened(Path("open")):
        assert mode_of(Path("open", cache.FILE_NAME)) == 0o600
