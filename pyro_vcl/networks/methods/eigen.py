"""The eigenbasis guide: exact VCL, with variances in the eigenbases of each layer's two sides."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ...core.bases import IDENTITY, Bases
from ...core.guides import Fit, gaussian_factors, site_means
from ...core.mean_field import AutoMeanField
from ...core.optimizer import FusedAdam
from ...core.posterior import Posterior
from ..layers.affine import affine
from ..layers.rotated import RotatedNormal
from ..model.multi_head import MultiHead
from ..model.stem import for_every_row
from ..rows.batches import Data, count_rows
from .basis import Moments, in_new_bases, rotatable_sites
from .curvature import backpropagated
from .natural import MOST_USES
from .projection import NetworkProjection
from .quick_fits import Family
from .rates import RatesByInputs

BASIS_BATCHES = 16
SECOND_CHOICE = 0.4  # the share of a fit after which the bases are chosen again
STEPS_BETWEEN_RATES = 40


class EigenProjection(NetworkProjection):
    """Chooses the guide's bases before the first epoch, and again once the features have formed.

    A basis only chooses the variational family, so the objective stays exact.
    """

    guide: "AutoEigen"
    rotated_inputs: Mapping[str, Tensor] = {}
    """By head, the first layer's inputs in the guide's basis, if they can be computed once."""
    steps_taken = 0

    def takes_natural_steps(self, site: str) -> bool:
        return True

    def replays_exactly(self, site: str) -> bool:
        """Other sites may keep the passes that choose the bases alive, on another CUDA stream."""
        return self.fit.model.architecture.is_plain_dense(site, self.fit.model.active[site])

    def before_step(self, batch: Data) -> None:
        if self.steps_taken % STEPS_BETWEEN_RATES == 0 and isinstance(self.svi.optim, FusedAdam):
            self._scale_rates(self.svi.optim, batch)
        self.steps_taken += 1

    def _scale_rates(self, optimizer: FusedAdam, batch: Data) -> None:
        self.reparameterize.frozen_variances = self.reparameterize.natural_sites
        rates = RatesByInputs()
        self.loss_of(self.svi.evaluate_loss, batch, self.reparameterize, rates)
        factors, means = dict(self.usual_rates), site_means(self.guide)
        for site, factor in rates.factors.items():
            factors[means[site]] = min(factor, factors.get(means[site], 1.0))
        if self.graphs and factors != optimizer.lr_factors:
            self.graphs.clear()
        optimizer.lr_factors = factors

    def before_epoch(self, done: int, passes: int) -> None:
        if done in (0, round(SECOND_CHOICE * passes)):
            try:
                self.guide.rotate(self._bases())
            except torch.linalg.LinAlgError as error:
                raise self._diverged(done * self.schedule.batches(self.rows)) from error
            self.rotated_inputs = {}  # to free the old ones first
            self.rotated_inputs = self._rotate_inputs()
            if self.graphs:
                self.graphs.clear()

    def _bases(self) -> dict[str, Bases]:
        """For each layer, the eigenvectors of its precision, summed over either of its sides."""
        self.follow_latents()
        model, means = self.fit.model, Posterior(gaussian_factors(self.guide, self.fit))
        moments = {s: Moments.of(1 / self.fit.prior_variance(s)) for s in self.guide.weight_sites}
        sample = list(islice(self.shuffled(self.fit.data), BASIS_BATCHES))
        weight = self.evidence / sum(map(count_rows, sample)) / (self.weights[1] or 1)
        batches = ((head, x, y) for batch in sample for head, (x, y) in batch.items())

        def root(_head: str, *arguments: Any) -> Tensor:
            return model.likelihood.curvature_root(*arguments)

        for (layer, x, _), gradient in backpropagated(model, means, batches, root):
            for a, g in layer.as_rows(x, gradient, MOST_USES):
                moments[layer.site].add(a, g, weight)
        return {site: each.bases() for site, each in moments.items()}

    def _rotate_inputs(self) -> dict[str, Tensor]:
        model, data = self.fit.model, self.fit.data
        architecture, site = model.architecture, model.architecture.trunk.first_site
        traits, runs_once = architecture.traits, len(data) == 1 or not architecture.trunk.norms
        if architecture.augment or traits.needs_pairs or site in traits.reused or not runs_once:
            return {}
        if site not in self.reparameterize.sites:
            return {}
        basis: Any = self.guide.rotations[site].inputs
        rotation = basis.to(self.reparameterize.dtypes.get(site))

        def rotated(x: Tensor) -> Tensor:
            return affine(model.stem(x).to(rotation), rotation)

        return for_every_row(rotated, data, architecture.chunk_rows) or {}

    def batches(self) -> Iterator[Data]:
        """Their numbers find the rows' rotated inputs."""
        return self.numbered_batches()

    def loss_of(self, run: Callable[..., Any], batch: Data, *handlers: Any) -> Any:
        if self.rotated_inputs:
            parts = [self.rotated_inputs[h].index_select(0, at) for h, (_, at) in batch.items()]
            site = self.fit.model.architecture.trunk.first_site
            self.reparameterize.rotated_inputs[site] = torch.cat(parts) if parts[1:] else parts[0]
        batch = {head: (x, self.fit.data[head][1][at]) for head, (x, at) in batch.items()}
        return super().loss_of(run, batch, *handlers)


