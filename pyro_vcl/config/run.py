"""The settings of a run: those of its model, and its tasks, network and scoring."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from ..catalogue import BASELINES, BENCHMARKS, NETWORKS, Scenario, check_division, scenario_of
from ..errors import InputError, unknown
from .own_code import PATTERN, is_own_code, module_name
from .settings import (
    CoresetName,
    Count,
    GuideName,
    LikelihoodName,
    ModelConfig,
    Positive,
    PriorName,
    flag,
)

OwnCode = Annotated[str, Field(pattern=PATTERN)]
OWN_PARTS = ("tasks", "network", "coreset", "guide", "prior", "likelihood", "loss", "term")
"""The settings that may name the user's own code."""

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[("vcl", *BASELINES)]


def _or_own(key: str) -> Any:
    """A model's setting, which in a run may also be the user's own code."""
    description = f"{ModelConfig.describe(key)} Your own is module:function."
    return Field(ModelConfig.model_fields[key].default, description=description)


class RunConfig(ModelConfig):
    """A model, and the tasks that it is run on."""

    coreset: CoresetName | OwnCode = _or_own("coreset")
    likelihood: LikelihoodName | OwnCode | None = _or_own("likelihood")
    guide: GuideName | OwnCode = _or_own("guide")
    prior: PriorName | OwnCode = _or_own("prior")
    loss: OwnCode | None = None
    """Your own Pyro loss, as module:function, in place of Trace_ELBO."""
    term: OwnCode | None = None
    """A term of your own, as module:function, which each step adds to the loss."""

    tasks: str = Field(
        "split-digits",
        description=f"The benchmark ({', '.join(BENCHMARKS)}), the path of your own labelled "
        "data, or a module:function that returns your own tasks. By default split-digits.",
    )
    order: str | None = None
    """The classes of each task, in the order of learning, such as 0/8,1/3 or 0-4,5-9."""
    scenario: Scenario | None = None
    """What a prediction must tell: the class, given its task (task); the class's place in its
    task, which is not given (domain); or the class among all (class)."""
    heads: Literal["multi", "single"] = "multi"
    """Whether each task has its own head, or all tasks share one. A scenario sets this too."""
    permutations: Annotated[int, Field(gt=0, le=10_000)] | None = None
    """The number of tasks in permuted-mnist. By default 10."""

    label: str | None = None
    """The column that holds the label."""
    ignore: str | None = None
    """The columns to leave out, such as an id, separated by commas."""
    categorical: str | None = None
    """The columns whose numbers stand for categories, such as a postcode."""
    text: str | None = None
    """The columns that hold free text, such as a message."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a file whose numbers are ambiguous."""
    dates: Literal["dmy", "mdy", "ymd"] | None = None
    """The order of day, month and year, for a file whose dates are ambiguous."""
    missing: str | None = None
    """The words that mark a missing value, separated by commas, in place of NA, NaN and null."""
    encoding: str | None = None
    """The file's text encoding, such as cp1251, if it is not Unicode."""
    header: bool = True
    """Whether the first row names the columns. If not, they are column1, column2 and so on."""

    network: str = "mlp"
    """The kind of network: mlp, cnn, patches, or your own package.module:function, which is
    called with the shape of a row."""
    channels: Annotated[int, Field(gt=0, le=10_000)] | None = None
    """The number of channels in cnn's first convolution, or of filters in patches."""
    augment: bool = False
    """Shift and mirror the training images. Benchmarks of digits and letters are not mirrored."""
    encoder: str | None = None
    """A pretrained network that turns images or text into vectors: its name on Hugging Face, or
    its folder."""
    image_size: Count | None = None
    """The side, in pixels, of the images that the encoder sees. Fewer are faster, and less
    accurate."""
    outputs_by_task: bool = False
    """In the domain scenario, give each task its own outputs, and add up their probabilities. It
    needs the calibrated likelihood."""
    method: MethodName = "vcl"
    """The continual learning method: VCL, as by default, or a baseline."""
    strength: Positive = 1.0
    """What multiplies the term that si, lwf, er or der++ adds. Each has its own default."""

    score: Literal["each", "end"] = "each"
    """When the tasks so far are scored: after each task, or only at the end."""
    forward_transfer: bool = False
    """Measure forward transfer, by also learning each task alone. It takes about twice as long."""
    unseen: str | None = None
    """Score how well each head's uncertainty flags the images of this other benchmark."""
    validation: bool = False
    """Score on a held-out sixth of the training rows, in place of the test rows. Tune with this."""

    def check_together(self) -> None:
        super().check_together()
        scenario_of(self.tasks, self.heads, self.scenario)
        self._check_network()
        if self.tasks in BENCHMARKS:
            self._check_benchmark()
        if self.method in BASELINES:
            self._check_baseline()
        if self.unseen is not None and self.unseen not in BENCHMARKS:
            raise unknown("benchmark for --unseen", self.unseen, BENCHMARKS)
        if self.kl_weight == "auto":
            raise InputError("A run has one KL weight, so auto is for learn. Give a number.")
        if self.predicts_numbers:
            raise InputError(
                f"A run scores classes. For --likelihood {self.likelihood}, use learn."
            )

    def _check_benchmark(self) -> None:
        for key, value in self.group("columns").items():
            if value != RunConfig.model_fields[key].default:
                raise InputError(f"{self.tasks} has no columns. Drop {flag(key)}.")
        check_division(self.tasks, self.order, self.permutations)

    def _check_baseline(self) -> None:
        needs_coreset = BASELINES[self.method].needs_coreset
        if needs_coreset and self.coreset == "none":
            raise InputError(f"--method {self.method} needs a coreset. Add --size, such as 200.")
        if not needs_coreset and self.coreset != "none":
            raise InputError(f"--method {self.method} takes no coreset. Drop --coreset and --size.")
        if self.guide != "normal":
            raise InputError(
                f"--method {self.method} trains a plain network. Drop --guide, or the --config "
                "that sets it."
            )

    def _check_network(self) -> None:
        if self.network not in NETWORKS and not is_own_code(self.network):
            raise unknown("network", self.network, [*NETWORKS, "package.module:function"])
        if reason := self.guide_entry.refused_networks.get(self.network):
            raise InputError(f"--guide {self.guide} cannot take --network {self.network}. {reason}")
        if self.encoder and (self.augment or self.network in ("cnn", "patches")):
            other = "--augment" if self.augment else f"--network {self.network}"
            raise InputError(f"--encoder gives vectors, and {other} needs images. Drop one.")
        if self.image_size and not self.encoder:
            raise InputError("--image-size is for an --encoder. Add one, or drop it.")
        is_permuted = self.tasks in BENCHMARKS and BENCHMARKS[self.tasks].order is None
        if is_permuted and (self.augment or self.encoder):
            other = "--augment" if self.augment else "--encoder"
            raise InputError(f"The pixels of {self.tasks} are shuffled, so drop {other}.")

    @property
    def own_code(self) -> dict[str, str]:
        """The settings that name the user's own code, and those names."""
        return {key: getattr(self, key) for key in OWN_PARTS if is_own_code(getattr(self, key))}

    def require_trusted(self, trusted: Collection[str]) -> None:
        """Importing runs code, so a file's word is not enough. The user has named `trusted`."""
        for key, name in self.own_code.items():
            if name not in trusted and module_name(name) not in trusted:
                other_way = f"--network {name} or " if key == "network" else ""
                raise InputError(
                    f"This run's setting {key} is the code at {name}, and a file never makes "
                    f"pyro-vcl import code. If you trust it, add {other_way}"
                    f"--import {module_name(name)}."
                )

    @property
    def scenario_name(self) -> Scenario:
        return scenario_of(self.tasks, self.heads, self.scenario)

    @property
    def wants_images(self) -> bool:
        """Whether rows of pixels should have an image's shape."""
        return self.network != "mlp" or self.augment

    @property
    def has_dense_network(self) -> bool:
        return self.network == "mlp"

    @property
    def shares_head(self) -> bool:
        return self.heads == "single"

    @property
    def guide_name(self) -> str:
        return BASELINES[self.method].guide if self.method in BASELINES else super().guide_name

    @property
    def uses_prior(self) -> bool:
        return self.method not in BASELINES or BASELINES[self.method].uses_prior

    @property
    def prediction_draws(self) -> int:
        """The baselines are plain networks, and predict with their weights as they are."""
        return self.draws if self.method == "vcl" else 0

    def departures(self) -> list[str]:
        terms = [f"the term {self.term}"] if self.term else []
        if self.method != "vcl":
            return [f"the {self.method} baseline", *terms]
        notes = super().departures() + terms
        if self.loss:
            notes.append(f"the loss {self.loss}")
        if self.augment:
            notes.append("augmented images")
        return notes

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
