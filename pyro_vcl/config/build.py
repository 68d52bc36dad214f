"""From a configuration to a learner."""

from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch

from ..catalogue import LIKELIHOODS, Guide, guide_entry
from ..core.schedule import Schedule, resolve_fits
from ..errors import InputError
from ..networks.coresets import Coreset
from ..networks.learner import VCL
from ..networks.methods.projection import needs_adam
from ..networks.model.images import FlipsAndCrops
from ..networks.model.network import Network, mlp, random_features
from ..networks.model.priors import NamedPrior
from .own_code import is_own_code, part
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
    entry = config.guide_entry
    options = {key: getattr(config, key) for key in entry.options}
    arguments: dict[str, Any] = {
        "guide": partial(entry.load(), **options) if options else config.guide_name,
        "likelihood": likelihood or _likelihood(config, regression),
        "init_epochs": None if config.init_epochs == "auto" else config.init_epochs,
        "centre_prior": config.centre_prior and "centre_prior" in entry.uses,
    }
    if not is_own_code(config.prior):
        arguments["prior"] = NamedPrior(config.prior, config.prior_scale)
    arguments |= own_arguments(config) | _adjustable_parts(config, rows=1)
    network = network or entry.dense_network.load()(config, inputs)
    return VCL(network, augment=augment, device=device, **arguments)


def own_arguments(config: ModelConfig) -> dict[str, Any]:
    """The arguments of `VCL` that are the user's own code, but not its network or coreset."""
    names = {key: getattr(config, key, None) for key in ("guide", "prior", "likelihood", "loss")}
    if "loss" not in config.guide_entry.uses:
        del names["loss"]
    arguments = {key: part(name) for key, name in names.items() if name and is_own_code(name)}
    term = getattr(config, "term", None)
    return arguments | ({"terms": [part(term)]} if term else {})


def own_guide(config: ModelConfig) -> tuple[Guide, bool]:
    """What is known of the user's own guide, and whether their own loss needs Adam."""
    arguments = own_arguments(config)
    return guide_entry(arguments.get("guide")), needs_adam(arguments.get("loss"), optim=None)


def build_coreset(config: ModelConfig) -> Coreset | None:
    if config.coreset == "none":
        return None
    select = part(config.coreset) if is_own_code(config.coreset) else config.coreset
    use = None if config.coreset_use == "auto" else config.coreset_use
    return Coreset(select, config.size, budget=config.budget, use=use)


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
    label, allowed = "numbers" if regression else "classes", config.guide_entry.labels
    if label not in allowed:
        raise InputError(f"--guide {config.guide} is for {allowed[0]}. Drop it, or --regression.")
    if config.likelihood is None or is_own_code(config.likelihood):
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
    coreset = build_coreset(config)
    refinement = _schedule(config, "refine_", resolve_fits(schedule, config.guide_entry).refinement)
    return {"schedule": schedule, "refinement": refinement, "coreset": coreset, "seed": config.seed}


def _schedule(config: ModelConfig, prefix: str, base: Schedule) -> Schedule:
    """`base`, with each field replaced by the setting `prefix` + its name, if that is set."""
    changes: dict[str, Any] = {}
    for field in fields(Schedule):
        value = getattr(config, prefix + field.name, None)
        if value is not None:
            is_count = field.name in ("epochs", "batch_size")
            changes[field.name] = None if is_count and value in ("auto", "full") else value
    return replace(base, **changes)
