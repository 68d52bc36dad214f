"""Elastic weight consolidation, as a guide."""

from pyro.infer.autoguide import AutoDelta, init_to_feasible

from ....core.guides import Fit, gaussian_factors
from ....core.posterior import Diagonal, Posterior
from ...model.multi_head import MultiHead
from ..curvature import fisher_rows, squared_gradients, weight_sites


class AutoEWC(AutoDelta):
    """A point estimate, whose precision grows by λ times the diagonal Fisher information.

    This is the online form of EWC: one penalty, centred on the latest weights. Sites other
    than layers' weights keep a point estimate's fixed scale.
    """

    def __init__(self, model: MultiHead, *, curvature_weight: float = 100.0) -> None:
        super().__init__(model, init_loc_fn=init_to_feasible)
        self.curvature_weight, self.weight_sites = curvature_weight, weight_sites(model, "EWC")

    def to_posterior(self, fit: Fit) -> Posterior:
        point = Posterior(gaussian_factors(self, fit))
        precisions = {site: 1 / fit.prior_variance(site) for site in self.weight_sites}
        for site, a, g in fisher_rows(fit, point):
            precisions[site].add_(squared_gradients(a, g), alpha=self.curvature_weight)
        factors = [Diagonal(s, point[s].loc, p.rsqrt()) for s, p in precisions.items()]
        return point.updated(Posterior(factors))
