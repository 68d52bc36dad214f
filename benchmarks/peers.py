"""What one would otherwise use, for `speed.py`. A function that returns a `Call` sets up a step."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from operator import attrgetter

import numpy as np
import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from timing import Call
from torch import Tensor, nn

ROWS = 12_000  # in a task


def dense(*widths: int) -> nn.Sequential:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def adam(network: nn.Module, x: Tensor, y: Tensor) -> Call:
    optimizer = torch.optim.Adam(network.parameters())

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(network(x), y).backward()
        optimizer.step()

    return step


def posteriors_diag(widths: Sequence[int], x: Tensor, y: Tensor) -> Call:
    import posteriors
    import torchopt

    network = dense(*widths).to(x.device)

    def log_posterior(weights: dict[str, Tensor], _: None) -> tuple[Tensor, Tensor]:
        loss = F.cross_entropy(torch.func.functional_call(network, weights, x), y)
        return posteriors.diag_normal_log_prob(weights) / ROWS - loss, loss

    method = posteriors.vi.diag.build(log_posterior, torchopt.adam(2e-3), 1 / ROWS, init_log_sds=-4)
    return partial(method.update, method.init(dict(network.named_parameters())), None, inplace=True)


def tyxe(widths: Sequence[int], x: Tensor, y: Tensor) -> Call:
    pyro.util.deep_getattr = lambda owner, name: attrgetter(name)(owner)  # gone from Pyro
    import tyxe

    prior = tyxe.priors.IIDPrior(dist.Normal(x.new_zeros(()), x.new_ones(())))
    guide = partial(tyxe.guides.AutoNormal, init_scale=0.02, init_loc_fn=_small_means)
    likelihood = tyxe.likelihoods.Categorical(ROWS)
    bnn = tyxe.VariationalBNN(dense(*widths).to(x.device), prior, likelihood, guide)
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 2e-3}), TraceMeanField_ELBO())

    def step() -> float:
        with tyxe.poutine.local_reparameterization():
            return svi.step((x,), y)

    return _with_own_store(step)


class StockNetwork(PyroModule):
    """As Pyro's tutorials would write it, drawing every weight."""

    def __init__(self, widths: Sequence[int], device: torch.device) -> None:
        super().__init__()
        layers = [PyroModule[nn.Linear](*pair) for pair in pairwise(widths)]
        self.layers = PyroModule[nn.ModuleList](layers)
        normal = dist.Normal(torch.zeros((), device=device), 1.0)
        for layer in self.layers:
            layer.weight = PyroSample(normal.expand(layer.weight.shape).to_event(2))
            layer.bias = PyroSample(normal.expand(layer.bias.shape).to_event(1))

    def forward(self, x: Tensor, y: Tensor | None = None) -> None:
        *hidden, last = self.layers
        for layer in hidden:
            x = layer(x).relu_()
        logits = last(x)
        if y is None:
            pyro.deterministic("probs", logits.softmax(-1))
            return
        with pyro.poutine.scale(scale=ROWS / len(y)), pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    def guide(self) -> AutoNormal:
        return AutoNormal(self, init_scale=0.02, init_loc_fn=_small_means)


def stock_pyro(widths: Sequence[int], x: Tensor, y: Tensor) -> Call:
    model = StockNetwork(widths, x.device)
    svi = SVI(model, model.guide(), pyro.optim.Adam({"lr": 2e-3}), Trace_ELBO())
    return _with_own_store(partial(svi.step, x, y))


def stock_predictive(widths: Sequence[int], x: Tensor) -> Call:
    model = StockNetwork(widths, x.device)
    predictive = Predictive(model, guide=model.guide(), num_samples=100, return_sites=["probs"])
    return _with_own_store(lambda: predictive(x)["probs"].mean(0))


def kcenter(x: np.ndarray, count: int) -> list[int]:
    nearest, chosen = np.full(len(x), np.inf), [0]
    while len(chosen) < count:
        nearest = np.minimum(nearest, np.linalg.norm(x - x[chosen[-1]], axis=1))
        chosen.append(int(nearest.argmax()))
    return chosen


def _small_means(site: dict) -> Tensor:
    return 0.05 * site["fn"].sample()


def _with_own_store(call: Call) -> Call:
    """Guides of one class share their parameters' names."""
    with pyro.get_param_store().scope() as store:
        pass

    def scoped() -> object:
        with pyro.get_param_store().scope(store):
            return call()

    return scoped
