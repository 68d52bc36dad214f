"""The two values that the recursion works on: what was asked for, and what has been learned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from pyro.optim import PyroOptim

from ..catalogue import DEFAULT_PRIOR, guide_entry, guide_factory
from ..core.guides import GuideFactory
from ..core.history import History
from ..core.posterior import Posterior
from ..core.projection import Loss
from ..core.schedule import Fits, Schedule, resolve_fits
from ..devices import derive_seed, seeded
from ..errors import InputError, require_count, require_positive
from .coresets import Coreset, TaskRows
from .likelihoods.base import as_likelihood
from .methods.base import Method
from .methods.projection import needs_adam
from .methods.svi import SVIMethod
from .model.architecture import Architecture
from .model.linearised import Linearised
from .model.network import Network
from .model.priors import NamedPrior, starting_weights
from .model.sampling import Sampled
from .model.terms import Term
from .model.trunk import Trunk

UNUSED_BY_REFINEMENT = ("coreset", "schedule", "init_epochs", "centre_prior", "terms", "forget")
"""The parts of a `Spec` that a refinement does not depend on."""


def is_method(guide: object) -> bool:
    kind = getattr(guide, "func", guide)  # the class inside a `functools.partial`
    return isinstance(kind, type) and issubclass(kind, Method)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The arguments of `VCL`, which describes them. `fits` has what follows from them."""

    network: Network
    prior: Any
    guide: GuideFactory | str
    likelihood: Any
    coreset: Coreset | None
    schedule: Schedule | None
    refinement: Schedule | None
    init_epochs: int | None
    centre_prior: bool
    point_scale: float
    loss: Loss | None
    optim: PyroOptim | None
    seed: int
    augment: Callable[[torch.Tensor], torch.Tensor] | None
    terms: Sequence[Term]
    forget: float

    def __post_init__(self) -> None:
        if self.init_epochs is not None:
            require_count("init_epochs", self.init_epochs, least=0)
        require_count("seed", self.seed, least=0)
        require_positive("point_scale", self.point_scale)
        require_positive("forget", self.forget)
        if self.forget > 1:
            raise InputError("forget is the share of the old evidence to keep, so at most 1.")
        if not (self.augment is None or callable(self.augment)):
            raise InputError("augment must be a function of a batch, such as FlipsAndCrops(shape).")
        if not isinstance(self.terms, list | tuple) or not all(map(callable, self.terms)):
            raise InputError("terms must be a list of functions, as in terms=[penalty].")
        if self.centre_prior and self.init_epochs == 0:
            raise InputError("A centred prior needs a start to centre on. Set init_epochs above 0.")
        default = self.method.default_likelihood
        usual_prior = guide_entry(self.guide).defaults.get("prior", DEFAULT_PRIOR)
        prior = usual_prior if self.prior is None else self.prior
        normalised = {
            "prior": NamedPrior(prior) if isinstance(prior, str) else prior,
            "likelihood": default if self.likelihood is None else as_likelihood(self.likelihood),
            "terms": tuple(self.terms),
            "seed": int(self.seed),
            "forget": float(self.forget),
        }
        vars(self).update(normalised)

    @cached_property
    def fits(self) -> Fits:
        return resolve_fits(
            self.schedule,
            guide_entry(self.guide),
            self.refinement,
            self.init_epochs,
            self.centre_prior,
            needs_adam(self.loss, self.optim),
        )

    def pushforward(self, draws: int, linearised: bool | None = None) -> type[Sampled | Linearised]:
        """With no draws, the two are the same."""
        if linearised is None:
            linearised = guide_entry(self.guide).is_from_curvature
        return Linearised if linearised and draws else Sampled

    def resolved(self) -> Self:
        """With nothing left out, so that a saved learner keeps its settings when defaults move."""
        return replace(self, **self.fits._asdict())

    @cached_property
    def method(self) -> Method:
        guide = guide_factory(self.guide)
        options = {"point_scale": self.point_scale, "loss": self.loss, "optim": self.optim}
        return guide(**options) if is_method(guide) else SVIMethod(guide, **options)


@dataclass(frozen=True)
class State:
    """All that is kept of the tasks so far. An update returns a new one.

    Attributes:
        architecture: The heads, and the shape of a row.
        posterior: The next task's prior.
        memory: The coreset: the rows kept from each task, or under a budget's rehearsal each head.
        history: Each task's fit.
        columns: The inputs' names, if the first task was a DataFrame.
    """

    architecture: Architecture
    posterior: Posterior = field(default_factory=Posterior)
    memory: tuple[TaskRows, ...] = ()
    history: tuple[History, ...] = ()
    columns: tuple[str, ...] | None = None

    @classmethod
    def initial(cls, spec: Spec, device: torch.device) -> Self:
        trunk, widths = Trunk.of(spec.network, device), tuple(spec.network.head)
        architecture = Architecture(
            trunk, widths, spec.prior, spec.likelihood, device, augment=spec.augment
        )
        architecture.require_room(heads=(), batch_rows=0)  # before any weights are made
        with seeded(derive_seed(spec.seed, "start"), device), device:
            trunk = replace(trunk, sites=trunk.sites | starting_weights(spec.prior, trunk.sites))
        return cls(replace(architecture, trunk=trunk))
