"""Calibrating a head that the exact guide has updated, as the exact head calibrates itself."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...exact.calibration import Calibration, with_classes_moved
from ...exact.records import sample_by_class, sampled_records
from ...exact.solver import Solution
from ..likelihoods.calibrated import LINK, RECORDS, packed_link, rows_of_link

LEAST_KEPT = 1e-3  # a record with no weight could not be sampled


class CalibrationRows:
    """Some of an update's rows, as they were learned: a dataset may not give them alike twice."""

    def __init__(self, y: Tensor, classes: int, counts: Tensor | None) -> None:
        self.seed = [int(torch.randint(2**31, (), device="cpu"))]
        counts = torch.ones_like(y) if counts is None else counts.cpu().clamp_min(LEAST_KEPT**2)
        chosen, weights = sample_by_class(counts.double(), y, classes, self.seed)
        self.chosen, order = chosen.sort()
        self.y, self.weights = y[self.chosen], weights[order]
        self.counts, self.total = counts[self.chosen].double(), float(counts.sum())
        self.features: list[Tensor] = []
        self.rows_passed = 0

    def take_from(self, features: Tensor) -> None:
        """Call it with each chunk of the update's rows in turn."""
        rows = self.chosen - self.rows_passed
        self.features.append(features[rows[(rows >= 0) & (rows < len(features))]])
        self.rows_passed += len(features)

    def statistics(
        self, solution: Solution, row_weight: float, known: Mapping[str, Tensor], site: str
    ) -> dict[str, Tensor]:
        """The records and the link of `site`, once `solution` has learned the update's rows."""
        rows, old_records = solution.data.rows / row_weight, known.get(site + RECORDS)
        seen = (solution.data.target_mean * rows > 0.5).nonzero()[:, 0].tolist()
        if len(seen) < 2 and old_records is None:
            return {}
        old_classes = 0 if old_records is None else (old_records.shape[1] - 2) // 2
        classes = max(max(seen, default=0) + 1, int(self.y.max()) + 1, old_classes)
        solution = solution.of_targets(slice(classes))
        calibration = Calibration(solution, rows, solution.mean_leverage(rows), has_biases=False)

        learned_with = row_weight * self.counts
        worth = self.weights * rows  # as in the exact head, later records count for more
        outputs, _ = calibration.left_out(torch.cat(self.features), self.y, learned_with)
        records = calibration.records(outputs, self.y, worth)
        if old_records is not None:
            # If the old rows have been partly forgotten, their records count for less too.
            kept = (rows - self.total) / rows_of_link(known[site + LINK])
            old = old_records.to("cpu", torch.float64, copy=True)
            old[:, 0] *= min(max(kept, LEAST_KEPT), 1) ** 2
            move = torch.eye(old_classes, classes).to(old)
            records = torch.cat([with_classes_moved(old, move), records])
        sample = sample_by_class(records[:, 0], records[:, 1].long(), classes, self.seed)
        records = sampled_records(records, sample)
        link = packed_link(calibration.link, calibration.fit(records), row_weight)
        return {site + RECORDS: records, site + LINK: link}
