"""Text and photos as new classes arrive. Prints the tables of docs/own-data-results.md.

It needs the extras `benchmarks` and `pretrained`. PYRO_VCL_DATA must hold Banking77/*.csv and
CIFAR100/cifar-100-binary.tar.gz. Set PYRO_VCL_CACHE to keep the vectors between runs.
"""

import os
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from own_data import Results, command, spread
from photos import write_folders
from sklearn.linear_model import LogisticRegressionCV
from sklearn.naive_bayes import MultinomialNB
from timing import in_new_process, print_table

import pyro_vcl as vcl
from pyro_vcl.metrics import auroc
from pyro_vcl.own_data.encoders.batches import NGRAM_INPUTS, Reading, read_first
from pyro_vcl.own_data.encoders.embedded import hashed
from pyro_vcl.own_data.model import first_batch
from pyro_vcl.own_data.pretrained.embedder import Embedder
from pyro_vcl.own_data.pretrained.hub import RECOMMENDED

HELD_BACK, THRESHOLD, SHARE = 15, 0.5, 0.05
ENCODER_ALONE = """
import sys, torch, transformers as t
from itertools import product
from pathlib import Path
from PIL import Image
name, paths = sys.argv[1], sorted(Path(sys.argv[2]).glob("*/*.png"))
prepare, model = t.AutoImageProcessor.from_pretrained(name), t.AutoModel.from_pretrained(name)
with torch.inference_mode():
    for at in range(0, len(paths), 8):
        model(**prepare([Image.open(p) for p in paths[at : at + 8]], return_tensors="pt"))
"""


def cache_of(results: Results) -> Path:
    return Path(os.environ.get("PYRO_VCL_CACHE") or results.folder / "vectors")


def banking(part: str) -> pd.DataFrame:
    return pd.read_csv(Path(os.environ["PYRO_VCL_DATA"], "Banking77", f"{part}.csv"))


def intent_batches(seed: int, left_out: int = 0) -> list[pd.DataFrame]:
    train = banking("train")
    intents = np.random.default_rng(seed).permutation(train.category.unique())[left_out:]
    return [train[train.category.isin(group)] for group in np.array_split(intents, 7)]


def taught(results: Results, batches: list[Any], seed: int, **options: Any) -> vcl.Model:
    model = vcl.Model(**options, cache=cache_of(results), config={"seed": seed})
    for batch in batches:
        model.learn(batch)
    return model


def percents(scores: dict[str, Any]) -> dict[str, float]:
    return {key: 100 * scores[key] for key in ("accuracy", "calibration_error")}


def text(results: Results) -> None:
    test = banking("test")

    def ours(*encoder: str) -> Any:
        options = {"label": "category", "text": "text", "encoder": encoder}
        return lambda s: percents(taught(results, intent_batches(s), s, **options).evaluate(test))

    def naive_bayes(alpha: float, width: int) -> float:
        model, classes = MultinomialNB(alpha=alpha), test.category.unique()
        for batch in intent_batches(0):
            model.partial_fit(hashed(batch.text, width, False), batch.category, classes)
        return 100 * model.score(hashed(test.text, width, False), test.category)

    rows = []
    for name, learner in {"MiniLM": ours(RECOMMENDED["text"]), "n-grams": ours()}.items():
        scores = results.over_seeds(f"banking {name}", learner)
        rows.append([name, *(spread(scores[key]) for key in scores)])
    for width, alpha in product((NGRAM_INPUTS, 8 * NGRAM_INPUTS), (1, 0.1, 0.01)):
        rows.append([f"MultinomialNB, {width}, α {alpha}", f"{naive_bayes(alpha, width):.2f}", ""])
    print_table("Banking77", ["Model", "% correct", "Calibration error"], rows)


