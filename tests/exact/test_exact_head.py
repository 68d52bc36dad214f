"""The exact head's maths, against brute force on the rows that it does not keep."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from tables import customers, model_of

import pyro_vcl as vcl
from pyro_vcl.exact import basis, evidence, quantities
from pyro_vcl.exact.evidence import Prior
from pyro_vcl.exact.head import Head
from pyro_vcl.exact.link import Link, Pool
from pyro_vcl.exact.records import priority_sample
from pyro_vcl.exact.solver import Solution, leave_one_out
from pyro_vcl.exact.sums import Sums
from pyro_vcl.own_data.encoders.matrix import Encoded
from pyro_vcl.own_data.readers.cells import Cells
from pyro_vcl.own_data.readers.frames import from_frame

pytestmark = pytest.mark.usefixtures("doubles")


def regression(rows=30, features=5, weights=None):
    phi = torch.randn(rows, features) + 1
    y = 3 + 2 * phi[:, :1] + torch.randn(rows, 1)
    weights = torch.ones(rows) if weights is None else weights
    chunks = zip(*(t.split(7) for t in (with_ones(phi), y, weights)), strict=True)
    sums = Sums.empty().padded(features + 1, 1).plus_rows(chunks)
    return phi, y, sums


def with_ones(phi):
    return torch.nn.functional.pad(phi, (1, 0), value=1.0)


def centred(sums):
    return sums.centred(slice(1, None), slice(None))


def ridge(phi, y, weights, variances):
    """The posterior's mean and covariance, with a flat prior on the intercept."""
    design, penalty = with_ones(phi), torch.cat([torch.zeros(1), 1 / variances]).diag()
    covariance = (design.T * weights @ design + penalty).inverse()
    return covariance @ design.T * weights @ y, covariance


def test_the_posterior_and_left_out_rows_are_those_of_weighted_ridge_regression():
    weights, variances = 50 * torch.rand(30), torch.rand(5)
    phi, y, sums = regression(weights=weights)
    solution, relative = (
        Solution(centred(sums), variances),
        weights * weights.sum() / (weights @ weights),
    )
    mean, covariance = ridge(phi, y, relative, variances)
    new = with_ones(torch.randn(4, 5))
    torch.testing.assert_close(solution.mean(new[:, 1:]), new @ mean)
    torch.testing.assert_close(solution.leverage(new[:, 1:]), (new @ covariance @ new.T).diagonal())

    found = leave_one_out(y - solution.mean(phi), solution.leverage(phi), sums.relative(weights))
    for row, (residual, leverage) in enumerate(zip(*found, strict=True)):
        others, own = torch.arange(30) != row, with_ones(phi)[row]
        mean, covariance = ridge(phi[others], y[others], relative[others], variances)
        torch.testing.assert_close(residual, y[row] - own @ mean)
        torch.testing.assert_close(leverage, own @ covariance @ own)


@pytest.mark.parametrize("selects_columns", [False, True])
def test_tuning_finds_the_peak_of_the_rows_marginal_likelihood(monkeypatch, selects_columns):
    monkeypatch.setattr(evidence, "TOLERANCE", 1e-9)
    monkeypatch.setattr(evidence, "MAX_TRIALS", 200)
    phi, y, sums = regression()
    groups = [["kind", "linear:used"]] + [["kind", "linear:idle"]] * 4
    prior = Prior(groups, torch.full((5,), 0.3), selects_columns=selects_columns)
    contrasts = np.linalg.svd(np.ones((1, 30)))[2][1:]  # they do not depend on the intercept

    def penalty(scale):
        if selects_columns and scale > 0:
            student = stats.t(2, scale=0.8 * 1.5**0.5)  # with the Normal's curvature at zero
            return student.logpdf(0) - student.logpdf(scale)
        return (scale / (0.8 if selects_columns else 1)) ** 2 / 2

    def loss(parameters):
        kind, used, idle, noise = parameters
        variances = 0.3 * np.exp(kind + np.array([used, *[idle] * 4]))
        x = contrasts @ phi.numpy()
        covariance = np.exp(noise) * (np.eye(29) + x * variances @ x.T)
        fit = stats.multivariate_normal(cov=covariance).logpdf(contrasts @ y[:, 0].numpy())
        return (kind / 3) ** 2 / 2 + penalty(used) + penalty(idle) - fit

    scales, _ = prior.tune(centred(sums), {})
    assert list(scales.values()) == pytest.approx(optimize.minimize(loss, [0] * 4).x[:3], abs=0.01)
    assert scales["linear:used"] > scales["linear:idle"] + 1


