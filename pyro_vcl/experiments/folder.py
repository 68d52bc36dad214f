"""A run folder. The model file carries the results too, so one atomic write commits a task."""

import json
import platform
from collections import defaultdict
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..catalogue import BENCHMARKS
from ..config import documents
from ..config.run import RunConfig
from ..errors import InputError
from ..files import Barriers, barriers_of, make_private, write_atomically
from ..migrations.runs import FORMAT, migrate_results, migrate_run_config, migrate_versions
from ..networks import vcl_file
from ..networks.internals import from_file, serialise
from ..networks.learner import VCL
from ..storage.container import ModelFile
from .benchmarks.tasks import Task
from .encoded import digest_of, processor_digest_of, settings_digest_of
from .monitor import Resources, Results, Rules
from .replacement import CONFIG, MODEL, PLOT, RESULTS, VERSIONS, recover
from .results import read_json
from .setup import load_tasks

FILES = (CONFIG, VERSIONS, MODEL, PLOT, RESULTS)  # results last: they mark a run as finished
PACKAGES = ("torch", "pyro-ppl", "numpy", "scikit-learn")


def data_barriers(config: RunConfig) -> Barriers:
    return barriers_of([] if config.tasks in BENCHMARKS else [Path(config.tasks)])


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __post_init__(self) -> None:
        recover(self.path)

    @property
    def model(self) -> Path:
        return self.path / MODEL

    @property
    def is_started(self) -> bool:
        return (self.path / CONFIG).is_file()

    def config(self) -> RunConfig:
        if not self.is_started:
            raise InputError(f"{self.path} is not a run folder. Give the one that --out named.")
        return RunConfig.checked(migrate_run_config(documents.read(self.path / CONFIG)))

    def _versions(self) -> dict[str, Any]:
        path = self.path / VERSIONS
        return read_json(path, migrate_versions) if path.is_file() else defaultdict(lambda: None)

    def with_own_data_dir(self, resources: Resources) -> Resources:
        """`resources`, with the data folder that the run was trained on if they name none."""
        folder = self._versions()["data_dir"]
        if resources.data_dir is None and folder and Path(folder).is_dir():
            return resources._replace(data_dir=Path(folder))
        return resources

    def tasks(self, resources: Resources) -> list[Task]:
        """The run's tasks again, unless its data or its encoder has changed since."""
        config, versions = self.config(), self._versions()
        data_digest, encoder_digest = versions["data_digest"], versions["encoder_digest"]
        if data_digest and config.data_digest() not in (data_digest, None):
            raise InputError(
                f"{config.tasks} has changed since {self.path} was trained on it. Put the old "
                "data back, or train a new run."
            )
        for what, stored, current in (
            ("weights", encoder_digest, digest_of),
            ("settings", versions["encoder_settings"], settings_digest_of),
            ("settings", versions["encoder_processor"], processor_digest_of),
        ):
            if stored is not None and stored != current(config):
                raise InputError(
                    f"{config.encoder} has other {what} than when {self.path} was trained. Put "
                    "the old ones back, or train a new run."
                )
        return load_tasks(config, resources, self.rules)

    @property
    def rules(self) -> Rules:
        return Rules(**self._versions()["rules"] or {})

    def require_vacant(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a folder.")
        if any((self.path / name).exists() for name in FILES):
            raise InputError(
                f"{self.path} already holds a run. Continue it with --resume, replace it with "
                "--overwrite, or choose another --out."
            )

    def begin(
        self, config: RunConfig, device: torch.device, data_dir: Path | None, rules: Rules
    ) -> None:
        """Remove any earlier run, and record the settings and the versions of a new one."""
        self.path.mkdir(parents=True, exist_ok=True)
        barriers = data_barriers(config)
        # A folder of its own is closed too, for the sake of the reports that will go there.
        if not any(self.path.glob("[!.]*")) and not self.path.samefile("."):
            make_private(self.path, barriers)
        for name in reversed(FILES):
            (self.path / name).unlink(missing_ok=True)
        versions = {
            "format": FORMAT,
            "pyro-vcl": __version__,
            **{package: version(package) for package in PACKAGES},
            "python": platform.python_version(),
            "platform": platform.platform(),
            "device": str(device),
            "threads": torch.get_num_threads(),
            "data_dir": data_dir and str(data_dir.resolve()),
            "data_digest": config.data_digest(),
            "encoder_digest": digest_of(config),
            "encoder_settings": settings_digest_of(config),
            "encoder_processor": processor_digest_of(config),
            "rules": rules._asdict(),
        }
        self._write(VERSIONS, json.dumps(versions, indent=2) + "\n", barriers)
        self._write(CONFIG, documents.to_toml(config), barriers)

    def commit(self, learner: VCL, results: Results) -> None:
        self._write(MODEL, serialise(learner, {"results": results}))
        self.publish(results)

    def publish(self, results: Results) -> None:
        """Write the files that follow from the model's own copy of the results."""
        if any(results["accuracy"]):
            from .. import plots  # matplotlib is slow to import

            self._write(PLOT, plots.render(plots.task_accuracy(results), "png"))
        self._write(RESULTS, json.dumps(results, indent=1) + "\n")

    def _write(self, name: str, content: bytes | str, barriers: Barriers = frozenset()) -> None:
        """By default as private as the config, which `begin` made as private as the data."""
        if barriers := barriers or barriers_of([self.path / CONFIG], with_folders=False):
            write_atomically(self.path / name, content, barriers)
        else:
            write_atomically(self.path / name, content)

    def load(self, device: str | torch.device, **parts: Any) -> tuple[VCL, Results]:
        self.config()  # refuses a folder that holds no run
        if not self.model.is_file():
            raise InputError(f"{self.path} has no finished task. Continue it with train --resume.")
        file = ModelFile.read(self.model, vcl_file.KIND)
        if "results" not in file.document["notes"]:
            raise InputError(f"{self.model} was not written by train. Restore the run's own model.")
        with file.explained():
            results = migrate_results("its results", file.document["notes"]["results"])
            if not isinstance(results["accuracy"], list) or not results["accuracy"]:
                raise ValueError("its results have no accuracy matrix")
        return from_file(file, device, **parts), results
