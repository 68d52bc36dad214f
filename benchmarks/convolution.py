"""One step of `--network cnn` on CIFAR-sized images, beside the same network in plain torch."""

import warnings

import pyro
import torch
import torch.nn.functional as F
from steps import Step, unvalidated
from timing import medians, print_table
from torch import Tensor, nn

import pyro_vcl as vcl
from pyro_vcl.catalogue import GUIDES
from pyro_vcl.core.projection import Inference
from pyro_vcl.networks.methods.projection import NetworkProjection
from pyro_vcl.networks.model.images import CHANNELS

SHAPE, CLASSES, WIDTH, ROWS = (3, 32, 32), 10, 256, 5000


def ours(guide: str, x: Tensor, y: Tensor) -> Step:
    """The step of a second task: it has a rotated prior, and norms that measure the batch."""
    schedule = vcl.Schedule(epochs=1, batch_size=len(x), variances="adam")
    learner = vcl.VCL(vcl.cnn(SHAPE), guide=guide, schedule=schedule, init_epochs=0)
    model = learner.observe(x, y).as_pyro()[0].network
    for statistics in model.statistics.values():
        statistics.is_measured = True
    every_row = {"default": tuple(t[:1].expand(ROWS, *t.shape[1:]) for t in (x, y))}
    inference = Inference(GUIDES[guide].load(), 0.02)
    projection = NetworkProjection(model, learner.posterior, every_row, inference, schedule)
    projection.svi.optim.follow(schedule, 0, 1)
    return unvalidated(lambda: projection.step({"default": (x, y)}))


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
        with pyro.get_param_store().scope(), warnings.catch_warnings(action="ignore"):
            steps = {
                "Plain torch": plain_torch(x, y, torch.contiguous_format),
                "Plain torch, channels last": plain_torch(x, y, torch.channels_last),
                "Kronecker": ours("kronecker", x, y),
            }
            with pyro.get_param_store().scope():
                steps["Mean-field"] = ours("normal", x, y)
            medians(steps, rounds=2)
            seconds = medians(steps, 10, 3)
        plain = seconds["Plain torch"]
        rows.append([batch, *(f"{1000 * s:.1f} ({s / plain:.2f}×)" for s in seconds.values())])
    print_table("One step: median ms, and the ratio to plain torch", ["Batch", *steps], rows)
