import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from helpers import assert_same, quick_learner, snapshot, teach, watched

import pyro_vcl as vcl
from pyro_vcl.core.priors import normal_parameters
from pyro_vcl.networks.methods.svi import SVIMethod


def test_the_next_prior_is_the_posterior_and_neither_it_nor_an_idle_head_moves(digits):
    models = []
    learner = teach(quick_learner(guide=watched(vcl.AutoMeanField, models)), digits[:1])
    first, before, checks = learner.posterior, snapshot(learner.posterior), []

    def during_the_fit(*_):
        priors = {site: normal_parameters(p) for site, p in models[-1].priors.items()}
        assert list(priors) == ["trunk.0.weight", "heads.1.0.weight"]
        assert_same(priors["trunk.0.weight"], before["trunk.0.weight"])
        assert_same(priors["heads.1.0.weight"], (torch.zeros(7, 2), torch.ones(7, 2)))
        checks.append(True)

    learner.observe(*digits[1].train, "next", progress=during_the_fit)
    after = snapshot(learner.posterior)
    assert len(checks) == 9
    assert_same(snapshot(first), before)
    assert_same(after["heads.0.0.weight"], before["heads.0.0.weight"])
    assert not torch.equal(after["trunk.0.weight"][0], before["trunk.0.weight"][0])


def test_a_centred_prior_is_the_maximum_likelihood_start(digits):
    models, schedule = [], vcl.Schedule(epochs=3, objective="kl")
    guide = watched(vcl.AutoMeanField, models)
    learner = quick_learner(centre_prior=True, schedule=schedule, guide=guide)
    learner.observe(*digits[0].train)
    loc, scale = normal_parameters(models[-1].priors["trunk.0.weight"])
    assert loc.abs().mean() > 0.05
    torch.testing.assert_close(scale, torch.full_like(scale, np.exp(-4)))
    torch.testing.assert_close(learner.posterior.mean("trunk.0.weight"), loc, atol=1e-3, rtol=0)
    assert normal_parameters(models[-1].priors["heads.0.0.weight"])[1].unique() == 1


@pytest.mark.parametrize("start", ["posterior", "capped", "random"])
def test_where_a_fit_starts(digits, start):
    learner = teach(quick_learner(epochs=20), digits[:1])
    mean, stddev = snapshot(learner.posterior)["trunk.0.weight"]
    cap = float(stddev.min() + stddev.max()) / 2
    learner.schedule = vcl.Schedule(
        epochs=1, lr=1e-9, variances="adam", start=start, start_log_variance=2 * np.log(cap)
    )
    new_mean, new_stddev = snapshot(teach(learner, digits[1:2]).posterior)["trunk.0.weight"]
    assert stddev.min() < cap < stddev.max()
    expected = {"posterior": stddev, "capped": stddev.clamp_max(cap), "random": stddev * 0 + cap}
    torch.testing.assert_close(new_stddev, expected[start])
    assert torch.allclose(new_mean, mean, atol=1e-6) == (start != "random")


@pytest.mark.parametrize("method", ["random", "kcenter", "balanced"])
@pytest.mark.parametrize("amount", [{"size": 5}, {"budget": 13}, {"budget": 2}])
@pytest.mark.parametrize("heads", ["abc", "aaa"])
def test_the_recursion_and_the_coreset_partition_the_data(method, amount, heads, monkeypatch):
    learned, update = [], SVIMethod.update

    def rows(data):
        return [(head, int(n)) for head, (x, _) in data.items() for n in x[:, 0]]

    def spy(method, problem, *arguments, **options):
        learned.extend(rows(problem.data))
        return update(method, problem, *arguments, **options)

    monkeypatch.setattr(SVIMethod, "update", spy)
    coreset, seen = vcl.Coreset(method, **amount, use="refine"), []
    learner = quick_learner(vcl.mlp(1, 2), epochs=1, init_epochs=0, coreset=coreset)
    for task, head in enumerate(heads, 1):
        numbers = torch.arange(20) + 20 * task
        learner.observe(numbers[:, None], numbers % 2, head)
        seen += [(head, int(n)) for n in numbers]
        assert sorted(learned + rows(learner.memory)) == sorted(seen)
        assert len(rows(learner.memory)) == amount.get("budget", 5 * task)


