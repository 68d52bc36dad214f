"""Pushing a posterior through the network by drawing its weights."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
from pyro.poutine.runtime import Message
from torch import Tensor

from ...core.posterior import Diagonal, Posterior
from ..layers.affine import Dense, affine
from ..layers.substitute import Substitute
from .frozen import FrozenOutputs
from .groups import group_size, in_groups
from .multi_head import MultiHead
from .predictive import Draws, Values
from .table_noise import TableNoise, key_name, large_tables

# Drawing a weight costs as much as using it for 250 rows, and drawing outputs doubles the products.
LARGE_LAYER = 2**17  # weights, from which drawing them all would keep one row waiting for 0.1 s
GROUP_ROWS = 256  # over all its draws. With more, the maths costs more than Python does


@dataclass(frozen=True)
class Sampled:
    """A `Pushforward` that runs this many `draws` of the network, or with 0 the mean network."""

    draws: int
    seed: int
    whole_networks: bool = False

    def __call__(
        self, model: MultiHead, posterior: Posterior, head: str, chunks: Iterable[Tensor]
    ) -> Iterator[Iterator[Draws]]:
        architecture = model.architecture
        frozen_parts = architecture.trunk.frozen_parts if self.draws > 1 else ()
        frozen = FrozenOutputs(model.trunk, frozen_parts)
        of_likelihood = [architecture.noise_site(head), *architecture.likelihood_sites]

        def draws_for(chunk: Tensor) -> Iterator[Draws]:
            stemmed, shared = model.stemmed(chunk), PosteriorDraws(model, posterior, self)
            frozen.forget()

            def run(drawn: Values) -> Tensor:
                shared.start(drawn)
                frozen.next_pass()
                with shared if self.draws else Substitute(shared.values):
                    return model.head_outputs(head, model.features(head, stemmed, len(chunk)))[0]

            if not self.draws:
                yield Draws(run({})[None], [shared.values])
                return
            # One pass shows what a draw needs, and a second which frozen parts' inputs vary.
            alone = 2 if frozen_parts else 1
            for _ in range(alone):
                outputs = run({})
                for site in filter(model.active.__contains__, of_likelihood):
                    shared.value(site)
                yield Draws(outputs[None], [shared.drawn])
            size = group_size(min(GROUP_ROWS, architecture.chunk_rows) // len(chunk), shared.drawn)
            shared.runs_singly = size == 1
            yield from in_groups(run, (shared.draw() for _ in range(self.draws - alone)), size)

        return map(draws_for, chunks)


class PosteriorDraws(Substitute):
    """Successive draws from a posterior, for one chunk of rows.

    All rows share a draw's noise. Each row's prediction keeps its distribution, and does not
    depend on which rows are beside it. The first dense layer, and any large one, draws only its
    outputs. That is right for each row alone. With `whole_networks` the weights are drawn, which is
    right for rows together. The first layer's input is the same in every draw, so its output's
    moments are computed once. If a norm or an embedding may come before it, none is the first.
    """

    def __init__(self, model: MultiHead, posterior: Posterior, settings: Sampled) -> None:
        trunk, tables = model.architecture.trunk, large_tables(model, posterior)
        means = {name: posterior[name].marginal(name)[0] for name in model.active}
        # A network may change its own parameter in place, as an embedding's `max_norm` does.
        own = (name for name in trunk.parameter_sites if name not in tables)
        super().__init__(means | {name: means[name].clone() for name in own})
        self.posterior, self.sites = posterior, model.active
        self.generator = torch.Generator(model.device).manual_seed(settings.seed)
        self.tables = {means[name]: name for name in tables}
        self.table_noise = TableNoise(posterior, tables, settings.draws, self.generator)
        self.whole_networks = settings.whole_networks
        self.first_is_fixed = not (trunk.norms or trunk.parameter_sites)
        self.first_rotated: Tensor | None = None
        self.first_moments: tuple[Tensor, Tensor] | None = None
        self.runs_singly = False  # one draw at a time, as for many rows
        self._outputs: dict[int, Tensor] = {}  # fresh memory would cost more than the maths
        self._variances = cache(lambda site: posterior[site].marginal(site)[1].square())
        self._sources: dict[str, Callable[[], Values]] = {}
        self.start({})

    def start(self, drawn: Values) -> None:
        """A pass takes the values in `drawn`, and draws any other when it needs it."""
        self.drawn, self.layers_run = dict(drawn), 0

    def draw(self) -> Values:
        """All that the passes so far have needed, in the same order."""
        return {name: v for source in self._sources.values() for name, v in source().items()}

    def value(self, site: str) -> Tensor:
        return self._drawn_by(partial(self.posterior[site].draw, self.generator), site)

    def _drawn_by(self, source: Callable[[], Values], name: str) -> Tensor:
        if name not in self.drawn:
            self._sources.setdefault(name, source)
            self.drawn |= source()
        return self.drawn[name]

    def _pyro_sample(self, msg: Message) -> None:
        super()._pyro_sample(msg)  # a weight waits for its layer, which may not need it drawn
        if not (self.sites[msg["name"]].is_weight or msg["value"] in self.tables):
            msg["value"] = self.value(msg["name"])

    def _pyro_post_lookup(self, msg: Message) -> None:
        ids, table, _ = msg["args"]
        if site := self.tables.get(table):
            self._drawn_by(self.table_noise.keys, key_name(site))
            msg["value"] = self.table_noise.of(site, ids, self.drawn).add_(msg["value"])

    def _pyro_matrix(self, msg: Message) -> None:
        [layer] = msg["args"]
        if self.runs_singly:  # `vmap` cannot take a fused kernel
            self.layers_run += 1
            msg["value"] = layer.turned_back(self.value(layer.site))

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
            msg["value"] = layer.linear_map(x, self.value(layer.site))
            return
        if self.runs_singly and self.layers_run not in self._outputs:
            self._outputs[self.layers_run] = x.new_empty(len(x), layer.shape[1])
        factor, out = self.posterior[layer.site], self._outputs.get(self.layers_run)
        is_worth_it = is_first or math.prod(layer.shape) >= LARGE_LAYER
        if not is_worth_it or self.whole_networks or not isinstance(factor, Diagonal):
            msg["value"] = affine(x, self.value(layer.site), out)
            return
        moments = self.first_moments if is_first else None
        if moments is None:
            moments = affine(x, factor.loc), affine(x * x, self._variances(layer.site)).sqrt_()
        if is_first:
            self.first_moments = moments
        name, like = f"{layer.site}/outputs", factor.loc[0]
        noise = self._drawn_by(
            lambda: {name: torch.empty_like(like).normal_(generator=self.generator)}, name
        )
        msg["value"] = torch.addcmul(*moments, noise, out=out)
