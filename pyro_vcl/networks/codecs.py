"""The arguments of `VCL` as JSON, and back."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import pyro.distributions as dist

from ..catalogue import LIKELIHOODS, name_of
from ..core.codecs import CUSTOM, INFERENCE_CODECS, Codec, describe
from ..core.schedule import Schedule
from .coresets import Coreset
from .model.images import FlipsAndCrops, blank_patches, cnn
from .model.network import BuiltinNetwork, Network, mlp, random_features
from .model.priors import NamedPrior
from .state import Spec

DISTRIBUTIONS = {c.__name__: c for c in (dist.Normal, dist.Laplace, dist.StudentT, dist.Cauchy)}


def _build_network(recipe: dict[str, Any]) -> Network:
    """The saved tensors then replace those that are fixed."""
    if recipe["kind"] == "mlp":
        return mlp(*recipe["widths"], head=recipe["head"])
    if recipe["kind"] == "cnn":
        return cnn(recipe["shape"], recipe["channels"], recipe["width"], head=recipe["head"])
    if recipe["kind"] == "patches":
        return blank_patches(recipe)
    return random_features(*recipe["widths"])


def _describe_likelihood(likelihood: Any) -> object:
    kind = name_of(type(likelihood), LIKELIHOODS)
    return {"kind": kind, **vars(likelihood)} if kind else CUSTOM


def _build_likelihood(stored: Mapping[str, Any]) -> Any:
    return LIKELIHOODS[stored["kind"]].load()(**{k: v for k, v in stored.items() if k != "kind"})


def _describe_prior(prior: Any) -> object:
    if isinstance(prior, str):
        prior = NamedPrior(prior)
    if isinstance(prior, NamedPrior):
        return asdict(prior)
    if isinstance(prior, Mapping):
        layers = [[pattern, _describe_prior(choice)] for pattern, choice in prior.items()]
        return CUSTOM if any(choice == CUSTOM for _, choice in layers) else {"layers": layers}
    if type(prior) in DISTRIBUTIONS.values() and not prior.batch_shape:
        parameters = {key: float(getattr(prior, key)) for key in prior.arg_constraints}
        return {"distribution": type(prior).__name__, "parameters": parameters}
    return CUSTOM


def _build_prior(stored: Mapping[str, Any]) -> Any:
    if "layers" in stored:
        return {pattern: _build_prior(choice) for pattern, choice in stored["layers"]}
    if "distribution" in stored:
        return DISTRIBUTIONS[stored["distribution"]](**stored["parameters"])
    return NamedPrior(**stored)


_SCHEDULE = Codec(asdict, lambda stored: Schedule(**stored))
CODECS = {
    "network": Codec(
        lambda n: n.recipe if isinstance(n, BuiltinNetwork) else CUSTOM, _build_network
    ),
    "augment": Codec(
        lambda augment: asdict(augment) if type(augment) is FlipsAndCrops else CUSTOM,
        lambda stored: FlipsAndCrops(**stored),
    ),
    "prior": Codec(_describe_prior, _build_prior),
    "likelihood": Codec(_describe_likelihood, _build_likelihood),
    "coreset": Codec(
        lambda coreset: asdict(coreset) if isinstance(coreset.select, str) else CUSTOM,
        lambda stored: Coreset(**stored),
    ),
    "terms": Codec(lambda terms: CUSTOM if terms else [], tuple),
    "schedule": _SCHEDULE,
    "refinement": _SCHEDULE,
    **INFERENCE_CODECS,
}


def has_own_code(spec: Spec) -> bool:
    """Whether a step of its fits runs any of the user's code."""
    return any(part == CUSTOM for name, part in describe(spec, CODECS).items() if name != "coreset")