def test_refinement_leaves_the_recursion_as_it_was(digits):
    refined, plain = (quick_learner(coreset=vcl.Coreset("random", 20)) for _ in "ab")
    for task in digits[:3]:
        before = snapshot(teach(refined, [task]).posterior)
        copy_ = refined.refine(task.head)
        assert not torch.equal(copy_.mean("trunk.0.weight"), before["trunk.0.weight"][0])
        assert_same(snapshot(refined.posterior), before)
        assert_same(snapshot(teach(plain, [task]).posterior), before)


def test_predictions_follow_a_change_of_refinement(digits):
    learner = teach(quick_learner(coreset=vcl.Coreset("random", 20)), digits[:1])
    x = digits[0].test[0]
    unrefined, first = (
        learner.predict(x, refine=False, seed=0).probs,
        learner.predict(x, seed=0).probs,
    )
    learner.refinement = replace(learner.refinement, epochs=5)
    assert not torch.equal(first, unrefined)
    assert not torch.equal(first, learner.predict(x, seed=0).probs)
    assert_same(unrefined, learner.predict(x, refine=False, seed=0).probs)


def test_a_seed_fixes_the_result_and_learners_do_not_disturb_each_other(digits):
    alone = snapshot(teach(quick_learner(seed=1), digits[:2]).posterior)
    with pyro.get_param_store().scope():
        pyro.param("heads.0.mine", torch.ones(1))
        state = torch.get_rng_state()
        first, second = quick_learner(seed=1), quick_learner(seed=2)
        for task in digits[:2]:
            for learner in (first, second):
                teach(learner, [task]).predict(task.test[0], task.head, draws=2)
        assert list(pyro.get_param_store().keys()) == ["heads.0.mine"]
        assert torch.equal(torch.get_rng_state(), state)
    assert pyro.distributions.util.is_validation_enabled()
    assert_same(snapshot(first.posterior), alone)
    assert not torch.equal(second.posterior.mean("trunk.0.weight"), alone["trunk.0.weight"][0])


def test_threads_and_copies_get_the_same_result(digits):
    learner = teach(quick_learner(), digits[:1])
    with ThreadPoolExecutor(3) as pool:
        copies = list(
            pool.map(teach, [copy.deepcopy(learner) for _ in range(3)], [digits[1:3]] * 3)
        )
    teach(learner, digits[1:3])
    for other in copies:
        assert_same(snapshot(other.posterior), snapshot(learner.posterior))


def test_a_prediction_does_not_depend_on_its_neighbours_or_its_chunk(digits, monkeypatch):
    learner, x = teach(quick_learner(vcl.mlp(64, 6, 6)), digits[:1]), digits[0].test[0]
    whole = learner.predict(x, draws=7, seed=0).probs
    monkeypatch.setattr("pyro_vcl.networks.model.architecture.CHUNK_FLOATS", 1)
    torch.testing.assert_close(learner.predict(x.flip(0), draws=7, seed=0).probs.flip(0), whole)
    torch.testing.assert_close(learner.predict(x[40:41], draws=7, seed=0).probs, whole[40:41])


def test_bytes_are_pixels_and_inputs_are_left_alone():
    pixels, y = torch.randint(256, (30, 64), dtype=torch.uint8), torch.arange(30) % 2
    floats = pixels / 255
    results = [
        snapshot(quick_learner(coreset=vcl.Coreset("kcenter", 4)).observe(x, y).posterior)
        for x in (pixels, floats, floats.double().numpy())
    ]
    assert_same(results[0], results[1])
    assert_same(results[0], results[2])
    assert torch.equal(floats, pixels / 255)


@pytest.mark.parametrize("head", ["new", "0/1"])
def test_a_diverging_fit_names_its_task_and_step_and_keeps_the_last_state(digits, head):
    learner = teach(quick_learner(), digits[:1])
    (x, y), good = digits[1].train, learner.schedule
    learner.schedule = replace(good, lr=1e20)
    with pytest.raises(vcl.DivergenceError, match=rf"Task 2 \('{head}'\) diverged at step 2 of 9"):
        learner.observe(x, y + 2, head, allow_forgetting=True)
    assert learner.heads == {"0/1": 2}
    learner.schedule = good
    unbroken = teach(quick_learner(), digits[:2])
    assert_same(snapshot(teach(learner, digits[1:2]).posterior), snapshot(unbroken.posterior))


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (torch.ones(4, 65), [0, 1, 0, 1], "takes 64 inputs, not 65"),
        (torch.ones(4), [0, 1, 0, 1], "one row for each example"),
        (torch.ones(0, 64), [], "at least one row"),
        (torch.ones(4, 64), [0, 1], "4 rows but y has 2"),
        (torch.ones(2, 64), [0.5, 1], "Gaussian"),
        (torch.ones(2, 64), [-1, 1], "from 0"),
        (torch.ones(2, 64), ["a", "b"], "VCLClassifier"),
        (torch.ones(2, 64), [0, 10**12], "class label 1000000000000"),
        (torch.tensor([[0.0], [torch.inf]]).expand(2, 64), [0, 1], "Row 1 of x"),
    ],
)
def test_bad_arrays(x, y, message):
    learner = quick_learner()
    with pytest.raises(vcl.InputError, match=message):
        learner.observe(x, y)
    assert learner.heads == {}


