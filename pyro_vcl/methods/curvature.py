"""What the data says about each dense layer's precision: its inputs and output gradients."""

from collections.abc import Iterator

import torch
from pyro.poutine.runtime import Message
from torch import Tensor

from ..core.guides import Fit
from ..core.posterior import Posterior
from ..errors import InputError
from ..networks.batches import chunks
from ..networks.fused import NoisyAffine
from ..networks.layers import Dense
from ..networks.model import MultiHead
from ..networks.substitute import Substitute


class _Recorder(Substitute):
    def __init__(self, posterior: Posterior, noisy: bool) -> None:
        marginals = {name: posterior[name].marginal(name) for name in posterior}
        super().__init__({name: loc for name, (loc, _) in marginals.items()})
        self.moments = {n: torch.stack([loc, scale**2]) for n, (loc, scale) in marginals.items()}
        self.noisy = noisy
        self.records: list[tuple[Dense, Tensor, Tensor]] = []

    def _pyro_preactivation(self, msg: Message) -> None:
        layer, x, loc = msg["args"]
        if isinstance(layer, Dense):
            rows = x.reshape(-1, x.shape[-1])
            if self.noisy:
                output = NoisyAffine.apply(rows, self.moments[layer.site])
            else:
                output = layer.linear_map(rows, loc)
            self.records.append((layer, rows.detach(), output.requires_grad_()))
            # A copy, because an in-place ReLU would turn the recorded output into its result.
            msg["value"] = output.reshape(*x.shape[:-1], -1).clone()


def dense_sites(model: object, guide: str) -> list[str]:
    if not isinstance(model, MultiHead):
        raise InputError(
            f"The {guide} guide measures the layers of a whole VCL network, so it cannot be part "
            "of a list, or guide another model. For correlations there, use 'low-rank' or 'full'."
        )
    return [name for name, site in model.active.items() if site.is_dense]


def layer_statistics(
    fit: Fit, posterior: Posterior, temperature: float, noisy: bool = True
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """For each chunk of the data and each dense layer: its site, its inputs a, and g².

    The inputs include the bias's 1, in the basis of the fit. The expectation of a² g²ᵀ is the
    diagonal of the weights' Fisher information, at a draw from `posterior` or at its mean.
    """
    model, recorder = fit.model, _Recorder(posterior, noisy)
    for head, x, _ in chunks(fit.data, model.architecture.chunk_rows):
        recorder.records = []
        with recorder, torch.enable_grad():
            outputs, log_noise = model.head_outputs(head, model.features(model.stem(x)))
        root = model.likelihood.fisher_root(outputs.detach(), log_noise, temperature)
        recorded = [output for _, _, output in recorder.records]
        gradients = torch.autograd.grad(outputs, recorded, root, materialize_grads=True)
        for (layer, inputs, _), gradient in zip(recorder.records, gradients, strict=True):
            if inputs.shape[1] < layer.shape[0]:
                inputs = torch.cat([inputs, inputs.new_ones(len(inputs), 1)], 1)
            yield layer.site, inputs, gradient.square()
