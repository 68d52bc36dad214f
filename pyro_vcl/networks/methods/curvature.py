"""What the data says about each layer's precision: its inputs and output gradients."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ...core.bases import IDENTITY, Bases
from ...core.guides import Fit
from ...core.posterior import Posterior
from ...errors import InputError
from ..layers.affine import Dense, Layer
from ..layers.draws import NoisyAffine
from ..layers.latents import TypicalLatents
from ..layers.substitute import Record, Recorder
from ..likelihoods.classes import without_padding
from ..model.multi_head import MultiHead
from ..rows.batches import chunks
from ..rows.weights import weigh_roots

Root = Callable[[str, Tensor, Tensor | None, Tensor], Tensor]
"""From a head, its outputs, `log_noise` and targets: each row's g, where E[g gᵀ] is a curvature."""


def weight_sites(model: object, guide: str) -> list[str]:
    if not isinstance(model, MultiHead):
        raise InputError(
            f"The {guide} guide measures the layers of a whole VCL network, so it cannot be part "
            "of a list, or guide another model. For correlations there, use 'low-rank' or 'full'."
        )
    return [name for name, site in model.active.items() if site.is_weight]


def at_means(posterior: Posterior) -> Recorder:
    return Recorder({name: posterior[name].marginal(name)[0] for name in posterior})


class NoisyRecorder(Recorder):
    """It draws each layer's outputs from `posterior`."""

    def __init__(self, posterior: Posterior) -> None:
        super().__init__(at_means(posterior).values)
        self.posterior = posterior

    def output_of(self, layer: Layer, x: Tensor, weight: Tensor) -> Tensor:
        factor = self.posterior[layer.site]
        if isinstance(layer, Dense) and not layer.is_reused:
            return NoisyAffine.apply(x, weight, factor.marginal(layer.site)[1].square())
        return layer.linear_map(x, factor.draw()[layer.site])


def backpropagated(
    model: MultiHead,
    posterior: Posterior,
    batches: Iterable[tuple[str, Tensor, Tensor]],
    root: Root,
    recorder: Recorder | None = None,
) -> Iterator[tuple[Record, Tensor]]:
    """Each run of a layer on each batch, and the part g of the `root` that reaches its outputs.

    For its inputs a, the expectation of a² g²ᵀ is the diagonal of its weights' curvature. By
    default that is at the means of `posterior`.
    """
    recorder = recorder or at_means(posterior)
    for head, x, y in batches:
        recorder.records = []
        with recorder, torch.enable_grad():
            outputs, log_noise = model.head_outputs(head, model.encode(head, x))
        with TypicalLatents(model.device, posterior):
            g = without_padding(root(head, outputs.detach(), log_noise, y), y)
        recorded = [record.output for record in recorder.records]
        gradients = torch.autograd.grad(outputs, recorded, g, materialize_grads=True)
        yield from zip(recorder.records, gradients, strict=True)


def fisher_rows(
    fit: Fit, posterior: Posterior, temperature: float = 1.0, recorder: Recorder | None = None
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each layer's site, a and g for the Fisher information, with each use of it as a row."""
    model, size = fit.model, fit.model.architecture.chunk_rows
    weights = (chunk for each in model.row_weights.values() for chunk in each.split(size))

    def root(_head: str, outputs: Tensor, log_noise: Tensor | None, _y: Tensor) -> Tensor:
        g = model.likelihood.fisher_root(outputs, log_noise, temperature)
        return weigh_roots(g, next(weights, None))

    batches = chunks(fit.data, size)
    for (layer, x, _), gradient in backpropagated(model, posterior, batches, root, recorder):
        yield from ((layer.site, a, g) for a, g in layer.as_rows(x, gradient))


def squared_gradients(a: Tensor, g: Tensor, bases: Bases = IDENTITY) -> Tensor:
    """Σₙ (Aᵀ aₙ gₙᵀ G)², over the rows of a and g."""
    a = a if bases.inputs is None else a @ bases.inputs
    g = g if bases.outputs is None else g @ bases.outputs
    return a.square().T @ g.square()
