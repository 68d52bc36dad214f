"""The benchmark protocol on a user's own labelled data."""

from dataclasses import replace
from pathlib import Path

import torch

from ..config.run import RunConfig
from ..errors import InputError, listing
from ..own_data.encoders.batches import Reading, find_label, first_schema, read_first, read_later
from ..own_data.encoders.embedded import Embedded
from ..own_data.encoders.labels import Labelled, labelled
from ..own_data.encoders.matrix import Encoded
from ..own_data.encoders.plain import drop_totals, plain_schema, read_plainly
from ..own_data.encoders.schema import Schema
from ..own_data.encoders.targets import Target
from ..own_data.pretrained.embedder import Embedder, layer_gain
from ..own_data.readers.cells import Cells
from ..own_data.readers.images import split_folders
from ..own_data.readers.request import Dialect
from ..own_data.readers.table import joined
from .benchmarks.tasks import (
    VALIDATION_SHARE,
    Dataset,
    Group,
    Task,
    hold_out,
    parse_order,
    split_tasks,
)
from .monitor import Rules

TEST_SHARE = 5


def own_tasks(config: RunConfig, embedder: Embedder, rules: Rules) -> list[Task]:
    """By default, classes arrive in pairs."""
    if config.permutations:
        raise InputError("Only permuted-mnist has permutations. Drop them, or give an order.")
    dataset = _dataset(config, embedder, rules)
    if config.order:
        groups = parse_order(config.order, dataset.classes)
    else:
        count = len(dataset.classes)
        pairs = [[first, first + 1] for first in range(0, count - 1, 2)]
        if count % 2:
            pairs[-1].append(count - 1)  # the odd one joins the last pair
        groups = [Group.of(pair, dataset.classes) for pair in pairs]
    dataset = dataset.for_validation() if config.validation else dataset
    if config.wants_images and dataset.image_shape:
        dataset = dataset.as_images()
    return split_tasks(dataset, groups, config.scenario_name)


def _dataset(config: RunConfig, embedder: Embedder, rules: Rules) -> Dataset:
    """Without a folder of test images, every fifth row of each class is for testing."""
    is_plain, keeps_case = rules.plain_columns, not rules.ignores_case
    path, header = Path(config.tasks), None if config.header else False
    dialect = Dialect(config.decimal, config.dates, config.missing, config.encoding, header)
    ignore, categorical = [config.ignore or ""], [config.categorical or ""]
    reading = Reading(None, config.label, False, ignore, categorical, dialect)
    reading = replace(reading, text=[config.text or ""], embedder=embedder, keeps_case=keeps_case)
    folders = split_folders(path) if path.is_dir() and not is_plain else None
    train, test = folders or (path, None)
    table, images = (read_plainly if is_plain else read_first)(train, reading)
    target = Target(find_label(table, config.label, images))
    cells = Cells(dialect, embedder=embedder, is_strict=not (is_plain or rules.drops_totals))
    table = drop_totals(table) if rules.drops_totals else table
    rows = labelled(table, target, cells, False)
    classes = list(rows.target.classes.values())
    if len(classes) < 2:
        raise InputError(f"{config.tasks} has one class, {classes[0]!r}. Check --label.")

    # Preprocessing is fitted to training rows alone.
    fitted = torch.arange(len(rows.y)), torch.from_numpy(rows.y)
    if test is None:
        fitted, _ = hold_out(fitted, TEST_SHARE)
    if config.validation:
        fitted, _ = hold_out(fitted, VALIDATION_SHARE)
    fit = plain_schema if is_plain else first_schema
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
        if shape and config.wants_images:
            x = x[:, _in_planes(schema, shape[0])]
        return x.mul_(_gains(schema)) if schema.embedded else x, torch.from_numpy(rows.y)

    if test is None:
        return Dataset(*hold_out(encoded(rows), TEST_SHARE), classes, shape)
    table = joined(read_later(test, schema, replace(reading, ignore=()), target.label))
    held = labelled(table, rows.target, cells, regression=False)
    named = list(held.target.classes.values())
    odd = {named[number] for number in set(held.y.tolist())} ^ set(classes)
    if odd:
        raise InputError(
            f"{train} and {test} differ in the classes {listing(sorted(odd))}. Give each class "
            "images in both."
        )
    return Dataset(encoded(rows), encoded(held), classes, shape)


def _in_planes(schema: Schema, channels: int) -> torch.Tensor:
    """The inputs in an image's order. Their names number the colours of each pixel in turn."""
    numbers = torch.tensor([int(f.name.removeprefix("pixel")) for f in schema.features])
    return numbers.argsort().view(-1, channels).T.flatten()


def _gains(schema: Schema) -> torch.Tensor:
    gains = [layer_gain(f.width) if isinstance(f, Embedded) else 1.0 for f in schema.features]
    counts = [len(inputs) for inputs in schema.inputs_by_feature]
    return torch.tensor(gains).repeat_interleave(torch.tensor(counts))
