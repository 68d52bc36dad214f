"""The Kronecker guide: SVI finds the means, and the data's curvature then sets the variances."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain, count, islice
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.bases import IDENTITY, Bases
from ...core.guides import Fit, gaussian_factors, site_means
from ...core.mean_field import AutoMeanField
from ...core.optimizer import FusedAdam
from ...core.posterior import Posterior
from ...errors import InputError, require_positive
from ..layers.affine import Layer
from ..layers.latents import TypicalLatents
from ..layers.substitute import Substitute
from ..likelihoods.classes import Categorical
from ..model.multi_head import MultiHead
from ..model.past import class_counts
from ..model.priors import RELATIVE_HEAD
from ..rows.batches import Data, count_rows, shuffled_batches
from ..rows.weights import mean_weight
from .basis import Moments, in_new_bases, rotatable_sites
from .curvature import at_means, backpropagated
from .natural import SquaredGradients
from .noise import HeldOutNoise
from .overfitting import HiddenLabels, Overfit, may_overfit
from .projection import NetworkProjection
from .quick_fits import Family
from .rates import FULL_RATE_DEVIATION

BASIS_BATCHES, BASIS_ROWS = 8, 256
PROBES, PROBE_ROWS = 64, 32
SPREAD = 0.3
REHEARSAL_RATE = 0.5  # where a few kept rows stand for many, whose gradients are noisy


class _AtMeans(SquaredGradients):
    """The closed-form KL alone: every layer runs at its means."""

    def use_bfloat16(self, sites: object) -> None:
        """Only drawn outputs have that type."""

    def _pyro_preactivation(self, msg: Message) -> None:
        """Nothing is drawn."""

    def drawn_matrix(self, layer: Layer) -> Tensor:
        return layer.turned_back(layer.weight)


class KroneckerProjection(NetworkProjection):
    """Adam's step in each direction is in proportion to the prior's deviation there.

    At one rate for all, the steps' own noise would undo what the narrow directions hold.
    """

    guide: "AutoKronecker"
    handler = _AtMeans

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.schedule.variances == "natural":  # so the learner has none of this guide's defaults
            raise InputError("Pass AutoKronecker itself or in functools.partial, not a function.")
        sites, optimizer, means = self.guide.curved_sites, self.svi.optim, site_means(self.guide)
        heads = self.fit.data if self.fit.model.likelihood.learns_noise else ()
        self._hidden: dict[str, HeldOutNoise | HiddenLabels]
        self._hidden = {head: HeldOutNoise(self, head, means) for head in heads}
        self.reparameterize.drawn_sites = ()
        self.scales = {site: self.scales[site] for site in self.fit.model.latent_sites}
        if isinstance(optimizer, FusedAdam):
            optimizer.entry_factors = {means[site]: self._step_sizes(site) for site in sites}
            for site in sites:
                self.usual_rates.pop(means[site], None)

    def before_epoch(self, done: int, passes: int) -> None:
        is_halfway = done >= passes // 2
        for hidden in self._hidden.values():
            if done and isinstance(hidden, HiddenLabels):
                hidden.check(done, is_last=is_halfway)
        if is_halfway:  # the noise then stays, and every row is learned
            self._hidden = {}

    def take_passes(self, done: int, passes: int, *watchers: Any) -> None:
        if not may_overfit(self):
            return super().take_passes(done, passes, *watchers)
        labels = HiddenLabels(self)
        self._hidden = {labels.head: labels}
        try:
            super().take_passes(done, passes, *watchers)
        except Overfit as stop:
            self._hidden, self.is_cut_short = {}, True
            last = max(math.ceil(labels.best_passes / 2), 2)
            super().take_passes(stop.done, stop.done + last, *watchers)

    def batches(self) -> Iterator[Data]:
        if not self._hidden:
            return super().batches()
        return (
            {head: (x, self._hidden[head].targets(x, rows)) for head, (x, rows) in batch.items()}
            for batch in self.numbered_batches()
        )

    def _step_sizes(self, site: str) -> Tensor:
        deviations, kind = self.fit.prior_variance(site).sqrt(), self.fit.model.active[site]
        if kind.is_weight:  # a prior such as N(0, 1) is far wider than a layer's weights get
            deviations = deviations.clamp_max(RELATIVE_HEAD / kind.shape[0] ** 0.5)
        past = self.fit.model.past
        share = REHEARSAL_RATE if past and past.is_outweighed_by(self.fit.data) else 1
        return deviations * share / FULL_RATE_DEVIATION


class AutoKronecker(AutoMeanField):
    """A Laplace approximation, diagonal in eigenbases of each layer's inputs and outputs.

    It is not the exact VCL objective. The means minimise the loss of the mean network, plus the
    prior's penalty. With Jₙ the gradient in a site of row n's root of the curvature, U and V the
    bases of `AutoEigen`, and squares taken entry by entry, the precisions then become:

        C = Σₙ (Uᵀ Jₙ V)²
        P = U²ᵀ P₀ V² + λ (C + 0.3 · the mean of C over the outputs)

    The last term is for shared layers only, where it holds the units that a task has left off.
    Embeddings, norms and bare parameters have no bases. Its default prior is `relative`.

    Args:
        model: The network, which `VCL` passes in.
        curvature_weight: λ. Raise it to forget less, and lower it to learn new tasks better.

    Example:
        >>> learner = vcl.VCL(vcl.mlp(2, 8), guide=vcl.AutoKronecker)
        >>> learner.observe(torch.eye(2).repeat(50, 1), [0, 1] * 50).predict(torch.eye(2)).labels
        tensor([0, 1])
    """

    _projection = KroneckerProjection
    _family = Family("Kronecker", has_bases=True, is_at_means=True)

    def __init__(self, model: MultiHead, *, curvature_weight: float = 2.0) -> None:
        require_positive("curvature_weight", curvature_weight)
        super().__init__(model)
        self.curvature_weight = curvature_weight
        self.weight_sites = rotatable_sites(model, self._family.name)
        self.curved_sites = [
            site
            for site in model.active
            if site not in model.latent_sites and not site.endswith(".log_noise")
        ]

    def _distribution(self, site: str, loc: Tensor, log_scale: Tensor) -> dist.Distribution:
        """SVI fits the variances only of a user's own latent variables, and no noise."""
        if site.endswith(".log_noise"):
            loc, log_scale = loc.detach(), log_scale.detach()
        elif site in self.curved_sites:
            log_scale = log_scale.detach()
        return super()._distribution(site, loc, log_scale)

    def to_posterior(self, fit: Fit) -> Posterior:
        """The fitted means, in the new bases, with precisions from the curvature on `fit.data`."""
        fitted = Posterior(gaussian_factors(self, fit))
        curvature = _Curvature(fit, fitted, self.curvature_weight)
        old = {site: 1 / fit.prior_variance(site) for site in self.curved_sites}
        rotations = dict.fromkeys(old, IDENTITY)
        rotations |= curvature.bases({site: old[site] for site in self.weight_sites})
        scales = {}
        for site, added in curvature.along(rotations).items():
            if site in self.weight_sites and site in fit.model.architecture.trunk.sites:
                added += SPREAD * added.mean(1, keepdim=True)
            scales[site] = (rotations[site].squared().turn(old[site]) + added).rsqrt()
        return in_new_bases(fitted, fit.prior, rotations, scales)


