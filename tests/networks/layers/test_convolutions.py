"""The curvature of convolutions, and the networks for images."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, quick_learner
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.networks.layers.affine import Conv

SHAPE = (1, 8, 8)
GEOMETRIES = [{}, {"stride": 2, "padding": 1}, {"dilation": 2, "padding": 2, "bias": False}]


class Unfolded(nn.Module):
    """A convolution as a dense layer on each patch."""

    def __init__(self, conv):
        super().__init__()
        self.geometry = conv.kernel_size, conv.dilation, conv.padding, conv.stride
        self.layer = nn.Linear(conv.weight[0].numel(), conv.out_channels, conv.bias is not None)
        self.layer.load_state_dict({**conv.state_dict(), "weight": conv.weight.flatten(1)})

    def forward(self, x):
        return self.layer(F.unfold(x, *self.geometry).mT).mT


def precisions(posterior, site):
    """Each output's precision matrix, over the weights as they are before any rotation."""
    scale = posterior[site].scale
    basis = posterior.bases.get(site, torch.eye(len(scale)))
    return basis @ torch.diag_embed(scale.T**-2) @ basis.T


@pytest.mark.parametrize("guide", ["kronecker", "ewc"])
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_a_convolutions_curvature_is_that_of_the_layer_unfolded(guide, geometry, doubles):
    x, y, conv = torch.randn(40, 2, 6, 6), torch.arange(40) % 2, nn.Conv2d(2, 3, 3, **geometry)
    # So narrow and so still that both learners measure at the same weights, whatever they draw.
    still = vcl.Schedule(
        epochs=1, lr=1e-12, start="capped", variances="adam", start_log_variance=-40
    )
    found = []
    for layer, site in ((conv, "trunk.0.weight"), (Unfolded(conv), "trunk.0.layer.weight")):
        learner = quick_learner(
            nn.Sequential(layer, nn.Tanh()), guide=guide, schedule=still, init_epochs=0
        )
        learner.observe(x, y).observe(x.flip(2) + 1, y)
        found.append(precisions(learner.posterior, site))
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)
    assert found[0].diagonal(dim1=1, dim2=2).min() > 10  # the prior's is 1


@given(st.data())
def test_a_convolutions_rows_give_its_weights_gradient(data):
    def some(*values):
        return data.draw(st.sampled_from(values))

    sides, groups = some(1, 2, 3), some(1, 2)
    source = getattr(nn, f"Conv{sides}d")(
        2 * groups,
        2 * groups,
        some(1, 2, 3),
        stride=some(1, 2),
        padding=some(0, 1),
        dilation=some(1, 2),
        groups=groups,
        bias=some(True, False),
        padding_mode=some("zeros", "reflect", "circular"),
    )
    x = torch.randn(3, 2 * groups, *[6] * sides)
    source(x).backward(gradient := torch.randn_like(source(x)))
    expected = [source.weight.grad.flatten(1).T]
    expected += [] if source.bias is None else [source.bias.grad[None]]
    found = sum(a.T @ g for a, g in Conv(source).as_rows(x, gradient))
    torch.testing.assert_close(found, torch.cat(expected), rtol=1e-4, atol=1e-3)


def test_a_new_basis_leaves_the_mean_network_as_it_was(digits):
    class Unrotated(vcl.AutoKronecker):
        def to_posterior(self, fit):
            means = self.median(*fit.example).items()
            return vcl.Posterior([vcl.Diagonal(s, w.clone(), 0 * w + 1) for s, w in means])

    (x, y), outputs = digits[0].train, []
    for guide in (vcl.AutoKronecker, Unrotated):
        learner = quick_learner(vcl.cnn(SHAPE, 2, 8), guide=guide).observe(x, y)
        outputs.append(learner.predict(x, draws=0, keep_outputs=True).outputs)
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)


