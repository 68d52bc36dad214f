"""The one typed configuration, from which flags, TOML files and saved runs all follow.

A field's default here never changes, since stored configs and sweeps rely on it. The defaults
that are tuned are in configs/default.toml. Importing this does not import torch.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from ..data.names import DEFAULT_ORDERS
from ..errors import InputError, unknown

Count = Annotated[int, Field(gt=0, le=10**9)]
Positive = Annotated[float, Field(gt=0, le=1e30, allow_inf_nan=False)]


def _option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class ModelConfig(BaseModel):
    """The network and how it learns: what `train`, `learn` and the estimators share."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    coreset: Literal["none", "random", "kcenter", "balanced"] = _option(
        "none", "How to choose the rows kept for refinement. A size alone means random."
    )
    size: Count | None = _option(None, "Rows to keep from each task or batch.")
    budget: Count | None = _option(None, "Rows to keep in all, in place of a size.")

    shared_layers: int = _option(2, "Hidden layers in the shared trunk.", gt=0, le=100)
    head_layers: int = _option(1, "Layers in each head, its output included.", gt=0, le=100)
    width: Count = _option(256, "Units in each hidden layer.")

    guide: Literal["normal", "diagonal", "low-rank", "full", "delta", "kronecker", "exact"] = (
        _option("normal", "The family of the posterior.")
    )
    rank: Count = _option(10, "The rank of the low-rank guide.")
    curvature_weight: Positive = _option(100.0, "λ of the Kronecker guide, and of EWC.")
    temperature: Positive = _option(3.0, "τ of the Kronecker guide.")
    prior: Literal["normal", "laplace", "student-t", "mixture", "fan-in"] = _option(
        "normal", "The prior of weights that have seen no data."
    )
    prior_scale: Positive = _option(1.0, "That prior's scale.")
    centre_prior: bool = _option(False, "Centre the trunk's first prior on the starting means.")

    objective: Literal["elbo", "likelihood", "kl"] = _option("elbo", "The ELBO, or one term.")
    kl_weight: Positive = _option(1.0, "Multiplies the KL. Exact VCL has 1.")
    epochs: Count | Literal["auto"] = _option("auto", "Passes of SVI over each task.")
    init_epochs: int = _option(3, "Passes of maximum likelihood before the first task.", ge=0)
    batch_size: Count | Literal["full"] = _option(256, "Rows in a step.")
    lr: Positive = _option(2e-3, "Adam's learning rate.")
    lr_decay: bool = _option(True, "Let the rate fall to zero over the second half of a fit.")
    start: Literal["posterior", "capped", "random"] = _option("posterior", "Where each fit starts.")
    start_log_variance: float = _option(
        -8.0, "The variance that new weights start at.", ge=-40, le=10
    )

    refine_epochs: Count = _option(100, "Passes over the coreset in a refinement.")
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
            return unknown(key, values[key], cls.model_fields[key].annotation.__args__)  # type: ignore[union-attr]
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
        if self.guide == "exact" and (self.shared_layers, self.head_layers) != (1, 1):
            raise InputError("--guide exact needs --shared-layers 1 and --head-layers 1.")

    def departures(self) -> list[str]:
        """How these settings differ from the exact VCL objective."""
        notes = []
        if self.guide == "exact":
            return ["exact linear regression on one-hot targets, over random features"]
        if self.objective != "elbo":
            notes.append(f"only the {self.objective} term")
        if self.kl_weight != 1 and self.objective != "likelihood":
            notes.append(f"KL weight {self.kl_weight:g}")
        if self.refine_kl_weight not in (None, 1) and self.coreset != "none":
            notes.append(f"KL weight {self.refine_kl_weight:g} in refinement")
        if self.guide == "kronecker":
            notes.append(f"curvature with λ = {self.curvature_weight:g}, τ = {self.temperature:g}")
        if self.guide == "delta":
            notes.append("point estimates")
        if self.centre_prior:
            notes.append("a first prior centred on the data")
        return notes


class RunConfig(ModelConfig):
    """A model, and the tasks that it is run on."""

    tasks: str = _option(
        "split-digits",
        "split-digits, split-mnist, split-fashion-mnist, split-notmnist, permuted-mnist, or the "
        "path of your own labelled data.",
    )
    order: str | None = _option(None, "Each task's classes, such as 0/8,1/3,2/7,5/9,6/4.")
    heads: Literal["multi", "single"] = _option("multi", "A head for each task, or one for all.")
    permutations: Annotated[int, Field(gt=0, le=10_000)] | None = _option(
        None, "The number of tasks of permuted-mnist."
    )
    label: str | None = _option(None, "The label column of your own data.")
    ignore: str | None = _option(None, "Columns of your own data to drop, separated by commas.")
    categorical: str | None = _option(None, "Columns of your own data whose numbers are names.")
    decimal: Literal[".", ","] | None = _option(None, "The decimal mark of your own data.")
    method: Literal["vcl", "finetune", "ewc", "coreset-only", "joint"] = _option(
        "vcl", "VCL, or a baseline."
    )
    score: Literal["each", "end"] = _option("each", "Score after each task, or at the end only.")
    validation: bool = _option(False, "Score on a held-out sixth of the training rows.")

    def _check_together(self) -> None:
        super()._check_together()
        if self.method == "coreset-only" and self.coreset == "none":
            raise InputError("--method coreset-only needs a coreset. Add --size, such as 200.")
        if self.method in ("finetune", "ewc", "joint") and self.coreset != "none":
            raise InputError(f"--method {self.method} takes no coreset. Drop --coreset and --size.")
        if self.method != "vcl" and self.guide != "normal":
            raise InputError(f"--method {self.method} trains a plain network. Drop --guide.")

    def departures(self) -> list[str]:
        return super().departures() if self.method == "vcl" else [f"the {self.method} baseline"]

    def data_digest(self) -> str | None:
        """Changes when the user's own data does: a file's bytes, or a folder's names and sizes."""
        path = Path(self.tasks)
        if self.tasks in DEFAULT_ORDERS or not path.exists():
            return None
        if path.is_dir():
            files = (file for file in path.rglob("[!.]*") if file.is_file())
            sizes = sorted(
                (file.relative_to(path).as_posix(), file.stat().st_size) for file in files
            )
            return hashlib.sha256(ascii(sizes).encode()).hexdigest()
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def differences(saved: ModelConfig, asked: ModelConfig) -> str:
    """The settings that differ, in words; empty if none do."""
    pairs = zip(saved, asked, strict=True)
    return ", ".join(
        f"{key} was {old!r}, not {new!r}" for (key, old), (_, new) in pairs if old != new
    )
