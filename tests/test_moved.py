"""The import paths of release 0.1.0 still work."""

from importlib import import_module

import pytest

import pyro_vcl as vcl
from pyro_vcl.moved import MOVED

# Where that release defined each public name. A pickle holds these paths.
HOMES = {
    "continual": "Continual",
    "core.history": "History",
    "core.mean_field": "AutoMeanField",
    "core.posterior": "Diagonal Joint Posterior",
    "core.schedule": "Schedule",
    "coresets": "Coreset",
    "data.benchmarks": "benchmark",
    "data.tasks": "Task",
    "errors": "DivergenceError FitWarning InputError VCLError",
    "experiments.protocol": "run_tasks",
    "experiments.results": "load_results",
    "learner": "VCL",
    "methods.kronecker": "AutoKronecker",
    "networks.images": "FlipsAndCrops cnn patches",
    "networks.likelihoods.base": "Likelihood",
    "networks.likelihoods.classes": "CalibratedOneHot Categorical OneHot",
    "networks.likelihoods.gaussian": "Gaussian",
    "networks.likelihoods.heteroscedastic": "Heteroscedastic",
    "networks.likelihoods.multi_label": "MultiLabel",
    "networks.likelihoods.poisson": "Poisson",
    "networks.network": "Network mlp random_features",
    "networks.priors": "NamedPrior",
    "own_data.api": "Model",
    "own_data.estimators": "VCLClassifier VCLRegressor",
}


@pytest.mark.parametrize("module", HOMES)
def test_each_public_name_is_still_at_its_old_path(module):
    for name in HOMES[module].split():
        assert getattr(import_module(f"pyro_vcl.{module}"), name) is getattr(vcl, name)


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_an_old_path_gives_the_very_module_that_took_its_place(old, new):
    assert import_module(f"pyro_vcl.{old}") is import_module(f"pyro_vcl.{new}")
