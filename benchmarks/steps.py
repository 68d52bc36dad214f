"""One training step, by us and by our peers, on the same batch."""

import importlib.util
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, pairwise
from operator import attrgetter
from typing import Any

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
from pyro_vcl.core.projection import fitting
from pyro_vcl.core.schedule import MAX_NATURAL_GAP
from pyro_vcl.networks.internals import spec_of
from pyro_vcl.networks.methods.base import Problem

ROWS = 12_000
CYCLE = MAX_NATURAL_GAP
Step = Callable[[], object]


def unvalidated(step: Step) -> Step:
    """Our fits check their inputs once, and turn off Pyro's checks, which are on by default."""
    return pyro.validation_enabled(False)(step)


def ours(widths: Sequence[int], x: Tensor, y: Tensor, guide: str = "normal", **fit: Any) -> Step:
    """The step that `VCL.observe` takes on a second task of images, under the same handlers."""
    repeats = ROWS // len(x)
    pixels, labels = (255 * x).round().byte().repeat(repeats, 1), y.repeat(repeats)
    schedule = vcl.Schedule(epochs=1, batch_size=len(x), **fit)
    learner = vcl.VCL(vcl.mlp(*widths[:-1]), guide=guide, schedule=schedule, device=x.device)
    learner.observe(pixels[:256], labels[:256], "first", classes=widths[-1])
    return second_task_step(learner, pixels, labels, widths[-1])


def second_task_step(learner: vcl.VCL, x: Tensor, y: Tensor, classes: int) -> Step:
    method, schedule = spec_of(learner).method, learner.schedule
    architecture = learner.as_pyro()[0].network.architecture
    architecture = architecture.probed(x).with_heads({"second": classes})
    with fitting():
        projection = method.projection(
            Problem(architecture, learner.posterior, {"second": (x, y)}, schedule)
        )
        projection.before_epoch(0, passes=1)
    batch = next(projection.batches())
    numbers = cycle(range(1200))  # one step in each `CYCLE` moves the variances

    def step() -> object:
        projection.svi.optim.follow(schedule, next(numbers), 1200)
        return projection.step(batch)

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


def run(task: vcl.Task, device: torch.device) -> None:
    rivals = {"Ours": ours, "Ours, eigen": partial(ours, guide="eigen")}
    if device.type == "cuda":
        rivals["Ours, no graph"] = partial(ours, cuda_graph=False)
    else:
        rivals["Ours, full precision"] = partial(ours, precision="full")
        rivals["Eigen, full precision"] = partial(ours, guide="eigen", precision="full")
    if importlib.util.find_spec("tyxe"):
        rivals |= {"TyXe": tyxe, "TyXe, checks off": lambda *case: unvalidated(tyxe(*case))}
    else:
        print("\nTyXe is left out. To include it: pip install --no-deps tyxe==0.0.2")
    rivals |= {"Stock Pyro": stock_pyro, "Plain torch": plain_torch}
    cases = [((784, 256, 256, 2), 256), ((784, 256, 256, 2), ROWS), ((784, 100, 100, 10), 256)]
    rows = [[name] for name in rivals]
    for widths, batch in cases:
        x, y = (tensor[:batch].to(device) for tensor in task.train)
        makers = {name: partial(make, widths, x / 255, y) for name, make in rivals.items()}
        with warnings.catch_warnings(action="ignore"):
            seconds = medians(in_cycles(makers), *((12, 4) if batch < ROWS else (2, 1)))
        for row, each in zip(rows, seconds.values(), strict=True):
            row.append(f"{1000 * each / CYCLE:.2f} ({each / seconds['Ours']:.2f}×)")
    columns = [f"{'-'.join(map(str, widths))}, batch {batch:,}" for widths, batch in cases]
    print_table("One step: median ms, and the ratio to ours", ["", *columns], rows)


def in_cycles(makers: Mapping[str, Callable[[], Step]]) -> dict[str, Step]:
    """For each rival, a function that takes `CYCLE` steps. It has warmed up.

    Each has its own parameter store, as guides of one class share their parameters' names.
    """

    def take(step: Step, store: dict) -> None:
        with pyro.get_param_store().scope(store):
            for _ in range(CYCLE):
                step()

    cycles: dict[str, Step] = {}
    for name, make in makers.items():
        with pyro.get_param_store().scope() as store:
            cycles[name] = partial(take, make(), store)
        for _ in range(3 if torch.cuda.is_initialized() else 1):  # a GPU records its graphs
            cycles[name]()
    return cycles
