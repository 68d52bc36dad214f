"""Our network has the outputs and gradients of the user's own module, and so has `as_module`."""

import copy
import pickle

import pytest
import torch
from helpers import assert_same, quick_learner
from networks import FLOATS, Of, Y
from torch import nn
from zoo import ROWS, UNREPLACED, ZOO, RunningMean, checkpointed, scripted

import pyro_vcl as vcl
from pyro_vcl.networks.layers.substitute import Substitute
from pyro_vcl.networks.model import multi_head
from pyro_vcl.networks.model.trunk import Trunk
from pyro_vcl.networks.parts import Parts

pytestmark = pytest.mark.filterwarnings(
    "ignore:The batch norms", "ignore:.*deprecated", "ignore::pyro_vcl.errors.FitWarning"
)


def build(name):
    """In double precision, and with no weights at zero, which would hide a mistake."""
    torch.manual_seed(0)
    module = ZOO[name][0]().double()
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module


def doubled(x):
    if isinstance(x, dict):
        return {key: doubled(value) for key, value in x.items()}
    return x.double() if x.is_floating_point() else x


def features(module, x):
    output = module(**x) if isinstance(x, dict) else module(x)
    if not torch.is_tensor(output):
        output = output["logits" if "logits" in output else "pooler_output"]
    return output.flatten(1)


def as_in_a_step(module):
    """The manual's rule: what is frozen, and a shared batch norm, stay in evaluation mode."""
    for part in module.modules():
        parameters = list(part.parameters())
        is_frozen = parameters and not any(parameter.requires_grad for parameter in parameters)
        if is_frozen or isinstance(part, nn.BatchNorm2d):
            part.eval()
    return module


@pytest.mark.parametrize("name", ZOO)
def test_outputs_and_gradients_are_those_of_the_users_module(name):
    x = doubled(ZOO[name][1])
    learner = quick_learner(build(name), 1, prior="normal", init_epochs=0).observe(x, Y[:6])
    architecture = learner._state.architecture
    trunk = architecture.trunk
    rows = Parts(tuple(x.values()), tuple(x)) if isinstance(x, dict) else x
    assert trunk.unreplaced == UNREPLACED.get(name, [])

    for is_training in (True, False):
        theirs = as_in_a_step(build(name)) if is_training else build(name).eval()
        torch.manual_seed(1)
        expected = features(theirs, x)
        direction = torch.randn_like(expected)
        expected.backward(direction)

        model = multi_head.MultiHead(architecture, vcl.Posterior(), [])
        values = {site: each.initial.clone().requires_grad_() for site, each in trunk.sites.items()}
        torch.manual_seed(1)
        with Substitute(values), model.in_training(is_training):
            found = model.encode("default", rows)
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)
        ours = torch.autograd.grad(found, [*values.values()], direction, materialize_grads=True)

        # A module whose parameters hold torch's gradients gives those in the layout of our sites.
        for parameter in theirs.parameters():
            parameter.data = 0 * parameter.data if parameter.grad is None else parameter.grad
        laid_out = Trunk.of(vcl.Network(theirs), learner.device, trunk.unreplaced).sites
        gradients = [site.initial for site in laid_out.values()]
        torch.testing.assert_close(list(ours), gradients, atol=1e-5, rtol=1e-4)

    learner.save("model")
    loaded = vcl.VCL.load("model", network=build(name))
    predicted = learner.predict(x, draws=0, keep_outputs=True).outputs[0]
    assert predicted.dtype == torch.float64 and torch.get_default_dtype() == torch.float32
    assert_same(loaded.predict(x, draws=0, keep_outputs=True).outputs[0], predicted)
    with torch.no_grad():  # under which torch takes its fast paths
        torch.testing.assert_close(features(loaded.as_module(), x), predicted)


@pytest.mark.parametrize("guide", ["normal", "eigen", "kronecker"])
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_checkpoint_changes_no_fit(guide, is_reentrant):
    plain = checkpointed(is_reentrant)
    saving, plain.function = copy.deepcopy(plain), lambda m, x: m.block(m.block(m.first(x)))
    found = [quick_learner(each, guide=guide).observe(FLOATS, Y) for each in (plain, saving)]
    assert_same(*(learner.predict(FLOATS, draws=2).probs for learner in found))


