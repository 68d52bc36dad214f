"""What text and photos have in common: their flags, and what a model can do with them."""

import pickle
from copy import deepcopy

import pytest
from content import COLOURS, TOPICS, photos, tickets

import pyro_vcl as vcl
from pyro_vcl.own_data.pretrained.hub import RECOMMENDED


def test_free_text_and_large_photos_get_told_of_their_flags(cli):
    tickets(0).to_csv("tickets.csv", index=False)
    assert "--text" in cli("learn text tickets.csv").stderr
    result = cli("learn image", photos("large", count=1, side=64), "--epochs 1 --width 2")
    assert f"--encoder {RECOMMENDED['image']}" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text mesage", "Did you mean 'message'"),
        ("--text message --ignore message", "both --text and --ignore"),
        ("--image message", f"Add --encoder {RECOMMENDED['image']}"),
        ("--ignore message --encoder TEXT", "Name one with --text"),
        ("--text message --encoder IMAGE", "Name one with --image"),
        ("--text message --image-size 64", "with an image --encoder"),
        ("--text message --image-size 2", "at least 16"),
        ("--text message --encoder ./absent", "no encoder's folder"),
        ("--text message --encoder a/b/c", "neither a folder nor a model"),
    ],
)
def test_mistaken_flags_are_refused(cli, encoders, flags, message):
    tickets(0).assign(n=range(60)).to_csv("data.csv", index=False)
    words = [encoders / word.lower() if word.isupper() else word for word in flags.split()]
    cli("learn model data.csv --device cpu", *words, fails=message)


@pytest.mark.parametrize("kind", ["n-grams", "text", "image"])
def test_unlearn_merge_suggest_and_pickles_work_on_content(encoders, kind):
    if kind == "image":
        groups = [["red", "green"], ["blue"], ["red", "blue"], COLOURS]
        batches, options = [photos(str(n), group, seed=n) for n, group in enumerate(groups)], {}
    else:
        groups = [["card", "loan"], ["app"], ["card", "app"], list(TOPICS)]
        batches, options = (
            [tickets(n, group) for n, group in enumerate(groups)],
            {"text": "message"},
        )
    first, north, south, test = batches
    base = vcl.Model(**options, encoder=() if kind == "n-grams" else encoders / kind).learn(first)
    copies = [pickle.loads(pickle.dumps(base)).learn(batch) for batch in (north, south)]
    merged, in_turn = vcl.Model.merge(copies, base=base), deepcopy(copies[0]).learn(south)

    def assert_alike(ours, theirs):
        ours, theirs = (model.predict(test).filter(like="probability") for model in (ours, theirs))
        assert (ours - theirs).abs().mean(axis=None) < 0.04

    assert_alike(merged, in_turn)
    assert_alike(merged.unlearn(north), copies[1])
    pool = test if kind == "image" else test.drop(columns="label")
    assert merged.suggest(pool, 4).row.nunique() == 4
