"""What the exact heads for classes and for quantities share."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import InputError
from .basis import PRIOR_FACTORS, Basis
from .evidence import Choice, Prior, Scales, every_target
from .inputs import Input
from .matrix import CHUNK_ROWS, Matrix, Mixtures, Rearranged, chunks_of, counted_chunks_of
from .records import MAX_RECORDS, Sample, priority_sample, sampled_records
from .solver import Solution
from .sums import CPU, Centred, Chunk, Sums

# A longer batch takes its products in single precision, a chunk at a time, at twice the speed.
MAX_DOUBLE_ROWS = 8192
# Passing events can explain this much variance beside the noise's, so no weaker trend is trusted.
LEAST_TREND = 0.05
ROUNDING = 1e-11  # a difference of sums is noise, if it is less than this share of them
LEAST_RECORD_WEIGHT = 1e-6
TUNING_GROWTH = 0.05  # small batches tune the prior each time that the rows grow by this share
HALF_NOVEL = 4.0  # a row this many times as strange as is usual has a novelty of 0.5


@dataclass(frozen=True)
class Rows:
    """A batch: `x` is aligned with the basis, and `source` tells it from all others."""

    x: Matrix
    targets: Tensor
    weights: Tensor
    source: int

    def chunks(self, features: Callable[[Tensor], Tensor]) -> Iterator[Chunk]:
        parts = (tensor.split(CHUNK_ROWS) for tensor in (self.targets, self.weights))
        return zip(map(features, _in_chunks(self.x, MAX_DOUBLE_ROWS)), *parts, strict=True)


class NothingLeftError(InputError):
    """Without a batch, the sums would hold no more than rounding errors."""

    def __init__(self) -> None:
        super().__init__(
            "That batch outweighs the others so far that rounding has erased them. Go back to a "
            "copy of the model from before it, or learn the other batches again."
        )


def _in_chunks(x: Matrix, most_in_double: int) -> Iterator[Tensor]:
    dtype = torch.float64 if len(x) <= most_in_double else torch.float32
    return (chunk.to(dtype) for chunk in counted_chunks_of(x))


@dataclass(frozen=True)
class Head:
    """One task's posterior. It is a value: learning a batch returns a new head.

    Attributes:
        scales: The prior's log-scales, by group of features.
        records: A sample of leave-one-out errors, as `records.py` describes.
        sources: The batch of each record.
        novelties: The novelty that each record's row had when it was left out, or else NaN.
        mean_leverage: Over all the rows learned, or 0 if it has not been measured.
        ledger: Each batch in turn, and the share of its evidence that has not been forgotten.
        gradients: The recent sizes of the scales' gradients, if each next batch tunes the prior.
            `None` if the evidence does.
        device: Where features are made, multiplied and solved for. The fields stay on the CPU.
        selects_columns: As for `Prior`.
    """

    basis: Basis
    sums: Sums = field(default_factory=Sums.empty)
    scales: Scales = field(default_factory=dict)
    records: Tensor = field(default_factory=lambda: Sums.empty().gram)
    sources: Tensor = field(default_factory=lambda: Sums.empty().squares.long())
    ledger: Mapping[int, float] = field(default_factory=dict)
    gradients: Scales | None = None
    device: torch.device = CPU
    novelties: Tensor = field(default_factory=lambda: Sums.empty().squares)
    mean_leverage: float = 0.0
    selects_columns: bool = False

    @cached_property
    def solution(self) -> Solution:
        data = self.centred()
        return self.prior(self.basis.groups, data).solve(data, self.scales)

    def centred(self) -> Centred:
        """The regression whose posterior predicts."""
        return self.sums.centred(slice(1, None), slice(None))

    def features(self, x: Tensor) -> Tensor:
        """Of rows that are aligned with the basis, on the head's device."""
        return self.basis(x.to(self.device))

    def prior(self, groups: list[list[str]], data: Centred) -> Prior:
        return Prior(groups, _base_variances(groups, data), self.device, self.selects_columns)

    def with_batch(
        self, x: Matrix, inputs: Sequence[Input], targets: Tensor, weights: Tensor, source: int
    ) -> tuple[Self, Rows]:
        """This head with a batch in its sums, and the batch as its new basis takes it."""
        basis = self.basis.grown(x, inputs, self.sums.rows)
        head = replace(self, basis=basis, ledger={**self.ledger, source: 1.0})
        rows = Rows(basis.aligned(x, inputs), targets, weights, source)
        sums = self.sums.padded(len(basis), targets.shape[1])
        return replace(head, sums=sums.plus_rows(rows.chunks(head.features), self.device)), rows

    def without_batch(
        self, x: Matrix, inputs: Sequence[Input], y: Tensor, weights: Tensor, source: int
    ) -> Self:
        """With a batch out of its sums and its records. Its features stay, with no evidence."""
        rows = Rows(self.basis.aligned(x, inputs), self.targets(y), weights, source)
        blank = Sums.empty().padded(*self.sums.cross.shape)
        own = blank.plus_rows(rows.chunks(self.features), self.device)
        sums = self.sums - own.times(self.ledger[source])
        is_left = sums.gram.diagonal() > ROUNDING * self.sums.gram.diagonal()
        if not is_left[0] or sums.squared_weights < ROUNDING * self.sums.squared_weights:
            raise NothingLeftError
        sums.gram.mul_(is_left).mul_(is_left[:, None])
        sums.cross.mul_(is_left[:, None])
        ledger = {other: share for other, share in self.ledger.items() if other != source}
        scales = self.scales if self.gradients else {}  # the evidence must not start from there
        head = replace(self, sums=sums, ledger=ledger, scales=scales)
        return head.only_records(self.sources != source)

    def narrowed(self) -> Self:
        """Without the ranges that only an unlearned batch reached. If any go, fit it again."""
        basis, kept = self.basis.narrowed(self.sums.gram.diagonal() > 0)
        return self if len(basis) == len(self.basis) else self._with_features(basis, kept)

    def within(self, inputs: Sequence[Input]) -> Self:
        """Without other inputs, which must be zero in every row. If any go, fit it again."""
        basis, kept = self.basis.within(inputs)
        if basis.inputs == self.basis.inputs:
            return self
        gone = set(chain(*self.basis.groups)) - set(chain(*basis.groups))
        scales = {k: v for k, v in self.scales.items() if k not in gone}
        sizes = self.gradients and {k: v for k, v in self.gradients.items() if k not in gone}
        return replace(self._with_features(basis, kept), scales=scales, gradients=sizes)

    def _with_features(self, basis: Basis, kept: list[int]) -> Self:
        sums = replace(self.sums, gram=self.sums.gram[kept][:, kept], cross=self.sums.cross[kept])
        return replace(self, basis=basis, sums=sums)

    def discounted(self, rate: float) -> Self:
        """With the likelihood of every row so far raised to the power `rate`."""
        ledger = {source: rate * share for source, share in self.ledger.items()}
        records = torch.cat([rate * self.records[:, :1], self.records[:, 1:]], 1)
        head = replace(self, sums=self.sums.times(rate), records=records, ledger=ledger)
        return head.only_records(records[:, :1].sum(1) > LEAST_RECORD_WEIGHT)

    def only_records(self, is_kept: Tensor) -> Self:
        names = "records", "sources", "novelties"
        return replace(self, **{name: getattr(self, name)[is_kept] for name in names})

    def plus_records(self, records: Tensor, sources: Tensor, novelties: Tensor) -> Self:
        """With these records too, as far as there is room."""
        records = torch.cat([self.records.reshape(-1, records.shape[1]), records])
        kept, _ = sample = self.sample_of_records(records)
        return self.changed(
            records=sampled_records(records, sample),
            sources=torch.cat([self.sources, sources])[kept],
            novelties=torch.cat([self.novelties, novelties])[kept].float().double(),
        )

    def sample_of_records(self, records: Tensor) -> Sample:
        return priority_sample(records[:, 0], records[:, 0], MAX_RECORDS, self.sampling_seed)

    @property
    def sampling_seed(self) -> list[int]:
        return [self.basis.units.seed, self.sums.rows]

    def record_weights(self, weights: Tensor) -> Tensor:
        """Later records count for more, as they come from a posterior more like the final one."""
        return self.sums.relative(weights) * self.sums.rows

    def recorded_after(self, source: int) -> Tensor:
        """Which records were made by a posterior that held this batch."""
        order = list(self.ledger)
        return torch.isin(self.sources, self.sources.new_tensor(order[order.index(source) + 1 :]))

    def tuned(self, rounds: int, choose: Choice = every_target) -> Self:
        """With the prior of the greatest evidence, unless each next batch tunes it.

        A search from afar needs more `rounds`.
        """
        head = self
        for _ in range(rounds if self.gradients is None else 0):
            data = head.centred()
            scales, solution = head.prior(head.basis.groups, data).tune(data, head.scales, choose)
            head = replace(head, scales=scales)
            vars(head)["solution"] = solution  # fills the cached property
        return head.changed(mean_leverage=head.solution.mean_leverage(head.solution.data.rows))

    def with_tuning_of(self, before: "Head") -> Self | None:
        """This head with the tuning that it had `before` its last batch, if that hardly matters.

        The posterior under that prior is still exact.
        """
        old, new = before.sums, self.sums
        if not old.rows or not before.mean_leverage or min(self.ledger.values()) < 1:
            return None
        is_alike = self.basis.inputs == before.basis.inputs and len(new.squares) == len(old.squares)
        steps = {int(math.log(sums.rows, 1 + TUNING_GROWTH)) for sums in (old, new)}
        # A rare class, a large label or a heavy weight may count for much in a few rows.
        then, now = (torch.cat([s.gram[0, :1], s.squares[self.predicted]]) for s in (old, new))
        if not is_alike or len(steps) > 1 or (now > (1 + TUNING_GROWTH) * then).any():
            return None
        return replace(self, mean_leverage=before.mean_leverage * old.rows / new.rows)

    def novelty(self, leverage: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        """From 0 to 1. It grows with the leverage, and falls with the `strength` of the outputs."""
        mean = self.mean_leverage or self.solution.mean_leverage(self.solution.data.rows)
        return 1 / (1 + HALF_NOVEL * mean / (1 - mean) / leverage * strength**2)

    def tuned_on_unseen(self, x: Matrix, inputs: Sequence[Input], y: Tensor) -> Self:
        """With its prior moved towards one that would have predicted these unseen rows better.

        In a drifting stream, neighbouring rows share passing events. The evidence takes those
        for structure, and the next batch does not.
        """
        if self.gradients is None:
            return self
        solution, cross, error = self.solution, self.sums.gram.new_zeros(()), 1e-300
        rows = Rows(self.basis.aligned(x, inputs), self.targets(y), torch.ones_like(y), 0)
        for phi, targets, _ in rows.chunks(self.features):
            errors = targets[:, self.predicted] - solution.mean(phi[:, 1:])[:, self.predicted]
            cross = cross + (phi[:, 1:].cpu() - solution.data.feature_mean).T @ errors
            error += float(errors.square().sum())
        prior, cross = self.prior(self.basis.groups, solution.data), cross / error
        scales, sizes = prior.descend(solution, self.scales, self.gradients, cross, self.predicted)
        return replace(self, scales=scales, gradients=sizes)

    def targets(self, y: Tensor) -> Tensor:
        """A column for each of the sums' targets."""
        raise NotImplementedError

    def changed(self, **changes: Any) -> Self:
        """A copy with changes that leave the posterior as it is, so it need not be found again."""
        head = replace(self, **changes)
        if "solution" in vars(self):
            vars(head)["solution"] = self.solution
        return head

    @property
    def predicted(self) -> slice:
        """The targets that a prediction rests on."""
        return slice(None)

    def features_and_leverages(
        self, x: Matrix, inputs: Sequence[Input]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each chunk's features, and its rows' variances in units of the noise's."""
        places = self.basis.places(inputs)
        estimate = self._estimator(x, places) if isinstance(x, Mixtures) and x.run else None
        for number, whole in enumerate(_in_chunks(x, CHUNK_ROWS)):
            phi = self._features_to_predict(chunk := whole[:, places])
            if estimate:
                leverage = estimate(chunk, number * CHUNK_ROWS)
            else:
                leverage = self.solution.leverage(phi[:, 1:])
            yield phi, leverage + self._variance_of_unseen_levels(whole, inputs)

    def _features_to_predict(self, x: Tensor) -> Tensor:
        """Beyond the dates seen, a strong trend goes on, and a weak one is averaged."""
        phi, means = self.features(x), self.solution.data.feature_mean
        for rows, terms in self.basis.forecasts(x):
            trust = 1 - 1 / (1 + (self.signal_to_noise(terms) / LEAST_TREND) ** 2)
            cells = rows[:, None], terms
            phi[:, 1:][cells] = means[terms].to(phi).lerp(phi[:, 1:][cells], trust)
        return phi

    def _estimator(self, x: Mixtures, places: list[int]) -> Callable[[Tensor, int], Tensor]:
        """Of the leverages of the rows from some place on, which are most of a prediction's cost.

        Each lies between those of its run's ends, by its inputs' squared distance from the first.
        """
        rows = torch.arange(-1, len(x), x.run, device="cpu").clamp_min(0)
        ends = torch.cat(list(chunks_of(Rearranged(x, rows, places)))).double()
        leverages = self.solution.leverage(self._features_to_predict(ends)[:, 1:])
        lengths = (ends - ends[0]).square().sum(1).clamp_min(1e-300)

        def estimate(chunk: Tensor, start: int) -> Tensor:
            last = 1 + torch.arange(start, start + len(chunk), device="cpu") // x.run
            shares = (chunk - ends[0]).square().sum(1) / lengths[last]
            return leverages[0].lerp(leverages[last], shares)

        return estimate

    def _variance_of_unseen_levels(self, x: Tensor, inputs: Sequence[Input]) -> Tensor:
        """A category or a gap that no learned row had may have any of its column's effects."""
        known, novel = {source.name for source in self.basis.inputs}, defaultdict(list)
        for at, source in enumerate(inputs):
            if source.kind == "indicator" and source.name not in known:
                novel[f"any:{source.column}"].append(at)
        variances = x.new_zeros(len(x), dtype=torch.float64)
        for group, places in novel.items():
            rows = x[:, places].any(1)
            if rows.any():
                features = [at for at, groups in enumerate(self.basis.groups) if group in groups]
                variances[rows] += self.signal_to_noise(features)
        return variances

    def signal_to_noise(self, features: list[int]) -> float:
        """The variance of these features' part in the fit, in units of the noise's."""
        misfit = float(self.solution.misfit[self.predicted].sum())
        return self.solution.explained_squares(features, self.predicted) / misfit if misfit else 0.0


def _base_variances(groups: list[list[str]], data: Centred) -> Tensor:
    """At its hyperprior's mean, each kind of feature explains about as much as the noise does."""
    kinds = Counter(kind for kind, *_ in groups)
    del kinds["embedding"], kinds["n-gram"]  # all of such a column's inputs weigh as one
    base = data.gram.new_tensor(
        [PRIOR_FACTORS.get(kind, 1) / max(kinds[kind], 10) for kind, *_ in groups]
    )
    is_linear = torch.tensor([kind == "linear" for kind, *_ in groups], dtype=torch.bool)
    # Inputs were standardised by the first batch. This does it again, by every row.
    variance = (data.gram.diagonal() / data.rows).clamp_min(1e-3)
    return torch.where(is_linear, base / variance, base)
