"""Which fits need no long run of Adam's steps."""

from dataclasses import dataclass

from ...core.factors import Diagonal
from ...core.posterior import Posterior
from ...core.priors import normal_parameters
from ..layers.latents import TypicalLatents
from ..model.past import class_counts
from ..rows.batches import count_rows
from ..rows.memory import rows_by_class
from .base import Problem

FEW_ROWS, ALWAYS_SMALL, MOST_ROWS = 16, 256, 4096
SMALL_SHARE = 0.5  # of the head's earlier rows
MOST_LINEAR_VALUES = 2**22


@dataclass(frozen=True)
class Family:
    """How a guide differs from the mean-field one.

    Attributes:
        has_bases: Whether its variances follow the eigenbases of each layer's two sides.
        is_at_means: Whether it fits the mean network, with the Fisher information there.
    """

    name: str
    has_bases: bool
    is_at_means: bool


MEAN_FIELD = Family("mean-field", has_bases=False, is_at_means=False)


def small_rows(earlier: float) -> float:
    """The most that a small batch has, after this many `earlier` ones."""
    return min(max(SMALL_SHARE * earlier, ALWAYS_SMALL), MOST_ROWS)


def is_small(problem: Problem, family: Family) -> bool:
    [(head, (_, y))] = problem.data.items()
    earlier = float(rows_by_class(class_counts(problem.architecture, problem.prior, head), y).sum())
    if not earlier:  # on so few rows, the ELBO's peak has turned off nearly every unit for good
        return len(y) <= FEW_ROWS and not (family.is_at_means or is_linear(problem))
    return len(y) <= (MOST_ROWS if is_linear(problem) else small_rows(earlier))


def gaussian_prior(problem: Problem) -> Posterior | None:
    """With the first prior of any new sites, if all are independent Normals over dense layers."""
    architecture, prior, new = problem.architecture, problem.prior, []
    latents = TypicalLatents(architecture.device)
    if architecture.trunk.stateful or len(problem.data) > 1:
        return None
    for name, site in architecture.sites(problem.data).items():
        if not (architecture.is_plain_dense(name, site) or name.endswith(".log_noise")):
            return None
        if name in prior:
            if not isinstance(prior[name], Diagonal):
                return None
        elif normal := normal_parameters(architecture.initial_prior(name, site, latents)):
            new.append(Diagonal(name, *normal))
        else:
            return None
    return None if latents.users else prior.updated(Posterior(new))


def is_linear(problem: Problem) -> bool:
    """Its ELBO has one peak, which is worth reaching."""
    architecture = problem.architecture
    values = count_rows(problem.data) * architecture.traits.features
    has_hidden_layers = architecture.trunk.sites or architecture.head_widths
    return not has_hidden_layers and values <= MOST_LINEAR_VALUES