def test_a_long_batch_in_single_precision_predicts_as_in_double(monkeypatch):
    x = np.random.default_rng(0).normal(size=(3000, 2))
    y = 1e6 + x[:, 0] * x[:, 1] + np.random.default_rng(1).normal(0, 0.1, 3000)
    double = vcl.VCLRegressor(random_state=0).fit(x, y).predict(x[:50])
    monkeypatch.setattr("pyro_vcl.exact.head.MAX_DOUBLE_ROWS", 10)
    single = vcl.VCLRegressor(random_state=0).fit(x, y).predict(x[:50])
    assert 0 < np.abs(single - double).max() < 0.01


def awkward_batch(random, rows, number):
    """Each column may be constant, empty, far from earlier batches, or have new categories."""

    def numbers():
        values = random.normal(random.choice([0, 40, -7]), random.choice([0, 1, 30]), rows)
        return np.where(random.random(rows) < random.choice([0, 0, 0.3, 1]), np.nan, values)

    days = random.integers(0, random.choice([1, 20, 900]), rows)
    frame = pd.DataFrame({"steady": random.normal(size=rows), "a": numbers(), "b": numbers()})
    frame["shop"] = [f"s{n}" for n in random.integers(0, random.choice([1, 3, 20]), rows)]
    days = np.where(number > 0 and random.random() < 0.3, np.nan, days)
    frame["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    return frame.assign(
        **{name: numbers() for name in ["late"] * (number > 0)}, y=random.normal(size=rows)
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=15)
@given(st.integers(0, 10**6), st.lists(st.sampled_from([1, 2, 25]), min_size=2, max_size=4))
def test_however_the_schema_grows_the_sums_are_those_of_the_final_features(seed, sizes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(basis, "UNITS_FOR_A_COLUMN", 10)
        patch.setattr("pyro_vcl.own_data.encoders.features.MAX_NAMED_CATEGORIES", 5)
        random, model, encoded = np.random.default_rng(seed), vcl.Model("y", regression=True), []
        for number, rows in enumerate(sizes):
            frame = awkward_batch(random, rows, number)
            schema = model.learn(frame, add_columns=True)._model.schema
            x = Encoded(schema, schema.read(from_frame(frame), Cells()), rows)[:].numpy()
            encoded.append(pd.DataFrame(x, columns=[source.name for source in schema.inputs]))
    head = model._model.learner.heads["default"]
    x = pd.concat(encoded).reindex(columns=[source.name for source in schema.inputs]).fillna(0)
    features = head.basis(head.basis.aligned(torch.tensor(x.to_numpy(float)), schema.inputs)[:])
    torch.testing.assert_close(head.sums.gram, features.T @ features, rtol=1e-9, atol=1e-9)
    assert np.isfinite(model.predict(frame).to_numpy()).all()


def test_old_rows_are_encoded_as_they_were_after_the_schema_has_grown():
    old = pd.DataFrame({"flat": 5.0, "x": [1.0, 2.0, 4.0], "shop": list("bbc"), "y": [0, 1, 0]})
    new = pd.DataFrame({"flat": [7, 9], "x": [np.nan, 90], "shop": ["a", None], "y": [1, 0]})

    def encoded(model):
        schema = model._model.schema
        x = Encoded(schema, schema.read(from_frame(old), Cells()), 3)[:].numpy()
        return pd.DataFrame(x, columns=[source.name for source in schema.inputs])

    model = vcl.Model().learn(old)
    before, after = encoded(model), encoded(model.learn(new))
    assert after.shape[1] == before.shape[1] + 3
    pd.testing.assert_frame_equal(
        after, before.reindex(columns=after.columns, fill_value=0), check_dtype=False
    )


def test_features_stop_growing_at_their_limit(monkeypatch):
    monkeypatch.setattr(basis, "MAX_FEATURES", 340)
    random, model = np.random.default_rng(0), vcl.Model("y", regression=True)
    for number in range(12):
        x = 3.0**number * (1 + random.random(40))
        model.learn(
            pd.DataFrame(
                {"x": x, "shop": [f"s{number}-{n % 8}" for n in range(40)], "y": np.log(x)}
            )
        )
    assert 330 < len(model._model.learner.heads["default"].basis) <= 340


def test_thinning_keeps_weighted_sums():
    weights, values = torch.rand(500) ** 3, torch.randn(500) + 1
    estimates = []
    for seed in range(400):
        places, kept = priority_sample(weights, weights.sqrt(), 50, [0, seed])
        estimates.append(float(kept @ values[places]))
    assert len(places) == 50
    assert np.mean(estimates) == pytest.approx(
        float(weights @ values), abs=3 * stats.sem(estimates)
    )


def test_the_link_recovers_the_logit_scale_that_drew_the_labels():
    outputs = torch.randn(20_000, 3) * 0.3 + 1 / 3
    truth = (7 * outputs).softmax(1)
    link = Link(torch.full((3,), 1 / 3), spread=0.3, floor=1e-5)
    fitted = link.fit(outputs, torch.multinomial(truth, 1)[:, 0], torch.ones(20_000))
    assert (link.probabilities(outputs, fitted) - truth).abs().max() < 0.03


def test_a_sure_second_fit_overrules_the_full_one_only_for_a_rare_class():
    def chance_of_second_class(rows):
        counts = torch.tensor([1000.0, rows])
        shares = counts / counts.sum()
        variances = shares * (1 - shares)
        pool = Pool(shares, 0.1, 1e-3, counts=counts, variances=variances, residuals=variances / 10)
        undecided_then_sure = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[1.0, 0.0]])
        return pool.logits(torch.cat(undecided_then_sure, 1), [1, 0, 1, 0.2, 0, 0]).softmax(1)[0, 1]

    assert chance_of_second_class(1000) > 0.1 and chance_of_second_class(5) < 1e-6


