"""Categories and labels that differ only in letter case."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pyro_vcl as vcl
from pyro_vcl.experiments.folder import RunFolder
from pyro_vcl.experiments.monitor import Resources

pytestmark = pytest.mark.usefixtures("few_units")
UNWARNED = pytest.mark.filterwarnings("error:.*letter case")
MERGED = "'genotype', 'AA', 'Aa', 'aa' count as one category.*--categorical"
NETWORK = {"epochs": 25, "width": 16, "lr": 0.1}


def patients(seed, genotypes=("AA", "Aa", "aa")):
    random = np.random.default_rng(seed)
    genotype = random.choice(genotypes, 90)
    label = np.where(genotype == "aa", "affected", "clear")
    return pd.DataFrame({"genotype": genotype, "age": random.integers(20, 70, 90), "label": label})


def categories(model):
    [column] = [column for column in model.summary()["columns"] if column["name"] == "genotype"]
    return column["categories"]


def test_the_flag_keeps_them_apart_and_without_it_there_is_a_warning(cli):
    patients(0).to_csv("a.csv", index=False)
    assert "'AA', 'Aa', 'aa' count as one category" in cli("learn merged a.csv").stderr
    assert not cli("learn apart a.csv --categorical genotype").stderr
    assert json.loads(cli("evaluate apart a.csv --json").stdout)["accuracy"] == 1


@UNWARNED
@pytest.mark.parametrize("config", [None, NETWORK])
@pytest.mark.parametrize("dtype", ["object", "category", "string[pyarrow]"])
def test_a_saved_model_keeps_a_dataframes_spellings_apart(config, dtype):
    first, later = (patients(seed).astype({"genotype": dtype}) for seed in (0, 1))
    vcl.Model(categorical="genotype", config=config).learn(first).save("model")
    assert vcl.Model.load("model").learn(later).evaluate(patients(2))["accuracy"] == 1


@UNWARNED
def test_any_batch_with_several_spellings_is_warned_of_and_one_spelling_matches():
    model = vcl.Model().learn(patients(0, ["aa", "bb"]))
    assert model.evaluate(patients(1, ["aa", "bb"]).replace("aa", "AA"))["accuracy"] == 1
    for method in (model.predict, model.evaluate):
        with pytest.warns(UserWarning, match=MERGED):
            method(patients(2))
    with pytest.warns(UserWarning) as caught:
        model.learn(patients(2))
    assert any("count as one category" in str(warning.message) for warning in caught)
    assert categories(model) == ["aa", "bb"]


@UNWARNED
def test_a_column_that_comes_late_keeps_them_apart():
    model = vcl.Model().learn(patients(0).drop(columns="genotype"))
    model.save("model")
    model = vcl.Model.load("model", categorical="genotype").learn(patients(1), add_columns=True)
    assert categories(model) == ["AA", "Aa", "aa"]


@pytest.mark.filterwarnings("ignore:This batch surprises")
def test_batches_that_differ_only_in_case_are_merged_and_unlearned_apart():
    upper = patients(1, ["AA", "Aa"])
    lower = upper.assign(genotype=upper.genotype.str.lower())
    base = vcl.Model(categorical="genotype").learn(patients(0, ["aa", "bb"]))
    copies = [pickle.loads(pickle.dumps(base)).learn(batch) for batch in (upper, lower)]
    model = vcl.Model.merge(copies, base=base)
    assert categories(model) == ["aa", "bb", "AA", "Aa"]
    updates = model.unlearn(lower).summary()["updates"]
    assert ["unlearned" in update for update in updates] == [False, False, True]
    assert model.evaluate(patients(2))["accuracy"] == 1


@pytest.mark.parametrize("estimator", [vcl.VCLClassifier, vcl.VCLRegressor])
@UNWARNED
def test_an_estimator_keeps_them_apart_or_warns(estimator):
    x = patients(0).drop(columns="label")
    y = (x.genotype == "aa").astype(int)
    with pytest.warns(UserWarning, match=MERGED):
        assert estimator(random_state=0).fit(x, y).score(x, y) < 0.8
    model = estimator(categorical=["genotype"], random_state=0)
    assert model.partial_fit(x[:45], y[:45]).partial_fit(x[45:], y[45:]).score(x, y) > 0.99


@pytest.mark.filterwarnings("ignore:This batch surprises")
def test_categorical_labels_stay_apart_with_a_warning_wherever_they_meet():
    def batch(seed, name):
        frame = patients(seed, ["aa", "bb"])
        return frame.assign(label=frame.label.mask(frame.age > 60, name))

    base = vcl.Model(categorical="label").learn(patients(0, ["aa", "bb"]))
    copies = [pickle.loads(pickle.dumps(base)).learn(batch(1, name)) for name in ("old", "Old")]
    warning = "Letter case alone makes 'Old' a separate class"
    with pytest.warns(UserWarning, match=warning):
        merged = vcl.Model.merge(copies, base=base)
    assert merged.summary()["tasks"]["default"]["classes"] == ["affected", "clear", "old", "Old"]
    for method in (copies[0].evaluate, copies[0].learn):
        with pytest.warns(UserWarning, match=warning):
            method(batch(2, "Old"))
    with pytest.warns(UserWarning, match="Letter case alone"):
        estimator = vcl.VCLClassifier().fit([[0], [1]], ["old", "Old"])
    assert estimator.classes_.tolist() == ["Old", "old"]


@pytest.mark.filterwarnings("ignore:The labels")
@settings(max_examples=6, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from([str.upper, str.title, str.lower]), min_size=2, max_size=3),
    st.sampled_from(["object", "category", "string[pyarrow]"]),
    st.integers(30, 90),
)
def test_a_label_is_one_class_in_any_letter_case(spellings, dtype, rows):
    plain, model = vcl.Model(), vcl.Model()
    for seed, spell in enumerate(spellings):
        frame = patients(seed, ["aa", "bb"])[:rows]
        plain.learn(frame)
        model.learn(
            frame.assign(
                label=frame.label.mask(frame.age > 30, frame.label.map(spell)).astype(dtype)
            )
        )
    assert len(model.summary()["tasks"]["default"]["classes"]) == 2
    assert (
        model.evaluate(patients(9, ["aa", "bb"]))["nll"]
        == plain.evaluate(patients(9, ["aa", "bb"]))["nll"]
    )
    assert "unlearned" in model.unlearn(frame).summary()["updates"][-1]


def test_short_labels_that_differ_in_case_are_asked_about():
    with pytest.raises(vcl.InputError, match=r"'AA', 'Aa', 'aa' differ.*--categorical genotype"):
        vcl.Model("genotype").learn(patients(0))
    with pytest.warns(UserWarning, match="Letter case alone"):
        model = vcl.Model("genotype", categorical="genotype").learn(patients(0))
    assert model.summary()["tasks"]["default"]["classes"] == ["AA", "Aa", "aa"]


@pytest.mark.filterwarnings("ignore")
def test_a_run_keeps_them_apart_unless_it_was_trained_without(cli):
    def inputs():
        [task] = RunFolder(Path("run")).tasks(Resources())
        return task.train[0].shape[1]

    patients(0).to_csv("a.csv", index=False)
    cli("train --tasks a.csv --categorical genotype --epochs 1 --width 2 --out run")
    assert inputs() == 1 + 3
    versions = Path("run/versions.json")
    versions.write_text(json.dumps(json.loads(versions.read_text()) | {"format": 2, "reader": 2}))
    assert inputs() == 1 + 1
