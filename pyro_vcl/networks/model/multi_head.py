"""The multi-head network, as a Pyro model."""

import copy
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
from pyro.nn import PyroModule, PyroSample
from pyro.nn.module import to_pyro_module_
from pyro.poutine.runtime import effectful
from pyro.poutine.scale_messenger import ScaleMessenger
from torch import Tensor, nn

from ...core.posterior import Joint, Posterior
from ...core.priors import PosteriorAsPrior
from ...errors import InputError, unknown
from ..layers.affine import Layer
from ..layers.latents import Latents, TypicalLatents, require_same_shape
from ..layers.norms import Statistics
from ..likelihoods.base import Likelihood
from ..likelihoods.calibrated import calibrated
from ..likelihoods.classes import CalibratedOneHot
from ..parts import called, joined, row_shape
from ..rows.batches import Weights
from .architecture import Architecture, latent_sites
from .checkpoints import without_checkpoints
from .modes import buffers_of, training
from .network import relu_layers
from .readout import LINKS, arranged, main_output
from .stem import Stem, explained
from .terms import Step, Term, add_terms
from .trunk import holder_of, layers_by_site, norms_of, state_name


@effectful(type="likelihood")
def _distribution(
    likelihood: Likelihood, outputs: Tensor, log_noise: Tensor | None
) -> dist.Distribution:
    """Of a head's targets. A handler may read the outputs, to measure their curvature."""
    return likelihood(outputs, log_noise)


