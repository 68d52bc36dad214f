"""The two learners that a table model can have. Nothing outside their files asks which it is."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from ...config.documents import Layer
from ...config.recipes import needs_network
from ...storage.container import ModelFile
from . import exact_file
from .exact import ExactLearner

if TYPE_CHECKING:
    from .network import NetworkLearner

FILE_KINDS = (exact_file.KIND, "VCL")
Learner: TypeAlias = "ExactLearner | NetworkLearner"
"""A posterior for each task. `ExactLearner` documents the members that both have."""


def learner_for(layers: Sequence[Layer]) -> type[Learner]:
    """The learner that a new model's settings ask for."""
    return _network_learner() if needs_network(layers) else ExactLearner


def learner_in(file: ModelFile) -> type[Learner]:
    """The learner that wrote a file of one of the `FILE_KINDS`."""
    return ExactLearner if file.document["kind"] == exact_file.KIND else _network_learner()


def _network_learner() -> type[Learner]:
    from .network import NetworkLearner  # it imports Pyro, which the exact head does without

    return NetworkLearner
