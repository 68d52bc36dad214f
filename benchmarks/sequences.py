"""Pairs of MNIST's digits, under torch's own GRU, transformer layer and dense layers."""

import click
import torch
from convergence import spread
from timing import print_table
from torch import Tensor, nn

import pyro_vcl as vcl

WIDTH = 64
BASELINES = ("frozen", "finetune", "ewc", "joint")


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


def four_layers() -> nn.Module:
    layers = [nn.Linear(inputs, 256) for inputs in (784, 256, 256, 256)]
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))


NETWORKS = {"gru": GRU, "transformer": Transformer, "four-layers": four_layers}


def new_learner(network: nn.Module, method: str, seed: int) -> vcl.VCL:
    if method not in BASELINES:
        return vcl.VCL(network, guide=method, seed=seed)
    # Each fit of joint training goes on from the last, over all the rows so far.
    schedule = vcl.Schedule(epochs=5 if method == "joint" else 10)
    options = {"curvature_weight": 1e3} if method == "ewc" else {}
    return vcl.baseline(method, network, schedule=schedule, seed=seed, **options)


@click.command(help=__doc__)
@click.argument("network", type=click.Choice(list(NETWORKS)))
@click.argument("methods", nargs=-1)
@click.option("--validation", is_flag=True, help="Score on held-out training rows.")
@click.option("--order", default="0/8,1/3,2/7,5/9,6/4", help="The pairs.")
@click.option("--seeds", default=3, help="How many to run.")
def main(network: str, methods: tuple[str, ...], validation: bool, order: str, seeds: int) -> None:
    tasks = vcl.benchmark("split-mnist", order=order, validation=validation)
    rows = []
    for method in methods or ("kronecker", "eigen", *BASELINES):
        runs = []
        for seed in range(seeds):
            torch.manual_seed(seed)
            learner = new_learner(NETWORKS[network](), method, seed)
            runs.append(vcl.run_tasks(learner, tasks, draws=20, score_each=False))
        accuracies = [100 * run["average_accuracy"] for run in runs]
        worst_head = 100 * min(min(run["task_accuracy"]) for run in runs)
        rows.append([method, spread(accuracies), f"{min(accuracies):.2f}", f"{worst_head:.2f}"])
    print_table(network, ["Method", "Accuracy", "Worst seed", "Worst head"], rows)


if __name__ == "__main__":
    main()
