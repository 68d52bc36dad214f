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

# On a few dozen rows, the exact objective prunes a network until it predicts little. So the KL
# weight `auto` grows with a batch's rows, and reaches 1 at this many.
EXACT_KL_ROWS, LEAST_KL_WEIGHT = 1000, 0.05


def build_learner(
    config: ModelConfig,
    inputs: int,
    device: str | torch.device,
    regression: bool = False,
    network: Network | None = None,
    augment: FlipsAndCrops | None = None,
    likelihood: Any = None,
) -> VCL:
    """A new learner. With no `network`, it gets the dense one that its guide declares."""
    entry = GUIDES[config.guide_name]
    options = {key: getattr(config, key) for key in entry.options}
    return VCL(
        network or entry.dense_network.load()(config, inputs),
        prior=NamedPrior(config.prior, config.prior_scale),
        guide=partial(entry.load(), **options) if options else config.guide_name,
        likelihood=likelihood or _likelihood(config, regression),
        init_epochs=None if config.init_epochs == "auto" else config.init_epochs,
        centre_prior=config.centre_prior,
        augment=augment,
        device=device,
        **_adjustable_parts(config, rows=1),
    )


def head_widths(config: ModelConfig) -> list[int]:
    return [config.width] * (config.head_layers - 1)


def learned_layers(config: ModelConfig, inputs: int) -> Network:
    return mlp(inputs, *[config.width] * config.shared_layers, head=head_widths(config))


def random_layer(config: ModelConfig, inputs: int) -> Network:
    return random_features(inputs, config.width, seed=config.seed)


def adjust(learner: VCL, config: ModelConfig, rows: int = 1) -> None:
    """Give `learner` the settings of `config` that may change, for a task of this many `rows`."""
    for name, value in _adjustable_parts(config, rows).items():
        setattr(learner, name, value)


def _likelihood(config: ModelConfig, regression: bool) -> Any:
    label, allowed = "numbers" if regression else "classes", GUIDES[config.guide_name].labels
    if label not in allowed:
        raise InputError(f"--guide {config.guide} is for {allowed[0]}. Drop it, or --regression.")
    if config.likelihood is None:
        return LIKELIHOODS["gaussian"].load()() if regression else None
    if regression != config.predicts_numbers:
        raise InputError(
            f"--likelihood {config.likelihood} is for {LIKELIHOODS[config.likelihood].label}, "
            f"but this label holds {label}. Choose another."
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
    """`base`, with each field replaced by the setting `prefix` + its name, if that is set."""
    changes: dict[str, Any] = {}
    for field in fields(Schedule):
        value = getattr(config, prefix + field.name, None)
        if value is not None:
            changes[field.name] = None if value in ("auto", "full") else value
    return replace(base, **changes)
