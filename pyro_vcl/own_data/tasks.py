"""The benchmark protocol on a user's own labelled data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config.settings import RunConfig
from ..data.tasks import VALIDATION_SHARE, Dataset, Task, hold_out, parse_order, split_tasks
from ..errors import InputError
from .encoders.batches import Reading, find_label, first_schema, read_first
from .encoders.features import Feature, blank_feature
from .encoders.schema import Schema
from .encoders.targets import Target
from .readers.cells import Cells
from .readers.images import ImageShape
from .readers.table import Table

TEST_SHARE = 5
MAX_CATEGORIES, MIN_SHARED_COLUMNS = 1000, 32


def own_tasks(config: RunConfig) -> list[Task]:
    """Every fifth row of each class is for testing. By default, classes arrive in pairs."""
    if config.permutations:
        raise InputError("Only permuted-mnist has permutations. Drop them, or give an order.")
    cells = Cells(config.decimal)
    table, images = read_first(Path(config.tasks), config.label)
    target = Target(find_label(table, config.label, images))
    table = target.usable_rows(table, cells, regression=False)
    target, y, _ = target.read_classes(table, cells)
    classes = list(target.classes.values())
    if len(classes) < 2:
        raise InputError(f"{config.tasks} has one class, {classes[0]!r}. Check --label.")

    # Preprocessing is fitted to training rows alone.
    (fitted, labels), _ = hold_out((torch.arange(len(y)), torch.from_numpy(y)), TEST_SHARE)
    if config.validation:
        (fitted, _), _ = hold_out((fitted, labels), VALIDATION_SHARE)
    schema = _released_schema(table.take(fitted.numpy()), images, target, config, cells)
    schema.require_room(table)
    columns = schema.read(table, cells)
    x = schema.grown(columns).encode(columns, len(table))
    rows = torch.from_numpy(x), torch.from_numpy(y)
    dataset = Dataset(*hold_out(rows, TEST_SHARE), classes)

    if config.order:
        groups = parse_order(config.order, classes)
    else:
        groups = [[first, first + 1] for first in range(0, len(classes) - 1, 2)]
        groups[-1] += range(groups[-1][-1] + 1, len(classes))  # an odd one joins the last pair
    dataset = dataset.for_validation() if config.validation else dataset
    return split_tasks(dataset, groups, config.heads == "single")


def _released_schema(
    table: Table, images: ImageShape | None, target: Target, config: RunConfig, cells: Cells
) -> Schema:
    """A run stores no schema, so this must keep encoding a file as the first release did.

    Dates are categories, and many non-negative columns that reach one maximum share a scale.
    """
    kinds = map(blank_feature, table.names, table.columns)
    dates = [kind.name for kind in kinds if kind and kind.clock]
    reading = Reading(ignore=[config.ignore or ""], categorical=[config.categorical or "", *dates])
    schema, columns = first_schema(table, Schema([], False, images=images), target, reading, cells)
    features, numbers = {}, {}
    for feature in schema.features:
        name, values = feature.name, columns[feature.name]
        if not isinstance(values, tuple):
            features[name], numbers[name] = Feature(name).fitted(values), values
        elif len(categories := sorted(set(values[1]))) <= MAX_CATEGORIES:
            features[name] = Feature(name, categories)
        else:
            features[name] = feature
    if numbers:
        low = float(min(map(np.nanmin, numbers.values())))
        highs = np.array([np.nanmax(values) for values in numbers.values()])
        is_shared = len(highs) >= MIN_SHARED_COLUMNS and low >= 0
        is_shared &= bool(np.mean(highs >= 0.98 * highs.max()) > 0.2)
        if (table.pixel_row or is_shared) and highs.max() > low:
            shared: Any = {"offset": low, "scale": highs.max() - low, "is_constant": False}
            features |= {name: replace(features[name], **shared) for name in numbers}
    return replace(schema, features=list(features.values()))
