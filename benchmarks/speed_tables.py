"""The jobs of `Model` and its commands for `speed.py`, on made-up tables."""

import contextlib
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import SGDClassifier
from timing import Timing, clock, contest, in_new_process

import pyro_vcl as vcl
from pyro_vcl.exact.matrix import chunks_of
from pyro_vcl.own_data.encoders.batches import Reading, read_first
from pyro_vcl.own_data.model import first_batch

RANDOM = np.random.default_rng(0)
COMMANDS = (
    "learn new.safetensors {table}",
    "learn model.safetensors {table}",
    "unlearn taught.safetensors {table}",
    "predict model.safetensors {table}",
    "evaluate model.safetensors {table}",
    "suggest model.safetensors {unlabelled}",
    "inspect taught.safetensors",
    "report taught.safetensors",
    "restore taught.safetensors",
    "merge taught.safetensors other.safetensors --base model.safetensors --out merged.safetensors",
)


def table(rows: int) -> pd.DataFrame:
    """Twenty numbers and two classes."""
    x = RANDOM.normal(size=(rows, 20)).round(4)
    score = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3] + RANDOM.normal(0, 0.5, rows)
    return pd.DataFrame(x).add_prefix("x").assign(label=score > 0)


def apart(frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    return frame.drop(columns="label"), frame.label


def read(path: Path) -> int:
    """All that `learn` does before its fit: parse, scale, fingerprint, and encode every row."""
    _, batch = first_batch(*read_first(path, Reading()), Reading(), [], "cpu")
    return sum(map(len, chunks_of(batch.x)))


def tables(_device: torch.device, _only: str) -> Iterator[Timing]:
    first, trees = table(2000), HistGradientBoostingClassifier()
    model, linear = vcl.Model().learn(first), SGDClassifier(loss="log_loss").fit(*apart(first))
    # The mean, since only some batches tune the prior again.
    rounds = [
        (clock(partial(model.learn, rows)), clock(partial(linear.partial_fit, *apart(rows))))
        for rows in map(table, [10] * 40)
    ]
    seconds = map(statistics.fmean, zip(*rounds, strict=True))
    yield Timing("`Model.learn`, 10 more rows", "`SGDClassifier.partial_fit`", *seconds, 8)
    for frame in map(table, (10_000, 100_000)):
        ours = partial(lambda rows: vcl.Model().learn(rows), frame)
        job, peer = f"`Model.learn`, {len(frame):,} rows", partial(trees.fit, *apart(frame))
        yield contest(job, ours, "boosted trees", peer, 1.5)
    for x, _ in map(apart, map(table, (1, 1000))):
        job, ours = (
            f"`Model.predict`, {len(x):,} row{'s' * (len(x) > 1)}",
            partial(model.predict, x),
        )
        yield contest(job, ours, "boosted trees", partial(trees.predict_proba, x))
    yield contest("Explaining 1,000 rows", partial(ours, explain=3), "predicting them", ours, 15)
    with tempfile.TemporaryDirectory() as folder:
        table(300_000).to_csv(path := Path(folder, "table.csv"), index=False)
        ours, peer = partial(read, path), partial(pd.read_csv, path)
        yield contest("Reading 300,000 rows", ours, "`pandas.read_csv`", peer, 2)


def commands(_device: torch.device, only: str) -> Iterator[Timing]:
    """Each runs once, in a process of its own, beside the imports that none can avoid."""
    for rows in (100, 100_000):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            frames = {"table": (frame := table(rows)), "unlabelled": apart(frame)[0]}
            paths = {name: Path(folder, f"{name}.csv") for name in frames}
            for name, path in paths.items():
                frames[name].to_csv(path, index=False)
            Path("start").mkdir()
            vcl.Model().learn(table(2000)).save("start/model.safetensors")
            for name, batch in {"taught": paths["table"], "other": table(100)}.items():
                copy = shutil.copy("start/model.safetensors", f"start/{name}.safetensors")
                vcl.Model.load(copy).learn(batch).save(copy)
            for number, command in enumerate(COMMANDS):
                reads_rows = "{" in command
                if only not in command or (rows > 100 and not reads_rows):
                    continue
                with contextlib.chdir(shutil.copytree("start", str(number))):
                    ours, *_ = in_new_process(
                        "-m", "pyro_vcl_cli", *command.format(**paths).split()
                    )
                floor, *_ = in_new_process("-c", "import torch, pandas")
                size = f", {rows:,} rows" * reads_rows + ", a new model" * (not number)
                job = f"`pyro-vcl {command.split()[0]}`{size}"
                yield Timing(job, "`import torch, pandas`", ours, floor)
