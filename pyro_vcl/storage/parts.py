"""A learner's arguments as JSON, and back. Code cannot be stored, so it is marked as custom."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import pyro.distributions as dist

from ..catalogue import GUIDES, LIKELIHOODS, name_of
from ..core.schedule import Schedule
from ..coresets import Coreset
from ..errors import InputError
from ..networks.images import FlipsAndCrops, blank_patches, cnn
from ..networks.network import BuiltinNetwork, Network, mlp, random_features
from ..networks.priors import NamedPrior

CUSTOM = "custom"
DISTRIBUTIONS = {c.__name__: c for c in (dist.Normal, dist.Laplace, dist.StudentT, dist.Cauchy)}


class Codec(NamedTuple):
    describe: Callable[[Any], Any]
    build: Callable[[Any], Any]


def describe(spec: Any) -> dict[str, Any]:
    """Every field of the dataclass `spec`. One that has no codec must be JSON already."""
    values = {field.name: getattr(spec, field.name) for field in fields(spec)}
    return {
        name: CODECS[name].describe(value) if name in CODECS and value is not None else value
        for name, value in values.items()
    }


def arguments(stored: Mapping[str, Any], given: Mapping[str, Any], call: str) -> dict[str, Any]:
    """A learner's arguments: those `given`, and the `stored` ones for the rest.

    `call` is how the user's call of `load` begins, for the message that asks for more.
    """
    wanted = {name: value for name, value in stored.items() if name not in given}
    if missing := [name for name, value in wanted.items() if value == CUSTOM]:
        raise InputError(
            f"it was saved with your own {' and '.join(missing)}, and a file holds no code. Use "
            f"{call}, {', '.join(f'{name}=...' for name in missing)})."
        )
    return dict(given) | {
        name: CODECS[name].build(value) if name in CODECS and value is not None else value
        for name, value in wanted.items()
    }


def _are_plain(options: Mapping[str, Any]) -> bool:
    return all(value is None or isinstance(value, Real) for value in options.values())


def _build_network(recipe: dict[str, Any]) -> Network:
    """The saved tensors then replace those that are fixed."""
    if recipe["kind"] == "mlp":
        return mlp(*recipe["widths"], head=recipe["head"])
    if recipe["kind"] == "cnn":
        return cnn(recipe["shape"], recipe["channels"], recipe["width"], head=recipe["head"])
    if recipe["kind"] == "patches":
        return blank_patches(recipe)
    return random_features(*recipe["widths"])


def _describe_guide(guide: Any) -> object:
    options: dict[str, Any] = {}
    if isinstance(guide, partial) and not guide.args:
        guide, options = guide.func, guide.keywords
    name = guide if isinstance(guide, str) else name_of(guide, GUIDES)
    return {"name": name, "options": options} if name and _are_plain(options) else CUSTOM


def _build_guide(stored: Mapping[str, Any]) -> Any:
    name, options = stored["name"], stored["options"]
    return partial(GUIDES[name].load(), **options) if options else name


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
_CODE = Codec(lambda _: CUSTOM, lambda _: None)
CODECS = {
    "network": Codec(
        lambda n: n.recipe if isinstance(n, BuiltinNetwork) else CUSTOM, _build_network
    ),
    "augment": Codec(
        lambda augment: asdict(augment) if type(augment) is FlipsAndCrops else CUSTOM,
        lambda stored: FlipsAndCrops(**stored),
    ),
    "prior": Codec(_describe_prior, _build_prior),
    "guide": Codec(_describe_guide, _build_guide),
    "likelihood": Codec(_describe_likelihood, _build_likelihood),
    "coreset": Codec(
        lambda coreset: asdict(coreset) if isinstance(coreset.select, str) else CUSTOM,
        lambda stored: Coreset(**stored),
    ),
    "schedule": _SCHEDULE,
    "refinement": _SCHEDULE,
    "loss": _CODE,
    "optim": _CODE,
}
