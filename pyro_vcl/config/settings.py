"""The one typed configuration, from which flags, TOML files and saved runs all follow.

The optimiser's defaults are those of `Schedule`. Importing this does not import torch.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from ..catalogue import DEFAULT_PRIOR, GUIDES, LIKELIHOODS, Guide, guide_named, guide_variant
from ..core.schedule import Schedule, resolve_fits
from ..errors import InputError, unknown

Count = Annotated[int, Field(gt=0, le=10**9)]
Positive = Annotated[float, Field(gt=0, le=1e30, allow_inf_nan=False)]

_FIT: Any = resolve_fits().schedule
_REFINEMENT: Any = resolve_fits().refinement

REHEARSAL = "rehearsal of the coreset"
GROUPS = {
    # What a model's first batch fixes for good.
    "model": "shared_layers head_layers width likelihood guide rank curvature_weight temperature "
    "prior prior_scale centre_prior",
    # What a run's tasks depend on: how they are cut, and how the user's own file is read.
    "tasks": "tasks order scenario heads permutations validation",
    "columns": "label ignore categorical text decimal dates missing encoding header",
}

if TYPE_CHECKING:
    CoresetName = str
    PriorName = str
    GuideName = str
    LikelihoodName = str
else:
    CoresetName = Literal["none", "random", "kcenter", "balanced"]
    PriorName = Literal[
        "normal",
        "laplace",
        "student-t",
        "mixture",
        "fan-in",
        "ard",
        "horseshoe",
        "pretrained",
        "centred",
        "relative",
    ]
    GuideName = Literal[tuple(name for name, entry in GUIDES.items() if entry.is_offered)]
    LikelihoodName = Literal[tuple(name for name, entry in LIKELIHOODS.items() if entry.label)]


class ModelConfig(BaseModel):
    """The network and how it learns: what `train`, `learn` and the estimators share.

    Each field's docstring is also the help of its flag.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, defer_build=True, use_attribute_docstrings=True
    )

    coreset: CoresetName = "none"
    """How the coreset's rows are chosen. A size or a budget alone chooses them at random."""
    size: Count | None = None
    """The number of rows that the coreset keeps from each task or batch."""
    budget: Count | None = None
    """The number of rows that the coreset keeps in all, in place of a size for each task."""
    coreset_use: Literal["auto", "rehearse", "refine"] = "auto"
    """Whether the coreset is rehearsed in each step of later fits, or kept out of them to refine
    predictions. With auto, it is rehearsed where tasks or batches share a head."""

    shared_layers: int = Field(1, gt=0, le=100)
    """The number of hidden layers that all tasks share."""
    head_layers: int = Field(1, gt=0, le=100)
    """The number of layers in each head, including its output layer."""
    width: Count = 256
    """The number of units in each hidden layer."""

    likelihood: LikelihoodName | None = None
    """The label's distribution. By default categorical for classes, and gaussian for numbers."""
    guide: GuideName = "normal"
    """The family of the approximate posterior. The default, normal, is a mean-field Gaussian."""
    rank: Count = 10
    """The rank of the low-rank guide's covariance factor."""
    curvature_weight: Positive = 100.0
    """The factor λ on the data's curvature, in the Kronecker guide and in EWC."""
    temperature: Positive | None = None
    """Selects the Kronecker guide's tempered form, which divides the logits by this τ when it
    measures curvature."""
    prior: PriorName = DEFAULT_PRIOR
    """The prior of weights that have seen no data."""
    prior_scale: Positive = 1.0
    """The scale of the prior of weights that have seen no data."""
    centre_prior: bool = False
    """Centre the shared layers' first prior on the maximum-likelihood weights."""

    objective: Literal["elbo", "likelihood", "kl"] = _FIT.objective
    """What each fit optimises: the whole ELBO, or only its likelihood term or its KL term."""
    kl_weight: Positive | Literal["auto"] = _FIT.kl_weight
    """The KL term's weight, which is 1 in exact VCL. In learn, auto lowers it for small batches."""
    epochs: Count | Literal["auto"] = "auto"
    """The number of passes of SVI over each task. With auto, a smaller task gets more."""
    init_epochs: Annotated[int, Field(ge=0)] | Literal["auto"] = "auto"
    """The number of passes of maximum likelihood that find the first task's starting means."""
    batch_size: Count | Literal["full"] = _FIT.batch_size or "full"
    """The number of rows in each step of a fit. With full, each step takes every row."""
    lr: Positive = _FIT.lr
    """Adam's learning rate when it fits a task."""
    lr_decay: bool = _FIT.lr_decay
    """Let the learning rate fall to zero over the second half of each fit."""
    variances: Literal["natural", "separate", "adam"] = _FIT.variances
    """How the guide's variances are updated: by natural-gradient steps, by Adam at separate rates
    for scales and correlations, or by Adam at the rate of the means."""
    start: Literal["restart", "posterior", "capped", "random"] = _FIT.start
    """Where each fit starts: at the last posterior; at it with every variance capped; or at random
    means. With restart, only the variances that take natural-gradient steps are capped."""
    start_log_variance: float = Field(_FIT.start_log_variance, ge=-40, le=10)
    """The log of the variance that new weights start at, and that a capped start is held to."""
    precision: Literal["auto", "full", "bfloat16"] = _FIT.precision
    """The type of a fit's large matrix products. With auto, it is bfloat16 for natural steps on
    images, if the CPU has instructions for it."""

    refine_epochs: Count | Literal["auto"] = "auto"
    """The number of passes over the coreset when the posterior is refined for prediction."""
    refine_lr: Positive = _REFINEMENT.lr
    """Adam's learning rate when it refines on the coreset."""
    refine_batch_size: Count | Literal["full"] | None = None
    """The number of rows in each step of a refinement. By default it is that of a task's fit."""
    refine_kl_weight: Positive | None = None
    """The KL term's weight in a refinement. By default it is that of a task's fit."""
    draws: Count = 100
    """The number of networks that a prediction draws from the posterior and averages."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed that fixes every random draw."""

    @classmethod
    def describe(cls, key: str) -> str:
        """The docstring of the setting `key`, on one line."""
        return " ".join(str(cls.model_fields[key].description).split())

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        is_switch = cls.model_fields[str(info.field_name)].annotation is bool
        if isinstance(value, bool) and not is_switch:
            raise ValueError("should not be true or false")
        return value

    @classmethod
    def parsed(cls, values: Mapping[str, Any]) -> Self:
        """A config with these `values`, or one message that names the first bad one."""
        try:
            return cls(**values)
        except ValidationError as error:
            raise cls._explained(error, values) from None

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        """As `parsed`, and the settings must also go together."""
        config = cls.parsed(values)
        config.check_together()
        return config

    @classmethod
    def _explained(cls, error: ValidationError, values: Mapping[str, Any]) -> InputError:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return unknown("setting", key, cls.model_fields)
        if problem["type"] == "literal_error":
            return unknown(key, values[key], choices(cls.model_fields[key].annotation))
        if problem["type"] == "string_pattern_mismatch":
            return InputError(f"{key} ({flag(key)}) must be module:function, not {values[key]!r}.")
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        reason = reason.split(", unable")[0]
        return InputError(f"{key} ({flag(key)}) {reason}, but is {values[key]!r}.")

    def check_together(self) -> None:
        if self.size and self.budget:
            raise InputError("Give --size, for each task, or --budget, in all, but not both.")
        if self.coreset != "none" and not (self.size or self.budget):
            raise InputError(f"--coreset {self.coreset} needs a --size, such as 40, or a --budget.")
        if self.coreset == "none" and (self.size or self.budget):
            raise InputError("--coreset none keeps no rows. Drop the size, or choose a method.")
        entry = self.guide_entry
        if self.centre_prior and not self.init_epochs and "centre_prior" in entry.uses:
            raise InputError("--centre-prior needs a start to centre on. Raise --init-epochs.")
        possible = resolve_fits(Schedule(variances=self.variances), entry).schedule.variances
        if possible != self.variances and "variances" in entry.uses:
            raise InputError(
                f"--variances natural needs VCL with a mean-field guide. Use --variances "
                f"{possible}."
            )
        required = entry.requires if self.has_dense_network else {}
        if any(getattr(self, key) != value for key, value in required.items()):
            flags = " and ".join(f"{flag(key)} {value}" for key, value in required.items())
            raise InputError(f"--guide {self.guide} needs {flags}.")

    def group(self, name: str) -> dict[str, Any]:
        """The settings in one of `GROUPS`, and their values."""
        return {key: getattr(self, key) for key in GROUPS[name].split()}

    @property
    def guide_name(self) -> str:
        """The name in `catalogue.GUIDES` of the guide, or of the baseline in its place."""
        return guide_variant(self.guide, self.temperature)

    @property
    def guide_entry(self) -> Guide:
        return guide_named(self.guide_name)

    @property
    def has_dense_network(self) -> bool:
        return True

    @property
    def shares_head(self) -> bool:
        return True

    @property
    def rehearses(self) -> bool:
        if self.coreset == "none" or "coreset_use" not in self.guide_entry.uses:
            return False
        return self.coreset_use == "rehearse" or (self.coreset_use == "auto" and self.shares_head)

    @property
    def uses_prior(self) -> bool:
        """Whether the objective has a term for the prior."""
        return True

    @property
    def predicts_numbers(self) -> bool:
        """Whether the chosen likelihood makes this a regression."""
        return is_for_numbers(self.likelihood)

    @property
    def stops_early_unasked(self) -> bool:
        """Whether the fit is short by our own choice, so that a warning would only be noise."""
        return self.variances == "adam" and self.epochs == "auto"

    def departures(self) -> list[str]:
        """How these settings differ from the exact VCL objective."""
        notes = []
        if self.objective != "elbo":
            notes.append(f"only the {self.objective} term")
        if self.kl_weight == "auto":
            notes.append("a KL weight below 1 for small batches")
        elif self.kl_weight != 1 and self.objective != "likelihood":
            notes.append(f"KL weight {self.kl_weight:g}")
        if self.rehearses:
            notes.append(REHEARSAL)
        elif self.refine_kl_weight not in (None, 1) and self.coreset != "none":
            notes.append(f"KL weight {self.refine_kl_weight:g} in refinement")
        entry = self.guide_entry
        if entry.departure:
            notes.append(entry.departure.format(**dict(self)))
        if self.centre_prior and "centre_prior" in entry.uses:
            notes.append("a first prior centred on the data")
        return notes


def choices(annotation: Any) -> list[str]:
    """The names that a setting of this type may take."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [name for part in get_args(annotation) for name in choices(part)]


def is_for_numbers(likelihood: object) -> bool:
    entry = LIKELIHOODS.get(str(likelihood))
    return entry is not None and entry.label != "classes"


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def differences(saved: ModelConfig, asked: ModelConfig) -> str:
    """The settings that differ, in words; empty if none do."""
    pairs = zip(saved, asked, strict=True)
    return ", ".join(
        f"{key} was {old!r}, not {new!r}" for (key, old), (_, new) in pairs if old != new
    )
