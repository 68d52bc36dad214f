"""A small convolutional trunk on Split MNIST, through the public API alone."""

from statistics import fmean, stdev

import torch
from torch import nn

import pyro_vcl as vcl

accuracies = []
for seed in range(3):
    torch.manual_seed(seed)
    trunk = nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 5, stride=2), nn.ReLU()),
    )
    schedule = vcl.Schedule(epochs=3, lr=5e-3, start="posterior", start_log_variance=-12)
    learner = vcl.VCL(trunk, schedule=schedule, seed=seed)
    results = vcl.run_tasks(learner, vcl.benchmark("split-mnist"), score_each=False)
    accuracies.append(100 * results["average_accuracy"])
print(f"{fmean(accuracies):.2f} ± {stdev(accuracies):.2f}")
