"""The import paths of earlier releases, which programs and pickles still hold."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "callbacks": "core.callbacks",
    "continual": "any_model.learner",
    "coresets": "networks.coresets",
    "data": "experiments.benchmarks",
    "data.benchmarks": "experiments.benchmarks.load",
    "data.tasks": "experiments.benchmarks.tasks",
    "diagnosis": "networks.diagnosis",
    "learner": "networks.learner",
    "methods": "networks.methods",
    "methods.base": "networks.methods.base",
    "methods.kronecker": "networks.methods.kronecker",
    "networks.images": "networks.model.images",
    "networks.network": "networks.model.network",
    "networks.priors": "networks.model.priors",
    "recursion": "networks.recursion",
    "schedules": "networks.schedules",
    "state": "networks.state",
}
"""From old name to new: the modules that a release's manual named, or that held a public name."""


class MovedModules(MetaPathFinder, Loader):
    """Makes an old path import the very module that has taken its place."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, module = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and module in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        new_name = MOVED[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = import_module(f".{new_name}", __package__)
