"""The jobs of `VCL` for `speed.py`, on made-up rows. Each is timed on a second task."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import peers
import torch
from safetensors.torch import load_file, save_file
from sequences import GRU, Transformer
from timing import Call, Timing, clock, contest, synchronise
from torch import Tensor, nn

import pyro_vcl as vcl
from pyro_vcl.networks.coresets import kcenter

GUIDES = ("normal", "eigen", "kronecker")
ROUNDS, TURN = 7, 12  # a turn's steps, of which only some move the variances
MANY_ROWS = 256


class LSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(28, 128, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x.view(-1, 28, 28))[0][:, -1]


class Words(nn.Module):
    def __init__(self, ids: int) -> None:
        super().__init__()
        self.embedding, self.dense = nn.Embedding(ids, 64), nn.Linear(64, 64)

    def forward(self, ids: Tensor) -> Tensor:
        return self.dense(self.embedding(ids).mean(1)).relu()


def pixels(*shape: int) -> Callable[[int], Tensor]:
    return lambda rows: torch.randint(256, (rows, *shape), dtype=torch.uint8)


def words(ids: int) -> Callable[[int], Tensor]:
    return lambda rows: torch.randint(ids, (rows, 20))


class Kind(NamedTuple):
    """A network, its rows, and the highest ratios that we aim for."""

    network: Callable[[], nn.Module | vcl.Network]
    rows: Callable[[int], Tensor]
    step: float = 1.5
    prediction: float = 1.0
    guides: tuple[str, ...] = GUIDES
    batch: int = 256
    classes: int = 2


TWO_LAYERS = Kind(partial(vcl.mlp, 784, 256, 256), pixels(784))
CNN = Kind(partial(vcl.cnn, (3, 32, 32)), pixels(3, 32, 32), batch=64)
KINDS = {
    "dense": Kind(partial(vcl.mlp, 784, 256), pixels(784)),
    "small dense": Kind(partial(vcl.mlp, 20, 64), lambda rows: torch.randn(rows, 20)),
    "two dense": TWO_LAYERS,
    "100 classes": TWO_LAYERS._replace(classes=100, guides=GUIDES[::2]),
    "wide dense": Kind(partial(vcl.mlp, 784, 1024, 1024), pixels(784), guides=GUIDES[::2]),
    "cnn": CNN,
    "cnn of 10 classes": CNN._replace(classes=10, guides=GUIDES[2:]),
    "GRU": Kind(GRU, pixels(784), prediction=0.5),
    "LSTM": Kind(LSTM, pixels(784)),
    "transformer": Kind(Transformer, pixels(784), step=1.4),
    "50,000 ids": Kind(partial(Words, 50_000), words(50_000), step=1.0, guides=GUIDES[::2]),
    "500,000 ids": Kind(partial(Words, 500_000), words(500_000), step=1.0, guides=GUIDES[:1]),
}


def task(kind: Kind, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return kind.rows(rows).to(device), torch.arange(rows, device=device) % kind.classes


def as_plain(x: Tensor) -> Tensor:
    return x / 255 if x.dtype == torch.uint8 else x


@cache
def taught(kind: Kind, guide: str, device: torch.device) -> vcl.VCL:
    torch.manual_seed(0)
    learner = vcl.VCL(kind.network(), guide=guide, schedule=vcl.Schedule(epochs=1), device=device)
    return learner.observe(*task(kind, 512, device), head="first")


def learners(device: torch.device, only: str) -> Iterator[tuple[str, Kind, vcl.VCL]]:
    for name, kind in KINDS.items():
        for guide in kind.guides:
            if only in (label := f"{name}, `{guide}`"):
                yield label, kind, taught(kind, guide, device)


class _TimeIsUpError(Exception):
    pass


def step_seconds(
    learner: vcl.VCL, kind: Kind, rivals: Mapping[str, Call], **schedule: object
) -> list[float]:
    """A step of `observe`, and then of each rival. They take their turns from its `progress`."""
    learner, rounds, began = copy.deepcopy(learner), [], time.perf_counter()
    learner.schedule = vcl.Schedule(batch_size=kind.batch, **schedule)

    def take_turns(_phase: str, done: int, *_: object) -> None:
        nonlocal began
        if done % TURN:
            return
        synchronise()
        ours = (time.perf_counter() - began) / TURN
        rounds.append([ours, *(clock(rival, TURN) for rival in rivals.values())])
        if len(rounds) > ROUNDS:
            raise _TimeIsUpError
        began = time.perf_counter()

    with suppress(_TimeIsUpError):
        x, y = task(kind, peers.ROWS, learner.device)
        learner.observe(x, y, "second", allow_forgetting=True, progress=take_turns)
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def steps(device: torch.device, only: str) -> Iterator[Timing]:
    for label, kind, learner in learners(device, only):
        x, y = task(kind, kind.batch, device)
        plain = peers.adam(learner.as_module().requires_grad_().train(), as_plain(x), y)
        seconds = step_seconds(learner, kind, {"plain": plain})
        yield Timing(f"A step: {label}", "plain torch with Adam", *seconds, kind.step)


def rehearsal(device: torch.device, _only: str) -> Iterator[Timing]:
    """On two dense layers, where a task brings new classes to a shared head."""
    for guide in GUIDES[::2]:
        seconds = []
        for coreset in (vcl.Coreset("random", 200), None):
            learner = copy.deepcopy(taught(TWO_LAYERS, guide, device))
            learner.coreset = coreset
            x, y = task(TWO_LAYERS, 2000, device)
            seconds += step_seconds(learner.observe(x, y + 2, "second"), TWO_LAYERS, {})
        yield Timing(f"A step with rehearsal: `{guide}`", "one without", *seconds, 1.4)


def libraries(device: torch.device, only: str) -> Iterator[Timing]:
    """The default guide on two dense layers, beside other Bayesian libraries."""
    makers = {"stock Pyro": peers.stock_pyro}
    for module, make in {"tyxe": peers.tyxe, "posteriors": peers.posteriors_diag}.items():
        if peers.is_installed(module):
            makers[f"`{module}`"] = make
    widths, dense = (784, 256, 256, 2), TWO_LAYERS
    learner = taught(dense, "normal", device)
    for batch, precision in ((256, "full"), (256, "auto"), (4000, "auto")):
        x, y = task(kind := dense._replace(batch=batch), batch, device)
        rivals = {name: make(widths, as_plain(x), y) for name, make in makers.items()}
        ours, *theirs = step_seconds(learner, kind, rivals, precision=precision)
        job = f"A dense step of {batch:,} rows, precision `{precision}`"
        yield from (Timing(job, name, ours, t, 0.5) for name, t in zip(rivals, theirs, strict=True))
    if device.type == "cuda":
        replayed, ordinary = (
            step_seconds(learner, dense, {}, cuda_graph=replays)[0] for replays in (None, False)
        )
        yield Timing("A replayed step", "an ordinary one", replayed, ordinary, 0.2)
    x, y = task(dense, 10_000, device)
    ours, stock = partial(learner.predict, x), peers.stock_predictive(widths, as_plain(x))
    yield contest("Predicting 10,000 rows", ours, "Pyro's `Predictive`", stock, 0.5)
    ours, plain = partial(kcenter, x, y, 200), partial(peers.kcenter, x.cpu().numpy() / 255, 200)
    yield contest("K-center, 200 of 10,000 images", ours, "NumPy", plain, 0.5)


def laplace(device: torch.device, _only: str) -> Iterator[Timing]:
    """The Kronecker guide on two dense layers. Both take 517 steps, as it does by default."""
    if not peers.is_installed("laplace"):
        return
    x, y = task(TWO_LAYERS, peers.ROWS, device)
    blank = partial(vcl.VCL, TWO_LAYERS.network(), guide="kronecker", device=device)
    fit = partial(peers.laplace, (784, 256, 256, 2), as_plain(x), y, steps=517)
    yield contest("A task: `kronecker`", lambda: blank().observe(x, y), "laplace-torch", fit, 0.5)
    ours = partial(taught(TWO_LAYERS, "kronecker", device).predict, x[:MANY_ROWS])
    theirs = partial(fit(), as_plain(x[:MANY_ROWS]))
    yield contest(f"Predicting {MANY_ROWS} rows: `kronecker`", ours, "laplace-torch", theirs, 0.5)


def predictions(device: torch.device, only: str) -> Iterator[Timing]:
    @torch.no_grad()
    def passes(module: nn.Module, x: Tensor, count: int = 100) -> None:
        for _ in range(count):
            module(x)

    for label, kind, learner in learners(device, only):
        for rows, target in ((1, kind.prediction), (MANY_ROWS, 1.5)):
            x, _ = task(kind, rows, device)
            ours, plain = (
                partial(learner.predict, x),
                partial(passes, learner.as_module(), as_plain(x)),
            )
            job = f"Predicting {rows:,} row{'s' * (rows > 1)}: {label}"
            yield contest(job, ours, "100 plain forward passes", plain, target)
        if kind is KINDS["dense"]:
            ours = partial(learner.predict, x[:1], draws=0)
            plain = partial(passes, learner.as_module(), as_plain(x[:1]), 1)
            yield contest(f"One row, by the mean: {label}", ours, "one forward pass", plain, 10)


def files(device: torch.device, only: str) -> Iterator[Timing]:
    """Beside safetensors on the same tensors, with no checksum and no wait for the disk."""
    for label, kind, learner in learners(device, only):
        network = kind.network()
        parts = {"network": network} if isinstance(network, nn.Module) else {}
        with tempfile.TemporaryDirectory() as folder:
            learner.save(ours := Path(folder, "ours"))
            tensors = {name: each.clone() for name, each in load_file(ours).items()}
            plain = partial(save_file, tensors, Path(folder, "plain"))
            yield contest(f"Saving: {label}", partial(learner.save, ours), "safetensors", plain)
            load = partial(vcl.VCL.load, ours, device=device, **parts)
            plain = partial(lambda path: [each.clone() for each in load_file(path).values()], ours)
            yield contest(f"Loading: {label}", load, "safetensors", plain)