class _Curvature:
    """Estimates of λ Σₙ over a fit's rows, from samples of them."""

    def __init__(self, fit: Fit, fitted: Posterior, weight: float) -> None:
        self.model, self.data, self.fitted = fit.model, fit.data, fitted
        self.weight = weight * mean_weight(fit.model.row_weights)
        self.is_unseen: dict[str, Tensor] = {}
        for head, (_, y) in fit.data.items() if type(fit.model.likelihood) is Categorical else ():
            counts = class_counts(fit.model.architecture, fit.prior, head)
            self.is_unseen[head] = (counts == 0).index_fill(0, y[y >= 0], False)

    def _root(self, head: str, outputs: Tensor, log_noise: Tensor | None, y: Tensor) -> Tensor:
        """A class that is only declared gets no curvature, which would hold its logit down."""
        if head in self.is_unseen:
            outputs = outputs.masked_fill(self.is_unseen[head], -torch.inf)
        return self.model.likelihood.curvature_root(outputs, log_noise, y)

    def _sample(
        self, batches: int, size: int
    ) -> tuple[Iterator[tuple[str, Tensor, Tensor]], float]:
        """Batches, which go round a small task again, and the weight of each of their rows."""
        size = min(size, self.model.architecture.chunk_rows)
        epochs = (
            shuffled_batches(self.data, size, weights=self.model.row_weights) for _ in count()
        )
        sample = islice(chain.from_iterable(epochs), batches)
        rows = ((head, x, y) for batch in sample for head, (x, y) in batch.items())
        return rows, self.weight * math.ceil(count_rows(self.data) / size) / batches

    def bases(self, precisions: Mapping[str, Tensor]) -> dict[str, Bases]:
        moments = {site: Moments.of(precision) for site, precision in precisions.items()}
        sample, weight = self._sample(BASIS_BATCHES, BASIS_ROWS)
        for (layer, x, _), g in backpropagated(self.model, self.fitted, sample, self._root):
            for rows in layer.as_rows(x, g):
                moments[layer.site].add(*rows, weight)
        return {site: each.bases() for site, each in moments.items()}

    def along(self, rotations: Mapping[str, Bases]) -> dict[str, Tensor]:
        """Each row's root has a random sign, so the square of a batch's gradient estimates Σₙ Jₙ².

        That holds for any parameter, however the network uses it.
        """
        model, means = self.model, at_means(self.fitted).values
        values = {site: means[site].detach().requires_grad_() for site in rotations}
        totals = {site: torch.zeros_like(value) for site, value in values.items()}
        sample, weight = self._sample(PROBES, PROBE_ROWS)
        for head, x, y in sample:
            with Substitute({**means, **values}), torch.enable_grad():
                outputs, log_noise = model.head_outputs(head, model.encode(head, x))
            with TypicalLatents(model.device, self.fitted):
                root = self._root(head, outputs.detach(), log_noise, y)
            gradients = torch.autograd.grad(outputs, [*values.values()], root, allow_unused=True)
            for site, gradient in zip(values, gradients, strict=True):
                if gradient is not None:
                    totals[site].add_(rotations[site].turn(gradient).square(), alpha=weight)
        return totals
