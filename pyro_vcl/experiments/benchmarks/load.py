"""The built-in benchmarks."""

import os
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path

from ...catalogue import BENCHMARKS, Scenario, check_division, scenario_of
from ...errors import require_count, unknown
from ...files import user_path
from .download import OnBytes
from .tasks import Task, parse_order, permuted_tasks, split_tasks

PERMUTED_TASKS = 10


def data_folder(given: str | os.PathLike[str] | None) -> Path:
    folder = given or os.environ.get("PYRO_VCL_DATA")
    return user_path(folder) if folder else user_cache_path("pyro-vcl")


def benchmark(
    name: str = "split-digits",
    *,
    order: str | None = None,
    heads: Literal["multi", "single"] | None = None,
    scenario: Scenario | None = None,
    permutations: int | None = None,
    validation: bool = False,
    images: bool = False,
    data_dir: str | os.PathLike[str] | None = None,
    on_download: OnBytes | None = None,
) -> list[Task]:
    """The tasks of a benchmark, downloading its data if need be.

    Args:
        name: `split-digits`, `split-mnist`, `split-fashion-mnist`, `split-notmnist`,
            `split-cifar100` or `permuted-mnist`.
        order: Each task's classes, such as `"0/8,1/3,2/7"` or `"0-4,5-9"`. Split benchmarks only.
        heads: `"multi"` gives each task its own head, and `"single"` one head to all. The default
            is `"single"` for Permuted MNIST, and otherwise `"multi"`.
        scenario: An alternative to `heads`. `"task"` gives each task its own head. Under
            `"domain"` the tasks share a head, and a label is a class's position in its task.
            Under `"class"` they share a head that has an output for every class.
        permutations: The number of tasks of Permuted MNIST, 10 by default.
        validation: Test on a held-out sixth of the training rows, for tuning.
        images: Give each row the shape (channels, height, width). By default rows are flat.
        data_dir: The data's folder: by default `PYRO_VCL_DATA`, or else the user's cache folder.
        on_download: Called with a file's name, the bytes received, and its size if known.

    Example:
        >>> [task.name for task in vcl.benchmark("split-digits", order="0/8,1/3")]
        ['0/8', '1/3']
    """
    if name not in BENCHMARKS:
        raise unknown("benchmark", name, BENCHMARKS)
    entry, chosen = BENCHMARKS[name], scenario_of(name, heads, scenario)
    check_division(name, order, permutations)
    if entry.order is None:
        count = PERMUTED_TASKS if permutations is None else permutations
        require_count("permutations", count)
    else:
        groups = parse_order(order or entry.order, entry.classes)

    dataset = entry.load()(data_folder(data_dir), on_download)
    if validation:
        dataset = dataset.for_validation()
    if images:
        dataset = dataset.as_images()
    if entry.order is None:
        return permuted_tasks(dataset, count, chosen)
    return split_tasks(dataset, groups, chosen)
