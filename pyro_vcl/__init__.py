"""Variational Continual Learning in Pyro.

The names in `__all__`, and the functions of `pyro_vcl.plots`, are the public API.
They load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "VCL": "learner",
    "Continual": "continual",
    "Schedule": "core.schedule",
    "History": "core.history",
    "Network": "networks.network",
    "mlp": "networks.network",
    "random_features": "networks.network",
    "cnn": "networks.images",
    "patches": "networks.images",
    "FlipsAndCrops": "networks.images",
    "NamedPrior": "networks.priors",
    "Likelihood": "networks.likelihoods.base",
    "Categorical": "networks.likelihoods.classes",
    "OneHot": "networks.likelihoods.classes",
    "CalibratedOneHot": "networks.likelihoods.classes",
    "Gaussian": "networks.likelihoods.gaussian",
    "Heteroscedastic": "networks.likelihoods.heteroscedastic",
    "Poisson": "networks.likelihoods.poisson",
    "MultiLabel": "networks.likelihoods.multi_label",
    "AutoMeanField": "core.mean_field",
    "AutoKronecker": "methods.kronecker",
    "Posterior": "core.posterior",
    "Diagonal": "core.posterior",
    "Joint": "core.posterior",
    "Coreset": "coresets",
    "benchmark": "data.benchmarks",
    "Task": "data.tasks",
    "run_tasks": "experiments.protocol",
    "load_results": "experiments.results",
    "Model": "own_data.api",
    "VCLClassifier": "own_data.estimators",
    "VCLRegressor": "own_data.estimators",
    "VCLError": "errors",
    "InputError": "errors",
    "DivergenceError": "errors",
    "FitWarning": "errors",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from .continual import Continual as Continual
    from .core.history import History as History
    from .core.mean_field import AutoMeanField as AutoMeanField
    from .core.posterior import Diagonal as Diagonal
    from .core.posterior import Joint as Joint
    from .core.posterior import Posterior as Posterior
    from .core.schedule import Schedule as Schedule
    from .coresets import Coreset as Coreset
    from .data.benchmarks import benchmark as benchmark
    from .data.tasks import Task as Task
    from .errors import DivergenceError as DivergenceError
    from .errors import FitWarning as FitWarning
    from .errors import InputError as InputError
    from .errors import VCLError as VCLError
    from .experiments.protocol import run_tasks as run_tasks
    from .experiments.results import load_results as load_results
    from .learner import VCL as VCL
    from .methods.kronecker import AutoKronecker as AutoKronecker
    from .networks.images import FlipsAndCrops as FlipsAndCrops
    from .networks.images import cnn as cnn
    from .networks.images import patches as patches
    from .networks.likelihoods.base import Likelihood as Likelihood
    from .networks.likelihoods.classes import CalibratedOneHot as CalibratedOneHot
    from .networks.likelihoods.classes import Categorical as Categorical
    from .networks.likelihoods.classes import OneHot as OneHot
    from .networks.likelihoods.gaussian import Gaussian as Gaussian
    from .networks.likelihoods.heteroscedastic import Heteroscedastic as Heteroscedastic
    from .networks.likelihoods.multi_label import MultiLabel as MultiLabel
    from .networks.likelihoods.poisson import Poisson as Poisson
    from .networks.network import Network as Network
    from .networks.network import mlp as mlp
    from .networks.network import random_features as random_features
    from .networks.priors import NamedPrior as NamedPrior
    from .own_data.api import Model as Model
    from .own_data.estimators import VCLClassifier as VCLClassifier
    from .own_data.estimators import VCLRegressor as VCLRegressor


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module(".plots", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "plots", "__version__"]
