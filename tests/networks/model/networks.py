"""Small networks of the kinds that people write, each with rows that it takes."""

from abc import ABC

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

Y = torch.arange(24) % 2
FLOATS = torch.linspace(-1, 1, 24 * 12).view(24, 3, 4).sin() + Y[:, None, None]
IDS = torch.stack([1 + Y, torch.arange(24) % 3 + 3, torch.zeros_like(Y)], 1)


class Of(nn.Module):
    """Its `forward` is `function(self, x)`, and `parts` are its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class OwnGRU(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


class Indirect(nn.Module, ABC):  # as peft's classes are
    def __init__(self):
        super().__init__()
        self.first, self.second, third = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.third = third
        self.steps = [self.first, lambda x: self.second(x), lambda x, layer=third: layer(x)]

    def forward(self, x):
        for step in self.steps:
            x = step(x.to(next(self.parameters()).device))
        return x


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(8, 4)

    def forward(self, ids, mask):
        return (self.words(ids) * mask[..., None]).sum(1)


def hooked():
    layer = nn.Linear(4, 3)
    layer.register_forward_hook(lambda module, inputs, output: output.tanh())
    return layer


def tied():
    trunk = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8, bias=False))
    trunk[1].weight = trunk[0].weight
    return trunk


def bare():
    def forward(self, x):
        return (x + self.position) @ self.matrix * self.gain

    values = {"position": torch.randn(1, 3, 4), "matrix": torch.randn(4, 2), "gain": torch.ones(())}
    return Of(forward, **{name: nn.Parameter(value) for name, value in values.items()})


def last_state(self, x):
    return self.rnn(x)[0][:, -1]


NETWORKS = {
    "gru": (lambda: Of(last_state, rnn=nn.GRU(4, 3, batch_first=True)), FLOATS),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), FLOATS),
    "embedding": (lambda: nn.Sequential(nn.Embedding(8, 4, padding_idx=0), nn.Linear(4, 2)), IDS),
    "bag": (lambda: nn.EmbeddingBag(8, 4, max_norm=1.0, sparse=True), IDS),
    "tied": (tied, IDS),
    "subclasses": (lambda: nn.Sequential(Doubled(4, 4), OwnGRU(4, 3, batch_first=True)), FLOATS),
    "hooks": (lambda: nn.Sequential(weight_norm(nn.Linear(4, 4)), hooked()), FLOATS),
    "bare": (bare, FLOATS),
    "norms": (lambda: nn.Sequential(nn.BatchNorm1d(3), nn.ConvTranspose1d(3, 1, 2)), FLOATS),
    "lists and lambdas": (Indirect, FLOATS),
    "dict": (Masked, {"ids": IDS, "mask": IDS > 0}),
    "tuple": (Masked, (IDS, IDS > 0)),
}
