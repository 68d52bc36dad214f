"""A user's network in a file of format 6 runs as it did when that was written."""

from pathlib import Path

import torch
from torch import nn

import pyro_vcl as vcl

FILE = Path(__file__).parents[1] / "fixtures" / "format-6" / "own-network.safetensors"
IDS = torch.tensor([[1, 2, 0], [3, 0, 0], [4, 5, 1]])


class Reader(nn.Module):
    """Today each of its parts is taken in another way, and so is its double precision."""

    def __init__(self):
        super().__init__()
        self.fixed = nn.Embedding(6, 4).requires_grad_(False)
        layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1).requires_grad_(False)
        self.tied, self.decoder = nn.Embedding(6, 4, 0), nn.Linear(4, 6, bias=False)
        self.decoder.weight = self.tied.weight
        self.bounded = nn.Embedding(6, 4, 0, max_norm=1.0)

    def forward(self, ids):
        read = self.encoder(self.fixed(ids), src_key_padding_mask=ids == 0)
        return self.decoder(read + self.tied(ids) + self.bounded(ids)).mean(1).softmax(1)


def test_it_predicts_what_the_release_that_wrote_it_did():
    vcl.VCL.load(FILE, network=Reader().double()).save("again")
    for path in (FILE, "again"):
        found = vcl.VCL.load(path, network=Reader().double()).predict(IDS, draws=0).probs[:, 0]
        torch.testing.assert_close(found, torch.tensor([0.8946045, 0.2096636, 0.8983088]))
