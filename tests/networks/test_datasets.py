"""`observe` on torch's datasets and loaders."""

import gc
import weakref

import pytest
import torch
from helpers import assert_same, quick_learner, snapshot
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import pyro_vcl as vcl


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.rows = zip(x.numpy(), y.tolist(), strict=True)  # it can be read only once

    def __iter__(self):
        return self.rows


SOURCES = {
    "dataset": TensorDataset,
    "loader": lambda *rows: DataLoader(TensorDataset(*rows), 7, shuffle=True, drop_last=True),
    "stream": Stream,
}
LEARNERS = {
    "plain": {},
    "k-center": {"coreset": vcl.Coreset("kcenter", 10)},
    "budget": {"coreset": vcl.Coreset("random", budget=30)},
    "own selector": {"coreset": vcl.Coreset(lambda x, y, n: x.sum(1).argsort()[:n], 10)},
    "eigen": {"guide": "eigen", "coreset": vcl.Coreset("balanced", 10)},
    "kronecker": {"guide": "kronecker", "coreset": vcl.Coreset("balanced", 10)},
    "ewc": {"guide": "ewc"},
    "replay": {"guide": "replay"},
    "full batch": {"schedule": vcl.Schedule(epochs=2, batch_size=None)},
    "exact": {"guide": "exact", "network": vcl.random_features(64, 20)},
    "augmented": {"augment": vcl.FlipsAndCrops((1, 8, 8))},
}


@pytest.mark.parametrize(
    ("source", "kind", "heads"),
    [*(("dataset", kind, "ab") for kind in LEARNERS), *((s, "budget", "aa") for s in SOURCES)],
)
def test_a_dataset_gives_the_result_of_the_same_rows_as_tensors(source, kind, heads, digits):
    results = []
    for wrap in (lambda *rows: rows, lambda *rows: [SOURCES[source](*rows)]):
        learner = quick_learner(**LEARNERS[kind])
        for task, head in zip(digits, heads, strict=False):
            learner.observe(*wrap(*task.train), head=head)
        results.append((snapshot(learner.posterior), snapshot(learner.refine("a")), learner.memory))
    assert_same(*results)


def test_a_loaders_sampler_collation_and_workers_are_used(digits):
    def halved(rows):
        x, y = torch.utils.data.default_collate(rows)
        return x / 2, y

    x, y = digits[0].train
    options = {"sampler": range(0, len(y), 2), "collate_fn": halved, "num_workers": 1}
    lazy = quick_learner(epochs=1).observe(DataLoader(TensorDataset(x, y), 5, **options))
    plain = quick_learner(epochs=1).observe(x[::2] / 2, y[::2])
    assert_same(snapshot(lazy.posterior), snapshot(plain.posterior))


class Counted(Dataset):
    """It makes each row when it is asked for, and notes the most that are alive as batches."""

    def __init__(self, rows):
        self.rows, self.alive, self.most = rows, weakref.WeakKeyDictionary(), 0

    def __len__(self):
        return self.rows

    def __getitem__(self, at):
        return torch.full((64,), at % 7 / 7), at % 2

    def collate(self, rows):
        x, y = torch.utils.data.default_collate(rows)
        self.alive[x.untyped_storage()] = len(x)
        if sum(self.alive.values()) > 1000:
            gc.collect()  # a step's trace is a cycle
        self.most = max(self.most, sum(self.alive.values()))
        return x, y


def test_the_rows_in_memory_are_a_few_batches_at_most(monkeypatch):
    monkeypatch.setattr("pyro_vcl.networks.model.architecture.CHUNK_FLOATS", 16 * 256)
    dataset = Counted(2500)
    learner = quick_learner(epochs=1, guide="kronecker", coreset=vcl.Coreset("kcenter", 5))
    learner.observe(DataLoader(dataset, collate_fn=dataset.collate))
    assert 0 < dataset.most <= 1024


def test_a_datasets_own_transforms_run_again_in_each_epoch_and_follow_the_seed(digits):
    class Noisy(TensorDataset):
        def __getitem__(self, at):
            x, y = super().__getitem__(at)
            noise = torch.rand(())
            drawn.extend([float(noise)] * (at == 0))
            return x + noise, y

    runs = []
    for _ in range(2):
        runs.append(drawn := [])
        quick_learner(epochs=3).observe(Noisy(*digits[0].train))
    assert runs[0] == runs[1] and len(set(runs[0])) > 3


def test_unusable_datasets_are_refused_before_anything_is_learned(digits):
    class Fickle(TensorDataset):
        def __getitem__(self, at):
            return self.tensors[0][at], torch.randint(2, ())

    x, y = digits[0].train
    learner, rows = quick_learner(), TensorDataset(x, y)
    for arguments, message in [
        ((x,), "Give the targets"),
        ((rows, "head"), "Drop y"),
        ((TensorDataset(x),), "must be a pair"),
        ((TensorDataset(x[:0], y[:0]),), "no rows"),
        ((Stream(x[:0], y[:0]),), "no rows"),
        ((TensorDataset(x.index_fill(0, torch.tensor(260), torch.nan), y),), "Row 260 of x"),
        ((DataLoader(rows, sampler=[0, 1, 1]),), "twice"),
        ((Fickle(x, y),), "another target"),
    ]:
        with pytest.raises(vcl.InputError, match=message):
            learner.observe(*arguments)
    assert not learner.heads


def test_a_dataset_of_pictures_names_the_transform_that_it_lacks():
    from torchvision.datasets import FakeData

    with pytest.raises(vcl.InputError, match="ToTensor"):
        quick_learner().observe(FakeData(4, (1, 8, 8)))


def test_a_streams_last_rows_are_not_dropped_and_predict_says_what_it_takes(digits):
    x, y = digits[0].train
    learner = quick_learner().observe(loader := DataLoader(Stream(x, y), 100, drop_last=True))
    assert_same(snapshot(learner.posterior), snapshot(quick_learner().observe(x, y).posterior))
    with pytest.raises(vcl.InputError, match="Only observe"):
        learner.predict(loader)