def novelty(results: Results) -> None:
    def measure(seed: int) -> dict[str, float]:
        options = {"label": "category", "text": "text", "encoder": RECOMMENDED["text"]}
        model, test = (
            taught(results, intent_batches(seed, HELD_BACK), seed, **options),
            banking("test"),
        )
        is_new = ~test.category.isin(model.summary()["tasks"]["default"]["classes"])
        predicted = model.predict(test)
        scores = {
            "novelty": predicted.novelty,
            "largest probability": -predicted.filter(like="probability_").max(axis=1),
        }
        aurocs = {
            f"AUROC, {name}": 100
            * auroc(*(torch.tensor(score[rows].to_numpy()) for rows in (~is_new, is_new)))
            for name, score in scores.items()
        }
        abstains = 100 * (predicted.novelty > THRESHOLD)
        rejects = 100 * (model.predict(test, reject_share=SHARE).prediction == "")
        return aurocs | {
            "Abstains, new": abstains[is_new].mean(),
            "Abstains, known": abstains[~is_new].mean(),
            "By share, new": rejects[is_new].mean(),
            "By share, known": rejects[~is_new].mean(),
        }

    scores = results.over_seeds("novelty", measure)
    print_table(
        "Intents never learned, in percent", list(scores), [[spread(scores[c], 1) for c in scores]]
    )


def cifar(results: Results) -> Path:
    if not (root := results.folder / "cifar").exists():
        write_folders(root)
    return root


def linked(folder: Path, classes: Any) -> Path:
    folder.mkdir()
    for source in classes:
        (folder / source.name).symlink_to(source.resolve())
    return folder


def photos(results: Results) -> None:
    root = cifar(results)

    def measure(seed: int) -> dict[str, float]:
        classes = np.random.default_rng(seed).permutation(sorted((root / "train").iterdir()))
        with tempfile.TemporaryDirectory() as scratch:
            batches = [
                linked(Path(scratch, str(n)), g) for n, g in enumerate(np.split(classes, 10))
            ]
            model = taught(results, batches, seed, encoder=RECOMMENDED["image"])
        return percents(model.evaluate(root / "test"))

    def vectors(part: str) -> tuple[np.ndarray, list[str]]:
        reading = Reading(embedder=Embedder([RECOMMENDED["image"]], cache=cache_of(results)))
        _, batch = first_batch(*read_first(root / part, reading), reading, [], "cpu")
        return batch.x[:].numpy(), batch.y

    scores = results.over_seeds("cifar", measure)
    peer = LogisticRegressionCV(Cs=[3, 10, 30, 100, 300], cv=5, max_iter=500).fit(*vectors("train"))
    rows = [["Ours, in 10 batches", *(spread(scores[key]) for key in scores)]]
    rows.append(
        ["Logistic regression, all at once", f"{100 * peer.score(*vectors('test')):.2f}", ""]
    )
    print_table("CIFAR-100", ["Model", "% correct", "Calibration error"], rows)


def speed(results: Results) -> None:
    """Whole commands, with no cache. The second batch is scored, and then learned."""
    classes, rows = sorted((cifar(results) / "train").iterdir()), []
    environment = {name: value for name, value in os.environ.items() if name != "PYRO_VCL_CACHE"}
    with tempfile.TemporaryDirectory() as scratch:
        for name, group in {"first": classes[:10], "second": classes[10:20]}.items():
            folder, encoder = linked(Path(scratch, name), group), RECOMMENDED["image"]
            learn = "-m", "pyro_vcl_cli", "learn", Path(scratch, "model"), folder
            seconds, peak, _ = in_new_process(
                *learn, "--encoder", encoder, "--device", "cpu", env=environment
            )
            if name == "first":  # the batches are of one size
                alone, *_ = in_new_process("-c", ENCODER_ALONE, encoder, folder)
            rows.append([name, f"{seconds:.0f} s", f"{seconds / alone:.2f}×", f"{peak:.0f} MB"])
    print_table("learn on 500 images", ["Batch", "Time", "Of the encoder's alone", "Peak"], rows)


def memory(results: Results) -> None:
    """With the cache, since the encoder itself only ever holds one small batch."""
    classes, rows = sorted((cifar(results) / "train").iterdir()), []
    with tempfile.TemporaryDirectory() as scratch:
        for count in (10, 50, 100):
            learn = (
                "-m",
                "pyro_vcl_cli",
                "learn",
                Path(scratch, f"{count}.model"),
                linked(Path(scratch, str(count)), classes[:count]),
            )
            options = "--encoder", RECOMMENDED["image"], "--cache", cache_of(results)
            rows.append([f"{50 * count:,}", f"{in_new_process(*learn, *options)[1]:.0f} MB"])
    print_table("Memory of a first batch", ["Images", "Peak"], rows)


if __name__ == "__main__":
    command(__doc__, [text, novelty, photos, speed, memory])()
