"""`Model`: what `pyro-vcl learn` makes, on DataFrames."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd

from ..config.recipes import read
from ..data.tasks import DEFAULT_HEAD
from ..errors import InputError
from ..files import write_atomically
from .encoders.batches import Reading
from .model import TableModel, first_batch
from .output import prediction_columns
from .readers.frames import FRAME, from_frame


class Model:
    """The model of `pyro-vcl learn`. It encodes and scales raw columns, and learns in batches.

    Args:
        label: The column to predict.
        regression: Whether it is a quantity, not a class.
        ignore: Columns to drop, such as an id.
        categorical: Columns whose numbers are names.
        weight: A column of each row's weight.
        config: A recipe's name, a TOML file, or a dict of `learn`'s settings.
        device: Where a network runs. The exact head runs on the CPU.

    Example:
        >>> import pandas as pd
        >>> trees = pd.DataFrame({"height": [2, 3, 20, 30], "kind": ["bush"] * 2 + ["oak"] * 2})
        >>> model = vcl.Model(label="kind").learn(trees)
        >>> model.predict(pd.DataFrame({"height": [25]})).prediction.tolist()
        ['oak']
    """

    def __init__(
        self,
        label: str | None = None,
        *,
        regression: bool = False,
        ignore: str | Sequence[str] = (),
        categorical: str | Sequence[str] = (),
        weight: str | None = None,
        config: str | PathLike[str] | Mapping[str, Any] | None = None,
        device: str = "cpu",
    ) -> None:
        ignore, categorical = ([c] if isinstance(c, str) else c for c in (ignore, categorical))
        self._first = Reading(None, label, regression, ignore, categorical, weight=weight)
        self._settings, self._device = settings_of(config), device
        self._model: TableModel | None = None

    def learn(
        self,
        frame: pd.DataFrame,
        *,
        task: str | None = None,
        add_columns: bool = False,
        allow_missing: bool = False,
        force: bool = False,
    ) -> Self:
        """Learn a batch.

        Args:
            frame: Its rows, with the label.
            task: The head to update, if the model has several.
            add_columns: Take in columns that the model has not met.
            allow_missing: Count a column that `frame` lacks as empty.
            force: Learn rows that the model has seen before.
        """
        table = from_frame(frame)
        if (model := self._model) is None:
            model, batch = first_batch(table, None, self._first, [self._settings], self._device)
        else:
            reading = Reading(task, add_columns=add_columns, allow_missing=allow_missing)
            task, batch = model.later_batch(table, reading)
        self._model = model.update(batch, task or DEFAULT_HEAD, FRAME, force)
        return self

    def predict(
        self,
        frame: pd.DataFrame,
        *,
        task: str | None = None,
        interval: float = 0.9,
        allow_missing: bool = False,
    ) -> pd.DataFrame:
        """The columns that `pyro-vcl predict` writes, under `frame`'s index. Classes are text.

        Args:
            frame: The rows to predict.
            task: The head to use, if the model has several.
            interval: The probability that a regression's interval covers.
            allow_missing: Count a column that `frame` lacks as empty.
        """
        model = self._learned()
        model.warn_of_one_label(task := model.known_task(task))
        prediction = model.predict(from_frame(frame), task, model.cells(Reading()), allow_missing)
        classes = list(model.targets[task].classes.values())
        return pd.DataFrame(prediction_columns(prediction, classes, interval), index=frame.index)

    def evaluate(
        self, frame: pd.DataFrame, *, task: str | None = None, allow_missing: bool = False
    ) -> dict[str, Any]:
        """The scores of `pyro-vcl evaluate --json` on `frame`.

        `task` and `allow_missing` are as for `predict`.
        """
        reading = Reading(task, allow_missing=allow_missing)
        return self._learned().evaluate(from_frame(frame), reading)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to `path`, atomically. The command line can go on from that file."""
        write_atomically(Path(path), self._learned().serialise())

    @classmethod
    def load(cls, path: str | PathLike[str], *, device: str = "cpu") -> Self:
        """Read the file at `path`, from `save` or `pyro-vcl learn`. A network goes on `device`."""
        model = cls(device=device)
        model._model = TableModel.load(Path(path), device)
        return model

    def _learned(self) -> TableModel:
        if self._model is None:
            raise InputError("The model has seen no data yet. Call learn first.")
        return self._model


def settings_of(config: str | PathLike[str] | Mapping[str, Any] | None) -> Mapping[str, Any]:
    if isinstance(config, str | PathLike):
        return read(config if isinstance(config, str) else Path(config))
    return config or {}
