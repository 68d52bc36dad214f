"""The rate of each unit that an old head relies on."""

import torch

from pyro_vcl.networks.methods.rates import _unit_shares


def test_a_unit_that_gained_a_little_in_many_weights_is_slowed_and_most_units_are_not():
    gains = torch.ones(500, 8)
    gains[:, 0] = 1.3  # no one weight is much narrower, but together they pin the unit down
    gains[0, 1] = 1.3
    shares = _unit_shares(gains)
    assert shares[0] < 1e-3 and shares[1] > 0.5 and (shares[2:] == 1).all()


def test_a_layer_whose_units_are_all_in_use_still_learns():
    shares = _unit_shares(1 + 100 * torch.rand(500, 16))
    assert (shares > 0.9).all()
