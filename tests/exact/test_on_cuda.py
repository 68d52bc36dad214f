"""The exact head and the exact guide give on a GPU what they give on the CPU."""

import pickle

import pandas as pd
import pytest
import torch
from helpers import teach
from tables import customers, model_of

import pyro_vcl as vcl
from pyro_vcl.exact import head, sums
from pyro_vcl.networks.methods import conjugate

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def watch_devices(monkeypatch, *functions):
    """A set that gains a function's name and its first argument's device, at each call."""
    calls = set()

    def watch(module, name):
        function = getattr(module, name)

        def watched(tensor):
            calls.add((name, tensor.device.type))
            return function(tensor)

        monkeypatch.setattr(module, name, watched)

    for module, name in functions:
        watch(module, name)
    return calls


@needs_cuda
@pytest.mark.parametrize("regression", [False, True], ids=["classes", "quantities"])
@pytest.mark.parametrize("in_single_precision", [False, True], ids=["short", "long"])
def test_the_exact_head_on_cuda_predicts_as_on_the_cpu(
    monkeypatch, regression, in_single_precision
):
    if in_single_precision:
        monkeypatch.setattr(head, "MAX_DOUBLE_ROWS", 0)
    batches = [customers(seed, 500, regression) for seed in range(3)]
    unseen = customers(3, 3000 if in_single_precision else 100, regression)

    def predictions(device):
        model = model_of(*batches, forget="auto", device=device).unlearn(batches[-1])
        return pickle.loads(pickle.dumps(model)).predict(unseen).select_dtypes("number")

    expected = predictions("cpu")
    calls = watch_devices(monkeypatch, (sums, "symmetric"), (torch.linalg, "cholesky_ex"))
    tolerance = 1e-2 if in_single_precision else 1e-4
    pd.testing.assert_frame_equal(predictions("cuda"), expected, atol=tolerance, rtol=0)
    assert calls == {("symmetric", "cuda"), ("cholesky_ex", "cuda")}


@needs_cuda
def test_the_exact_guide_on_cuda_predicts_as_on_the_cpu(monkeypatch, digits):
    network, (x, _) = vcl.random_features(64, 200), digits[0].test

    def probabilities(device):
        learner = teach(vcl.VCL(network, guide="exact", device=device), [digits[0], digits[0]])
        return learner.predict(x, digits[0].head, draws=0).probs.cpu()

    expected = probabilities("cpu")
    calls = watch_devices(
        monkeypatch, (conjugate, "_gram"), (torch.linalg, "cholesky_ex"), (torch.linalg, "eigh")
    )
    torch.testing.assert_close(probabilities("cuda"), expected, atol=1e-3, rtol=0)
    assert calls == {("_gram", "cuda"), ("cholesky_ex", "cuda"), ("eigh", "cuda")}


def test_a_head_that_was_pickled_for_an_absent_gpu_runs_on_the_cpu(few_units):
    model = model_of(customers(0))
    expected, model._device = model.predict(customers(1)), "cuda:63"
    with pytest.warns(UserWarning, match="No GPU.*runs on the CPU instead"):
        copy = pickle.loads(pickle.dumps(model))
    pd.testing.assert_frame_equal(copy.predict(customers(1)), expected)
