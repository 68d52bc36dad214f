"""The accuracy of `pyro-vcl learn`, through CSV files. Prints the tables of docs/own-data.md."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
import pandas as pd
from click.testing import CliRunner
from pyro_vcl_cli.main import main as command
from sklearn import datasets
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import print_table

import pyro_vcl as vcl

SEEDS = (0, 1, 2)


def spread(values: Sequence[float], scale: float = 100) -> str:
    return f"{scale * np.mean(values):.1f} ± {scale * np.std(values, ddof=1):.1f}"


def write(path: Path, x: np.ndarray, y: np.ndarray) -> str:
    pd.DataFrame(x).add_prefix("x").assign(label=y).to_csv(path, index=False)
    return str(path)


def learn_and_score(batches: Sequence[str], test: str, flags: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        model = str(Path(folder, "model.safetensors"))
        steps = [["learn", model, batch, *flags.split()] for batch in batches]
        for arguments in [*steps, ["evaluate", model, test, "--json"]]:
            result = CliRunner().invoke(command, arguments, catch_exceptions=False)
            if result.exit_code:
                raise RuntimeError(result.output)
    return json.loads(result.stdout)


def tables(folder: Path) -> None:
    rows = []
    for name in ("wine", "breast_cancer", "digits", "diabetes"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        ours, theirs, is_real = [], [], name == "diabetes"
        for seed in SEEDS:
            train_x, test_x, train_y, test_y = train_test_split(x, y, random_state=seed)
            parts = zip(np.array_split(train_x, 5), np.array_split(train_y, 5), strict=True)
            batches = [write(folder / f"{number}.csv", *part) for number, part in enumerate(parts)]
            flags = f"--seed {seed}" + " --regression" * is_real
            ours.append(learn_and_score(batches, write(folder / "test.csv", test_x, test_y), flags))
            peer = RidgeCV() if is_real else MLPClassifier(max_iter=2000, random_state=seed)
            guess = make_pipeline(StandardScaler(), peer).fit(train_x, train_y).predict(test_x)
            theirs.append(
                np.mean((guess - test_y) ** 2) ** 0.5 if is_real else np.mean(guess == test_y)
            )
        if is_real:
            rows.append([f"{name}, RMSE", spread([s["rmse"] for s in ours], 1), spread(theirs, 1)])
            rows.append(
                [f"{name}, % in the 90% interval", spread([s["coverage"] for s in ours]), ""]
            )
        else:
            rows.append(
                [f"{name}, % correct", spread([s["accuracy"] for s in ours]), spread(theirs)]
            )
    print_table("Five random batches", ["Data", "`learn`", "Peer, on all rows at once"], rows)


def new_classes(folder: Path) -> None:
    tasks = vcl.benchmark("split-mnist", heads="single")
    batches = [
        write(folder / f"{n}.csv", *(t.numpy() for t in task.train)) for n, task in enumerate(tasks)
    ]
    test = write(
        folder / "test.csv", *map(np.concatenate, zip(*(t.test for t in tasks), strict=True))
    )
    rows = []
    for flags in ("--config new-classes", "--size 200"):
        scores = [learn_and_score(batches, test, f"{flags} --seed {seed}") for seed in SEEDS]
        rows.append([f"`{flags}`", spread([s["accuracy"] for s in scores])])
    print_table("MNIST, two classes at a time into one head", ["Flags", "% correct"], rows)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["tables", "new-classes"]))
def main(parts: tuple[str, ...]) -> None:
    for part in parts or ("tables", "new-classes"):
        with tempfile.TemporaryDirectory() as folder:
            {"tables": tables, "new-classes": new_classes}[part](Path(folder))


if __name__ == "__main__":
    main()
