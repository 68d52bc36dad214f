"""The settings of a run: those of its model, and its tasks, network and scoring."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ..catalogue import BENCHMARKS, GUIDES, NETWORKS, Scenario, scenario_of
from ..errors import InputError, unknown
from .settings import Count, ModelConfig, option

BASELINE_GUIDES = {"finetune": "delta", "ewc": "ewc", "coreset-only": "replay", "joint": "replay"}


class RunConfig(ModelConfig):
    """A model, and the tasks that it is run on."""

    tasks: str = option(
        "split-digits",
        f"{', '.join(BENCHMARKS)}, or the path of your own labelled data.",
        "tasks",
    )
    order: str | None = option(None, "Each task's classes, such as 0/8,1/3 or 0-4,5-9.", "tasks")
    scenario: Scenario | None = option(
        None,
        "What a prediction must tell: the class, given its task; its place in its task; or the "
        "class among all.",
        "tasks",
    )
    heads: Literal["multi", "single"] = option(
        "multi", "A head for each task, or one for all. --scenario sets it.", "tasks"
    )
    permutations: Annotated[int, Field(gt=0, le=10_000)] | None = option(
        None, "The number of tasks of permuted-mnist.", "tasks"
    )
    label: str | None = option(None, "The label column of your own data.", "columns")
    ignore: str | None = option(
        None, "Columns of your own data to drop, separated by commas.", "columns"
    )
    categorical: str | None = option(
        None, "Columns of your own data whose numbers are names.", "columns"
    )
    text: str | None = option(None, "Columns of your own data that hold free text.", "columns")
    decimal: Literal[".", ","] | None = option(
        None, "The decimal mark of your own data.", "columns"
    )
    dates: Literal["dmy", "mdy", "ymd"] | None = option(
        None, "The order of day, month and year in your own data.", "columns"
    )
    missing: str | None = option(
        None, "The words for a missing value in your own data, separated by commas.", "columns"
    )
    encoding: str | None = option(None, "The encoding of your own data.", "columns")
    header: bool = option(True, "Whether your own data has a header.", "columns")
    network: str = option(
        "mlp", f"{', '.join(NETWORKS)}, or package.module:function, which takes a row's shape."
    )
    channels: Annotated[int, Field(gt=0, le=10_000)] | None = option(
        None, "The first convolution's channels in cnn, or the filters of patches."
    )
    augment: bool = option(
        False, "Shift and mirror the images. The benchmarks of digits and letters are not mirrored."
    )
    encoder: str | None = option(
        None, "A pretrained network for the images or text, from Hugging Face or a folder."
    )
    image_size: Count | None = option(None, "The side of the images that the encoder sees.")
    method: Literal["vcl", "finetune", "ewc", "coreset-only", "joint"] = option(
        "vcl", "VCL, or a baseline."
    )
    score: Literal["each", "end"] = option("each", "Score after each task, or at the end only.")
    forward_transfer: bool = option(
        False, "Also learn each task alone, and compare. It takes about twice as long."
    )
    unseen: str | None = option(
        None, "A benchmark of other images. Score how well each head's uncertainty flags them."
    )
    validation: bool = option(False, "Score on a held-out sixth of the training rows.", "tasks")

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


def is_own_network(network: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", network))