class AutoEigen(AutoMeanField):
    """`AutoNormal` whose variances are diagonal in eigenbases of each layer's inputs and outputs.

    A layer's inputs are correlated, and so are its units. A mean-field posterior therefore cannot
    hold the directions that old tasks use and leave the rest free. This one can, and so deep
    networks forget far less. SVI fits it with the exact KL, and the fitted guide is the next prior.

    The means m stay in the prior's bases, where the prior has means m₀ and precisions P₀. The
    precisions P are diagonal in those bases turned by U and V. With squares taken entry by entry:

        outputs = aᵀm + (√((Uᵀa)²ᵀ (1 / P)) ∘ ε) Vᵀ            for inputs a
        KL = ½ Σ [P₀ (m − m₀)² + (U²ᵀ P₀ V²) / P − 1 + log P − log P₀]
        U = the eigenvectors of diag(Σⱼ P₀[:, j]) + Σₙ ‖gₙ‖² aₙ aₙᵀ
        V = the eigenvectors of diag(Σᵢ P₀[i, :]) + Σₙ ‖aₙ‖² gₙ gₙᵀ

    Here gₙ is a root of a row's curvature in the layer's outputs. A layer that runs at several
    positions draws its weights, and each position counts as a row of its curvature.

    Args:
        model: The network, which `VCL` passes in.

    Example:
        >>> learner = vcl.VCL(vcl.mlp(2, 4), guide=vcl.AutoEigen, schedule=vcl.Schedule(epochs=200))
        >>> learner.observe(torch.eye(2).repeat(50, 1), [0, 1] * 50).predict(torch.eye(2)).labels
        tensor([0, 1])
    """

    _projection = EigenProjection
    _family = Family("eigenbasis", has_bases=True, is_at_means=False)

    def __init__(self, model: MultiHead) -> None:
        super().__init__(model)
        self.weight_sites = rotatable_sites(model, self._family.name)
        self.rotations: dict[str, Bases] = {}

    def _distribution(self, site: str, loc: Tensor, log_scale: Tensor) -> dist.Distribution:
        if site in self.rotations:
            return RotatedNormal(loc, log_scale, self.rotations[site])
        return super()._distribution(site, loc, log_scale)

    @torch.no_grad()
    def rotate(self, rotations: Mapping[str, Bases]) -> None:
        """Take `rotations` as the sites' U and V. Each new direction keeps the precision it had."""
        for site, new in rotations.items():
            _, log_scale = self._site_parameters[site]
            turn = self.rotations.get(site, IDENTITY).undone().then(new)
            log_scale.copy_(turn.squared().turn((-2 * log_scale).exp()).log() / -2)
            self.rotations[site] = new

    def to_posterior(self, fit: Fit) -> Posterior:
        """The guide of this `fit` as it is, with its means turned into its variances' basis."""
        fitted = Posterior(gaussian_factors(self, fit))
        scales = {site: fitted[site].marginal(site)[1] for site in self.rotations}
        return in_new_bases(fitted, fit.prior, self.rotations, scales)
