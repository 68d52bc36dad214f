"""A learner that was built in Python, described under the keys of a saved run's `config`."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from ..catalogue import GUIDES, LIKELIHOODS, guide_factory, name_of
from ..config.run import RunConfig
from ..config.settings import REHEARSAL
from ..config.usage import unused
from ..core.schedule import Schedule, resolve_fits
from ..networks.internals import spec_of
from ..networks.learner import VCL
from ..networks.model.network import BuiltinNetwork
from ..networks.model.priors import NamedPrior
from ..networks.state import Spec
from .baselines import BaselineLearner
from .benchmarks.tasks import Task


def described(learner: VCL, tasks: Sequence[Task], **scoring: Any) -> dict[str, Any]:
    """The `config` and `departures` of a run. A setting that is unknown or unused is left out.

    What has no key on the command line, such as `optim`, appears only if it is not the default.
    """
    if not isinstance(learner, VCL):  # an object that only behaves like one
        return {"departures": [], "config": {"learner": _name(type(learner))}}
    spec = spec_of(learner)
    settings = {"method": "vcl", **_parts(spec), **_network(spec), **_fits(spec), **scoring}
    if isinstance(learner, BaselineLearner):
        settings["method"] = learner.method
    elif type(learner) is not VCL:
        settings["learner"] = _name(type(learner))
    if (settings["network"], settings["guide"]) == ("random-features", "exact"):
        settings["network"] = "mlp"  # as the command line calls that guide's dense network
    heads = len({task.head for task in tasks})
    if len(tasks) > 1 and heads in (1, len(tasks)):
        settings["heads"] = "single" if heads == 1 else "multi"
    if earlier := len(learner.history) - len(tasks):
        settings["earlier_tasks"] = earlier
    settings = {k: v.item() if isinstance(v, np.generic) else v for k, v in settings.items()}

    config = RunConfig.model_construct(**settings)
    departures, idle = config.departures(), unused(config)
    if config.guide_entry.is_point and not departures:
        departures = ["point estimates"]
    if spec.forget < 1:
        departures.append(f"forgetting, at the rate {spec.forget:g}")
    if heads < len(tasks) and config.model_copy(update={"heads": "single"}).rehearses:
        departures += [] if config.rehearses or config.method != "vcl" else [REHEARSAL]
    if spec.terms:
        settings["terms"] = ", ".join(map(_name, spec.terms))
        departures.append(f"the terms {settings['terms']}")
    return {"departures": departures, "config": {k: settings[k] for k in settings if k not in idle}}


def _name(part: Any) -> str:
    """Code as `module:name`, as on the command line, and a value as it prints."""
    if isinstance(part, partial):
        return f"{_name(part.func)} with {_name(dict(enumerate(part.args)) | part.keywords)}"
    if isinstance(part, Mapping):
        return ", ".join(f"{key}={_name(value)}" for key, value in part.items())
    if hasattr(part, "__name__"):
        return f"{part.__module__}:{part.__name__.strip('<>')}"
    return _name(type(part)) if type(part).__repr__ is object.__repr__ else str(part)


def _parts(spec: Spec) -> dict[str, Any]:
    guide = guide_factory(spec.guide)
    name = name_of(getattr(guide, "func", guide), GUIDES)
    settings: dict[str, Any] = {"guide": name or _name(guide), "prior": _name(spec.prior)}
    for option in GUIDES[name].options if name else ():
        settings[option] = inspect.signature(guide).parameters[option].default
    if isinstance(spec.prior, NamedPrior):
        settings |= {"prior": spec.prior.name, "prior_scale": spec.prior.scale}
    kind = getattr(spec.likelihood, "function", type(spec.likelihood))  # see `Likelihood.of`
    is_default = kind is type(spec.method.default_likelihood)
    settings["likelihood"] = None if is_default else name_of(kind, LIKELIHOODS) or _name(kind)
    settings["loss"] = None if spec.loss is None else _name(spec.loss)
    if spec.point_scale != inspect.signature(VCL).parameters["point_scale"].default:
        settings["point_scale"] = spec.point_scale
    if spec.forget < 1:
        settings["forget"] = spec.forget
    if spec.coreset is None:
        return settings | {"coreset": "none", "size": None, "budget": None}
    select, size, budget = spec.coreset.select, spec.coreset.size, spec.coreset.budget
    settings["coreset_use"] = spec.coreset.use or "auto"
    return settings | {"coreset": _name(select), "size": size, "budget": budget}


def _network(spec: Spec) -> dict[str, Any]:
    network = spec.network
    recipe = network.recipe if isinstance(network, BuiltinNetwork) else {}
    weights = sum(parameter.numel() for parameter in network.trunk.parameters())
    name = recipe.get("kind") or f"{type(network.trunk).__name__} of {weights} parameters"
    shared = [recipe["width"]] if "width" in recipe else recipe.get("widths", [])[1:]
    settings = {"network": name, "head_layers": len(network.head) + 1}
    if "widths" in recipe:
        settings["shared_layers"] = len(shared)
    if widths := [*shared, *network.head]:
        settings["width"] = widths[0] if len(set(widths)) == 1 else "-".join(map(str, widths))
    if channels := recipe.get("channels", recipe.get("count")):
        settings["channels"] = channels
    return settings | {"augment": spec.augment is not None or recipe.get("flips", False)}


def _schedule(schedule: Schedule) -> dict[str, Any]:
    words = {"epochs": schedule.epochs or "auto", "batch_size": schedule.batch_size or "full"}
    settings = asdict(schedule) | words
    del settings["cuda_graph"]  # which changes no result
    return settings


def _fits(spec: Spec) -> dict[str, Any]:
    fit, refinement, _ = spec.fits
    settings, usual = _schedule(fit), _schedule(resolve_fits(fit).refinement)
    settings |= {"refine_batch_size": None, "refine_kl_weight": None}  # which follow the task's
    for key, value in _schedule(refinement).items():
        if key in ("epochs", "lr") or (spec.coreset and value != usual[key]):
            settings[f"refine_{key}"] = value
    if spec.optim is not None:  # which has its own rate
        settings = {key: value for key, value in settings.items() if "lr" not in key.split("_")}
        settings["optim"] = _name(getattr(spec.optim, "pt_optim_constructor", spec.optim))
    others = "init_epochs", "centre_prior", "seed"
    return settings | {key: getattr(spec, key) for key in others}
