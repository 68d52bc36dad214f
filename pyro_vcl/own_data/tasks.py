"""The benchmark protocol on a user's own labelled data."""

from pathlib import Path

import torch

from ..config.settings import RunConfig
from ..data.tasks import VALIDATION_SHARE, Dataset, Task, hold_out, parse_order, split_tasks
from ..errors import InputError
from .encoders.batches import Reading, find_label, first_schema, read_first
from .encoders.schema import Schema
from .encoders.targets import Target
from .readers.cells import Cells

TEST_SHARE = 5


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
    reading = Reading(ignore=[config.ignore or ""], categorical=[config.categorical or ""])
    blank = Schema([], regression=False, images=images)
    schema, _ = first_schema(table.take(fitted.numpy()), blank, target, reading, cells)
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
