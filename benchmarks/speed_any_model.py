"""The jobs of `Continual` for `speed.py`."""

import statistics
from collections.abc import Iterator
from functools import partial

import continual
import peers
import torch
from timing import Timing, clock

import pyro_vcl as vcl


def any_model(_device: torch.device, _only: str) -> Iterator[Timing]:
    """A logistic regression's stream, on the CPU."""
    if not peers.is_installed("numpyro"):
        return
    model, (x, y) = continual.stream("logistic", 0)
    learner, theirs = vcl.Continual(model), peers.NumPyroLogistic(x.shape[1])
    updates = learner.observe, theirs.observe
    first, *later = (
        [clock(partial(update, *batch)) for update in updates]
        for batch in zip(x.split(continual.ROWS), y.split(continual.ROWS), strict=True)
    )
    whole = vcl.Continual(model).observe(x, y).posterior
    for name, mean in {"Ours": learner.posterior.mean("weights"), "NumPyro": theirs.mean}.items():
        error = ((mean - whole.mean("weights")) / whole.stddev("weights")).abs().max()
        print(f"{name} ends up to {error:.2f} deviations from one fit to all the rows.")
    yield Timing("`Continual`, a first batch", "NumPyro, which compiles", *first, 0.5)
    seconds = map(statistics.median, zip(*later, strict=True))
    yield Timing("`Continual`, a later batch", "NumPyro, compiled", *seconds, 0.5)
