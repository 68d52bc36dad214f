"""What the data says about each layer's precision: its inputs and output gradients."""

from collections.abc import Iterator

import torch
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.guides import Fit
from ...core.posterior import Posterior
from ...errors import InputError
from ..layers.affine import Dense, Layer
from ..layers.draws import NoisyAffine
from ..layers.latents import TypicalLatents
from ..layers.substitute import Substitute
from ..model.multi_head import MultiHead
from ..rows.batches import chunks


class _Recorder(Substitute):
    def __init__(self, posterior: Posterior, noisy: bool) -> None:
        marginals = {name: posterior[name].marginal(name) for name in posterior}
        super().__init__({name: loc for name, (loc, _) in marginals.items()})
        self.moments = {name: (loc, scale**2) for name, (loc, scale) in marginals.items()}
        self.posterior, self.noisy = posterior, noisy
        self.records: list[tuple[Layer, Tensor, Tensor]] = []

    def _pyro_preactivation(self, msg: Message) -> None:
        layer, x, loc = msg["args"]
        if not self.noisy:
            output = layer.linear_map(x, loc)
        elif isinstance(layer, Dense):
            output = NoisyAffine.apply(x.reshape(-1, x.shape[-1]), *self.moments[layer.site])
            output = output.view(*x.shape[:-1], -1)
        else:
            output = layer.linear_map(x, self.posterior[layer.site].draw()[layer.site])
        self.records.append((layer, x.detach(), output.requires_grad_()))
        # A copy, because an in-place ReLU would turn the recorded output into its result.
        msg["value"] = output.clone()


def weight_sites(model: object, guide: str) -> list[str]:
    if not isinstance(model, MultiHead):
        raise InputError(
            f"The {guide} guide measures the layers of a whole VCL network, so it cannot be part "
            "of a list, or guide another model. For correlations there, use 'low-rank' or 'full'."
        )
    return [name for name, site in model.active.items() if site.is_weight]


def layer_statistics(
    fit: Fit, posterior: Posterior, temperature: float, noisy: bool = True
) -> Iterator[tuple[str, Tensor, Tensor, slice]]:
    """For each chunk of the data and each layer: its site, its inputs a, g², and g's outputs.

    The inputs include the bias's 1, in the basis of the fit. The expectation of a² g²ᵀ is the
    diagonal of the weights' Fisher information, at a draw from `posterior` or at its mean. Where a
    row uses the weights several times, as in a convolution, the uses count as independent.
    """
    model, recorder = fit.model, _Recorder(posterior, noisy)
    for head, x, _ in chunks(fit.data, model.architecture.chunk_rows):
        recorder.records = []
        with recorder, torch.enable_grad():
            outputs, log_noise = model.head_outputs(head, model.encode(head, x))
        with TypicalLatents(model.device, posterior):
            root = model.likelihood.fisher_root(outputs.detach(), log_noise, temperature)
        recorded = [output for _, _, output in recorder.records]
        gradients = torch.autograd.grad(outputs, recorded, root, materialize_grads=True)
        for (layer, inputs, _), gradient in zip(recorder.records, gradients, strict=True):
            for a, g, columns in layer.as_rows(inputs, gradient):
                yield layer.site, a, g.square(), columns
