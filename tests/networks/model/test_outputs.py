"""Finished models, outputs of any form, and a label for each position."""

import copy

import pyro
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, quick_learner, snapshot
from networks import FLOATS, Of, Y
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from zoo import IMAGES, ZOO

import pyro_vcl as vcl

GUIDES = ["normal", "eigen", "kronecker", "low-rank", "delta"]
X = torch.randn(96, 5, 4, generator=torch.Generator().manual_seed(0))
IS_REAL = torch.arange(5) <= torch.arange(96)[:, None] % 5
TAGS = X[..., :3].argmax(-1).where(IS_REAL, -100)
ROWS, CLASSES = X[:, 0], TAGS[:, 0]


def outputs(learner, x, **options):
    return learner.predict(x, draws=0, keep_outputs=True, **options).outputs[0]


def layers(*last):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 12), nn.ReLU(), *last)


def learner_of(network, epochs=60, **arguments):
    schedule = vcl.Schedule(epochs=epochs, lr=0.03)
    return vcl.VCL(network, schedule=schedule, refinement=vcl.Schedule(epochs=2), **arguments)


@pytest.mark.parametrize(
    "wrap", [lambda z: (z, z.sum()), lambda z: {"loss": z.sum(), "logits": z}, lambda z: [{"a": z}]]
)
@pytest.mark.parametrize("frozen", [[], [""]])
def test_the_output_that_counts_is_found_in_a_tuple_or_a_dict(wrap, frozen):
    found = []
    for function in (lambda m, x: m.body(x), lambda m, x: wrap(m.body(x))):
        network = vcl.Network(Of(function, body=layers()), frozen=frozen)
        learner = quick_learner(network).observe(FLOATS, Y)
        found.append(outputs(learner, FLOATS))
        torch.testing.assert_close(learner.as_module()(FLOATS), found[-1])
    assert_same(*found)


def test_labels_may_be_a_column():
    column, flat = (quick_learner(layers()).observe(ROWS, y) for y in (CLASSES[:, None], CLASSES))
    assert_same(snapshot(column.posterior), snapshot(flat.posterior))


@pytest.mark.parametrize("guide", GUIDES)
def test_a_finished_model_learns_and_comes_back_as_it_was_given(guide):
    module = layers(nn.Linear(12, 4))
    learner = learner_of(
        vcl.Network(module, own_head=True),
        guide=guide,
        coreset=vcl.Coreset("random", 4, use="refine"),
    )
    learner.observe(ROWS[:48], CLASSES[:48]).observe(ROWS[48:], CLASSES[48:]).save("model")
    assert learner.heads == {"default": 4} and list(learner.posterior) == learner.sites()
    loaded = vcl.VCL.load("model", network=module)
    assert loaded.predict(ROWS, draws=0).score(CLASSES)["accuracy"] > 0.8
    module.load_state_dict(loaded.as_module().state_dict())
    torch.testing.assert_close(module(ROWS), outputs(learner, ROWS))


def test_the_centred_prior_lets_an_own_head_become_confident():
    network = vcl.Network(layers(nn.Linear(12, 3)), own_head=True)
    learner = learner_of(network, prior="centred").observe(X[IS_REAL], TAGS[IS_REAL])
    assert learner.predict(X[IS_REAL]).score(TAGS[IS_REAL])["nll"] < 0.2


def test_an_own_linear_head_reaches_the_closed_form():
    y, module = ROWS[:, 0] - 1, Of(lambda m, x: m.layer(x).squeeze(-1), layer=nn.Linear(4, 1))
    network = vcl.Network(module, own_head=True)
    learner = learner_of(network, 300, prior="normal", likelihood=vcl.Gaussian(1.0))
    inputs = F.pad(ROWS, (0, 1), value=1.0)
    precision = inputs.T @ inputs + torch.eye(5)
    mean, stddev = snapshot(learner.observe(ROWS, y).posterior)["trunk.layer.weight"]
    torch.testing.assert_close(mean[:, 0], precision.inverse() @ inputs.T @ y, atol=0.03, rtol=0)
    torch.testing.assert_close(stddev[:, 0], precision.diag().rsqrt(), atol=0, rtol=0.05)


