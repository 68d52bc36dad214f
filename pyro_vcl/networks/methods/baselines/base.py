"""A baseline that is fine-tuning and one term."""

from abc import abstractmethod
from typing import Any

from pyro.infer.autoguide import AutoDelta

from ....errors import InputError, require_positive
from ...model.past import Past
from ...model.terms import Term
from ..base import Problem
from ..svi import SVIMethod

REPLAYED_ROWS = 64


class TermBaseline(SVIMethod):
    """The papers add their terms to a row's mean loss, so each is multiplied by `step.rows`."""

    coreset_use = "rehearse"

    def __init__(self, *, strength: float = 1.0, **options: Any) -> None:
        require_positive("strength", strength)
        super().__init__(AutoDelta, **options)
        self.strength, self.fits_used_rows = strength, False

    def check(self, problem: Problem) -> None:
        if not problem.architecture.likelihood.has_classes:
            raise InputError("This baseline is for classes. For numbers, use ewc or coreset-only.")

    def rehearsal(self, problem: Problem, past: Past) -> list[Term]:
        self.check(problem)
        return self.terms(past)

    @abstractmethod
    def terms(self, past: Past) -> list[Term]: ...
