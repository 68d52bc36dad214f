"""The one typed configuration, from which flags, TOML files and saved runs all follow.

A field's default here never changes, since stored configs and sweeps rely on it. The defaults
that are tuned are in configs/default.toml. Importing this does not import torch.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from ..catalogue import GUIDES, LIKELIHOODS
from ..errors import InputError, unknown

Count = Annotated[int, Field(gt=0, le=10**9)]
Positive = Annotated[float, Field(gt=0, le=1e30, allow_inf_nan=False)]


if TYPE_CHECKING:
    GuideName = str
    LikelihoodName = str
else:
    GuideName = Literal[tuple(name for name, entry in GUIDES.items() if entry.is_offered)]
    LikelihoodName = Literal[tuple(name for name, entry in LIKELIHOODS.items() if entry.label)]

Group = Literal["model", "tasks", "columns"]
"""`model`: fixed by a model's first batch. `tasks` and `columns`: what a run's data depends on."""


def option(default: Any, description: str, group: Group | None = None, **limits: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group}, **limits)


class ModelConfig(BaseModel):
    """The network and how it learns: what `train`, `learn` and the estimators share."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    coreset: Literal["none", "random", "kcenter", "balanced"] = option(
        "none", "How to choose the rows kept for refinement. A size alone means random."
    )
    size: Count | None = option(None, "Rows to keep from each task or batch.")
    budget: Count | None = option(None, "Rows to keep in all, in place of a size.")

    shared_layers: int = option(2, "Hidden layers in the shared trunk.", "model", gt=0, le=100)
    head_layers: int = option(1, "Layers in each head, its output included.", "model", gt=0, le=100)
    width: Count = option(256, "Units in each hidden layer.", "model")

    likelihood: LikelihoodName | None = option(
        None, "By default categorical for classes, and gaussian for quantities.", "model"
    )
    guide: GuideName = option("normal", "The family of the posterior.", "model")
    rank: Count = option(10, "The rank of the low-rank guide.", "model")
    curvature_weight: Positive = option(100.0, "λ of the Kronecker guide, and of EWC.", "model")
    temperature: Positive = option(3.0, "τ of the Kronecker guide.", "model")
    prior: Literal["normal", "laplace", "student-t", "mixture", "fan-in"] = option(
        "normal", "The prior of weights that have seen no data.", "model"
    )
    prior_scale: Positive = option(1.0, "That prior's scale.", "model")
    centre_prior: bool = option(
        False, "Centre the trunk's first prior on the starting means.", "model"
    )

    objective: Literal["elbo", "likelihood", "kl"] = option("elbo", "The ELBO, or one term.")
    kl_weight: Positive | Literal["auto"] = option(
        1.0, "Multiplies the KL. Exact VCL has 1. In learn, auto lowers it for small batches."
    )
    epochs: Count | Literal["auto"] = option("auto", "Passes of SVI over each task.")
    init_epochs: Annotated[int, Field(ge=0)] | Literal["auto"] = option(
        3, "Passes of maximum likelihood before the first task."
    )
    batch_size: Count | Literal["full"] = option(256, "Rows in a step.")
    lr: Positive = option(2e-3, "Adam's learning rate.")
    lr_decay: bool = option(True, "Let the rate fall to zero over the second half of a fit.")
    variances: Literal["natural", "adam"] = option(
        "adam", "What moves them. Natural steps converge; adam brings the early-stop defaults."
    )
    start: Literal["restart", "posterior", "capped", "random"] = option(
        "posterior", "Where each fit starts."
    )
    start_log_variance: float = option(
        -8.0, "The variance that new weights start at.", ge=-40, le=10
    )

    refine_epochs: Count | Literal["auto"] = option(100, "Passes over the coreset in a refinement.")
    refine_lr: Positive = option(1e-3, "The learning rate of a refinement.")
    refine_batch_size: Count | Literal["full"] | None = option(None, "If not the batch size.")
    refine_kl_weight: Positive | None = option(None, "If not the KL weight.")
    draws: Count = option(100, "Networks averaged in a prediction.")
    seed: int = option(0, "Fixes every random draw.", ge=0, lt=2**63)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        if (
            isinstance(value, bool)
            and cls.model_fields[info.field_name or ""].annotation is not bool
        ):
            raise ValueError("should not be true or false")
        return value

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        """Validate, with one message that names the first bad setting."""
        try:
            config = cls(**values)
        except ValidationError as error:
            raise cls._explained(error, values) from None
        config._check_together()
        return config

    @classmethod
    def _explained(cls, error: ValidationError, values: Mapping[str, Any]) -> InputError:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return unknown("setting", key, cls.model_fields)
        if problem["type"] == "literal_error":
            return unknown(key, values[key], choices(cls.model_fields[key].annotation))
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        reason = reason.split(", unable")[0]
        return InputError(f"{key} ({flag(key)}) {reason}, but is {values[key]!r}.")

    def _check_together(self) -> None:
        if self.size and self.budget:
            raise InputError("Give --size, for each task, or --budget, in all, but not both.")
        if self.coreset != "none" and not (self.size or self.budget):
            raise InputError(f"--coreset {self.coreset} needs a --size, such as 40, or a --budget.")
        if self.coreset == "none" and (self.size or self.budget):
            raise InputError("--coreset none keeps no rows. Drop the size, or choose a method.")
        if self.centre_prior and not self.init_epochs:
            raise InputError("--centre-prior needs a start to centre on. Raise --init-epochs.")
        if self.variances == "natural" and not GUIDES[self.guide_name].is_mean_field:
            raise InputError(
                "--variances natural needs VCL with a mean-field guide. Use --variances adam."
            )
        required = GUIDES[self.guide].requires
        if any(getattr(self, key) != value for key, value in required.items()):
            flags = " and ".join(f"{flag(key)} {value}" for key, value in required.items())
            raise InputError(f"--guide {self.guide} needs {flags}.")

    def group(self, name: Group) -> dict[str, Any]:
        """The settings of one group, and their values."""
        fields = type(self).model_fields.items()
        return {k: getattr(self, k) for k, f in fields if f.json_schema_extra == {"group": name}}

    @property
    def guide_name(self) -> str:
        """The entry of the catalogue that learns."""
        return self.guide

    @property
    def uses_prior(self) -> bool:
        return True

    @property
    def prediction_draws(self) -> int:
        return self.draws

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
        if self.refine_kl_weight not in (None, 1) and self.coreset != "none":
            notes.append(f"KL weight {self.refine_kl_weight:g} in refinement")
        entry = GUIDES[self.guide]
        if entry.departure:
            notes.append(entry.departure.format(**dict(self)))
        if self.centre_prior and "centre_prior" not in entry.ignores:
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


def from_format_1(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Resolved settings of format 1, in which the exact guide ignored the objective's weights."""
    if settings.get("guide") != "exact":
        return dict(settings)
    return {**settings, "objective": "elbo", "kl_weight": 1.0, "refine_kl_weight": None}


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def differences(saved: ModelConfig, asked: ModelConfig) -> str:
    """The settings that differ, in words; empty if none do."""
    pairs = zip(saved, asked, strict=True)
    return ", ".join(
        f"{key} was {old!r}, not {new!r}" for (key, old), (_, new) in pairs if old != new
    )
