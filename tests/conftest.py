import os
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings
from pyro_vcl_cli.main import main

import pyro_vcl as vcl

REAL_DATA = os.environ.get("PYRO_VCL_DATA")
REAL_DATA = REAL_DATA and Path(REAL_DATA).resolve()

# Tiny networks gain nothing from threads, and results can depend on their number.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("PYRO_VCL_DATA", raising=False)
    torch.manual_seed(0)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def doubles():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def digits():
    return vcl.benchmark("split-digits")


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA:
        pytest.skip("set PYRO_VCL_DATA to a folder with the MNIST family and CIFAR-100")
    return REAL_DATA


@pytest.fixture
def cli():
    """Run a command in this process, and require success unless `fails` says what to expect."""

    def run(*arguments, fails=None):
        words = [w for a in arguments for w in (a.split() if isinstance(a, str) else [str(a)])]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        if fails is None:
            assert result.exit_code == 0, result.output
        else:
            assert result.exit_code != 0
            assert fails in result.stderr, result.stderr
        return result

    return run


@pytest.fixture
def few_units(monkeypatch):
    """A small exact head, which fits in milliseconds."""
    monkeypatch.setattr("pyro_vcl.exact.basis.UNITS_FOR_A_COLUMN", 15)
