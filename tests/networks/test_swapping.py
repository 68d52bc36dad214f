"""Guides, priors, networks and selectors, each replaced by another."""

from functools import partial
from itertools import product

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import assert_same, fixed_tensors, quick_learner, snapshot, teach, watched
from pyro import poutine
from pyro.infer import autoguide
from torch import nn

import pyro_vcl as vcl
from pyro_vcl.networks.layers.affine import as_bayesian
from pyro_vcl.networks.model.priors import FAMILIES, layer_prior


def guide_list(model):
    guide, is_head = autoguide.AutoGuideList(model), lambda site: "heads" in str(site["name"])
    guide.append(autoguide.AutoNormal(poutine.block(model, hide_fn=is_head)))
    guide.append(autoguide.AutoMultivariateNormal(poutine.block(model, expose_fn=is_head)))
    return guide


class HandWritten:
    """No autoguide: learned means, with one fixed scale."""

    def __init__(self, model):
        self.shapes = {name: site.shape for name, site in model.active.items()}

    def __call__(self, *_):
        for name, shape in self.shapes.items():
            loc = pyro.param(name + ".mean", torch.zeros(shape))
            pyro.sample(name, dist.Normal(loc, 0.05).to_event(2))

    def start_at(self, posterior):
        for name in self.shapes:
            pyro.get_param_store()[name + ".mean"] = posterior.mean(name)

    def to_posterior(self, fit):
        means = {name: pyro.param(name + ".mean") for name in self.shapes}
        return vcl.Posterior(
            [vcl.Diagonal(n, m, torch.full_like(m, 0.05)) for n, m in means.items()]
        )


GUIDES = {
    "default": vcl.AutoMeanField,
    "AutoNormal": autoguide.AutoNormal,
    "diagonal": autoguide.AutoDiagonalNormal,
    "low-rank": partial(autoguide.AutoLowRankMultivariateNormal, rank=2),
    "full": autoguide.AutoMultivariateNormal,
    "delta": autoguide.AutoDelta,
    "kronecker": partial(vcl.AutoKronecker, curvature_weight=3.0),
    "tempered": partial(vcl.AutoTempered, temperature=2.0),
    "eigen": vcl.AutoEigen,
    "list": guide_list,
    "own": HandWritten,
}
PRIORS = {
    **{name: name for name in FAMILIES},
    "distribution": dist.Laplace(0.0, 0.3),
    "by-layer": {"trunk": "fan-in", "*": dist.StudentT(4.0, 0.0, 1.0)},
    "own": dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)), dist.Normal(torch.tensor([-1.0, 1.0]), 1.0)
    ),
}


def two_blobs(shift):
    y = torch.arange(40) % 2
    return torch.randn(40, 3) * 0.3 + (2 * y[:, None] - 1) * torch.tensor(shift), y


# Every guide meets a closed-form KL and a sampled one, and every prior meets each kind of guide.
PAIRS = {
    *product(GUIDES, ["normal", "by-layer"]),
    *product(["default", "low-rank", "eigen"], PRIORS),
}


@pytest.mark.parametrize(("guide", "prior"), sorted(PAIRS))
def test_two_tasks_a_refinement_a_save_and_a_load(guide, prior):
    parts = {"guide": GUIDES[guide], "prior": PRIORS[prior]}
    schedule = vcl.Schedule(epochs=12, lr=0.08, kl_weight=0.01)
    learner = quick_learner(
        vcl.mlp(3, 6), schedule=schedule, coreset=vcl.Coreset("kcenter", 4), **parts
    )
    tasks = {"a": two_blobs([2.0, 0, 0]), "b": two_blobs([0, 2.0, 0])}
    for head, rows in tasks.items():
        learner.observe(*rows, head)
    x, y = tasks["b"]
    prediction = learner.predict(x, "b", draws=5)
    assert (prediction.labels == y).float().mean() >= 0.9
    assert (learner.predict(tasks["a"][0], "a", draws=5).labels == y).float().mean() >= 0.8
    learner.save("model.safetensors")

    custom = {"guide": guide in ("list", "own"), "prior": prior == "own"}
    loaded = vcl.VCL.load("model.safetensors", **{k: parts[k] for k in parts if custom[k]})
    assert_same(vars(loaded.predict(x, "b", draws=5)), vars(prediction))
    for model in (learner, loaded):
        model.refinement = vcl.Schedule(epochs=3)
    assert_same(snapshot(loaded.refine("a")), snapshot(learner.refine("a")))
    for model in (learner, loaded):  # a third class, for a head that exists
        model.schedule = vcl.Schedule(epochs=1)
        model.observe(x, y * 2, "a")
    assert loaded.heads == {"a": 3, "b": 2}
    assert_same(snapshot(loaded.posterior), snapshot(learner.posterior))


