"""Dicts and tuples of tensors, sequences of several lengths, and ids."""

import pytest
import torch
from helpers import assert_same, quick_learner, snapshot
from networks import FLOATS, IDS, NETWORKS, Masked, Of, Y
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import pyro_vcl as vcl

PARTS = {"ids": IDS, "mask": IDS > 0}
ROWS = [({"ids": ids, "mask": ids > 0}, y) for ids, y in zip(IDS, Y, strict=True)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def test_a_dict_a_tuple_and_their_loaders_give_one_posterior():
    tuples = [((row["ids"], row["mask"]), y) for row, y in ROWS]
    forms = [(PARTS, Y), ((IDS.byte(), IDS > 0), Y), [DataLoader(ROWS)], [DataLoader(tuples)]]
    found = []
    for form in [*forms, [Stream()]]:
        torch.manual_seed(0)
        learner = quick_learner(Masked(), 2, coreset=vcl.Coreset("kcenter", budget=4))
        found.append(snapshot(learner.observe(*form).observe(*form).posterior))
    for other in found[1:]:
        assert_same(other, found[0])
    kept, _ = learner.memory["default"]
    assert_same(kept["mask"], kept["ids"] > 0)
    swapped = dict(reversed(PARTS.items()))
    assert_same(
        learner.predict(swapped, draws=2, seed=0).probs,
        learner.predict(PARTS, draws=2, seed=0).probs,
    )


def test_a_forward_of_one_argument_and_an_own_selector_get_the_dict():
    trunk = Of(
        lambda self, x: self.words(x["ids"]) * x["size"][:, None, None], words=Masked().words
    )
    coreset = vcl.Coreset(lambda x, y, count: x["size"].topk(count).indices, 2)
    x = {"ids": IDS, "size": torch.arange(24.0)}
    learner = quick_learner(trunk, 1, coreset=coreset).observe(x, Y)
    assert learner.memory["default"][0]["size"].tolist() == [23, 22]
    for wrong, message in [
        (IDS, "takes rows of shape"),
        ({"ids": IDS}, "takes rows of shape"),
        ({"ids": IDS, "size": x["size"][1:]}, r"one number of rows, not \[23, 24\]"),
        ({"ids": IDS, "size": x["size"] / 0}, r"Row 0 of x\['size'\] is not finite"),
    ]:
        with pytest.raises(vcl.InputError, match=message):
            learner.predict(wrong)


def test_a_tuple_of_rows_is_still_one_tensor():
    learner = quick_learner(nn.Linear(4, 2), 1).observe(tuple(FLOATS), Y)
    assert_same(learner.predict(tuple(FLOATS), seed=0).probs, learner.predict(FLOATS, seed=0).probs)


def test_sequences_may_change_their_length():
    longer = FLOATS.repeat(1, 2, 1)
    learner = quick_learner(NETWORKS["gru"][0](), 1, coreset=vcl.Coreset("random", budget=4))
    learner.observe(FLOATS, Y, "a").observe(longer, Y, "b")
    found = learner.predict(longer, "a", draws=0, keep_outputs=True).outputs[0]
    torch.testing.assert_close(found, learner.as_module("a")(longer))
    with pytest.raises(vcl.InputError, match="kept for one head need one shape"):
        learner.observe(longer, Y, "a")
    with pytest.raises(vcl.InputError, match=r"takes rows of shape \(3, 4\), not \(4, 3\)"):
        learner.predict(FLOATS.mT, "a")
    with pytest.raises(vcl.InputError, match="gives 12 features for these rows, and gave 6"):
        quick_learner(nn.Linear(4, 2), 1).observe(FLOATS, Y).predict(longer)


def test_a_loader_may_pad_each_batch_to_its_own_length():
    def padded(rows):
        ids, y = zip(*rows, strict=True)
        return pad_sequence(ids, batch_first=True), torch.stack(y)

    rows = [((1 + y).repeat(1 + number), y) for number, y in enumerate(Y)]
    schedule, trunk = (
        vcl.Schedule(epochs=8, batch_size=5, lr=0.05),
        nn.EmbeddingBag(3, 2, padding_idx=0),
    )
    learner = quick_learner(trunk, schedule=schedule, coreset=vcl.Coreset("random", 4))
    learner.observe(DataLoader(rows, collate_fn=padded))
    assert learner.predict(torch.tensor([[1], [2]])).labels.tolist() == [0, 1]


def test_a_network_that_fails_on_blank_rows_learns_and_loads():
    def forward(self, x):
        lengths = (x > 0.5).any(2).sum(1)
        return self.rnn(pack_padded_sequence(x, lengths, True, False))[1][0]

    trunk = Of(forward, rnn=nn.GRU(4, 2))
    quick_learner(trunk, 1).observe(FLOATS + 2, Y).save("model")
    with pytest.raises(vcl.InputError, match="failed on these rows") as caught:
        vcl.VCL.load("model", network=trunk).predict(0 * FLOATS)
    assert isinstance(caught.value.__cause__, RuntimeError)


@pytest.mark.parametrize("are_ids", [True, False])
def test_bytes_are_ids_only_if_an_embedding_looks_them_up(are_ids):
    seen = []

    def forward(self, x):
        seen.append(x)
        return self.words(x.long()) if are_ids else x[..., None] * self.words(torch.arange(3))

    learner = quick_learner(Of(forward, words=nn.Embedding(8, 2)), 1).observe(IDS.byte(), Y)
    learner.predict(IDS.byte(), draws=0)
    assert_same(seen[-1], IDS if are_ids else IDS / 255)


@pytest.mark.parametrize("guide", ["normal", "diagonal"])
def test_an_id_beyond_the_table_is_an_input_error(guide):
    learner = quick_learner(nn.Embedding(8, 2), 1, guide=guide).observe(IDS, Y)
    for use in (learner.predict, lambda x: learner.observe(x, Y)):
        with pytest.raises(vcl.InputError, match=r"range of any ids\.$") as caught:
            use(IDS + 3)
        assert isinstance(caught.value.__cause__, IndexError)


def test_run_tasks_takes_dicts():
    build, x = NETWORKS["dict"]
    tasks = [vcl.Task(name, train=(x, Y), test=(x, Y)) for name in "ab"]
    results = vcl.run_tasks(quick_learner(build()), tasks, draws=2, unseen=x)
    assert results["unseen_auroc"]["entropy"] == [0.5, 0.5] and len(tasks[0]) == len(Y)