def test_the_cnn_keeps_its_tasks_and_comes_back_from_its_file(digits):
    learner = vcl.VCL(
        vcl.cnn(SHAPE, 4, 16),
        guide="kronecker",
        schedule=vcl.Schedule(epochs=10, batch_size=64),
        augment=vcl.FlipsAndCrops(SHAPE, flips=False),
    )
    assert vcl.run_tasks(learner, digits[:2], draws=5)["average_accuracy"] > 0.9
    learner.save("cnn")
    x, y = digits[2].train
    twins = [each.observe(x[:64], y[:64], "new") for each in (vcl.VCL.load("cnn"), learner)]
    assert_same(*(twin.predict(x, "0/1", draws=2).probs for twin in twins))


def test_patch_features_are_rectified_products_of_whitened_patches():
    x = torch.rand(30, 2, 8, 8)
    trunk = vcl.patches(x, 3).trunk
    found = trunk(x[:1]).view(2, 3, 3, 3)
    expected = torch.zeros(2, 3, 3, 3)
    for row in range(6):
        for column in range(6):
            patch = x[0, :, row : row + 3, column : column + 3].flatten()
            patch = (patch - patch.mean()) / (patch.var(correction=0) + 10 / 255**2).sqrt()
            likeness = patch @ trunk.filters + trunk.offsets
            both = torch.stack([likeness, -likeness])
            expected[..., row // 2, column // 2] += (both - 0.25).relu() / 4
    torch.testing.assert_close(found, (expected / 54).sqrt())


def test_patches_with_flips_average_an_image_and_its_mirror_image():
    x = torch.rand(30, 2, 8, 9)
    plain, both = (vcl.patches(x, 3, flips=flips).trunk for flips in (False, True))
    torch.testing.assert_close(both(x.flatten(1)), (plain(x) + plain(x.flip(3))) / 2)


def test_patches_come_back_from_their_file(digits):
    x, y = digits[0].train
    learner = vcl.VCL(vcl.patches(x, 4, shape=SHAPE, seed=3), guide="exact").observe(x, y)
    learner.save("patches")
    assert_same(vcl.VCL.load("patches").predict(x).probs, learner.predict(x).probs)


@pytest.mark.parametrize("flips", [True, False])
def test_augmentation_gives_every_small_shift_and_nothing_else(flips):
    image = torch.arange(2 * 8 * 16.0).view(1, 2, 8, 16)
    padded = F.pad(image, (2, 2, 1, 1), mode="replicate")[0]
    crops = [padded[:, i : i + 8, j : j + 16] for i in range(3) for j in range(5)]
    expected = torch.stack(crops + [crop.flip(2) for crop in crops] * flips)
    found = vcl.FlipsAndCrops((2, 8, 16), flips)(image.expand(1000, -1, -1, -1))
    assert_same(found.unique(dim=0), expected.unique(dim=0))


def test_mistakes_with_images_are_explained(digits):
    x, y = digits[0].train
    for call, message in [
        (lambda: vcl.cnn((8, 8)), "channels, height, width"),
        (lambda: vcl.VCL(vcl.cnn((3, 8, 8))).observe(torch.rand(2, 8, 8, 3), [0, 1]), "permute"),
        (lambda: vcl.FlipsAndCrops((3, 8, 8))(torch.rand(2, 8, 8, 3)), "permute"),
        (lambda: vcl.patches(torch.rand(2, 8, 8, 3), shape=(3, 8, 8)), "permute"),
        (lambda: vcl.patches(x), "channels, height, width"),
        (lambda: vcl.patches(0 * x, shape=SHAPE), "blank"),
        (lambda: vcl.VCL(vcl.cnn((3, 8, 8))).observe(x, y), "cannot turn rows"),
        (lambda: quick_learner(augment="flips"), "must be a function"),
        (lambda: quick_learner(augment=lambda x: x[:, 1:]).observe(x, y), r"gives \(63,\)"),
        (lambda: vcl.VCL(vcl.mlp(64), guide="exact", augment=abs).observe(x, y), "cannot augment"),
    ]:
        with pytest.raises(vcl.InputError, match=message):
            call()
