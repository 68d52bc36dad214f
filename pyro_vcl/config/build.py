"""From a configuration to a learner."""

from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch

from ..catalogue import GUIDES, LIKELIHOODS
from ..core.schedule import Schedule
from ..errors import InputError
from ..networks.coresets import Coreset
from ..networks.learner import VCL
from ..networks.model.images import FlipsAndCrops
from ..networks.model.network import Network, mlp, random_features
from ..networks.model.priors import NamedPrior
from ..networks.schedules import default_refinement
from .settings import ModelConfig

# On a few dozen rows, the exact objective prunes a network until it predicts little.
EXACT_KL_ROWS, LEAST_KL_WEIGHT = 1000, 0.05


def build_learner(
    config: ModelConfig,
    inputs: int,
    device: str | torch.device,
    regression: bool = False,
    network: Network | None = None,
    augment: FlipsAndCrops | None = None,
) -> VCL:
    """With no `network`, the settings describe a dense one."""
    entry = GUIDES[config.guide_name]
    options = {key: getattr(config, key) for key in entry.options}
    return VCL(
        network or _dense_network(config, inputs),
        prior=NamedPrior(config.prior, config.prior_scale),
        guide=partial(entry.load(), **options) if options else config.guide_name,
        likelihood=_likelihood(config, regression),
        init_epochs=None if config.init_epochs == "auto" else config.init_epochs,
        centre_prior=config.centre_prior,
        augment=augment,
        device=device,
        **_adjustable_parts(config, rows=1),
    )


def head_widths(config: ModelConfig) -> list[int]:
    return [config.width] * (config.head_layers - 1)


def _dense_network(config: ModelConfig, inputs: int) -> Network:
    if GUIDES[config.guide_name].fixed_features:
        return random_features(inputs, config.width, seed=config.seed)
    return mlp(inputs, *[config.width] * config.shared_layers, head=head_widths(config))


def adjust(learner: VCL, config: ModelConfig, rows: int = 1) -> None:
    """Give `learner` the settings of `config` that may change, for a task of this many `rows`."""
    for name, value in _adjustable_parts(config, rows).items():
        setattr(learner, name, value)


def _likelihood(config: ModelConfig, regression: bool) -> Any:
    if regression and GUIDES[config.guide_name].fixed_features:
        raise InputError(f"--guide {config.guide} is for classes. Drop it, or --regression.")
    if config.likelihood is None:
        return LIKELIHOODS["gaussian"].load()() if regression else None
    if regression != config.predicts_numbers:
        raise InputError(
            f"--likelihood {config.likelihood} is for {LIKELIHOODS[config.likelihood].label}, "
            f"but this label holds {'numbers' if regression else 'classes'}. Choose another."
        )
    return LIKELIHOODS[config.likelihood].load()()


def _adjustable_parts(config: ModelConfig, rows: int) -> dict[str, Any]:
    if config.kl_weight == "auto":
        weight = min(max(rows / EXACT_KL_ROWS, LEAST_KL_WEIGHT), 1.0)
        config = config.model_copy(update={"kl_weight": weight})
    schedule = _schedule(config, "", Schedule())
    if not config.uses_prior:
        schedule = replace(schedule, objective="likelihood")
    coreset = None
    if config.coreset != "none":
        coreset = Coreset(config.coreset, config.size, budget=config.budget)
    refinement = _schedule(config, "refine_", default_refinement(schedule))
    return {"schedule": schedule, "refinement": refinement, "coreset": coreset, "seed": config.seed}


def _schedule(config: ModelConfig, prefix: str, base: Schedule) -> Schedule:
    """`base`, with each field that has a setting named by `prefix` and the field."""
    given = {f.name: getattr(config, prefix + f.name, None) for f in fields(Schedule)}
    changes: Any = {
        k: None if v in ("auto", "full") else v for k, v in given.items() if v is not None
    }
    return replace(base, **changes)
