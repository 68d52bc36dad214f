"""Which settings have no effect on a run or a model, and why."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..catalogue import BASELINES, GUIDES, PRIOR, REFINEMENT, SVI_SETTINGS
from .own_code import is_own_code
from .run import RunConfig
from .settings import GROUPS, ModelConfig

GUIDE_OPTIONS = {option for guide in GUIDES.values() for option in guide.options}
NETWORK_SIZES = {
    "mlp": {"shared_layers", "width"},
    "cnn": {"channels", "width"},
    "patches": {"channels"},
}
TO_TRAIN_A_NETWORK = "To train a network, use --config kronecker."


class Cause(NamedTuple):
    """What leaves a setting out, as the subject of a sentence, and what would use it."""

    subject: str
    remedy: str = ""

    def warning(self, setting: str) -> str:
        return f"{self.subject} does not use {setting}. {self.remedy}".strip()


Unused = Iterator[tuple[Iterable[str], Cause]]


def unused(config: ModelConfig) -> dict[str, Cause]:
    """The settings that have no effect, each with its first cause."""
    groups = [*_by_method(config), *_by_schedule(config)]
    if isinstance(config, RunConfig):
        groups += _by_network_and_tasks(config)
    causes = {key: cause for keys, cause in reversed(groups) for key in keys}
    return {key: causes[key] for key in type(config).model_fields if key in causes}


def _by_method(config: ModelConfig) -> Unused:
    guide, method = config.guide_entry, getattr(config, "method", "vcl")
    if method in BASELINES:
        uses, cause = BASELINES[method].uses, Cause(f"--method {method}")
    else:
        remedy = "" if "epochs" in guide.uses else TO_TRAIN_A_NETWORK
        uses, cause = guide.uses, Cause(f"The {config.guide} guide", remedy)
    yield (SVI_SETTINGS | GUIDE_OPTIONS) - uses - set(guide.options), cause
    if not guide.is_mean_field:
        yield ["precision"], cause
    if guide.is_point:
        yield ["variances"], cause
        if config.start != "random":  # the other starts differ only in their variances
            yield ["start"], cause
        if not config.centre_prior:  # whose variance that is
            yield ["start_log_variance"], cause


def _by_schedule(config: ModelConfig) -> Unused:
    guide = config.guide_entry
    if config.coreset == "none":
        yield (
            {*REFINEMENT, "coreset_use"},
            Cause("A model with no coreset", "To keep one, add --size."),
        )
    elif config.coreset_use == "rehearse":
        yield REFINEMENT, Cause("--coreset-use rehearse")
    if config.objective == "likelihood":
        cause = Cause("--objective likelihood")
        yield ["kl_weight", "refine_kl_weight"], cause
        if "curvature_weight" not in guide.options:  # which is added to the prior's precision
            adds_a_start = config.init_epochs == "auto" and config.variances != "adam"
            yield PRIOR - {"centre_prior"} if adds_a_start else PRIOR, cause
    if config.start == "random" and not config.centre_prior:
        yield ["init_epochs"], Cause("--start random")


def _by_network_and_tasks(config: RunConfig) -> Unused:
    sizes = NETWORK_SIZES.get(config.network, set())
    if config.head_layers > 1:
        sizes = sizes | {"width"}
    remedy = TO_TRAIN_A_NETWORK if config.network == "patches" else ""
    yield (
        {"shared_layers", "width", "channels"} - sizes,
        Cause(f"--network {config.network}", remedy),
    )
    if is_own_code(config.tasks):
        others = {*GROUPS["tasks"].split(), *GROUPS["columns"].split()} - {"tasks", "validation"}
        yield {*others, "outputs_by_task"}, Cause("Your own benchmark")
    if config.scenario_name != "domain":
        yield ["outputs_by_task"], Cause(f"The {config.scenario_name} scenario")
    if config.likelihood != "calibrated":
        yield ["outputs_by_task"], Cause("This likelihood", "Add --likelihood calibrated.")
    if is_own_code(config.prior):
        yield ["prior_scale"], Cause("Your own prior")
