"""What `Continual` takes, keeps, hands back to Pyro, and refuses."""

from functools import partial
from itertools import product

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import assert_same, snapshot
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO, autoguide
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroParam, PyroSample

import pyro_vcl as vcl
from pyro_vcl.any_model import stages

X = torch.linspace(1, 3, 30)
Y = 2 * X + 0.3 * torch.sin(40 * X)


def line(x, *, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    offset = pyro.sample("offset", dist.Normal(0.0, 5.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Normal(offset + slope * x, noise), obs=y)


def fitted(model=line, **arguments):
    return vcl.Continual(model, **{"steps": 20} | arguments).observe(X, y=Y)


def guide_list(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(poutine.block(model, expose=["noise"])))
    guide.append(autoguide.AutoMultivariateNormal(poutine.block(model, hide=["noise"])))
    return guide


class Widened(autoguide.AutoNormal):
    def to_posterior(self, fit):
        moments = {name: self._get_loc_and_scale(name) for name in fit.model.active}
        return vcl.Posterior([vcl.Diagonal(n, m, 2 * s) for n, (m, s) in moments.items()])


LOW_RANK = partial(autoguide.AutoLowRankMultivariateNormal, rank=1)


@pytest.mark.parametrize(
    "guide",
    [autoguide.AutoNormal, "normal", "diagonal", LOW_RANK, "full", "delta", guide_list, Widened],
)
def test_each_guide_learns_and_a_loaded_learner_goes_on_like_an_unbroken_one(guide):
    learner = fitted(guide=guide)
    learner.save("model.safetensors")
    own = {"guide": guide} if guide in (guide_list, Widened) else {}
    loaded = vcl.Continual.load("model.safetensors", line, **own)
    assert_same(*(snapshot(each.observe(X, y=Y).posterior) for each in (loaded, learner)))
    assert learner.posterior.mean("slope") == pytest.approx(2, abs=0.15)
    assert learner.posterior.mean("noise").exp() == pytest.approx(0.21, abs=0.04)


@pytest.mark.parametrize("guide", ["normal", "full", LOW_RANK])
def test_the_model_and_the_guide_both_draw_from_the_posterior(guide):
    learner = fitted(guide=guide)
    q, (model, guide) = learner.posterior, learner.as_pyro()
    factor, correlation = q["slope"], 0.0
    if isinstance(factor, vcl.Joint):
        covariance = factor.distribution().covariance_matrix[0, 1]
        correlation = float(covariance / q.stddev("slope") / q.stddev("offset"))
        assert correlation < -0.8
    for source, (parallel, count) in product(({"guide": guide}, {}), ((True, 4000), (False, 150))):
        draws = Predictive(
            model, num_samples=count, parallel=parallel, **source, return_sites=[*q, "y"]
        )(X)
        assert draws["y"].shape == (count, 30)
        free = torch.stack([draws["slope"], draws["offset"], draws["noise"].log()]).view(3, -1)
        for site, values in zip(("slope", "offset", "noise"), free, strict=True):
            assert abs(values.mean() - q.mean(site)) < 4 * q.stddev(site) / count**0.5
            assert abs(values.std() / q.stddev(site) - 1) < 3 / count**0.5
        assert free.corrcoef()[0, 1] == pytest.approx(correlation, abs=3 / count**0.5)


@pytest.mark.parametrize("guide", ["normal", "full"])
def test_the_pair_works_with_pyros_own_tools_and_leaves_the_learner_alone(guide):
    learner = fitted(guide=guide)
    before, (model, guide) = snapshot(learner.posterior), learner.as_pyro()
    no_rows = X[:1], {"y": Y[:1]}
    kl = Trace_ELBO().loss(poutine.block(model, hide=["y"]), guide, no_rows[0], **no_rows[1])
    assert kl == pytest.approx(0, abs=1e-3)  # so the two are the same distribution
    relations = pyro.infer.inspect.get_model_relations(model, (X,), {"y": Y})
    assert set(relations["sample_sample"]["y"]) == {"slope", "offset", "noise"}

    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
    for _ in range(30):
        svi.step(X, y=Y + 1)
    assert guide.median()["offset"] > before["offset"][0] + 0.1
    assert_same(snapshot(learner.posterior), before)
    assert_same(learner.as_pyro()[1].median(X)["offset"], before["offset"][0])


def test_the_users_loss_and_optimizer_take_the_steps():
    particles, rates = [], []

    class Counting(Trace_ELBO):
        def loss_and_grads(self, *args, **kwargs):
            particles.append(self.num_particles)
            return super().loss_and_grads(*args, **kwargs)

    class Recording(torch.optim.Adam):
        def step(self):
            rates.append(self.param_groups[0]["lr"])
            super().step()

    optim = pyro.optim.ExponentialLR(
        {"optimizer": Recording, "optim_args": {"lr": 0.01}, "gamma": 0.5}
    )
    learner = fitted(steps=3, loss=Counting(num_particles=2), optim=optim).observe(X, y=Y)
    assert particles == [2] * 6
    assert rates[::3] == [0.01, 0.005, 0.0025] * 2  # of three parameters, and anew for each batch
    learner.save("model.safetensors")
    with pytest.raises(vcl.InputError, match=r"load\(path, model, loss=..., optim=...\)"):
        vcl.Continual.load("model.safetensors", line)


@pytest.mark.parametrize("guide", ["normal", "full"])
def test_vectorized_particles(guide):
    def model(y):
        with pyro.plate("pair", 2):
            pyro.sample("y", dist.Normal(normal("mean"), 1.0), obs=y)

    loss, y = Trace_ELBO(num_particles=16, vectorize_particles=True), torch.tensor([3.0, -3.0])
    learner = vcl.Continual(model, guide=guide, local=[], loss=loss, steps=20)
    q = learner.observe(y).observe(y).posterior
    torch.testing.assert_close(q.mean("mean"), 2 * y / 3, atol=0.15, rtol=0)
    torch.testing.assert_close(q.stddev("mean"), torch.full((2,), 3**-0.5), atol=0, rtol=0.2)


class Module(PyroModule):
    def __init__(self):
        super().__init__()
        self.slope = PyroSample(dist.Normal(0.0, 5.0))
        self.offset = torch.nn.Parameter(torch.tensor(0.5))
        self.noise = PyroParam(torch.tensor(0.5), dist.constraints.positive)

    def forward(self, x, y=None):
        mean = self.offset + self.slope * x + pyro.param("shift", torch.tensor(0.0))
        return pyro.sample("y", dist.Normal(mean, self.noise).to_event(1), obs=y)


def test_parameters_are_refitted_carried_and_saved_and_the_users_own_stay_as_they_are():
    module, state = Module(), torch.get_rng_state()
    with pytest.warns(UserWarning, match="'noise', 'offset', 'shift' have no posterior"):
        learner = fitted(module)
    assert_same((module.offset.item(), module.noise.item()), (0.5, 0.5))
    assert not list(pyro.get_param_store()) and torch.equal(torch.get_rng_state(), state)
    learner.save("model.safetensors")
    loaded = vcl.Continual.load("model.safetensors", Module(), steps=1).observe(X, y=Y)
    for each in (learner, loaded):
        pyro.clear_param_store()
        y = poutine.trace(each.as_pyro()[0]).get_trace(X).nodes["y"]["fn"]
        assert y.stddev[0].item() == pytest.approx(0.21, abs=0.04)
        assert (y.mean - 2 * X).abs().max() < 0.25


@pytest.mark.filterwarnings("ignore:The parameters")
def test_a_far_parameter_is_found_and_two_learners_can_share_a_module():
    module = Module()
    models = [vcl.Continual(module, steps=5).observe(X, Y + up).as_pyro()[0] for up in (0, 500)]
    means = [poutine.trace(models[n]).get_trace(X).nodes["y"]["fn"].mean for n in (0, 1, 0)]
    torch.testing.assert_close(means, [2 * X, 2 * X + 500, 2 * X], atol=0.3, rtol=0)


def test_a_fit_that_is_still_rising_says_so(monkeypatch):
    monkeypatch.setattr("pyro_vcl.any_model.warm_start.MAX_SEARCH_SIZE", 0)
    monkeypatch.setattr(stages, "STAGES", (2, 4))
    module = Module()
    module.offset.data += 50
    with pytest.warns(UserWarning) as caught:
        vcl.Continual(module).observe(X, Y)
    assert any("has not converged" in str(warning.message) for warning in caught)


def test_a_diverging_batch_changes_nothing():
    learner = fitted()
    learner.save("model.safetensors")
    wild = vcl.Continual.load("model.safetensors", line, optim=pyro.optim.SGD({"lr": 1e20}))
    with pytest.raises(vcl.DivergenceError, match="Batch 2 diverged at step 2 of 20"):
        wild.observe(X, y=Y)
    with pytest.raises(vcl.InputError, match=r"site 'y' has a NaN at \[0\]"):
        wild.observe(X, y=Y * torch.nan)
    assert_same(snapshot(wild.posterior), snapshot(learner.posterior))


def per_row(y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


def test_a_forgotten_or_misspelled_local_site_is_pointed_out():
    with pytest.warns(UserWarning, match="'z' has an entry for each observation"):
        learner = vcl.Continual(per_row, steps=1).observe(Y[:3])
    with pytest.raises(vcl.InputError, match=r"'z' had shape \(3,\).*local="):
        learner.observe(Y[:4])
    with pytest.warns(UserWarning, match="each observation"), pytest.warns(match="matches 'x'"):
        vcl.Continual(per_row, local=["x"], steps=1).observe(Y[:3])
    learner.save("model.safetensors")
    given = poutine.condition(lambda y: (normal("a"), per_row(y)), {"z": Y[:3]})
    with pytest.raises(vcl.InputError, match="'z' was latent in an earlier batch"):
        vcl.Continual.load("model.safetensors", given).observe(Y[:3])


def test_a_support_that_changes_between_batches_is_refused_after_a_load_too():
    def model(low):
        pyro.factor(
            "nothing", 0 * pyro.sample("share", dist.Uniform(low, low + 10).to_event(1)).sum()
        )

    low = torch.tensor([0.0, 100.0])
    vcl.Continual(model, steps=1).observe(low).save("model.safetensors")
    with pytest.raises(vcl.InputError, match="support of 'share' is not that of the earlier"):
        vcl.Continual.load("model.safetensors", model).observe(low.flip(0))


def normal(name):
    return pyro.sample(name, dist.Normal(0.0, 1.0))


def observed():
    pyro.sample("y", dist.Normal(normal("a"), 1.0), obs=torch.tensor(0.0))


def coin():
    return observed(), pyro.sample("coin", dist.Bernoulli(0.5))


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (coin, {}, "'coin' is discrete"),
        (coin, {"local": ["coin"], "loss": Trace_ELBO()}, "TraceEnum_ELBO"),
        (lambda: pyro.sample("n", dist.Poisson(1.0)), {"local": ["n"]}, "no finite list"),
        (lambda: line(X), {}, "observes nothing"),
        (lambda: line(X[:0], y=Y[:0]), {}, "'rows' is empty"),
        (observed, {"guide": autoguide.AutoNormal(observed)}, "Pass its class"),
        (poutine.reparam(observed, {"a": LocScaleReparam()}), {}, "Fix the centring"),
        (lambda: None, {}, "no continuous latent"),
        (lambda: normal("a") > 0.2 and normal("b"), {}, "reaches 'b' depends on a latent"),
        (lambda: pyro.sample("b", dist.Uniform(1e5 + normal("a"), 1e5 + 10)), {}, "support of 'b'"),
        (lambda: pyro.sample("v", dist.ProjectedNormal(torch.ones(2))), {}, "Reparameterize"),
        (lambda: [normal(f"a{i}") for i in pyro.plate("p", 2)], {}, "sequential plate"),
        (lambda: pyro.plate("p", 9, subsample=torch.arange(2)), {}, "given 2 of its 9 entries"),
        (lambda: line(X, y=Y), {"loss": TraceMeanField_ELBO()}, "Jacobian of 'noise'"),
        (observed, {"guide": "kronecker"}, "layers of a whole VCL network"),
        (observed, {"guide": "ewc"}, "layers of a whole VCL network"),
        (observed, {"guide": "exact"}, "VCL network only"),
        (observed, {"guide": autoguide.AutoIAFNormal}, "cannot become the next prior"),
        (observed, {"loss": Trace_ELBO}, "a Pyro loss"),
        (observed, {"optim": torch.optim.Adam}, "from pyro.optim"),
        (Module, {}, "a PyroModule's instance"),
    ],
)
def test_refusals(model, arguments, message):
    with pytest.raises(vcl.InputError, match=message):
        vcl.Continual(model, **arguments).observe()


def test_each_class_names_the_other_ones_files():
    fitted(steps=1).save("model.safetensors")
    with pytest.raises(vcl.InputError, match="holds a Continual, not a VCL"):
        vcl.VCL.load("model.safetensors")


def test_automeanfield_equals_autonormal_on_scalars_supports_and_plates():
    class Stock(autoguide.AutoNormal):
        scale_constraint = dist.constraints.positive

    for model in (lambda: line(X, y=Y), lambda: per_row(Y), lambda: normal("a")):
        losses = []
        for kind in (vcl.AutoMeanField, Stock):
            pyro.clear_param_store()
            torch.manual_seed(0)
            svi = SVI(model, kind(model), pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
            losses.append([svi.step() for _ in range(4)])
        assert losses[0] == pytest.approx(losses[1], rel=1e-5, abs=1e-5)
