"""A learner's arguments as JSON, and back. Code cannot be stored, so it is marked as custom."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import pyro.distributions as dist

from .coresets import Coreset
from .errors import InputError
from .inference.catalogue import GUIDES
from .inference.likelihoods import Categorical, Gaussian, OneHot
from .inference.network import BuiltinNetwork, rebuild
from .inference.priors import NamedPrior
from .inference.schedule import Schedule

if TYPE_CHECKING:
    from .learner import VCL

CUSTOM = "custom"
PLAIN = ("init_epochs", "centre_prior", "point_scale", "seed")
LIKELIHOODS = {"categorical": Categorical, "gaussian": Gaussian, "one-hot": OneHot}
DISTRIBUTIONS = {c.__name__: c for c in (dist.Normal, dist.Laplace, dist.StudentT, dist.Cauchy)}


def describe(learner: "VCL") -> dict[str, Any]:
    network, likelihood, coreset = learner._network, learner._model.likelihood, learner.coreset
    kind = _name_of(type(likelihood), LIKELIHOODS)
    stored_coreset: object = None
    if coreset is not None:
        stored_coreset = asdict(coreset) if isinstance(coreset.select, str) else CUSTOM
    return {
        "network": network.recipe if isinstance(network, BuiltinNetwork) else CUSTOM,
        "prior": _describe_prior(learner._model.first_prior),
        "guide": _describe_guide(learner.guide),
        "likelihood": {"kind": kind, **vars(likelihood)} if kind else CUSTOM,
        "coreset": stored_coreset,
        "schedule": asdict(learner.schedule),
        "refinement": asdict(learner.refinement),
        **{name: getattr(learner, name) for name in PLAIN},
    }


def arguments(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `VCL`: those `given`, and the stored ones for the rest."""
    builders: dict[str, Any] = {
        "network": rebuild,
        "prior": _build_prior,
        "guide": lambda g: (
            partial(GUIDES[g["name"]], **g["options"]) if g["options"] else g["name"]
        ),
        "likelihood": lambda s: LIKELIHOODS[s["kind"]](**{k: s[k] for k in s if k != "kind"}),
        "coreset": lambda coreset: coreset and Coreset(**coreset),
        "schedule": lambda schedule: Schedule(**schedule),
        "refinement": lambda schedule: Schedule(**schedule),
        **dict.fromkeys(PLAIN, lambda value: value),
    }
    if missing := [name for name in builders if stored[name] == CUSTOM and name not in given]:
        raise InputError(
            f"it was saved with your own {' and '.join(missing)}, and a file holds no code. Use "
            f"VCL.load(path, {', '.join(f'{name}=...' for name in missing)})."
        )
    built = {name: build(stored[name]) for name, build in builders.items() if name not in given}
    return built | dict(given)


def _name_of(value: object, table: Mapping[str, Any]) -> str | None:
    return next((name for name, known in table.items() if known is value), None)


def _describe_guide(guide: Any) -> object:
    options: dict[str, Any] = {}
    if isinstance(guide, partial) and not guide.args:
        guide, options = guide.func, guide.keywords
    name = guide if isinstance(guide, str) else _name_of(guide, GUIDES)
    if name is None or not all(isinstance(v, int | float | None) for v in options.values()):
        return CUSTOM
    return {"name": name, "options": options}


def _describe_prior(prior: Any) -> object:
    if isinstance(prior, str):
        prior = NamedPrior(prior)
    if isinstance(prior, NamedPrior):
        return asdict(prior)
    if isinstance(prior, Mapping):
        layers = [[pattern, _describe_prior(choice)] for pattern, choice in prior.items()]
        return CUSTOM if any(choice == CUSTOM for _, choice in layers) else {"layers": layers}
    if (name := _name_of(type(prior), DISTRIBUTIONS)) and not prior.batch_shape:
        parameters = {key: float(getattr(prior, key)) for key in prior.arg_constraints}
        return {"distribution": name, "parameters": parameters}
    return CUSTOM


def _build_prior(stored: Mapping[str, Any]) -> Any:
    if "layers" in stored:
        return {pattern: _build_prior(choice) for pattern, choice in stored["layers"]}
    if "distribution" in stored:
        return DISTRIBUTIONS[stored["distribution"]](**stored["parameters"])
    return NamedPrior(**stored)
