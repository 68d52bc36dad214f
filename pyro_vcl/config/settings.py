"""The one typed configuration, from which flags, TOML files and saved runs all follow.

A field's default here never changes, since stored configs and sweeps rely on it. The defaults
that are tuned are in configs/default.toml. Importing this does not import torch.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from ..catalogue import BENCHMARKS, GUIDES, LIKELIHOODS, NETWORKS, scenario_of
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
BASELINE_GUIDES = {"finetune": "delta", "ewc": "ewc", "coreset-only": "replay", "joint": "replay"}


def _option(default: Any, description: str, group: Group | None = None, **limits: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group}, **limits)


class ModelConfig(BaseModel):
    """The network and how it learns: what `train`, `learn` and the estimators share."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    coreset: Literal["none", "random", "kcenter", "balanced"] = _option(
        "none", "How to choose the rows kept for refinement. A size alone means random."
    )
    size: Count | None = _option(None, "Rows to keep from each task or batch.")
    budget: Count | None = _option(None, "Rows to keep in all, in place of a size.")

    shared_layers: int = _option(2, "Hidden layers in the shared trunk.", "model", gt=0, le=100)
    head_layers: int = _option(
        1, "Layers in each head, its output included.", "model", gt=0, le=100
    )
    width: Count = _option(256, "Units in each hidden layer.", "model")

    likelihood: LikelihoodName | None = _option(
        None, "By default categorical for classes, and gaussian for quantities.", "model"
    )
    guide: GuideName = _option("normal", "The family of the posterior.", "model")
    rank: Count = _option(10, "The rank of the low-rank guide.", "model")
    curvature_weight: Positive = _option(100.0, "λ of the Kronecker guide, and of EWC.", "model")
    temperature: Positive = _option(3.0, "τ of the Kronecker guide.", "model")
    prior: Literal["normal", "laplace", "student-t", "mixture", "fan-in"] = _option(
        "normal", "The prior of weights that have seen no data.", "model"
    )
    prior_scale: Positive = _option(1.0, "That prior's scale.", "model")
    centre_prior: bool = _option(
        False, "Centre the trunk's first prior on the starting means.", "model"
    )

    objective: Literal["elbo", "likelihood", "kl"] = _option("elbo", "The ELBO, or one term.")
    kl_weight: Positive | Literal["auto"] = _option(
        1.0, "Multiplies the KL. Exact VCL has 1. In learn, auto lowers it for small batches."
    )
    epochs: Count | Literal["auto"] = _option("auto", "Passes of SVI over each task.")
    init_epochs: Annotated[int, Field(ge=0)] | Literal["auto"] = _option(
        3, "Passes of maximum likelihood before the first task."
    )
    batch_size: Count | Literal["full"] = _option(256, "Rows in a step.")
    lr: Positive = _option(2e-3, "Adam's learning rate.")
    lr_decay: bool = _option(True, "Let the rate fall to zero over the second half of a fit.")
    variances: Literal["natural", "adam"] = _option(
        "adam", "What moves them. Natural steps converge; adam brings the early-stop defaults."
    )
    start: Literal["restart", "posterior", "capped", "random"] = _option(
        "posterior", "Where each fit starts."
    )
    start_log_variance: float = _option(
        -8.0, "The variance that new weights start at.", ge=-40, le=10
    )

    refine_epochs: Count | Literal["auto"] = _option(
        100, "Passes over the coreset in a refinement."
    )
    refine_lr: Positive = _option(1e-3, "The learning rate of a refinement.")
    refine_batch_size: Count | Literal["full"] | None = _option(None, "If not the batch size.")
    refine_kl_weight: Positive | None = _option(None, "If not the KL weight.")
    draws: Count = _option(100, "Networks averaged in a prediction.")
    seed: int = _option(0, "Fixes every random draw.", ge=0, lt=2**63)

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
        if GUIDES[self.guide].fixed_features and (self.shared_layers, self.head_layers) != (1, 1):
            raise InputError(f"--guide {self.guide} needs --shared-layers 1 and --head-layers 1.")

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
        if (entry := GUIDES[self.guide]).departure:
            notes.append(entry.departure.format(**dict(self)))
        if self.centre_prior and not entry.fixed_features:
            notes.append("a first prior centred on the data")
        return notes


