"""A guide that is diagonal in the eigenbasis of each layer's inputs."""

import torch

from ...core.guides import Fit, gaussian_factors
from ...core.mean_field import AutoMeanField
from ...core.posterior import Posterior
from ...errors import require_positive
from ..model.multi_head import MultiHead
from .basis import eigenvectors, in_new_bases, rotatable_sites
from .curvature import layer_statistics


class AutoKronecker(AutoMeanField):
    """`AutoNormal` over rotated weights, with a new rotation after each fit.

    A layer's inputs are correlated, so a diagonal posterior cannot keep some directions and
    free the rest. In their eigenbasis it can (EKFAC: George et al., 2018). SVI finds the means.
    Then, with the prior's precisions P₀, and inputs aₙ and gradients gₙ in the prior's basis:

        A  = diag(Σⱼ P₀[:, j]) + λ Σₙ (Σⱼ gₙⱼ²) aₙ aₙᵀ        U  = the eigenvectors of A
        m₁ = Uᵀ m                                            Q₁ = Q₀ U
        P₁ = (U∘U)ᵀ P₀ + λ Σₙ (Uᵀ aₙ)² (gₙ²)ᵀ

    With λ = τ = 1 this is the Gauss-Newton form of the condition that the ELBO's optimal
    variances satisfy. Larger values temper it, and the result is not exact VCL.
    In a convolution each position's patch is a row aₙ. Its weights are drawn, once a step.

    Args:
        model: The network, which `VCL` passes in.
        curvature_weight: λ, which multiplies the data's curvature.
        temperature: τ, which divides the logits, so that confident rows still count.

    Example:
        >>> guide = functools.partial(vcl.AutoKronecker, curvature_weight=30.0)
        >>> learner = vcl.VCL(vcl.mlp(2, 4), guide=guide).observe(torch.eye(2), [0, 1])
        >>> learner.posterior.bases["trunk.0.weight"].shape
        torch.Size([3, 3])
    """

    draws_convolutions = True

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
        fitted = Posterior(gaussian_factors(self, fit))
        old = {site: 1 / fit.prior_variance(site) for site in self.weight_sites}

        curvatures = {site: torch.diag(precision.sum(1)) for site, precision in old.items()}
        for site, a, g2, _ in layer_statistics(fit, fitted, self.temperature):
            curvatures[site].addmm_(a.T, a * g2.sum(1, keepdim=True), alpha=self.curvature_weight)
        rotations = {site: eigenvectors(A) for site, A in curvatures.items()}

        new = {site: U.square().T @ old[site] for site, U in rotations.items()}
        for site, a, g2, columns in layer_statistics(fit, fitted, self.temperature):
            squares = (a @ rotations[site]).square_()
            new[site][:, columns].addmm_(squares.T, g2, alpha=self.curvature_weight)

        scales = {site: precision.rsqrt() for site, precision in new.items()}
        return in_new_bases(fitted, fit.prior, rotations, scales)
