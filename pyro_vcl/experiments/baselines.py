"""The baselines, for Python. `catalogue.BASELINES` declares them."""

import warnings
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self

from torch import nn

from ..catalogue import BASELINES, SVI_SETTINGS
from ..core.schedule import Schedule, resolve_fits
from ..errors import InputError, unknown
from ..networks.learner import VCL
from ..networks.model.network import Network

OPTIONS = ("curvature_weight", "strength")


class BaselineLearner(VCL):
    """A plain network, which predicts with its weights as they are."""

    method: str

    def observe(self, *arguments: Any, **options: Any) -> Self:
        return super().observe(*arguments, **{"allow_forgetting": True, **options})

    def predict(self, x: Any, head: str | None = None, *, draws: int = 0, **options: Any) -> Any:
        return super().predict(x, head, draws=draws, **options)


def baseline(name: str, network: Network | nn.Module, **arguments: Any) -> VCL:
    """A learner for one of the methods that VCL is compared with, as `train --method` builds it.

    It predicts with its mean network. After `save` and `VCL.load`, pass `draws=0` for that.

    Args:
        name: `"finetune"`, `"frozen"`, `"ewc"`, `"si"`, `"lwf"` or `"joint"`. With a `coreset`,
            `"er"`, `"der++"` or `"coreset-only"`.
        network: As for `VCL`.
        arguments: Any other argument of `VCL` but `guide`; EWC's `curvature_weight`; and the
            `strength` of the term of `si`, `lwf`, `er` or `der++`. What a `schedule` leaves out
            takes the baseline's default.

    Example:
        >>> learner = vcl.baseline("finetune", vcl.mlp(64, 20), schedule=vcl.Schedule(epochs=5))
        >>> learner.schedule.lr, learner.schedule.objective
        (0.0003, 'likelihood')
    """
    if name not in BASELINES:
        raise unknown("baseline", name, BASELINES)
    entry, guide = BASELINES[name], BASELINES[name].guide_entry
    if "guide" in arguments:
        raise InputError(f"The {name} baseline trains a plain network. Drop the guide.")
    if entry.needs_coreset != bool(arguments.get("coreset")):
        remedy = 'Add coreset=Coreset("random", 20)' if entry.needs_coreset else "Drop the coreset"
        raise InputError(f"Only er, der++ and coreset-only keep a coreset. {remedy}.")

    schedule = arguments.pop("schedule", None) or Schedule()
    changed = {key for key, value in asdict(schedule).items() if value != getattr(Schedule(), key)}
    idle = {*SVI_SETTINGS, "refinement", *OPTIONS} - {*entry.uses, *guide.options}
    for key in sorted(idle & {*arguments, *changed}):
        warnings.warn(f"The {name} baseline does not use {key}.", stacklevel=2)

    schedule, _, arguments["init_epochs"] = resolve_fits(
        schedule, guide, init_epochs=arguments.get("init_epochs")
    )
    if not entry.uses_prior:
        schedule = replace(schedule, objective="likelihood")
    options = {key: arguments.get(key, guide.defaults[key]) for key in guide.options}
    arguments = {key: value for key, value in arguments.items() if key not in OPTIONS}
    arguments["prior"] = arguments.get("prior") or guide.defaults["prior"]
    factory: Any = partial(guide.load(), **options) if options else entry.guide
    learner = BaselineLearner(network, guide=factory, schedule=schedule, **arguments)
    learner.method = name
    return learner
