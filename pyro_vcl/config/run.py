"""The settings of a run: those of its model, and its tasks, network and scoring."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ..catalogue import BENCHMARKS, GUIDES, NETWORKS, Scenario, scenario_of
from ..errors import InputError, unknown
from .settings import Count, ModelConfig

BASELINE_GUIDES = {"finetune": "delta", "ewc": "ewc", "coreset-only": "replay", "joint": "replay"}


class RunConfig(ModelConfig):
    """A model, and the tasks that it is run on."""

    tasks: str = Field(
        "split-digits",
        description=f"The benchmark ({', '.join(BENCHMARKS)}), or the path of your own labelled "
        "data. By default split-digits.",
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
    method: Literal["vcl", "finetune", "ewc", "coreset-only", "joint"] = "vcl"
    """The continual learning method: VCL, as by default, or one of four baselines."""

    score: Literal["each", "end"] = "each"
    """When the tasks so far are scored: after each task, or only at the end."""
    forward_transfer: bool = False
    """Measure forward transfer, by also learning each task alone. It takes about twice as long."""
    unseen: str | None = None
    """Score how well each head's uncertainty flags the images of this other benchmark."""
    validation: bool = False
    """Score on a held-out sixth of the training rows, in place of the test rows. Tune with this."""

    def _check_together(self) -> None:
        super()._check_together()
        scenario_of(self.tasks, self.heads, self.scenario)
        self._check_network()
        if self.method == "coreset-only" and self.coreset == "none":
            raise InputError("--method coreset-only needs a coreset. Add --size, such as 200.")
        if self.method in ("finetune", "ewc", "joint") and self.coreset != "none":
            raise InputError(f"--method {self.method} takes no coreset. Drop --coreset and --size.")
        if self.method != "vcl" and self.guide != "normal":
            raise InputError(
                f"--method {self.method} trains a plain network. Drop --guide, or the --config "
                "that sets it."
            )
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
        if reason := GUIDES[self.guide].refused_networks.get(self.network):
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

    def require_named(self, network: str | None) -> None:
        """Importing runs code, so a file's word is not enough. `network` is from the user."""
        if is_own_network(self.network) and network != self.network:
            raise InputError(
                f"This run's network is the code at {self.network}, and a file never makes "
                f"pyro-vcl import code. If you trust it, add --network {self.network}."
            )

    @property
    def scenario_name(self) -> Scenario:
        return scenario_of(self.tasks, self.heads, self.scenario)

    @property
    def wants_images(self) -> bool:
        """Whether rows of pixels should have an image's shape."""
        return self.network != "mlp" or self.augment

    @property
    def unused(self) -> dict[str, str]:
        """The settings that this run does not read, each with the choice that leaves it out."""
        sizes = {
            "mlp": ["channels"],
            "cnn": ["shared_layers"],
            "patches": ["shared_layers", "width"],
        }
        others = ["shared_layers", "channels", *["width"] * (self.head_layers == 1)]
        unused = dict.fromkeys(sizes.get(self.network, others), f"--network {self.network}")
        if self.scenario_name != "domain":
            unused["outputs_by_task"] = f"The {self.scenario_name} scenario"
        elif self.likelihood != "calibrated":
            unused["outputs_by_task"] = "A likelihood other than calibrated"
        for key in ("epochs", "batch_size", "lr"):
            if key in GUIDES[self.guide].ignores:
                unused[key] = f"The {self.guide} guide"
        return unused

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
        return super().departures() + (["augmented images"] if self.augment else [])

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


def is_own_network(network: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", network))