@pytest.mark.parametrize("guide", ["full", "low-rank"])
@pytest.mark.parametrize(("head", "factor"), [("new", 1), ("old", 2)])
@pytest.mark.parametrize("start", ["posterior", "capped"])
def test_correlations_survive_a_new_head_or_class(guide, head, factor, start, doubles):
    models = []
    learner = quick_learner(vcl.mlp(3, 2), guide=watched(GUIDES[guide], models), epochs=30)
    x, y = two_blobs([2.0, 0, 0])
    [old] = learner.observe(x, y, "old").posterior.factors
    learner.schedule = vcl.Schedule(epochs=1, lr=1e-12, start=start, variances="adam")
    [new] = learner.observe(x, y * factor, head).posterior.factors
    kept = torch.arange(14) if head == "new" else torch.tensor([*range(8), 8, 9, 11, 12, 14, 15])
    before, after = (joint.distribution().covariance_matrix for joint in (old, new))
    assert (before - before.diag().diag()).abs().max() > 0.01 * before.diag().mean()
    shrink = (learner.schedule.start_scale / before.diag().sqrt()).clamp_max(1)
    assert shrink.min() < 0.9
    expected = before * shrink.outer(shrink) if start == "capped" else before
    torch.testing.assert_close(after[kept][:, kept], expected, atol=1e-9, rtol=1e-6)
    torch.testing.assert_close(new.loc[kept], old.loc)
    [prior] = models[-1].correlated.factors
    assert list(prior.shapes) == list(old.shapes)
    rows = slice(None) if head == "new" else kept
    torch.testing.assert_close(prior.distribution().covariance_matrix[rows][:, rows], before)


def test_a_point_estimate_becomes_a_normal_of_the_stated_scale(digits):
    learner = teach(quick_learner(guide=autoguide.AutoDelta, point_scale=0.25), digits[:1])
    assert learner.posterior.stddev("trunk.0.weight").unique() == 0.25


def only_the_trunk(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(poutine.block(model, expose=["trunk.0.weight"])))
    return guide


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"guide": autoguide.AutoIAFNormal}, "cannot become the next prior"),
        ({"guide": only_the_trunk}, "does not for 'heads.0.0.weight'"),
        ({"guide": "full", "network": vcl.mlp(64, 2000, 2000)}, "GB of memory"),
        ({"guide": "exact"}, "frozen trunk"),
        ({"guide": "kroneker"}, "Did you mean 'kronecker'"),
        ({"prior": dist.Gamma(1.0, 1.0)}, "all real numbers"),
        ({"prior": torch.distributions.Normal(0.0, 1.0)}, "pyro.distributions"),
        ({"prior": dist.Normal(torch.zeros(5), 1.0)}, "does not broadcast"),
        ({"prior": {"trunk": "normal"}}, "No key of the prior matches 'heads.0.0.weight'"),
        ({"prior": dist.Cauchy(0.0, 1.0), "guide": "kronecker"}, "finite variance"),
        ({"coreset": vcl.Coreset(lambda x, y, n: [0] * n, 3)}, "3 distinct row numbers"),
    ],
)
def test_refused_before_any_step(digits, arguments, message):
    with pytest.raises(vcl.InputError, match=message):
        quick_learner(**arguments).observe(*digits[0].train, progress=lambda *_: pytest.fail("ran"))


