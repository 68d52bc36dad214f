"""One step of `--network cnn` on CIFAR-sized images, beside the same network in plain torch."""

import warnings
from functools import partial

import torch
import torch.nn.functional as F
from steps import CYCLE, Step, in_cycles, second_task_step
from timing import medians, print_table
from torch import Tensor, nn

import pyro_vcl as vcl
from pyro_vcl.networks.model.images import CHANNELS

SHAPE, CLASSES, WIDTH = (3, 32, 32), 10, 256


def ours(guide: str, x: Tensor, y: Tensor) -> Step:
    """The step of a second task: it has a rotated prior, and norms that measure the batch."""
    schedule = vcl.Schedule(epochs=1, batch_size=len(x))
    learner = vcl.VCL(vcl.cnn(SHAPE), guide=guide, schedule=schedule).observe(x, y, "first")
    return second_task_step(learner, x.repeat(4, 1, 1, 1), y.repeat(4), CLASSES)


def plain_torch(x: Tensor, y: Tensor, layout: torch.memory_format) -> Step:
    layers, depth = [], SHAPE[0]
    for stage in range(4):
        outputs = CHANNELS * 2**stage
        layers += [nn.Conv2d(depth, outputs, 3, 2 if stage else 1, 1, bias=False)]
        layers += [nn.BatchNorm2d(depth := outputs), nn.ReLU(True)]
    layers += [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * depth, WIDTH), nn.ReLU(True)]
    network = nn.Sequential(*layers, nn.Linear(WIDTH, CLASSES)).to(memory_format=layout)
    adam = torch.optim.Adam(network.parameters(), fused=True)

    def step() -> float:
        adam.zero_grad()
        (loss := F.cross_entropy(network(x), y)).backward()
        adam.step()
        return loss.item()

    return step


if __name__ == "__main__":
    rows = []
    for batch in (64, 256):
        x, y = torch.rand(batch, *SHAPE), torch.arange(batch) % CLASSES
        rivals = {
            "Plain torch": partial(plain_torch, x, y, torch.channels_last),
            "Kronecker": partial(ours, "kronecker", x, y),
            "Eigenbasis": partial(ours, "eigen", x, y),
            "Mean-field": partial(ours, "normal", x, y),
        }
        with warnings.catch_warnings(action="ignore"):
            seconds = medians(in_cycles(rivals), rounds=8)
        plain = seconds["Plain torch"]
        rows.append(
            [batch, *(f"{1000 * s / CYCLE:.1f} ({s / plain:.2f}×)" for s in seconds.values())]
        )
    print_table("One step: median ms, and the ratio to plain torch", ["Batch", *rivals], rows)
