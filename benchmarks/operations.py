"""Prediction, k-center selection and start-up, each against what one would otherwise use."""

import subprocess
import sys
from functools import partial

import numpy as np
import pyro
import torch
from pyro.infer import Predictive
from steps import ROWS, StockNetwork
from timing import medians, print_table

import pyro_vcl as vcl
from pyro_vcl.networks.coresets import kcenter


def kcenter_by_rows(x: np.ndarray, count: int) -> list[int]:
    nearest, chosen = np.full(len(x), np.inf), [0]
    while len(chosen) < count:
        for row in range(len(x)):
            nearest[row] = min(nearest[row], np.linalg.norm(x[row] - x[chosen[-1]]))
        chosen.append(int(nearest.argmax()))
    return chosen


def run(task: vcl.Task, device: torch.device) -> None:
    x, y = task.train
    images = x[:10_000].to(device) / 255
    learner = vcl.VCL(vcl.mlp(784, 256, 256), schedule=vcl.Schedule(epochs=1), device=device)
    learner.observe(x[:512], y[:512])
    stock = StockNetwork((784, 256, 256, 2), device)
    predictive = Predictive(stock, guide=stock.guide(), num_samples=100, return_sites=["probs"])

    def python(*arguments: str) -> object:
        return subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    contests = [
        (
            "100 draws on 10,000 images",
            partial(learner.predict, images),
            "Pyro's `Predictive`",
            lambda: predictive(images)["probs"].mean(0),
            3,
        ),
        (
            "K-center, 200 of 12,000 images",
            partial(kcenter, x[:ROWS].to(device), y, 200),
            "a NumPy loop over rows",
            partial(kcenter_by_rows, (x[:ROWS] / 255).numpy(), 200),
            1,
        ),
        (
            "`pyro-vcl --help`",
            partial(python, "-m", "pyro_vcl_cli", "--help"),
            "`import torch`",
            partial(python, "-c", "import torch"),
            5,
        ),
    ]
    rows = []
    for job, ours, name, peer, rounds in contests:
        ours()
        with pyro.get_param_store().scope():
            mine, theirs = medians({"ours": ours, "peer": peer}, rounds).values()
        rows.append([job, f"{mine:.2f}", name, f"{theirs:.2f}", f"{theirs / mine:.1f}×"])
    print_table("Other jobs: median seconds", ["Job", "Ours", "Peer", "Its time", "Ratio"], rows)