class MultiHead(PyroModule):
    """The trunk and `heads`, with `prior` as the `PyroSample` prior of each site that it covers.

    Each fit builds its own. Other heads are left out, unless a joint factor ties them to one of
    these sites. Its objective is the ELBO and its `terms`.
    """

    def __init__(
        self,
        architecture: Architecture,
        prior: Posterior,
        heads: Collection[str],
    ) -> None:
        super().__init__()
        self.architecture, self.likelihood = architecture, architecture.likelihood
        self.device = architecture.device
        self.terms: Sequence[Term] = ()
        self.past: Any = None  # what the terms may use of earlier tasks
        self.row_weights: Weights = {}  # of a fit's rows, which its batches are drawn by
        asked, typical = architecture.sites(heads), TypicalLatents(self.device, prior)
        first_priors = {
            name: architecture.initial_prior(name, site, typical)
            for name, site in asked.items()
            if name not in prior and name not in architecture.likelihood_sites
        }
        if architecture.likelihood_sites:
            architecture.run_likelihood(architecture.heads, typical)
        self.latent_sites = latent_sites(typical)  # of the priors and the likelihood
        self.hierarchical = typical.users  # the sites whose priors depend on those
        prior = prior.covering([*asked, *self.latent_sites])
        wanted = {*asked, *prior}
        heads = [
            h
            for h in architecture.heads
            if h in heads or architecture.head_sites(h).keys() & wanted
        ]
        self.active = {n: site for n, site in architecture.sites(heads).items() if n in wanted}
        self.active |= self.latent_sites
        carried = {
            name: dist.Normal(*prior[name].marginal(name)).to_event()
            for name in self.active
            if name in prior
        }
        for name in carried.keys() & self.latent_sites.keys():
            require_same_shape(name, carried[name].event_shape, self.latent_sites[name].shape)
        priors = first_priors | typical.priors | carried
        self.priors = {name: priors[name] for name in self.active}
        self.latents = Latents(carried, self.device)
        # A prior for each site cannot hold correlations between sites, so a handler adds them.
        self.correlated = prior.covering(name for name in prior if isinstance(prior[name], Joint))
        self._joint_priors = PosteriorAsPrior(self.correlated) if self.correlated.factors else None

        trunk, traits = architecture.trunk, architecture.traits
        self._select = partial(main_output, by_position=bool(traits.feature_axis))
        basis, select = prior.bases.get(trunk.first_site), self._select if trunk.is_fixed else None
        self.stem = Stem(trunk.stem, basis, traits.edits_input, False, select)
        self.trunk, self.heads = trunk.new_module(prior.statistics), PyroModule()
        self._running = nullcontext if trunk.is_builtin else without_checkpoints
        self._head_of = {head: Head(architecture.layer_widths(head)) for head in heads}
        for head, module in self._head_of.items():
            setattr(self.heads, str(architecture.head_number(head)), module)
        self._prior, self._layers = prior, layers_by_site(self)
        self._weights = self._set_priors()
        self._ties = [
            [holder_of(self.trunk, place) for place in site.places]
            for site in trunk.parameter_sites.values()
            if site.places[1:]
        ]
        self._norms = norms_of(self.trunk)
        self._training_modules = [*map(self.trunk.get_submodule, traits.training_modules)]
        self.statistics = {
            site: Statistics.of(prior.statistics.get(site), norm)
            for head in heads
            for site, norm in zip(architecture.norm_sites(head), self._norms, strict=True)
            if norm.has_statistics and site in self.active
        }

    def _set_priors(self) -> dict[str, tuple[PyroModule, str]]:
        """Make each active site a `PyroSample`, and return its module and attribute."""
        architecture, layers = self.architecture, self._layers
        holders = {}
        for name, prior in self.priors.items():
            if name in self.latent_sites:
                continue
            if name in self.hierarchical:
                prior = partial(self._given_latents, name)
            owner, attribute = (layers[name], "weight") if name in layers else holder_of(self, name)
            vars(owner).pop(attribute, None)  # a parameter's first value
            # Not `setattr`, in which a subclass of torch's RNNs would read all of its weights.
            PyroModule.__setattr__(owner, attribute, PyroSample(prior))
            if isinstance(owner, Layer):
                owner.is_reused |= name in architecture.traits.reused
                owner.rotate(self._prior.bases_of(name), name == architecture.trunk.first_site)
            holders[name] = owner, attribute
        return holders

    def _given_latents(self, name: str, _: nn.Module) -> dist.Distribution:
        return self.architecture.initial_prior(name, self.active[name], self.latents)

    def follow_latents(self, values: Posterior) -> None:
        """Make `priors` conditional on the means of `values`, for code that needs fixed ones."""
        typical = TypicalLatents(self.device, values)
        for name in self.hierarchical:
            self.priors[name] = self.architecture.initial_prior(name, self.active[name], typical)

    def forward(self, batch: Mapping[str, tuple[Tensor, Tensor | None]], total: float) -> None:
        """Observe `batch`, a random part of `total` rows. Targets that are `None` are drawn."""
        self._draw_latents()
        sizes = [len(x) for x, _ in batch.values()]
        inputs = [x for x, _ in batch.values()]
        are_alike = all(row_shape(x) == row_shape(inputs[0]) for x in inputs[1:])
        if len(batch) == 1 or self._norms or not are_alike:
            parts = [self.encode(head, x) for head, (x, _) in batch.items()]
        else:  # the heads share all of the trunk, so one pass serves them
            parts = list(self.encode(next(iter(batch)), joined(inputs)).split(sizes))
        with ScaleMessenger(total / sum(sizes)):
            for (head, (_, y)), part in zip(batch.items(), parts, strict=True):
                outputs = self.head_outputs(head, part)
                with self.latents.of(""):
                    distribution = _distribution(self.likelihood, *outputs)
                # One event, not a plate: a plate is slower, and nothing here needs one.
                pyro.sample(
                    f"y.{self.architecture.head_number(head)}", distribution.to_event(), obs=y
                )
        if self.terms:
            add_terms(self.terms, Step(self, batch, total))

    def weights(self, site: str) -> Tensor:
        """The present call's value of `site`, turned back from its basis."""
        if site not in self._weights:
            raise unknown("site", site, self._weights)
        return self._prior.bases_of(site).turn_back(getattr(*self._weights[site]))

    @pyro.nn.pyro_method
    def one_head(self, head: str, x: Tensor, y: Tensor | None) -> Tensor:
        """The same model for one head's rows, with the plate that Pyro's tools expect."""
        self._draw_latents()
        outputs, log_noise = self.head_outputs(head, self.encode(head, x))
        with self.latents.of(""):
            distribution = self.likelihood_of(head)(outputs, log_noise)
        if outputs.ndim > 2:  # a row's positions are one event
            distribution = distribution.to_event(outputs.ndim - 2)
        with pyro.plate("rows", len(x)):
            pyro.deterministic("outputs", outputs, event_dim=outputs.ndim - 1)
            return pyro.sample("y", distribution, obs=y)

    def _draw_latents(self) -> None:
        """Before the layers run, so that they are not scaled with the rows, and none is missed."""
        self.latents.forget()
        with self._joint_priors or nullcontext():
            for owner, attribute in self._weights.values():
                getattr(owner, attribute)
            if self.architecture.likelihood_sites:
                self.architecture.run_likelihood(self.architecture.heads, self.latents)

    def encode(self, head: str, x: Tensor) -> Tensor:
        """The features that `head` sees."""
        return self.features(head, self.stemmed(x), len(x))

    def stemmed(self, x: Tensor) -> Any:
        """The stem's output. A lone row is doubled for a network that cannot take one."""
        is_alone = len(x) == 1 and self.architecture.traits.needs_pairs
        return self.stem(joined([x, x]) if is_alone else x)

    @pyro.nn.pyro_method
    def features(self, head: str, stemmed: Any, rows: int) -> Tensor:
        """The rest of the trunk, with the norms of `head`."""
        for layer in self._layers.values():
            layer.turned.clear()
        if self._norms:
            for site, norm in zip(self.architecture.norm_sites(head), self._norms, strict=True):
                offsets = self._head_of[head].latent(site.rpartition(".")[2])
                norm.use(offsets, self.statistics.get(site), is_batch=rows > 1)
        if self.stem.edits_input:
            stemmed = stemmed.clone() if isinstance(stemmed, Tensor) else copy.deepcopy(stemmed)
        for first, *others in self._ties:
            for module, attribute in others:
                vars(module)[attribute] = getattr(*first)
        traits = self.architecture.traits
        with explained(), self._running():
            features = arranged(self._select(called(self.trunk, stemmed)), traits.feature_axis)
        if features.shape[-1] != traits.features:
            raise InputError(
                f"The network gives {features.shape[-1]} features for these rows, and gave "
                f"{traits.features} for the first task's. Pad rows to one shape."
            )
        return LINKS[traits.link](features if len(features) == rows else features[:rows])

    def in_training(self, mode: bool = True) -> AbstractContextManager[None]:
        """Dropout acts, layers update their state, and a new head's batch norms measure."""
        return training(self._training_modules, mode)

    def likelihood_of(self, head: str) -> Any:
        """The likelihood that predicts, with the head's own calibration if it has one."""
        if not isinstance(self.likelihood, CalibratedOneHot):
            return self.likelihood
        site = self.architecture.output_site(head)
        return calibrated(self.likelihood, self._prior.statistics, site)

    def measures_statistics(self, head: str) -> bool:
        own = map(self.statistics.get, self.architecture.norm_sites(head))
        return any(statistics and statistics.is_measured for statistics in own)

    def head_outputs(self, head: str, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """The arguments of the likelihood."""
        layers = self._head_of[head]
        if features.ndim == 2:
            return layers(features), self.log_noise(head)
        # Each position is scored alone, so it can be a row of the head, and have its output drawn.
        outputs = layers(features.flatten(0, -2)).unflatten(0, features.shape[:-1])
        return outputs, self.log_noise(head)

    def log_noise(self, head: str) -> Tensor | None:
        return self._head_of[head].latent("log_noise") if self.likelihood.learns_noise else None

    def fixed_tensors(self) -> dict[str, Tensor]:
        state = buffers_of(self.trunk, self.architecture.trunk.stateful)
        buffers = dict(self.stem.layers.named_buffers()) | dict(self.trunk.named_buffers())
        return {name: tensor for name, tensor in buffers.items() if name not in state}

    def updated_buffers(self) -> dict[str, Tensor]:
        """The state that the trunk's layers have reached, as a posterior's `statistics`."""
        trunk = self.architecture.trunk
        first, known = trunk.first_state, self._prior.statistics
        return {
            state_name(name): now.detach().clone()
            for name, now in buffers_of(self.trunk, trunk.stateful).items()
            if state_name(name) in known or name not in first or not now.equal(first[name])
        }


class Head(PyroModule, nn.Sequential):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        for layer in relu_layers(widths)[:-1]:
            to_pyro_module_(layer)
            self.append(layer)

    @pyro.nn.pyro_method
    def latent(self, name: str) -> Tensor:
        """A site of the head that is no layer's weight."""
        return getattr(self, name)
