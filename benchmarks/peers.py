"""What one would otherwise use, for `speed.py`. A function that returns a `Call` sets up a step."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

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
from torch.utils.data import DataLoader, TensorDataset

ROWS = 12_000  # in a task


def is_installed(module: str) -> bool:
    if not (found := importlib.util.find_spec(module)):
        print(f"{module} is not installed, so it is left out.")
    return bool(found)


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


def laplace(widths: Sequence[int], x: Tensor, y: Tensor, steps: int) -> Callable[[Tensor], Tensor]:
    """Fit the means and then the Kronecker factors, and return the linearised predictive."""
    from laplace import Laplace

    network = dense(*widths).to(x.device)
    optimizer = torch.optim.Adam(network.parameters())
    for rows in torch.randint(len(x), (steps, 256), device=x.device):
        optimizer.zero_grad()
        F.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()
    posterior = Laplace(network, "classification", "all", "kron")
    posterior.fit(DataLoader(TensorDataset(x, y), 256))
    return lambda x: torch.cat([posterior(part, link_approx="mc") for part in x.split(32)])


def _numpyro_fit(steps: int = 1000) -> Callable[..., tuple[Any, Any]]:
    """From a batch and a prior's mean and root to the posterior's. Its first call compiles it."""
    import jax
    import numpyro
    from numpyro import distributions, infer

    def model(x, y, *prior):
        normal = distributions.MultivariateNormal(prior[0], scale_tril=prior[1])
        weights = numpyro.sample("weights", normal)
        numpyro.sample("y", distributions.Bernoulli(logits=x @ weights), obs=y)

    @jax.jit
    def fit(*arguments):
        start = infer.init_to_value(values={"weights": arguments[2]})
        guide = infer.autoguide.AutoMultivariateNormal(model, init_loc_fn=start)
        optimizer = numpyro.optim.Adam(lambda step: 0.02 * (1 - step / steps))
        svi = infer.SVI(model, guide, optimizer, infer.Trace_ELBO())
        params = svi.run(jax.random.key(0), steps, *arguments, progress_bar=False).params
        return params["auto_loc"], params["auto_scale_tril"]

    return fit


class NumPyroLogistic:
    """A logistic regression's stream, under a full Gaussian."""

    def __init__(self, inputs: int) -> None:
        self.mean, self.root, self._fit = torch.zeros(inputs), torch.eye(inputs), _numpyro_fit()

    def observe(self, x: Tensor, y: Tensor) -> None:
        found = self._fit(*(each.numpy() for each in (x, y, self.mean, self.root)))
        self.mean, self.root = (torch.tensor(np.asarray(each)) for each in found)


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
