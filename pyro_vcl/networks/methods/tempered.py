"""The Kronecker guide under a `temperature`: one basis, and a curvature that is tuned by hand."""

from ...core.bases import Bases
from ...core.guides import Fit, gaussian_factors
from ...core.mean_field import AutoMeanField
from ...core.posterior import Posterior
from ...errors import require_positive
from ..model.multi_head import MultiHead
from .basis import Moments, eigenvectors, in_new_bases, rotatable_sites
from .curvature import NoisyRecorder, fisher_rows, squared_gradients


class AutoTempered(AutoMeanField):
    """SVI finds the means. The Fisher information, times λ, then sets the basis and the variances.

    Unlike `AutoKronecker`, it must be tuned for each problem, together with the prior. It has only
    the basis of the inputs, draws noise in its fit, and predicts by sampling. With λ and the
    temperature at 1, its variances are at the ELBO's Gauss-Newton optimum.

    Args:
        model: The network, which `VCL` passes in.
        curvature_weight: λ.
        temperature: Divides the logits in that measurement, so that confident rows still count.
    """

    def __init__(
        self, model: MultiHead, *, curvature_weight: float = 100.0, temperature: float = 3.0
    ) -> None:
        require_positive("curvature_weight", curvature_weight)
        require_positive("temperature", temperature)
        super().__init__(model)
        self.curvature_weight, self.temperature = curvature_weight, temperature
        self.weight_sites = rotatable_sites(model, "Kronecker")

    def to_posterior(self, fit: Fit) -> Posterior:
        """The fitted means, in the new basis, with precisions from the curvature on `fit.data`."""
        fitted, weight = Posterior(gaussian_factors(self, fit)), self.curvature_weight
        old = {site: 1 / fit.prior_variance(site) for site in self.weight_sites}
        moments = {site: Moments.of(precision) for site, precision in old.items()}
        for site, a, g in fisher_rows(fit, fitted, self.temperature, NoisyRecorder(fitted)):
            moments[site].add(a, g, weight)
        rotations = {site: Bases(eigenvectors(each.inputs)) for site, each in moments.items()}

        new = {site: bases.squared().turn(old[site]) for site, bases in rotations.items()}
        for site, a, g in fisher_rows(fit, fitted, self.temperature, NoisyRecorder(fitted)):
            new[site].add_(squared_gradients(a, g, rotations[site]), alpha=weight)
        scales = {site: precision.rsqrt() for site, precision in new.items()}
        return in_new_bases(fitted, fit.prior, rotations, scales)