def test_state_is_carried_through_tasks_and_no_prediction_moves_it():
    trunk = nn.Sequential(RunningMean(), nn.Linear(4, 2))
    learner = quick_learner(trunk, 20, init_epochs=0, coreset=vcl.Coreset("random", 2))
    learner.observe(0 * FLOATS + 3, Y, "a")
    first = learner.as_module(refine=False).trunk[0]
    torch.testing.assert_close(first.mean, torch.full((4,), 3.0))
    before = learner.predict(FLOATS, seed=0).probs
    assert_same(learner.predict(FLOATS, seed=0).probs, before)
    second = learner.observe(0 * FLOATS - 1, Y, "b").as_module("b", refine=False).trunk[0]
    torch.testing.assert_close(second.mean, torch.full((4,), -1.0))
    assert second.steps >= first.steps + 20 and trunk[0].steps == 0


def test_a_spectral_norm_follows_the_weights_as_they_are_learned():
    trunk = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    schedule = vcl.Schedule(epochs=150, lr=0.03)
    learner = vcl.VCL(trunk, prior="normal", guide="delta", schedule=schedule).observe(FLOATS, Y)
    weight = learner.as_module().trunk.weight.detach()
    assert float(torch.linalg.matrix_norm(weight, 2)) == pytest.approx(1, abs=0.05)


def test_a_saved_model_restores_the_weights_of_a_frozen_script():
    learner = quick_learner(scripted(), 1).observe(FLOATS, Y)
    learner.save("model")
    loaded = vcl.VCL.load("model", network=scripted())
    assert_same(loaded.predict(FLOATS).probs, learner.predict(FLOATS).probs)
    assert_same(loaded.as_module()(FLOATS), learner.as_module()(FLOATS))
    assert loaded.fixed() == ["1.0.weight", "1.0.bias"]
    with pytest.raises(vcl.InputError, match="'0' is compiled"):
        quick_learner(nn.Sequential(torch.jit.script(nn.Linear(4, 2))))


def test_a_frozen_script_may_be_the_whole_trunk():
    script = torch.jit.script(nn.Sequential(nn.Linear(4, 3), nn.Dropout()))
    learner = vcl.VCL(vcl.Network(script, frozen=[""]), guide="exact").observe(FLOATS, Y)
    predicted = learner.predict(FLOATS, draws=0, keep_outputs=True).outputs[0]
    torch.testing.assert_close(learner.as_module().head(script.eval()(FLOATS)), predicted)
    assert all(parameter.requires_grad for parameter in script.parameters())


def test_a_learner_with_replaced_layers_can_be_pickled():
    learner = quick_learner(ZOO["lstm"][0](), 1).observe(FLOATS, Y)
    assert_same(
        pickle.loads(pickle.dumps(learner)).predict(ROWS).probs, learner.predict(ROWS).probs
    )


class Counting(nn.Module):
    """Its state is no buffer, so no file could hold it."""

    steps = 0

    def forward(self, x):
        self.steps += self.training
        return x + self.steps


class Drifting(RunningMean):
    def forward(self, x):
        self.mean += 1
        return x - self.mean


def by_exact_class(self, x):
    return self.layer(x) * (2 if type(self.layer) is nn.Linear else 1)


def stops_gradient(self, x):
    return self.layer(x) if type(self.layer) is nn.Linear else self.layer(x.detach())


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (Counting(), "other outputs at '1' in evaluation"),
        (Drifting(), "changes '1.mean' as it predicts"),
        (Of(by_exact_class, layer=nn.Linear(4, 4)), "other outputs at '1' in training"),
        (Of(stops_gradient, layer=nn.Linear(4, 4)), "other gradients at '0.weight'"),
        (Of(lambda m, x: x @ next(m.parameters()), layer=nn.Linear(4, 4)), "fails at '1'"),
    ],
)
def test_what_our_copy_cannot_follow_is_refused_by_name(part, message):
    learner = quick_learner(nn.Sequential(nn.Linear(4, 4), part, nn.Linear(4, 2)))
    with pytest.raises(vcl.InputError, match=message):
        learner.observe(FLOATS, Y)


def test_a_network_whose_noise_we_draw_in_another_order_is_not_refused():
    layer = nn.TransformerEncoderLayer(4, 2, 6, 0.5, batch_first=True)
    rnn = Of(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(4, 4, 2, batch_first=True, dropout=0.5))
    learner = quick_learner(nn.Sequential(layer, rnn), 1).observe(FLOATS, Y)
    assert learner._state.architecture.trunk.unreplaced == []
