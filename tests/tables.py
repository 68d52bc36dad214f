"""Helpers for the tests that read files."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_vcl import Model
from pyro_vcl.own_data.encoders.batches import Reading, read_first
from pyro_vcl.own_data.model import TableModel, first_batch
from pyro_vcl.own_data.readers.request import Dialect


def as_csv(rows, delimiter=",", cell=lambda value: value, **dialect):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, **{"lineterminator": "\n"} | dialect)
    writer.writerows([[cell(value) for value in row] for row in rows])
    return stream.getvalue()


def save(content, name="data.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def reading_of(label=None, **options):
    dialect = Dialect(**{key: options.pop(key, None) for key in vars(Dialect())})
    return Reading(label=label, dialect=dialect, **options)


def read(path, label="grade", layers=(), **options):
    """As a model's first batch."""
    reading = reading_of(label, **options)
    return first_batch(*read_first(Path(path), reading), reading, layers, "cpu")[1]


def later(first, path, **options):
    """As the batch after `first`."""
    model, reading = TableModel(None, first.schema, {"only": first.target}), reading_of(**options)
    return model.later_batch(model.read(Path(path), reading), reading)[1]


def values_of(batch, name):
    """A column's numbers, or its categories."""
    values = batch.columns[name]
    return [values[1][code] for code in values[0]] if isinstance(values, tuple) else values.tolist()


def is_same(batch, other):
    return batch.fingerprint.matches(other.fingerprint.parts)


def labels_of(batch):
    return [list(batch.target.classes.values())[number] for number in batch.y]


def customers(seed, rows=120, regression=False, shops="abc", shift=0.0, flipped=False):
    """The label `y` follows `x`, `z` and the shop, with noise."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": random.uniform(-1, 1, rows) + shift,
            "z": random.uniform(-1, 1, rows),
            "shop": random.choice(list(shops), rows),
        }
    )
    score = 2 * (frame.x - shift) + frame.z**2 + 0.5 * frame.shop.map(ord).mod(2) - 0.6
    score = (score + random.normal(0, 0.2, rows)) * (-1 if flipped else 1)
    return frame.assign(y=score if regression else np.where(score > 0, "stay", "leave"))


def model_of(*batches, **options):
    model = Model("y", regression=batches[0].y.dtype.kind == "f", **options)
    for batch in batches:
        model.learn(batch)
    return model
