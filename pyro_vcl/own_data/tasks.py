"""The benchmark protocol on a user's own labelled data."""

from dataclasses import replace
from pathlib import Path

import torch

from ..config.settings import RunConfig
from ..data.tasks import VALIDATION_SHARE, Dataset, Task, hold_out, parse_order, split_tasks
from ..errors import InputError, listing
from .encoders.batches import Reading, find_label, first_schema, read_first, read_later
from .encoders.labels import Labelled, labelled
from .encoders.matrix import Encoded
from .encoders.released import read_as_released, released_schema
from .encoders.schema import Schema
from .encoders.targets import Target
from .pretrained.embedder import Embedder
from .readers.cells import Cells
from .readers.images import split_folders
from .readers.request import Dialect
from .readers.table import joined

TEST_SHARE = 5


def own_tasks(
    config: RunConfig, as_released: bool = False, embedder: Embedder | None = None
) -> list[Task]:
    """By default, classes arrive in pairs. `as_released` is for an older run's own folder."""
    if config.permutations:
        raise InputError("Only permuted-mnist has permutations. Drop them, or give an order.")
    dataset = _dataset(config, embedder or Embedder(), as_released)
    if config.order:
        groups = parse_order(config.order, dataset.classes)
    else:
        count = len(dataset.classes)
        groups = [[first, first + 1] for first in range(0, count - 1, 2)]
        groups[-1] += range(groups[-1][-1] + 1, count)  # an odd one joins the last pair
    dataset = dataset.for_validation() if config.validation else dataset
    if config.wants_images and dataset.image_shape:
        dataset = dataset.as_images()
    return split_tasks(dataset, groups, config.scenario_name, config.order)


def _dataset(config: RunConfig, embedder: Embedder, as_released: bool) -> Dataset:
    """Without a folder of test images, every fifth row of each class is for testing."""
    path, header = Path(config.tasks), None if config.header else False
    dialect = Dialect(config.decimal, config.dates, config.missing, config.encoding, header)
    ignore, categorical = [config.ignore or ""], [config.categorical or ""]
    reading = Reading(None, config.label, False, ignore, categorical, dialect)
    reading = replace(reading, text=[config.text or ""], embedder=embedder)
    train, test = (path.is_dir() and not as_released and split_folders(path)) or (path, None)
    table, images = (read_as_released if as_released else read_first)(train, reading)
    target, cells = (
        Target(find_label(table, config.label, images)),
        Cells(dialect, embedder=embedder),
    )
    rows = labelled(table, target, cells, regression=False, keeps_totals=as_released)
    classes = list(rows.target.classes.values())
    if len(classes) < 2:
        raise InputError(f"{config.tasks} has one class, {classes[0]!r}. Check --label.")

    # Preprocessing is fitted to training rows alone.
    fitted = torch.arange(len(rows.y)), torch.from_numpy(rows.y)
    for share in [TEST_SHARE] * (not test) + [VALIDATION_SHARE] * config.validation:
        fitted, _ = hold_out(fitted, share)
    fit = released_schema if as_released else first_schema
    blank = Schema([], False, images=images)
    schema, _ = fit(rows.table.take(fitted[0].numpy()), blank, target, reading, cells)
    embedder.require_in_use(schema.encoders)
    shape = None
    if images and not images.column:
        shape = (3 if images.colour else 1, images.height, images.width)

    def encoded(rows: Labelled) -> tuple[torch.Tensor, torch.Tensor]:
        schema.require_room(rows.table)
        columns = schema.read(rows.table, cells)
        x = Encoded(schema.grown(columns), columns, len(rows.y))[:]
        if shape and config.wants_images:  # a pixel's colours are side by side, not in planes
            x = x.reshape(len(x), -1, shape[0]).mT.flatten(1).contiguous()
        return x, torch.from_numpy(rows.y)

    if test is None:
        return Dataset(*hold_out(encoded(rows), TEST_SHARE), classes, shape)
    table = joined(read_later(test, schema, replace(reading, ignore=()), target.label))
    held = labelled(table, rows.target, cells, regression=False)
    named = list(held.target.classes.values())
    if odd := {named[number] for number in set(held.y.tolist())} ^ set(classes):
        raise InputError(
            f"{train} and {test} differ in the classes {listing(sorted(odd))}. Give each class "
            "images in both."
        )
    return Dataset(encoded(rows), encoded(held), classes, shape)
