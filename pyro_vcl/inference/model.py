"""The multi-head network, as a Pyro model."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.nn import PyroModule, PyroSample
from pyro.nn.module import to_pyro_module_
from torch import Tensor, nn

from ..devices import require_memory
from .batches import Data, count_rows
from .layers import Dense, Layer
from .likelihoods import Likelihood
from .network import Network, bayesian_copy, relu_layers
from .posterior import Joint, Posterior
from .priors import Prior, Shape, layer_prior
from .probe import probe
from .stem import Stem
from .substitute import Substitute

CHUNK_FLOATS = 2**20  # of the widest activation in a chunk, so that a pass stays in the cache
COPIES_IN_A_FIT = 8  # of a parameter: itself, gradients, Adam's moments, the prior, temporaries
TARGETS = "y."  # the observed sites are named y.0, y.1, … after their heads


@dataclass(frozen=True)
class Site:
    """A latent variable, which is the `PyroSample` attribute `attribute` of `owner`."""

    owner: PyroModule
    attribute: str
    shape: Shape


class MultiHead(PyroModule):
    """A shared trunk, and one head for each task.

    Sites are named `trunk.<layer>.weight`, `heads.<number>.<layer>.weight` and, where the
    likelihood infers it, `heads.<number>.log_noise`. Heads are numbered as they arrive.
    """

    def __init__(
        self, network: Network, prior: Prior, likelihood: Likelihood, device: torch.device
    ) -> None:
        super().__init__()
        stem, trunk = (m.to(device, torch.get_default_dtype()) for m in bayesian_copy(network))
        to_pyro_module_(trunk)
        for module in trunk.modules():
            if type(module) is PyroModule[nn.Sequential]:
                module.__class__ = _Sequential
        self.stem, self.trunk = Stem(stem), trunk
        self.heads = PyroModule()
        self.head_widths = tuple(network.head)
        self.first_prior, self.likelihood, self.device = prior, likelihood, device
        self.outputs: dict[str, int] = {}
        self.input_shape: tuple[int, ...] | None = None
        self._trunk_sites = _layer_sites(trunk)
        self._head_of: dict[str, tuple[int, PyroModule, dict[str, Site]]] = {}
        self.active: dict[str, Site] = {}
        self.priors: dict[str, dist.Distribution] = {}
        self._joint_priors: list[tuple[list[str], dist.Distribution]] = []
        self._first_site = _first_dense_site(trunk) if type(network.trunk) is nn.Sequential else ""
        self.row_floats = 0
        self.require_room(heads=(), batch_rows=0)

    # The model

    def forward(self, batch: Data, total: int) -> None:
        """Observe `batch`, a random part of `total` rows."""
        # Drawn here, so that they are not scaled with the rows, and idle heads are drawn too.
        latents = {name: getattr(site.owner, site.attribute) for name, site in self.active.items()}
        for index, (sites, joint) in enumerate(self._joint_priors):
            flat = torch.cat([latents[site].flatten() for site in sites])
            pyro.factor(f"joint_prior.{index}", joint.log_prob(flat))

        inputs = [x for x, _ in batch.values()]
        features = self.features(self.stem(inputs[0] if len(inputs) == 1 else torch.cat(inputs)))
        parts = [features] if len(inputs) == 1 else features.split([len(x) for x in inputs])
        with poutine.scale(scale=total / count_rows(batch)):
            for (head, (_, y)), part in zip(batch.items(), parts, strict=True):
                number = self._head_of[head][0]
                distribution = self.likelihood(*self.head_outputs(head, part))
                # One event, not a plate: a plate is slower, and nothing here needs one.
                pyro.sample(f"{TARGETS}{number}", distribution.to_event(1), obs=y)

    def features(self, stemmed: Tensor) -> Tensor:
        return self.trunk(stemmed.clone() if self.stem.edits_input else stemmed).flatten(1)

    def head_outputs(self, head: str, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """The arguments of the likelihood."""
        module = self._head_of[head][1]
        return module(features), module.noise() if self.likelihood.learns_noise else None

    # Its shape

    def measure(self, input_shape: tuple[int, ...]) -> None:
        """Learn what the trunk does with rows of this shape."""
        self.set_prior(Posterior(), heads=())
        zero = torch.zeros((), device=self.device)
        with Substitute({name: zero.expand(site.shape) for name, site in self.active.items()}):
            found = probe(self.stem.layers, self.trunk, zero.new_zeros(1, *input_shape))
        self.input_shape, self.width = input_shape, found.features
        self.stem.edits_input = found.edits_input
        each_draw = [*found.trunk_sizes, *self.head_widths]
        self.row_floats = sum(found.stem_sizes + each_draw)
        widest = max(*each_draw, max(found.stem_sizes) // 4)
        self.chunk_rows = min(max(CHUNK_FLOATS // widest, 16), 4096)

    def set_heads(self, outputs: Mapping[str, int]) -> None:
        """Have these heads, with these numbers of outputs."""
        for name in self.outputs.keys() - outputs.keys():
            delattr(self.heads, str(self._head_of.pop(name)[0]))
        for number, (name, count) in enumerate(outputs.items()):
            if self.outputs.get(name) != count:
                widths = [self.width, *self.head_widths]
                head = Head(*relu_layers(widths), Dense(widths[-1], count))
                to_pyro_module_(head)
                setattr(self.heads, str(number), head)
                sites = _layer_sites(head)
                if self.likelihood.learns_noise:
                    sites[f"heads.{number}.log_noise"] = Site(head, "log_noise", (1, count))
                self._head_of[name] = number, head, sites
        self.outputs = dict(outputs)

    def sites(self, heads: Collection[str]) -> dict[str, Site]:
        """The trunk's sites, then those of `heads`."""
        wanted = [sites for head, (_, _, sites) in self._head_of.items() if head in heads]
        return self._trunk_sites | {name: s for sites in wanted for name, s in sites.items()}

    def require_room(self, heads: Collection[str], batch_rows: float) -> None:
        weights = sum(math.prod(site.shape) for site in self.sites(heads).values())
        if not heads:  # none exists yet, but the size of its hidden layers is known
            weights += sum(a * b for a, b in pairwise(self.head_widths))
        require_memory(
            2 * COPIES_IN_A_FIT * weights + int(4 * batch_rows * self.row_floats),
            self.device,
            f"Fitting a network of {weights:,} weights",
            "Lower the width, the number of layers or the batch size.",
        )

    def output_site(self, head: str) -> str:
        return self._head_of[head][1][-1].site

    def fixed_tensors(self) -> dict[str, Tensor]:
        """Everything in the trunk that is not Bayesian, by its name in the user's module."""
        return dict(self.stem.layers.named_buffers()) | dict(self.trunk.named_buffers())

    # Its prior

    def initial_prior(self, name: str, site: Site) -> dist.Distribution:
        prior = self.first_prior if site.attribute == "weight" else "normal"
        return layer_prior(prior, name, site.shape, self.device)

    def set_prior(self, prior: Posterior, heads: Collection[str]) -> None:
        """Make the trunk and `heads` the `active` sites, and give each its prior.

        Sites that `prior` lacks get the initial prior. Other heads are left out, unless a
        joint factor ties them to an active site.
        """
        wanted = self.sites(heads)
        prior = prior.covering(wanted)
        everything = self.sites(self.outputs).items()
        self.active = {name: site for name, site in everything if name in wanted or name in prior}
        joints = [factor for factor in prior.factors if isinstance(factor, Joint)]
        self._joint_priors = [(list(joint.shapes), joint.distribution()) for joint in joints]
        self.priors = priors = {}
        for name, site in self.active.items():
            if name in prior:
                priors[name] = dist.Normal(*prior[name].marginal(name)).to_event(2)
                if isinstance(prior[name], Joint):  # scored all together, in forward()
                    priors[name] = priors[name].mask(False)
            else:
                priors[name] = self.initial_prior(name, site)
            setattr(site.owner, site.attribute, PyroSample(priors[name]))
            if isinstance(site.owner, Dense):
                site.owner.rotate(prior.bases.get(name), by_caller=name == self._first_site)
        self.stem.basis = prior.bases.get(self._first_site)


class _Sequential(PyroModule[nn.Sequential]):
    def __getitem__(self, index: int | slice) -> nn.Module:
        """A slice is plain: a new `PyroModule` would adopt the layers, and rename their sites."""
        layers = list(self)
        return nn.Sequential(*layers[index]) if isinstance(index, slice) else layers[index]


class Head(PyroModule, nn.Sequential):
    log_noise: Tensor

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        for layer in layers:
            self.append(layer)

    @pyro.nn.pyro_method
    def noise(self) -> Tensor:
        return self.log_noise


def _first_dense_site(trunk: nn.Module) -> str:
    """The site of a sequence's first layer, if that is dense and only the stem feeds it."""
    _, *parts = (module for _, module in trunk.named_modules(remove_duplicate=False))
    is_first = parts and isinstance(parts[0], Dense) and parts.count(parts[0]) == 1
    return str(parts[0].site) if is_first else ""


def _layer_sites(module: nn.Module) -> dict[str, Site]:
    sites = {}
    for layer in module.modules():
        if isinstance(layer, Layer):
            layer.site = f"{layer._pyro_name}.weight"
            sites[layer.site] = Site(layer, "weight", layer.shape)
    return sites