@pytest.mark.parametrize(
    ("last", "likelihood", "y"),
    [(nn.Softmax(1), None, CLASSES), (nn.Sigmoid(), vcl.MultiLabel(), ROWS[:, :3] > 0)],
)
def test_an_own_softmax_or_sigmoid_is_not_applied_twice(last, likelihood, y):
    found = []
    for ending in ([], [last]):
        module = layers()
        network = vcl.Network(module.extend([nn.Linear(12, 3), *ending]), own_head=True)
        learner = quick_learner(network, 10, likelihood=likelihood).observe(ROWS, y)
        found.append(learner.predict(ROWS, draws=0).probs)
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)
    torch.testing.assert_close(learner.as_module()(ROWS), found[1])


def test_an_added_head_takes_the_logarithms_of_a_softmax():
    learner = learner_of(layers(nn.Linear(12, 3), nn.Softmax(1))).observe(ROWS, CLASSES)
    module = learner.as_module()
    torch.testing.assert_close(module.head(module.trunk(ROWS).log()), outputs(learner, ROWS))
    torch.testing.assert_close(module(ROWS), outputs(learner, ROWS))


def test_an_own_head_that_does_not_suit_is_refused():
    for module, options, message in [
        (nn.Linear(4, 2), {}, "has 2 outputs, but y needs 3"),
        (nn.Linear(4, 1), {}, r"use likelihood=MultiLabel\(\)"),
        (nn.Linear(4, 3), {"head": [5]}, "takes no head"),
        (nn.Linear(4, 3), {"frozen": [""]}, "nothing to learn"),
    ]:
        with pytest.raises(vcl.InputError, match=message):
            quick_learner(vcl.Network(module, own_head=True, **options)).observe(ROWS, CLASSES)


def test_a_resnet_with_its_own_head_and_each_tasks_norms():
    network = vcl.Network(ZOO["resnet"][0](), own_head=True, task_norms=True)
    learner = quick_learner(network, 2).observe(IMAGES, Y[:6], "a").observe(-IMAGES, Y[:6], "b")
    learner.save("model")
    module = vcl.VCL.load("model", network=network).as_module("a")
    assert type(module) is type(network.trunk)
    torch.testing.assert_close(
        module(IMAGES), outputs(learner, IMAGES, head="a"), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("guide", [*GUIDES, "tempered"])
@pytest.mark.parametrize("own_head", [False, True])
def test_a_tagger(guide, own_head):
    module = layers(nn.Linear(12, 3)) if own_head else layers()
    coreset = vcl.Coreset("balanced", budget=6)
    network, epochs = vcl.Network(module, own_head=own_head), 80 if guide == "low-rank" else 40
    learner = learner_of(network, epochs, guide=guide, coreset=coreset)
    learner.observe(X[:48], TAGS[:48]).observe(X[48:], TAGS[48:]).save("model")
    loaded = vcl.VCL.load("model", network=module)
    prediction = loaded.predict(X, draws=5)
    assert prediction.probs.shape == (96, 5, 3) and prediction.mutual_information.shape == (96, 5)
    scores, logs = prediction.score(TAGS), prediction.probs.log().movedim(-1, 1)
    assert scores["accuracy"] > 0.85 and learner.history[-1].learned
    assert scores["nll"] == pytest.approx(float(F.nll_loss(logs, TAGS)), rel=1e-4)
    torch.testing.assert_close(loaded.as_module()(X[:, :3]), outputs(learner, X[:, :3]))


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker", "ewc"])
def test_what_lies_at_a_padded_position_teaches_nothing(guide):
    found = []
    for x in (X, X.where(IS_REAL[..., None], X + 1)):
        found.append(snapshot(quick_learner(layers(), guide=guide).observe(x, TAGS).posterior))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


def test_positions_count_as_the_same_labels_do_as_rows():
    schedule = vcl.Schedule(epochs=20, batch_size=500, lr=0.03)
    first = vcl.VCL(nn.Identity(), guide="delta", schedule=schedule)
    found = [
        copy.deepcopy(first).observe(x, y).posterior.mean("heads.0.0.weight")
        for x, y in [(X, TAGS), (X[IS_REAL], TAGS[IS_REAL])]
    ]
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [5, 7])
@pytest.mark.parametrize("is_convolution", [False, True])
def test_the_features_axis_is_found_even_where_the_sizes_agree(width, is_convolution):
    module, x = nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width)), X
    if is_convolution:
        module, x = nn.Sequential(nn.Conv1d(4, width, 1), nn.GroupNorm(1, width)), X.mT
    learner = learner_of(module).observe(x, TAGS)
    assert learner.predict(x, draws=0).score(TAGS)["accuracy"] > 0.85
    torch.testing.assert_close(learner.as_module()(x), outputs(learner, x))