def test_predicting_needs_a_known_head(digits):
    learner, x = quick_learner(), digits[0].test[0]
    with pytest.raises(vcl.InputError, match="observe first"):
        learner.predict(x)
    teach(learner, digits[:2])
    with pytest.raises(vcl.InputError, match="several heads"):
        learner.predict(x)
    with pytest.raises(vcl.InputError, match="Did you mean '2/3'"):
        learner.predict(x, "2/4")


def test_the_callers_modes_and_settings_change_nothing(digits):
    def run():
        x, y = digits[0].train
        learner = quick_learner(coreset=vcl.Coreset("random", 5), guide="kronecker")
        learner.observe(x.clone(), y.numpy().astype(np.uint16)).save("model.safetensors")
        return vcl.VCL.load("model.safetensors").predict(x, draws=2).probs

    expected = run()
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert_same(run(), expected)
    with pyro.settings.context(module_local_params=True):
        assert_same(run(), expected)


def test_a_callback_may_predict_and_save_without_disturbing_its_fit(digits):
    quiet, learner = (
        teach(quick_learner(coreset=vcl.Coreset("random", 5)), digits[:1]) for _ in "ab"
    )
    x, seen = digits[0].test[0], []
    before = quiet.predict(x, draws=3, seed=0).probs

    def callback(*_):
        learner.save("model.safetensors")
        seen.append(learner.predict(x, draws=3, seed=0).probs)

    learner.observe(*digits[1].train, "2/3", progress=callback)
    assert_same(seen, [before] * 9)
    assert_same(snapshot(learner.posterior), snapshot(teach(quiet, digits[1:2]).posterior))
    assert vcl.VCL.load("model.safetensors").heads == {"0/1": 2}


def test_a_callback_that_teaches_the_learner_is_not_overwritten_in_silence(digits):
    learner = quick_learner(epochs=1, init_epochs=0)
    with pytest.raises(vcl.InputError, match="deepcopy"):
        learner.observe(*digits[0].train, "outer", progress=lambda *_: teach(learner, digits[1:2]))
    assert learner.heads == {"2/3": 2}


def test_a_refinement_is_not_reused_under_another_likelihood():
    x, coreset = torch.randn(30, 2), vcl.Coreset("random", 10)
    parts = {"guide": "exact", "likelihood": vcl.Gaussian(0.1), "coreset": coreset}
    learner = vcl.VCL(vcl.mlp(2), **parts).observe(x, x[:, 0])
    precisions = [
        q["heads.0.0.weight"].scale.pow(-2).sum() for q in (learner.posterior, learner.refine())
    ]
    learner.save("model.safetensors")
    noisier = vcl.VCL.load("model.safetensors", likelihood=vcl.Gaussian(1.0)).refine()
    gained = noisier["heads.0.0.weight"].scale.pow(-2).sum() - precisions[0]
    torch.testing.assert_close(100 * gained, precisions[1] - precisions[0], rtol=1e-2, atol=0)


def test_a_refinement_is_not_reused_under_another_guide(digits):
    learner = teach(quick_learner(coreset=vcl.Coreset("random", 5), point_scale=0.5), digits[:1])
    learner.refine()
    learner.save("model.safetensors")
    learner.guide = "delta"
    for model in (learner, vcl.VCL.load("model.safetensors", guide="delta")):
        assert model.refine().stddev("trunk.0.weight").unique().tolist() == [0.5]


def test_every_public_name_loads():
    assert [getattr(vcl, name).__name__ for name in vcl.__all__] == vcl.__all__