def test_students_quantiles():
    shares = torch.linspace(0.001, 0.999, 50)
    assert quantities._student_quantiles(shares).numpy() == pytest.approx(stats.t.ppf(shares, 4))


@pytest.mark.parametrize("power", [1, 0.5, 0])
def test_the_evidence_finds_the_power_that_makes_the_noise_even(power):
    x, noise = np.random.default_rng(0).uniform(-1, 1, (2, 600))
    even = 2 + 1.5 * x + 0.3 * noise
    y = even ** (1 / power) if power else np.exp(even)
    head = vcl.VCLRegressor(random_state=0).fit(x[:, None], y).learner_
    assert quantities.POWERS[head.power] == power


@pytest.mark.parametrize("regression", [False, True])
def test_a_long_file_gets_the_predictions_of_its_rows_alone(regression):
    model, test = model_of(customers(0, 500, regression)), customers(1, 2100, regression, shift=0.5)
    long, short = model.predict(test)[:50], model.predict(test[:50])
    pd.testing.assert_frame_equal(long, short, rtol=1e-3, atol=1e-5)


@pytest.mark.usefixtures("few_units")
@pytest.mark.parametrize("regression", [False, True])
def test_small_batches_seldom_tune_the_prior_and_predict_as_if_each_had(monkeypatch, regression):
    test = customers(99, 300, regression)

    def stream():
        model = model_of(*(customers(n, 10 if n else 1000, regression) for n in range(13)))
        return model, model.predict(test)["prediction" if regression else "probability_stay"]

    tunings, tuned = [], Head.tuned
    monkeypatch.setattr(Head, "tuned", lambda *args: tunings.append(1) or tuned(*args))
    model, seldom = stream()
    assert 2 + 2 <= len(tunings) <= 2 + 3  # the first batch takes two
    model.save("model")
    pd.testing.assert_frame_equal(vcl.Model.load("model").predict(test), model.predict(test))
    monkeypatch.setattr(Head, "with_tuning_of", lambda *_: None)
    assert np.abs(seldom - stream()[1]).mean() < 0.005


@pytest.mark.usefixtures("few_units")
@pytest.mark.parametrize("change", [{"y": "rare"}, {"shop": "new"}, {"w": 100.0}])
def test_a_small_batch_that_counts_for_much_tunes_the_prior(monkeypatch, change):
    first = customers(0, 1000).assign(w=1.0)
    model, tunings, tuned = (
        model_of(first.assign(y=["rare", *first.y[1:]]), weight="w"),
        [],
        Head.tuned,
    )
    monkeypatch.setattr(Head, "tuned", lambda *args: tunings.append(1) or tuned(*args))
    model.learn(customers(1, 2).assign(w=1.0))
    assert not tunings
    model.learn(customers(2, 2).assign(w=1.0).assign(**change))
    assert tunings
