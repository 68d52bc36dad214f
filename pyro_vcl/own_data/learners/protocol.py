"""What a table model asks of its learner, and the two learners that it can have."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

from torch import Tensor

from ...config.documents import Layer
from ...config.recipes import needs_network
from ...config.settings import ModelConfig
from ...core.history import Progress
from ...storage.container import ModelFile, Note
from ..encoders.batches import Batch
from ..encoders.matrix import Encoded
from ..encoders.schema import Schema
from ..encoders.targets import TablePrediction, Target
from ..journal import Rates, Update
from . import exact_file
from .exact import ExactLearner

FILE_KINDS = (exact_file.KIND, "VCL")


class Learner(Protocol):
    """A posterior for each task. Nothing outside a learner's file asks which learner it is."""

    name: ClassVar[str]
    """What a config's `learner` and a model's summary call it."""
    schema_type: ClassVar[type[Schema]]
    """How it has columns encoded."""
    has_novelty: ClassVar[bool]
    """Whether its own predictions say how novel a row is, whatever the kinds of its columns."""

    @property
    def config(self) -> ModelConfig: ...

    @classmethod
    def create(cls, config: ModelConfig, schema: Schema, device: str) -> Self: ...

    @classmethod
    def restore(cls, config: ModelConfig, file: ModelFile, device: str) -> Self: ...

    def serialise(self, note: Note) -> bytes: ...

    def configured(self, layers: Sequence[Layer], regression: bool) -> Self:
        """Apply these settings over its own, or refuse those that the first batch fixed."""

    def learn(self, batch: Batch, update: Update, progress: Progress | None) -> tuple[Self, Rates]:
        """Learn a batch, for the task and with the forgetting that its record `update` gives."""

    def predictive(self, x: Encoded, task: str, target: Target, refine: bool) -> TablePrediction:
        """Predict on the CPU, in the label's own units."""

    def coordinates(self, x: Encoded, task: str) -> Tensor:
        """A point for each row, such that rows that lie close together would teach the same."""

    def novelty_limit(self, task: str, share: float) -> float | None:
        """The novelty that this share of ordinary rows exceeds, if it has any to go by."""

    def ranges(self, task: str) -> Mapping[str, tuple[float, float]]:
        """Any intervals that it knows to hold the standardised numbers learned, by their keys."""

    def is_noiseless(self, task: str) -> bool:
        """Whether its intervals have no width, because the label has never varied."""

    def as_exact(self, purpose: str) -> ExactLearner:
        """Itself, if batches can be taken out of its posterior, or else an error for `purpose`."""

    def unwrapped(self, task: str) -> Any:
        """The object that holds the posterior, which is an estimator's `learner_`."""

    def summary(self) -> dict[str, Any]:
        """Its `description`, `stored_rows`, `config`, and `departures` from the VCL objective."""


def learner_for(layers: Sequence[Layer]) -> type[Learner]:
    """The learner that a new model's settings ask for."""
    return _network_learner() if needs_network(layers) else ExactLearner


def learner_in(file: ModelFile) -> type[Learner]:
    """The learner that wrote a file of one of the `FILE_KINDS`."""
    return ExactLearner if file.document["kind"] == exact_file.KIND else _network_learner()


def _network_learner() -> type[Learner]:
    from .network import NetworkLearner  # it imports Pyro, which the exact head does without

    return NetworkLearner