def test_priors_by_layer():
    prior = {"trunk.0": "fan-in", "heads.*": lambda site, shape: dist.Normal(0.0, float(shape[1]))}
    assert layer_prior(prior, "trunk.0.weight", (8, 3), "cpu").stddev.unique() == 0.5
    assert layer_prior(prior, "heads.4.0.weight", (8, 3), "cpu").stddev.unique() == 3
    mixture = layer_prior(vcl.NamedPrior("mixture", 2.0), "any", (1, 1), "cpu")
    assert mixture.variance.item() == pytest.approx((4 + 0.04) / 2)


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.Linear(3, 2), (5, 4, 3)),
        (nn.Linear(3, 2, bias=False), (5, 3)),
        (nn.Conv1d(2, 4, 3, padding="same", groups=2), (5, 2, 7)),
        (nn.Conv2d(2, 3, (2, 3), stride=2, padding=1, padding_mode="reflect"), (5, 2, 6, 6)),
        (nn.Conv3d(1, 2, 2, dilation=2, bias=False), (5, 1, 4, 4, 4)),
    ],
)
def test_a_bayesian_layer_computes_what_its_source_did(module, shape):
    layer, x = as_bayesian(module), torch.randn(shape)
    torch.testing.assert_close(layer.linear_map(x, layer.initial), module(x))


class Trunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.conv, self.dense = nn.Conv2d(4, 4, 3), nn.Linear(64, 8)

    def forward(self, x):
        hidden = self.conv(self.backbone(x.view(-1, 1, 8, 8))).relu()
        return self.dense(hidden.flatten(1)).relu()


@pytest.mark.parametrize("guide", ["normal", "kronecker", "eigen"])
def test_a_frozen_part_stays_bit_for_bit_and_the_users_module_is_untouched(digits, guide):
    trunk = Trunk()
    trunk(digits[0].train[0])  # moves the batch-norm statistics off their defaults
    before = {name: tensor.clone() for name, tensor in trunk.state_dict().items()}
    network = vcl.Network(trunk, frozen=["backbone"], head=[5])
    learner = teach(quick_learner(network, guide=guide), digits[:2])
    assert learner.sites() == ["trunk.conv.weight", "trunk.dense.weight"]
    assert_same(fixed_tensors(learner), {n: t for n, t in before.items() if "backbone" in n})
    assert_same(dict(trunk.state_dict()), before)
    assert trunk.training and type(trunk.conv) is nn.Conv2d

    learner.save("model.safetensors")
    with pytest.raises(vcl.InputError, match=r"network=\.\.\."):
        vcl.VCL.load("model.safetensors")
    with pytest.raises(vcl.InputError, match="differs from the saved one"):
        vcl.VCL.load("model.safetensors", network=vcl.mlp(64, 8))
    fresh = vcl.Network(Trunk(), frozen=["backbone"], head=[5])
    x, loaded = digits[0].test[0], vcl.VCL.load("model.safetensors", network=fresh)
    assert_same(loaded.predict(x, "0/1", draws=3).probs, learner.predict(x, "0/1", draws=3).probs)


def test_a_torchvision_backbone_can_be_frozen():
    from torchvision.models import resnet18

    backbone = resnet18(num_classes=10)
    network = vcl.Network(nn.Sequential(backbone, nn.Linear(10, 4), nn.ReLU()), frozen=["0"])
    learner = quick_learner(network)
    for head in "ab":
        learner.observe(torch.rand(6, 3, 32, 32), torch.arange(6) % 2, head)
    expected = {f"0.{name}": tensor for name, tensor in backbone.state_dict().items()}
    assert_same(fixed_tensors(learner), expected)


def test_a_shared_batch_norm_keeps_its_statistics(digits):
    with pytest.warns(UserWarning, match="'1' have no statistics"):
        learner = quick_learner(nn.Sequential(nn.Linear(64, 4), nn.BatchNorm1d(4)))
    fixed = fixed_tensors(teach(learner, digits[:2]))
    assert_same(fixed, {f"1.{name}": t for name, t in nn.BatchNorm1d(4).named_buffers()})


def test_a_buffer_that_drifts_in_eval_mode_is_refused(digits):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls = self.calls + 1
            return x

    with pytest.raises(vcl.InputError, match="calls"):
        teach(quick_learner(nn.Sequential(nn.Linear(64, 4), Counting())), digits[:1])


def test_any_function_selects_a_coreset(digits):
    x, y = digits[0].train
    coreset = vcl.Coreset(lambda x, y, count: range(count), 5)
    assert_same(quick_learner(coreset=coreset).observe(x, y).memory, {"default": (x[:5], y[:5])})
