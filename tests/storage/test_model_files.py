"""Damage to a model's file, and who may read the files beside it."""

import os
import stat
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import quick_learner, teach

import pyro_vcl as vcl
from pyro_vcl import files
from pyro_vcl.config.run import RunConfig
from pyro_vcl.experiments.run import new_folder

FRAME = pd.DataFrame({"x": np.arange(20.0), "label": ["a"] * 10 + ["b"] * 10})
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


@pytest.mark.parametrize("kind", ["exact head", "network"])
def test_no_flipped_bit_or_truncation_changes_a_prediction_in_silence(kind, digits, few_units):
    if kind == "network":
        model, x = teach(quick_learner(), digits[:1]), digits[0].test[0][:5]
    else:
        model, x = vcl.Model().learn(FRAME), FRAME

    def predicted(path):
        prediction = type(model).load(path).predict(x)
        return prediction.probs.tolist() if kind == "network" else prediction.to_numpy().tolist()

    model.save("model")
    content, expected, random = (
        Path("model").read_bytes(),
        predicted("model"),
        np.random.default_rng(0),
    )
    header, key = 8 + int.from_bytes(content[:8], "little"), content.index(b"sha256")
    places = [*range(8), *range(key, key + 6), *random.integers(header, size=200)]
    refused = 0
    for place in [*places, *random.integers(header, len(content), 50)]:
        flipped = bytearray(content)
        flipped[place] ^= 1 << random.integers(8)
        for damaged in (flipped, content[:place]):
            Path("damaged").write_bytes(damaged)
            try:
                assert predicted("damaged") == expected
            except vcl.InputError:
                refused += 1
    assert refused > 500


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@posix
def test_the_previous_version_and_the_lock_follow_the_models_permissions(cli):
    FRAME.to_csv("data.csv", index=False)
    for _ in range(2):
        cli("learn model data.csv --force")
    for mode, command, fails in (
        (0o600, "learn model data.csv --force", None),
        (0o666, "restore model", None),
        (0o640, "learn model data.csv", "same rows"),
    ):
        Path("model").chmod(mode)
        cli(command, fails=fails)
        assert [mode_of(name) for name in ("model", "model.previous", ".model.lock")] == [mode] * 3
    Path("model").unlink()
    cli("restore model")
    assert mode_of("model") == 0o640


@posix
def test_a_lock_that_this_user_may_only_read_still_excludes(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    with files.locked(Path("model")):
        monkeypatch.setattr(files, "FileLock", refuse)
        with pytest.raises(vcl.VCLError, match="Another process"), files.locked(Path("model")):
            pass
    with files.locked(Path("model")):
        Path("model").touch()
    assert sorted(os.listdir()) == [".model.lock", "model"]  # noqa: PTH208


def test_resume_needs_a_run(cli):
    cli("train --resume --out nowhere", fails="holds no run to resume")
    assert not Path("nowhere").exists()


def test_runs_that_start_together_get_a_folder_each():
    with new_folder(RunConfig()) as first, new_folder(RunConfig()) as second:
        assert first != second
        (second / "config.toml").touch()
    assert list(Path("runs").iterdir()) == [second]
