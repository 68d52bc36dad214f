"""Pushing a posterior through the network by drawing its weights."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.posterior import Diagonal, Posterior
from ..layers.affine import Dense, affine
from ..layers.substitute import Substitute
from .frozen import FrozenOutputs
from .multi_head import MultiHead
from .predictive import Draw
from .trunk import NetworkSite


@dataclass(frozen=True)
class Sampled:
    """A `Pushforward` that runs this many `draws` of the network, or with 0 the mean network."""

    draws: int
    seed: int
    whole_networks: bool = False

    def __call__(
        self, model: MultiHead, posterior: Posterior, head: str, chunks: Iterable[Tensor]
    ) -> Iterator[Iterator[Draw]]:
        trunk, likelihood = model.architecture.trunk, model.likelihood_of(head)
        first_is_fixed = not (trunk.norms or trunk.parameter_sites)
        frozen = FrozenOutputs(model.trunk, trunk.frozen_parts if self.draws > 1 else ())

        def draws_for(chunk: Tensor) -> Iterator[Draw]:
            stemmed = model.stemmed(chunk)
            generator = torch.Generator(model.device).manual_seed(self.seed)
            shared = PosteriorDraws(
                posterior, model.active, generator, self.whole_networks, first_is_fixed
            )
            frozen.forget()
            for _ in range(self.draws or 1):
                shared.next_draw()
                frozen.next_pass()
                model.latents.forget()
                with shared if self.draws else Substitute(shared.values):
                    outputs = model.head_outputs(head, model.features(head, stemmed, len(chunk)))
                    with model.latents.of(""):
                        distribution = likelihood(*outputs)
                yield outputs[0], distribution

        return map(draws_for, chunks)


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
