"""Pushing a posterior through the network's tangent at its mean (Immer, Korzepa and Bauer, 2021).

For the means M and a draw M + δ, the outputs are f(x; M) + J(x) δ. A curvature describes that
tangent, so draws through the real network stray where such a posterior is wide.
"""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...core.posterior import Diagonal, Posterior
from ...errors import InputError
from ..layers.affine import affine
from ..layers.substitute import Recorder, Substitute
from .multi_head import MultiHead
from .predictive import Draw

MOST_OUTPUTS = 32  # with more, a backward pass for each costs more than a tangent for each draw
NUDGE = 0.02  # of a draw, in a finite difference


@dataclass(frozen=True)
class Linearised:
    """A `Pushforward`. Plain dense layers add their part of the outputs' covariance in closed form.

    That is right for each row alone. With `whole_networks` they are drawn like the other sites,
    which is right for rows together.
    """

    draws: int
    seed: int
    whole_networks: bool = False

    def __call__(
        self, model: MultiHead, posterior: Posterior, head: str, chunks: Iterable[Tensor]
    ) -> Iterator[Iterator[Draw]]:
        architecture, likelihood = model.architecture, model.likelihood_of(head)
        means = {name: posterior[name].marginal(name)[0] for name in model.active}
        dense = []
        if not self.whole_networks and architecture.heads[head] <= MOST_OUTPUTS:
            plain = (n for n, site in model.active.items() if architecture.is_plain_dense(n, site))
            dense = [name for name in plain if isinstance(posterior[name], Diagonal)]
            if architecture.traits.feature_axis:  # only a head has a row for each position
                dense = [name for name in dense if name not in architecture.trunk.sites]
        others = posterior.without(dense)
        moving = architecture.trunk.sites.keys() | architecture.norm_sites(head)
        needs_tangents = any(name in moving or model.active[name].is_weight for name in others)

        def draws_for(chunk: Tensor) -> Iterator[Draw]:
            generator = torch.Generator(model.device).manual_seed(self.seed)
            centre, root = _mean_and_root(model, posterior, head, chunk, means, dense)
            for _ in range(self.draws):
                noise = centre.new_empty(centre.shape[-1]).normal_(generator=generator)
                outputs = centre.clone() if root is None else centre + root @ noise
                values = dict(means)
                for factor in others.factors:
                    values |= factor.draw(generator)
                if needs_tangents:
                    outputs += _tangent(model, head, chunk, means, values)
                model.latents.forget()
                with Substitute(values):
                    log_noise = model.log_noise(head)
                    with model.latents.of(""):
                        distribution = likelihood(outputs, log_noise)
                yield outputs, distribution

        return map(draws_for, chunks)


def _mean_and_root(
    model: MultiHead,
    posterior: Posterior,
    head: str,
    x: Tensor,
    means: Mapping[str, Tensor],
    dense: Collection[str],
) -> tuple[Tensor, Tensor | None]:
    """The mean network's outputs, and for each row a root of their covariance from `dense`.

    For inputs a, variances S and the gradients g of outputs k and l, each adds Σⱼ gₖⱼ gₗⱼ (a²ᵀS)ⱼ.
    """
    with Recorder(means) as recorder, torch.set_grad_enabled(bool(dense)):
        outputs, _ = model.head_outputs(head, model.encode(head, x))
    records = [record for record in recorder.records if record.layer.site in dense]
    if not records:
        return outputs.detach(), None
    rows, count = outputs.shape[:-1].numel(), outputs.shape[-1]
    covariance = outputs.new_zeros(rows, count, count)
    recorded, units = [record.output for record in records], outputs.new_ones(count).diag()
    by_output = [
        torch.autograd.grad(
            outputs, recorded, unit.expand_as(outputs), True, materialize_grads=True
        )
        for unit in units
    ]
    for (layer, a, _), *gradients in zip(records, *by_output, strict=True):
        variances = affine(a.square(), posterior[layer.site].marginal(layer.site)[1].square())
        g = (torch.stack(gradients, 1) * variances.sqrt()[:, None])[:rows]
        covariance.baddbmm_(g, g.mT)
    # The symmetric root, which unlike the eigenvectors does not jump between rows that are alike.
    values, vectors = torch.linalg.eigh(covariance.cpu())
    root = vectors * values.clamp_min(0).sqrt()[:, None] @ vectors.mT
    return outputs.detach(), root.to(outputs).view(*outputs.shape, count)


def _tangent(
    model: MultiHead, head: str, x: Tensor, means: Mapping[str, Tensor], drawn: Mapping[str, Tensor]
) -> Tensor:
    """J(x) δ, by forward-mode differentiation, which attention's fused kernels lack."""

    def outputs_at(move: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        moved = {n: move(m, drawn[n] - m) for n, m in means.items() if drawn[n] is not m}
        with Substitute({**means, **moved}):
            return model.head_outputs(head, model.encode(head, x))[0]

    try:
        with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.jit.script`")  # torch's own use of it
            outputs, tangent = forward_ad.unpack_dual(outputs_at(forward_ad.make_dual))
            return torch.zeros_like(outputs) if tangent is None else tangent
    except InputError:  # the same rows have just run, so some operation has no forward mode
        ahead, behind = (outputs_at(partial(torch.add, alpha=by)) for by in (NUDGE, -NUDGE))
        return (ahead - behind) / (2 * NUDGE)
