"""Variational Continual Learning in Pyro.

The names in `__all__`, and the functions of `pyro_vcl.plots`, are the public API.
They load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "VCL": "learner",
    "Schedule": "inference.schedule",
    "Network": "inference.network",
    "mlp": "inference.network",
    "random_features": "inference.network",
    "NamedPrior": "inference.priors",
    "Categorical": "inference.likelihoods",
    "Gaussian": "inference.likelihoods",
    "OneHot": "inference.likelihoods",
    "AutoMeanField": "inference.mean_field",
    "AutoKronecker": "inference.kronecker",
    "Posterior": "inference.posterior",
    "Diagonal": "inference.posterior",
    "Joint": "inference.posterior",
    "Coreset": "coresets",
    "benchmark": "data.benchmarks",
    "Task": "data.tasks",
    "run_tasks": "experiments.protocol",
    "load_results": "experiments.results",
    "VCLClassifier": "estimators",
    "VCLRegressor": "estimators",
    "VCLError": "errors",
    "InputError": "errors",
    "DivergenceError": "errors",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from .coresets import Coreset as Coreset
    from .data.benchmarks import benchmark as benchmark
    from .data.tasks import Task as Task
    from .errors import DivergenceError as DivergenceError
    from .errors import InputError as InputError
    from .errors import VCLError as VCLError
    from .estimators import VCLClassifier as VCLClassifier
    from .estimators import VCLRegressor as VCLRegressor
    from .experiments.protocol import run_tasks as run_tasks
    from .experiments.results import load_results as load_results
    from .inference.kronecker import AutoKronecker as AutoKronecker
    from .inference.likelihoods import Categorical as Categorical
    from .inference.likelihoods import Gaussian as Gaussian
    from .inference.likelihoods import OneHot as OneHot
    from .inference.mean_field import AutoMeanField as AutoMeanField
    from .inference.network import Network as Network
    from .inference.network import mlp as mlp
    from .inference.network import random_features as random_features
    from .inference.posterior import Diagonal as Diagonal
    from .inference.posterior import Joint as Joint
    from .inference.posterior import Posterior as Posterior
    from .inference.priors import NamedPrior as NamedPrior
    from .inference.schedule import Schedule as Schedule
    from .learner import VCL as VCL


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module(".plots", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "plots", "__version__"]
