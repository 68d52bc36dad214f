"""The cheapest control: heads on a trunk that never moves."""

from operator import attrgetter

from pyro.infer.autoguide import AutoDelta
from pyro.infer.autoguide.guides import deep_setattr

from ....core.guides import AUXILIARY, sites_of
from ....core.posterior import Posterior


class AutoFrozenTrunk(AutoDelta):
    """A point estimate, whose trunk stays at its starting weights."""

    def start_at(self, start: Posterior) -> None:
        for site in sites_of(self):
            deep_setattr(self, site, start[site].marginal(site)[0].clone())
            attrgetter(site + AUXILIARY)(self).requires_grad_(not site.startswith("trunk."))
