"""A network's shape and first priors, as a value. A new head or class gives a new one."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor

from ...core.guides import COPIES_IN_A_FIT
from ...devices import require_memory
from ...errors import InputError
from ..layers.latents import Latents, TypicalLatents, require_same_shape
from ..likelihoods.base import Likelihood
from ..likelihoods.multi_label import MultiLabel
from ..parts import RowShape
from ..rows.arrays import checked_inputs, finite_inputs, label_positions
from .priors import Prior, centred_deviation, layer_prior
from .probe import TrunkTraits, Wanted, probe
from .trunk import SHARED, NetworkSite, Trunk

CHUNK_FLOATS = 2**20  # of the widest activation in a chunk, so that a pass stays in the cache
LARGE_TABLE = 2**16  # entries


@dataclass(frozen=True)
class Architecture:
    """A shared trunk, and one head for each task.

    Sites are named `trunk.<layer>.weight`, `trunk.<parameter>`, `heads.<number>.<layer>.weight`
    and, where the likelihood infers it, `heads.<number>.log_noise`. The trunk's norms that belong
    to a task have `heads.<number>.norm_<number>`. Heads are numbered as they arrive. Under a
    network's own head, they have no layers.

    Attributes:
        head_widths: The widths of each head's hidden layers.
        heads: Each head's number of outputs.
        traits: What the trunk does with a row. It is empty until the first task.
        augment: Perturbs the inputs of each step.
        pretrained: The first prior's deviation, at each site where it centres on the weights.
        likelihood_sites: The latent variables of the likelihood, which all heads share.
    """

    trunk: Trunk
    head_widths: tuple[int, ...]
    first_prior: Prior
    likelihood: Likelihood
    device: torch.device
    heads: Mapping[str, int] = field(default_factory=dict)
    traits: TrunkTraits = field(default_factory=TrunkTraits)
    augment: Callable[[Tensor], Tensor] | None = None
    pretrained: Mapping[str, float] = field(default_factory=dict)
    likelihood_sites: Mapping[str, NetworkSite] = field(default_factory=dict)

    def with_heads(self, outputs: Mapping[str, int]) -> Self:
        """With these heads added or widened."""
        most = max(outputs.values(), default=0)
        if self.has_own_head:
            self._require_own_outputs(most)
        remedy = "Number the classes from 0, with no gaps."
        require_memory(COPIES_IN_A_FIT * most, self.device, f"A head of {most:,} outputs", remedy)
        grown, latents = replace(self, heads={**self.heads, **outputs}), TypicalLatents(self.device)
        grown.run_likelihood(outputs, latents)
        sites = latent_sites(latents)
        for name in sites.keys() & self.likelihood_sites.keys():
            require_same_shape(name, self.likelihood_sites[name].shape, sites[name].shape)
        return replace(grown, likelihood_sites={**self.likelihood_sites, **sites})

    def _require_own_outputs(self, needed: int) -> None:
        if needed > (own := self.traits.features):
            remedy = "Widen its last layer, or drop own_head."
            if own == 1 and self.likelihood.has_classes:
                remedy = "For one logit of yes or no, use likelihood=MultiLabel()."
            raise InputError(
                f"The network's own head has {own} outputs, but y needs {needed}. {remedy}"
            )

    @property
    def has_own_head(self) -> bool:
        return self.trunk.network.own_head

    def known_outputs(self, head: str) -> int | None:
        """How many outputs `head` has, unless it is new and its targets will decide."""
        return self.traits.features if self.has_own_head else self.heads.get(head)

    def run_likelihood(self, heads: Iterable[str], latents: Latents) -> None:
        """On blank outputs of each head, for the sake of the latent variables that it samples."""
        with latents.of(""):
            for head in heads:
                outputs = torch.full((2, self.heads[head]), 0.5, device=self.device)
                self.likelihood(outputs, outputs[:1] if self.likelihood.learns_noise else None)

    def probed(self, x: Any, y: Any = None) -> Self:
        """Knowing what the trunk does with rows like the user's `x`, whose targets are `y`."""
        wanted = Wanted(
            positions=() if y is None else label_positions(y, self.likelihood),
            takes_classes=self.likelihood.has_classes,
            takes_labels=isinstance(self.likelihood, MultiLabel),
        )
        traits = probe(self.trunk, finite_inputs(x), self.device, wanted)
        # An own head is held as loosely as a first layer, or its logits could not grow.
        loose = {*traits.first_layers, *([traits.last_site] if self.has_own_head else [])}
        loose |= {name for name, s in self.trunk.sites.items() if s.is_weight and not s.is_dense}
        deviations = {
            name: centred_deviation(self.first_prior, name, s.initial, name in loose)
            for name, s in self.trunk.sites.items()
        }
        return replace(self, traits=traits, pretrained={n: d for n, d in deviations.items() if d})

    def checked(self, x: Any, first_row: int = 0) -> Any:
        """A user's inputs as the network takes them."""
        traits, may_vary = self.traits, not self.trunk.is_builtin
        return checked_inputs(
            x, self.input_shape, traits.takes_ids, first_row, may_vary, traits.integers
        )

    @property
    def input_shape(self) -> RowShape | None:
        return self.traits.input_shape

    @property
    def widest_activation(self) -> int:
        """The floats of one row, in the part of the network that has the most."""
        traits = self.traits
        heads = [*self.head_widths, *(self.heads.values() if traits.feature_axis else ())]
        heads = [traits.positions * width for width in heads]
        return max(*traits.trunk_sizes, *heads, max(traits.stem_sizes) // 4)

    @property
    def chunk_rows(self) -> int:
        """How many rows a pass without gradients should take at a time."""
        return min(max(CHUNK_FLOATS // self.widest_activation, 16), 4096)

    def head_number(self, head: str) -> int:
        return list(self.heads).index(head)

    def layer_widths(self, head: str) -> list[int]:
        if self.has_own_head:
            return []
        return [self.traits.features, *self.head_widths, self.heads[head]]

    def sites(self, heads: Collection[str]) -> dict[str, NetworkSite]:
        """The trunk's sites, then those of `heads` in order of arrival, then the likelihood's."""
        each = (self.head_sites(head) for head in self.heads if head in heads)
        own = {name: site for sites in each for name, site in sites.items()}
        return {**self.trunk.sites, **own, **self.likelihood_sites}

    def head_sites(self, head: str) -> dict[str, NetworkSite]:
        prefix, layers = f"heads.{self.head_number(head)}", pairwise(self.layer_widths(head))
        sites = {  # a ReLU takes every odd number
            f"{prefix}.{2 * depth}.weight": NetworkSite((inputs + 1, outputs))
            for depth, (inputs, outputs) in enumerate(layers)
        }
        if self.likelihood.learns_noise:
            noise = NetworkSite((1, self.heads[head]), is_weight=False, is_dense=False)
            sites[self.noise_site(head)] = noise
        for name, norm in zip(self.norm_sites(head), self.trunk.norms, strict=True):
            sites[name] = NetworkSite(tuple(norm.initial.shape), is_weight=False, is_dense=False)
        return sites

    def is_plain_dense(self, name: str, site: NetworkSite) -> bool:
        """Whether the site is a dense layer that each row meets once."""
        return site.is_dense and name not in self.traits.reused

    def noise_site(self, head: str) -> str:
        return f"heads.{self.head_number(head)}.log_noise"

    @property
    def large_tables(self) -> list[str]:
        """The sites of embeddings that cost too much to draw whole."""
        sites = self.trunk.sites
        return [name for name in self.traits.tables if math.prod(sites[name].shape) > LARGE_TABLE]

    def norm_sites(self, head: str) -> list[str]:
        return [f"heads.{self.head_number(head)}.norm_{at}" for at in range(len(self.trunk.norms))]

    def output_site(self, head: str) -> str:
        """The name under which a posterior's `statistics` describe the outputs of `head`."""
        if self.has_own_head:
            return SHARED
        return f"heads.{self.head_number(head)}.{2 * len(self.head_widths)}.weight"

    def initial_prior(
        self, name: str, site: NetworkSite, latents: Latents | None = None
    ) -> dist.Distribution:
        prior = self.first_prior if site.is_weight or site.places else "normal"
        if name in self.pretrained:
            prior = dist.Normal(site.initial, self.pretrained[name])
        return layer_prior(prior, name, site.shape, self.device, latents)

    def require_room(self, heads: Collection[str], batch_rows: float) -> None:
        weights = sum(math.prod(site.shape) for site in self.sites(heads).values())
        if not heads:  # none exists yet, but the size of its hidden layers is known
            weights += sum(a * b for a, b in pairwise(self.head_widths))
        row_floats = sum([*self.traits.stem_sizes, *self.traits.trunk_sizes, *self.head_widths])
        sides = (side for site in self.sites(heads).values() for side in site.shape[1:])
        widest = max([*sides, *self.head_widths], default=0)
        require_memory(
            2 * COPIES_IN_A_FIT * weights + int(4 * batch_rows * row_floats),
            self.device,
            f"Fitting a network of {weights:,} weights, with a width of {widest:,},",
            "Lower the width, the number of layers or the batch size.",
        )


def latent_sites(latents: TypicalLatents) -> dict[str, NetworkSite]:
    return {
        name: NetworkSite(tuple(start.shape), is_weight=False, is_dense=False, initial=start)
        for name, start in latents.starts.items()
    }
