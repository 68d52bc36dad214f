"""Text, photos and an encoder's folder, made up for these tests."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

TOPICS = {
    "card": "card lost stolen pin chip blocked",
    "loan": "loan rate borrow mortgage repay interest",
    "app": "app login crash password phone update",
}
FILLER = "my the is please help with today"
COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


def tickets(seed, topics=tuple(TOPICS), rows=60):
    random = np.random.default_rng(seed)
    labels = random.choice(topics, rows)
    words = [
        [*random.choice(FILLER.split(), 2), *random.choice(TOPICS[t].split(), 3)] for t in labels
    ]
    return pd.DataFrame({"message": map(" ".join, words), "label": labels})


def photos(folder, colours=tuple(COLOURS), count=6, seed=0, side=20):
    random = np.random.default_rng(seed)
    for colour in colours:
        Path(folder, colour).mkdir(parents=True)
        for number in range(count):
            pixels = COLOURS[colour] + random.integers(-25, 25, (side, side, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, colour, f"{number}.png"))
    return Path(folder)


def table_of(result):
    return pd.read_csv(io.StringIO(result.stdout), keep_default_na=False)


def sentence_encoder(encoders, name, pooling="mean", prompt="", lower=False, last="Normalize"):
    """The tiny network as a model of sentence-transformers, with a tokenizer that keeps case."""
    folder = shutil.copytree(encoders / "text", Path(name).resolve())
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Last": last}
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    files = {
        "modules.json": [
            {"name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (path, kind) in enumerate(kinds.items())
        ],
        "1_Pooling/config.json": {"embedding_dimension": 32, "pooling_mode": pooling},
        "config_sentence_transformers.json": {"prompts": {"p": prompt}, "default_prompt_name": "p"},
        "sentence_bert_config.json": {"max_seq_length": 64, "do_lower_case": lower},
        "tokenizer_config.json": tokenizer | {"do_lower_case": False},
    }
    (folder / "1_Pooling").mkdir()
    for file, contents in files.items():
        (folder / file).write_text(json.dumps(contents))
    return folder