def test_a_class_for_each_pixel():
    y = IMAGES.argmax(1)
    learner = learner_of(vcl.Network(nn.Conv2d(3, 3, 1), own_head=True)).observe(IMAGES, y)
    assert (learner.predict(IMAGES, draws=3).labels == y).float().mean() > 0.85
    assert learner.as_module()(IMAGES).argmax(1).equal(learner.predict(IMAGES, draws=0).labels)


def test_a_language_model_learns_the_next_token():
    ids = (torch.arange(7)[:, None] + torch.arange(6)) % 7 + 1
    ids, model = ids.repeat(8, 1), ZOO["gpt-2"][0]()
    learner = learner_of(vcl.Network(model, own_head=True), 100, guide="kronecker")
    learner.observe(ids[:, :-1], ids[:, 1:])
    assert learner.predict(ids[:, :-1], draws=0).score(ids[:, 1:])["accuracy"] > 0.9
    assert learner.as_module().generate(ids[:1, :2], max_new_tokens=3).equal(ids[:1, :5])


@pytest.mark.parametrize("guide", ["normal", "kronecker"])
def test_a_loader_may_pad_each_batchs_labels_to_its_own_length(guide):
    def padded(rows):
        x, y = zip(*rows, strict=True)
        return pad_sequence(x, True), pad_sequence(y, True, -100)

    rows = [(x[real], y[real]) for x, y, real in zip(X, TAGS, IS_REAL, strict=True)]
    rows = sorted(rows * 3, key=lambda row: -len(row[1]))
    schedule = vcl.Schedule(epochs=2, batch_size=3, lr=0.02)
    learner = quick_learner(
        layers(), guide=guide, schedule=schedule, coreset=vcl.Coreset("random", 2)
    )
    learner.observe(DataLoader(rows, collate_fn=padded))
    assert learner.predict(X, draws=0).score(TAGS)["accuracy"] > 0.8


def test_a_tagger_as_a_pyro_model():
    model, guide = quick_learner(layers()).observe(X, TAGS).as_pyro()
    assert pyro.infer.Predictive(model, guide=guide, num_samples=2)(X)["y"].shape == (2, 96, 5)
    trace = pyro.poutine.trace(model).get_trace(X, TAGS)
    expected = -F.cross_entropy(trace.nodes["outputs"]["value"].mT, TAGS, reduction="sum")
    torch.testing.assert_close(trace.log_prob_sum(lambda name, _: name == "y"), expected)


def test_labels_that_do_not_match_the_positions_are_refused():
    tagger = quick_learner(layers()).observe(X, TAGS)
    for learner, y, message in [
        (quick_learner(layers()), TAGS[:, :4], r"shape \(4,\) for each row.* gives \(5, 12\)"),
        (quick_learner(layers()), X[..., 0], "likelihood=Gaussian"),
        (quick_learner(layers(), likelihood=vcl.OneHot()), TAGS.abs(), "one class a row"),
        (quick_learner(layers()).observe(X, CLASSES), TAGS, "As in the first task"),
        (tagger, CLASSES, "As in the first task"),
        (tagger, TAGS[:, :4], "As in the first task"),
        (tagger, TAGS.repeat(1, 2), "As in the first task"),
        (tagger, TAGS.clamp_min(-1), "-100 at a padded position"),
    ]:
        with pytest.raises(vcl.InputError, match=message) as caught:
            learner.observe(X, y)
        assert "Trace Shapes" not in str(caught.value)
