"""Split MNIST's hard pairs, read row by row by torch's own GRU and transformer layer."""

from functools import partial

import click
import torch
from convergence import SEEDS, spread
from timing import print_table
from torch import Tensor, nn

import pyro_vcl as vcl

WIDTH = 64
BASELINES = ("finetune", "ewc", "joint")


class GRU(nn.Module):
    """It reads two rows of pixels in each of 14 steps."""

    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(56, WIDTH, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        _, last = self.gru(x.view(-1, 14, 56))
        return last[0]


class Transformer(nn.Module):
    """Each of its 7 tokens is four rows of pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Linear(112, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(7, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.block(self.tokens(x.view(-1, 7, 112)) + self.positions).mean(1)


NETWORKS = {"gru": GRU, "transformer": Transformer}


def new_learner(network: nn.Module, method: str, seed: int) -> vcl.VCL:
    schedule = vcl.Schedule(epochs=10)
    if method == "joint":  # each of its fits goes on from the last, over all the rows so far
        schedule = vcl.Schedule(epochs=5)
    if method == "ewc":
        return vcl.baseline(method, network, schedule=schedule, curvature_weight=1e3, seed=seed)
    if method in BASELINES:
        return vcl.baseline(method, network, schedule=schedule, seed=seed)
    if method != "kronecker" or isinstance(network, GRU):
        return vcl.VCL(network, guide=method, schedule=schedule, seed=seed)
    return vcl.VCL(
        network,
        guide=partial(vcl.AutoKronecker, temperature=5.0),
        prior=vcl.NamedPrior("normal", 0.25),
        schedule=vcl.Schedule(epochs=24, kl_weight=0.2),
        seed=seed,
    )


@click.command(help=__doc__)
@click.argument("network", type=click.Choice(list(NETWORKS)))
@click.argument("methods", nargs=-1)
@click.option("--validation", is_flag=True, help="Score on held-out training rows.")
def main(network: str, methods: tuple[str, ...], validation: bool) -> None:
    tasks = vcl.benchmark("split-mnist", order="0/8,1/3,2/7,5/9,6/4", validation=validation)
    rows = []
    for method in methods or ("kronecker", "eigen", *BASELINES):
        runs = []
        for seed in SEEDS:
            torch.manual_seed(seed)
            learner = new_learner(NETWORKS[network](), method, seed)
            runs.append(vcl.run_tasks(learner, tasks, draws=20, score_each=False))
        accuracies = [100 * run["average_accuracy"] for run in runs]
        worst_head = 100 * min(min(run["task_accuracy"]) for run in runs)
        rows.append([method, spread(accuracies), f"{min(accuracies):.2f}", f"{worst_head:.2f}"])
    print_table(network, ["Method", "Accuracy", "Worst seed", "Worst head"], rows)


if __name__ == "__main__":
    main()
