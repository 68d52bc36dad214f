"""Monte Carlo prediction, in memory that does not grow with the draws."""

from collections.abc import Iterator, Mapping
from dataclasses import fields

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.posterior import Diagonal, Posterior
from ...predictions import Prediction
from ..layers.affine import Dense, affine
from ..layers.substitute import Substitute
from ..rows.batches import as_float
from .architecture import Architecture
from .frozen import FrozenOutputs
from .multi_head import MultiHead
from .trunk import NetworkSite


class PosteriorDraws(Substitute):
    """Successive draws from a posterior, for one chunk of rows.

    All rows share a draw's noise. Each row's prediction keeps its distribution, and does not
    depend on which rows are beside it. The first layer's input is the same in every draw, so
    its output's moments are computed once, and only that output is drawn. That is right for
    each row alone. With `whole_networks` the weights are drawn, which is right for rows together.
    A norm or an embedding may come before the first layer. Without `first_is_fixed`, no layer
    counts as the first.
    """

    def __init__(
        self,
        posterior: Posterior,
        sites: Mapping[str, NetworkSite],
        generator: torch.Generator,
        whole_networks: bool,
        first_is_fixed: bool,
    ) -> None:
        means = {name: posterior[name].marginal(name)[0] for name in posterior}
        # A network may change its own parameter in place, as an embedding's `max_norm` does.
        super().__init__({n: means[n].clone() if s.places else means[n] for n, s in sites.items()})
        self.posterior, self.sites, self.generator = posterior, sites, generator
        self.whole_networks, self.first_is_fixed = whole_networks, first_is_fixed
        self.first_rotated: Tensor | None = None
        self.first_moments: tuple[Tensor, Tensor] | None = None
        self.outputs: dict[int, Tensor] = {}  # reused, as fresh memory costs more than the maths
        self.next_draw()

    def next_draw(self) -> None:
        self.drawn: dict[str, Tensor] = {}
        self.layers_run = 0

    def _value(self, name: str) -> Tensor:
        if name not in self.drawn:
            self.drawn |= self.posterior[name].draw(self.generator)
        return self.drawn[name]

    def _pyro_sample(self, msg: Message) -> None:
        super()._pyro_sample(msg)  # a weight waits for its layer, which may not need it drawn
        if not self.sites[msg["name"]].is_weight:
            msg["value"] = self._value(msg["name"])

    def _pyro_rotation(self, msg: Message) -> None:
        if self.first_is_fixed and self.layers_run == 0:
            if self.first_rotated is None:
                self.first_rotated = affine(*msg["args"])
            msg["value"] = self.first_rotated

    def _pyro_preactivation(self, msg: Message) -> None:
        layer, x, _ = msg["args"]
        is_first = self.first_is_fixed and self.layers_run == 0
        self.layers_run += 1
        if not isinstance(layer, Dense) or layer.is_reused:
            msg["value"] = layer.linear_map(x, self._value(layer.site))
            return
        if self.layers_run not in self.outputs:
            self.outputs[self.layers_run] = x.new_empty(len(x), layer.shape[1])
        factor, out = self.posterior[layer.site], self.outputs[self.layers_run]
        if not is_first or self.whole_networks or not isinstance(factor, Diagonal):
            msg["value"] = affine(x, self._value(layer.site), out)
            return
        if self.first_moments is None:
            self.first_moments = affine(x, factor.loc), affine(x * x, factor.scale**2).sqrt_()
        noise = x.new_empty(layer.shape[1]).normal_(generator=self.generator)
        msg["value"] = torch.addcmul(*self.first_moments, noise, out=out)


@torch.no_grad()
def predict(
    architecture: Architecture,
    posterior: Posterior,
    x: Tensor,
    head: str,
    draws: int,
    seed: int,
    keep_outputs: bool = False,
) -> Prediction:
    """Average the likelihood over `draws` networks; 0 takes the mean network alone."""
    posterior = posterior.covering(architecture.sites([head]))
    first_is_fixed = not (architecture.trunk.norms or architecture.trunk.parameter_sites)
    kept: list[list[Tensor]] = [[] for _ in range(draws or 1)]  # by draw, then chunk

    def distributions(chunk: Tensor) -> Iterator[dist.Distribution]:
        stemmed = model.stemmed(as_float(chunk.to(model.device)))
        generator = torch.Generator(model.device).manual_seed(seed)
        shared = PosteriorDraws(posterior, model.active, generator, keep_outputs, first_is_fixed)
        frozen.forget()
        for draw in range(draws or 1):
            shared.next_draw()
            frozen.next_pass()
            model.latents.forget()
            with shared if draws else Substitute(shared.values):
                outputs = model.head_outputs(head, model.features(head, stemmed, len(chunk)))
                with model.latents.of(""):
                    distribution = likelihood(*outputs)
            if keep_outputs:
                kept[draw].append(outputs[0].clone())
            yield distribution

    with pyro.validation_enabled(False):
        model = MultiHead(architecture, posterior, [head])
        likelihood = model.likelihood_of(head)
        frozen = FrozenOutputs(model.trunk, architecture.trunk.frozen_parts if draws > 1 else ())
        parts = [
            likelihood.average(distributions(chunk)) for chunk in x.split(architecture.chunk_rows)
        ]
    columns = ([getattr(part, field.name) for part in parts] for field in fields(parts[0]))
    prediction = type(parts[0])(*map(torch.cat, columns))
    if keep_outputs:
        vars(prediction)["outputs"] = torch.stack([torch.cat(rows) for rows in kept])
    return prediction