class RunConfig(ModelConfig):
    """A model, and the tasks that it is run on."""

    tasks: str = _option(
        "split-digits",
        f"{', '.join(BENCHMARKS)}, or the path of your own labelled data.",
        "tasks",
    )
    order: str | None = _option(None, "Each task's classes, such as 0/8,1/3 or 0-4,5-9.", "tasks")
    scenario: Literal["task", "domain", "class"] | None = _option(
        None,
        "What a prediction must tell: the class, given its task; its place in its task; or the "
        "class among all.",
        "tasks",
    )
    heads: Literal["multi", "single"] = _option(
        "multi", "A head for each task, or one for all. --scenario sets it.", "tasks"
    )
    permutations: Annotated[int, Field(gt=0, le=10_000)] | None = _option(
        None, "The number of tasks of permuted-mnist.", "tasks"
    )
    label: str | None = _option(None, "The label column of your own data.", "columns")
    ignore: str | None = _option(
        None, "Columns of your own data to drop, separated by commas.", "columns"
    )
    categorical: str | None = _option(
        None, "Columns of your own data whose numbers are names.", "columns"
    )
    text: str | None = _option(None, "Columns of your own data that hold free text.", "columns")
    decimal: Literal[".", ","] | None = _option(
        None, "The decimal mark of your own data.", "columns"
    )
    dates: Literal["dmy", "mdy", "ymd"] | None = _option(
        None, "The order of day, month and year in your own data.", "columns"
    )
    missing: str | None = _option(
        None, "The words for a missing value in your own data, separated by commas.", "columns"
    )
    encoding: str | None = _option(None, "The encoding of your own data.", "columns")
    header: bool = _option(True, "Whether your own data has a header.", "columns")
    network: str = _option(
        "mlp", f"{', '.join(NETWORKS)}, or package.module:function, which takes a row's shape."
    )
    channels: Annotated[int, Field(gt=0, le=10_000)] | None = _option(
        None, "The first convolution's channels in cnn, or the filters of patches."
    )
    augment: bool = _option(False, "Flip and crop the images. Digits and letters are not flipped.")
    encoder: str | None = _option(
        None, "A pretrained network for the images or text, from Hugging Face or a folder."
    )
    image_size: Count | None = _option(None, "The side of the images that the encoder sees.")
    method: Literal["vcl", "finetune", "ewc", "coreset-only", "joint"] = _option(
        "vcl", "VCL, or a baseline."
    )
    score: Literal["each", "end"] = _option("each", "Score after each task, or at the end only.")
    forward_transfer: bool = _option(
        False, "Also learn each task alone, and compare. It takes about twice as long."
    )
    unseen: str | None = _option(
        None, "A benchmark of other images. Score how well each head's uncertainty flags them."
    )
    validation: bool = _option(False, "Score on a held-out sixth of the training rows.", "tasks")

    def _check_together(self) -> None:
        super()._check_together()
        scenario_of(self.tasks, self.heads, self.scenario)
        self._check_network()
        if self.method == "coreset-only" and self.coreset == "none":
            raise InputError("--method coreset-only needs a coreset. Add --size, such as 200.")
        if self.method in ("finetune", "ewc", "joint") and self.coreset != "none":
            raise InputError(f"--method {self.method} takes no coreset. Drop --coreset and --size.")
        if self.method != "vcl" and self.guide != "normal":
            raise InputError(f"--method {self.method} trains a plain network. Drop --guide.")
        if self.unseen is not None and self.unseen not in BENCHMARKS:
            raise unknown("benchmark for --unseen", self.unseen, BENCHMARKS)
        if self.kl_weight == "auto":
            raise InputError("A run has one KL weight, so auto is for learn. Give a number.")
        if self.predicts_numbers:
            raise InputError(
                f"A run scores classes. For --likelihood {self.likelihood}, use learn."
            )

    def _check_network(self) -> None:
        if self.network not in NETWORKS and not is_own_network(self.network):
            raise unknown("network", self.network, [*NETWORKS, "package.module:function"])
        if self.channels and self.network not in ("cnn", "patches"):
            raise InputError("--channels is for --network cnn or patches. Add one, or drop it.")
        if self.network == "cnn" and GUIDES[self.guide].fixed_features:
            raise InputError(f"--guide {self.guide} learns no features. Use --network patches.")
        if self.encoder and (self.augment or self.network in ("cnn", "patches")):
            other = "--augment" if self.augment else f"--network {self.network}"
            raise InputError(f"--encoder gives vectors, and {other} needs images. Drop one.")
        if self.image_size and not self.encoder:
            raise InputError("--image-size is for an --encoder. Add one, or drop it.")
        is_permuted = self.tasks in BENCHMARKS and BENCHMARKS[self.tasks].order is None
        if is_permuted and (self.augment or self.encoder):
            other = "--augment" if self.augment else "--encoder"
            raise InputError(f"The pixels of {self.tasks} are shuffled, so drop {other}.")

    def require_named(self, network: str | None) -> None:
        """Importing runs code, so a file's word is not enough. `network` is from the user."""
        if is_own_network(self.network) and network != self.network:
            raise InputError(
                f"This run's network is the code at {self.network}, and a file never makes "
                f"pyro-vcl import code. If you trust it, add --network {self.network}."
            )
        if network not in (None, self.network):
            raise InputError(f"This run's network is {self.network}. Drop --network.")

    @property
    def scenario_name(self) -> Any:
        return scenario_of(self.tasks, self.heads, self.scenario)

    @property
    def wants_images(self) -> bool:
        """Whether rows of pixels should have an image's shape."""
        return self.network != "mlp" or self.augment

    @property
    def guide_name(self) -> str:
        return BASELINE_GUIDES.get(self.method, self.guide)

    @property
    def uses_prior(self) -> bool:
        return self.method in ("vcl", "ewc")

    @property
    def prediction_draws(self) -> int:
        """The baselines are plain networks, and predict with their weights as they are."""
        return self.draws if self.method == "vcl" else 0

    def departures(self) -> list[str]:
        if self.method != "vcl":
            return [f"the {self.method} baseline"]
        return super().departures() + ["augmented images"] * self.augment

    def data_digest(self) -> str | None:
        """Changes when the user's own data does: a file's bytes, or a folder's names and sizes."""
        path = Path(self.tasks)
        if self.tasks in BENCHMARKS or not path.exists():
            return None
        if path.is_dir():
            files = (file for file in path.rglob("[!.]*") if file.is_file())
            sizes = sorted(
                (file.relative_to(path).as_posix(), file.stat().st_size) for file in files
            )
            return hashlib.sha256(ascii(sizes).encode()).hexdigest()
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def choices(annotation: Any) -> list[str]:
    """The names that a setting of this type may take."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [name for part in get_args(annotation) for name in choices(part)]


def is_own_network(network: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", network))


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
