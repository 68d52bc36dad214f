"""How far `Continual` ends from NUTS on all the rows, after five batches."""

import statistics
import time

import click
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from timing import print_table

import pyro_vcl as vcl

BATCHES, ROWS = 5, 200


def logistic(x, y):
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([10]).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)


def logistic_rows(count):
    x = torch.randn(count, 10) + 0.5 * torch.randn(count, 1)
    return x, torch.bernoulli((x @ (0.5 * torch.randn(10))).sigmoid())


def hierarchical(group, x, y):
    centre = pyro.sample("centre", dist.Normal(0.0, 5.0))
    spread = pyro.sample("spread", dist.HalfNormal(2.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    with pyro.plate("groups", 12):
        level = pyro.sample("level", dist.Normal(centre, spread))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson((level[group] + slope * x).exp()), obs=y)


def hierarchical_rows(count):
    group, x = torch.randint(12, (count,)), 1 + torch.randn(count)
    return group, x, torch.poisson((1 + 0.7 * torch.randn(12)[group] + 0.3 * x).exp())


def constrained(x, y):
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(4)))
    noise = pyro.sample("noise", dist.HalfNormal(2.0))
    tails = pyro.sample("tails", dist.Gamma(2.0, 0.2))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.StudentT(tails, x @ shares, noise), obs=y)


def constrained_rows(count):
    x = torch.randn(count, 4)
    return x, dist.StudentT(3.0, x @ torch.tensor([0.4, 0.3, 0.2, 0.1]), 0.3).sample()


def surprising(x, y):
    weights = pyro.sample("weights", dist.Normal(0.0, 3.0).expand([3]).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson((x @ weights).exp()), obs=y)


def surprising_rows(count):
    """An input is zero until the last batch, where it multiplies the counts by up to 400."""
    is_last = torch.arange(count) >= count - ROWS
    x = torch.stack([torch.ones(count), torch.randn(count), torch.rand(count) * is_last], 1)
    return x, torch.poisson((x @ torch.tensor([1.0, 0.3, 6.0])).exp())


STREAMS = {
    "logistic": (logistic, logistic_rows),
    "hierarchical": (hierarchical, hierarchical_rows),
    "constrained": (constrained, constrained_rows),
    "surprising": (surprising, surprising_rows),
}


def stream(name, seed):
    torch.manual_seed(seed)
    model, rows = STREAMS[name]
    return model, rows(BATCHES * ROWS)


def learn(name, seed):
    """The mean CPU seconds of a later batch, and each site's final mean."""
    (model, data), seconds = stream(name, seed), []
    learner = vcl.Continual(model, seed=seed)
    for batch in zip(*(column.split(ROWS) for column in data), strict=True):
        began = time.process_time()
        learner.observe(*batch)
        seconds.append(time.process_time() - began)
    q = learner.posterior
    return statistics.fmean(seconds[1:]), {site: q.mean(site).tolist() for site in q}


def nuts(name, seed):
    """Unconstrained draws of each site, given all the rows."""
    model, data = stream(name, seed)
    kernel = NUTS(model, max_tree_depth=4, jit_compile=True, ignore_jit_warnings=True)
    mcmc = MCMC(kernel, 800, 200, disable_progbar=True)
    mcmc.run(*data)
    return {site: mcmc.transforms[site](draws) for site, draws in mcmc.get_samples().items()}


def error(means, draws):
    gaps = ((torch.tensor(means[s]) - each.mean(0)) / each.std(0) for s, each in draws.items())
    return max(float(gap.abs().max()) for gap in gaps)


@click.command(help=__doc__)
@click.option("--only", multiple=True, type=click.Choice(list(STREAMS)))
@click.option("--seeds", default=3)
def main(only: tuple[str, ...], seeds: int) -> None:
    rows = [
        [name, *(f"{error(learn(name, seed)[1], nuts(name, seed)):.2f}" for seed in range(seeds))]
        for name in only or STREAMS
    ]
    columns = ["Model", *(f"Seed {seed}" for seed in range(seeds))]
    print_table("The largest error of a mean, in NUTS's deviations", columns, rows)


if __name__ == "__main__":
    main()
