"""One training step, five ways, on the same batch."""

import importlib.util
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, pairwise
from operator import attrgetter

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.infer import SVI, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from timing import medians, print_table
from torch import Tensor, nn

import pyro_vcl as vcl
from pyro_vcl.core.projection import Inference
from pyro_vcl.core.schedule import MAX_NATURAL_GAP
from pyro_vcl.networks.methods.projection import NetworkProjection

ROWS = 12_000
CYCLE = MAX_NATURAL_GAP
Step = Callable[[], object]


def unvalidated(step: Step) -> Step:
    """Our fits check their inputs once, and turn off Pyro's checks, which are on by default."""
    return pyro.validation_enabled(False)(step)


def ours(widths: Sequence[int], x: Tensor, y: Tensor) -> Step:
    """The step that `VCL.observe` takes on a second task, under the same handlers."""
    schedule = vcl.Schedule(epochs=1)
    learner = vcl.VCL(vcl.mlp(*widths[:-1]), schedule=schedule, init_epochs=0, device=x.device)
    learner.observe(x[:8], y[:8], classes=widths[-1])
    every_row = {"default": tuple(t[:1].expand(ROWS, *t.shape[1:]) for t in (x, y))}
    model, inference = learner.as_pyro()[0].network, Inference(vcl.AutoMeanField, 0.02)
    schedule = vcl.Schedule(batch_size=len(x))
    projection = NetworkProjection(model, learner.posterior, every_row, inference, schedule)
    numbers = cycle(range(1200))  # one step in each `CYCLE` moves the variances

    def step() -> float:
        projection.svi.optim.follow(schedule, next(numbers), 1200)
        return projection.step({"default": (x, y)})

    return unvalidated(step)


def tyxe(widths: Sequence[int], x: Tensor, y: Tensor) -> Step:
    pyro.util.deep_getattr = lambda owner, name: attrgetter(name)(owner)  # gone from Pyro
    import tyxe

    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())]
    prior = tyxe.priors.IIDPrior(dist.Normal(x.new_zeros(()), x.new_ones(())))
    guide = partial(tyxe.guides.AutoNormal, init_scale=0.02, init_loc_fn=_small_means)
    network = nn.Sequential(*layers[:-1]).to(x.device)
    bnn = tyxe.VariationalBNN(network, prior, tyxe.likelihoods.Categorical(ROWS), guide)
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 2e-3}), TraceMeanField_ELBO())

    def step() -> float:
        with tyxe.poutine.local_reparameterization():
            return svi.step((x,), y)

    return step


def _small_means(site: dict) -> Tensor:
    return 0.05 * site["fn"].sample()


class StockNetwork(PyroModule):
    """As Pyro's tutorials would write it, drawing every weight."""

    def __init__(self, widths: Sequence[int], device: torch.device) -> None:
        super().__init__()
        self.layers = PyroModule[nn.ModuleList](
            [PyroModule[nn.Linear](*p) for p in pairwise(widths)]
        )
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


def stock_pyro(widths: Sequence[int], x: Tensor, y: Tensor) -> Step:
    model = StockNetwork(widths, x.device)
    return partial(
        SVI(model, model.guide(), pyro.optim.Adam({"lr": 2e-3}), Trace_ELBO()).step, x, y
    )


def plain_torch(widths: Sequence[int], x: Tensor, y: Tensor) -> Step:
    """Local reparameterization and the closed-form KL, by autograd, with fused Adam."""
    means = [(0.05 * x.new_empty(a + 1, b).normal_()).requires_grad_() for a, b in pairwise(widths)]
    log_variances = [torch.full_like(mean, -8).requires_grad_() for mean in means]
    priors = [(torch.zeros_like(mean), torch.ones_like(mean)) for mean in means]
    adam = torch.optim.Adam([*means, *log_variances], 2e-3, fused=True)

    def step() -> float:
        hidden, kl = x, 0
        for mean, log_variance, (centre, precision) in zip(
            means, log_variances, priors, strict=True
        ):
            variance = log_variance.exp()
            kl += (precision * (variance + (mean - centre).square()) - log_variance).sum() / 2
            stddev = torch.addmm(variance[-1], hidden.square(), variance[:-1]).sqrt()
            logits = torch.addmm(mean[-1], hidden, mean[:-1]) + stddev * torch.randn_like(stddev)
            hidden = logits.relu()
        loss = ROWS * F.cross_entropy(logits, y) + kl
        adam.zero_grad()
        loss.backward()
        adam.step()
        return loss.item()

    return step


def matrix_products(widths: Sequence[int], x: Tensor, y: Tensor) -> Step:
    """For means and for variances: forward, the weights' gradient, and the inputs' gradient."""
    shapes = [[(len(x), a), (a, b), (len(x), b)] for a, b in pairwise(widths)]
    layers = [[torch.rand(shape, device=x.device) for shape in layer] for layer in shapes]

    def step() -> None:
        for depth, (inputs, weight, gradient) in enumerate(layers):
            for _ in ("mean", "variance"):
                torch.mm(inputs, weight)
                torch.mm(inputs.T, gradient)
                if depth:
                    torch.mm(gradient, weight.T)

    return step


def run(task: vcl.Task, device: torch.device) -> None:
    rivals = {"Ours": ours}
    if importlib.util.find_spec("tyxe"):
        rivals |= {"TyXe": tyxe, "TyXe, checks off": lambda *case: unvalidated(tyxe(*case))}
    else:
        print("\nTyXe is left out. To include it: pip install --no-deps tyxe==0.0.2")
    rivals |= {"Stock Pyro": stock_pyro, "Plain torch": plain_torch, "Products": matrix_products}
    rows = []
    cases = [((784, 256, 256, 2), 256), ((784, 256, 256, 2), ROWS), ((784, 100, 100, 10), 256)]
    for widths, batch in cases:
        x, y = (tensor[:batch].to(device) for tensor in task.train)
        with pyro.get_param_store().scope(), warnings.catch_warnings(action="ignore"):
            steps = {name: make(widths, x / 255, y) for name, make in rivals.items()}
            cycles = {name: lambda f=f: [f() for _ in range(CYCLE)] for name, f in steps.items()}
            medians(cycles, rounds=1)
            seconds = medians(cycles, *((12, 5) if batch < ROWS else (2, 1)))
        cells = [f"{1000 * s / CYCLE:.1f} ({s / seconds['Ours']:.2f}×)" for s in seconds.values()]
        rows.append([f"{'-'.join(map(str, widths))}, batch {batch:,}", *cells])
    print_table("One step: median ms, and the ratio to ours", ["Network", *rivals], rows)
