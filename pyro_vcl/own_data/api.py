"""`Model`: the one class behind the own-data commands and the estimators."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, TextIO

import pandas as pd

from ..arguments import refuses_other_arguments
from ..catalogue import DEFAULT_HEAD
from ..config.documents import read
from ..core.history import Progress
from ..errors import InputError, unknown
from ..files import Barriers, barriers_of
from ..migrations.pickles import migrate_pickle
from ..storage.guard import KnownFiles
from . import arithmetic, output
from .drift import checked_forget, require_score
from .encoders.batches import Data, Reading, read_first
from .journal import described_outliers
from .model import TableModel, first_batch
from .outliers import find_wreck
from .pretrained.embedder import Embedder
from .pretrained.hub import RECOMMENDED
from .progress import silent, with_progress_bar
from .readers.frames import one_row
from .readers.request import Dialect
from .suggestions import suggested
from .versions import only_writer, replace_model

Settings = str | PathLike[str] | Mapping[str, Any] | None
PHOTO_ADVICE = f"For photos, start again with --encoder {RECOMMENDED['image']}."


@refuses_other_arguments
class Model:
    """The model of `pyro-vcl learn`. It encodes and scales raw columns, and learns in batches.

    Wherever a method takes `data`, that is a DataFrame, or the path of any file or folder that the
    commands read. A model pickles as the bytes of its file, which `bytes(model)` gives too.

    Args:
        label: The column to predict. By default the one named `label`, `class`, `target` or `y`.
        regression: Whether the label is a quantity, not a class.
        ignore: Columns to drop, such as an id.
        categorical: Columns of names, to be taken as they are written. In them `3.1` differs
            from `3.10`, and `Aa` from `aa`. Naming the label says that its numbers are classes.
        text: Columns of free text. With no encoder for text, they become hashed n-grams.
        image: Columns of images' paths, which need an encoder.
        encoder: A pretrained network's name on Hugging Face, or its folder; or one for text and
            one for images. For a loaded model, it says where the same weights are now.
        image_size: The side in pixels that an encoder sees, in place of its own.
        cache: A folder that keeps the encoders' vectors, so that no content is encoded twice.
        weight: A column of each row's weight.
        forget: The share of the old evidence to keep at each batch, or `"auto"`. By default 1.
        config: A recipe's name, a TOML file, a dict of `learn`'s settings, or a list of those.
        dialect: How a file is written, with the flags' names as keys: `{"decimal": ","}`.
        device: Where the learner and any encoder run: `"cpu"`, `"cuda"`, `"cuda:N"`, `"mps"` or
            `"auto"`. Under the last two, the exact head stays on the CPU.
        progress: A callback as in `VCL.observe`, with the further phase `"encode"`, or `False` for
            silence. By default a long `learn` or `predict` shows a bar in a terminal or a notebook.

    Example:
        >>> import pandas as pd
        >>> trees = pd.DataFrame({"height": [2, 3, 20, 30], "kind": ["bush"] * 2 + ["oak"] * 2})
        >>> model = vcl.Model(label="kind").learn(trees)
        >>> model.predict(pd.DataFrame({"height": [25]})).prediction.tolist()
        ['oak']
    """

    barriers: Barriers = frozenset()
    """What keeps others from the files that it has read. Whatever it writes is as private."""

    def __init__(
        self,
        label: str | None = None,
        *,
        regression: bool = False,
        ignore: str | Sequence[str] = (),
        categorical: str | Sequence[str] = (),
        text: str | Sequence[str] = (),
        image: str | Sequence[str] = (),
        encoder: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
        image_size: int | None = None,
        cache: str | PathLike[str] | None = None,
        weight: str | None = None,
        forget: float | str | None = None,
        config: Settings | Sequence[Settings] = None,
        dialect: Mapping[str, Any] | None = None,
        device: str = "cpu",
        progress: Progress | Literal[False] | None = None,
    ) -> None:
        # Users' pickles hold the names of all these attributes.
        # The first three wait for the next batch. From then on `_model` remembers them.
        ignore, categorical, text, image = map(as_names, (ignore, categorical, text, image))
        self._next = Reading(
            None, label, regression, ignore, categorical, weight=weight, text=text, image=image
        )
        layers = config if isinstance(config, list | tuple) else [config]
        self._layers = [settings_of(layer) for layer in layers]
        self._forget = None if forget is None else checked_forget(forget)

        folder = Path(cache) if cache else None
        callback = silent if progress is False else progress
        self._embedder = Embedder(as_names(encoder), image_size, folder, device, callback)
        for key in (dialect or {}).keys() - vars(Dialect()):
            raise unknown("key of dialect", key, vars(Dialect()))
        self._dialect, self._device = Dialect(**dialect or {}), device
        self._model: TableModel | None = None
        self._path: Path | None = None
        self._files = KnownFiles()

    @with_progress_bar
    def learn(
        self,
        data: Data,
        *,
        task: str | None = None,
        add_columns: bool = False,
        allow_missing: bool = False,
        force: bool = False,
        new_rows_only: bool = False,
        keep_outliers: bool = False,
        drop_outliers: bool = False,
        min_score: float | None = None,
        dry_run: bool = False,
        on_score: Callable[[dict[str, Any]], None] | None = None,
    ) -> Self:
        """Score a batch, learn it, and return this model. If it raises, the model is as it was.

        Args:
            data: The batch's rows, with the label.
            task: The head to update, if the model has several. A new name adds one.
            add_columns: Take in columns that the model has not met.
            allow_missing: Count a column that `data` lacks as empty.
            force: Learn rows that the model has seen before.
            new_rows_only: Leave those out, and learn the others.
            keep_outliers: Learn a batch that would wreck the model, such as one with wild labels.
            drop_outliers: Leave out the rows with wild labels, and learn the others.
            min_score: Refuse a batch whose accuracy, or R² in a regression, is lower.
            dry_run: Check and score the batch, but learn nothing.
            on_score: Called with the batch's scores, unless it is its task's first.
        """
        if min_score is not None and not min_score <= 1:
            raise InputError(
                f"--min-score is an accuracy or an R², so 1 at most, not {min_score:g}. For 80%, "
                "give 0.8."
            )
        if force and new_rows_only:
            raise InputError("--force learns the rows that --new-rows-only leaves out. Give one.")
        if keep_outliers and drop_outliers:
            raise InputError("Give --keep-outliers or --drop-outliers, not both.")
        reading = replace(self._next, task=task, dialect=self._dialect, embedder=self._embedder)
        reading = replace(reading, add_columns=add_columns, allow_missing=allow_missing)
        if self._model is None:
            model, batch = first_batch(
                *read_first(data, reading, PHOTO_ADVICE), reading, self._layers, self._device
            )
            task = task or DEFAULT_HEAD
        else:
            model = self._model.configured(self._layers)
            task, batch = model.later_batch(model.read(data, reading), reading)
        self._embedder.require_in_use(batch.schema.encoders)
        model, given = replace(model, forget=self._forget or model.forget), len(batch.y)
        if new_rows_only:
            batch = model.new_rows(batch, task)
        elif not force:
            model.require_unseen(batch, task)
        progress, left_out = self._embedder.progress, {"repeats": given - len(batch.y)}
        prediction, outliers = model.forecast(batch, task, progress), []
        wreck = None if keep_outliers else find_wreck(model, batch, task, prediction)
        while wreck and wreck.are_few and drop_outliers:  # the wildest may have hidden others
            outliers += wreck.outliers(batch)
            batch = batch.take(~wreck.rows, rescales=prediction is None)
            prediction = model.forecast(batch, task, progress)
            wreck = find_wreck(model, batch, task, prediction)
        if outliers:
            message = f"Left out of {batch.source}: {described_outliers(outliers)}."
            warnings.warn(message, stacklevel=3)
        update = {**model.scored_update(batch, task, prediction), **left_out, "outliers": outliers}
        if scores := update["score_before"]:
            if on_score:
                on_score(scores)
            require_score(scores, min_score)
        if wreck:
            raise wreck.error(batch)
        model.warn_of_surprise(update)
        if not dry_run:
            self._model = model.updated(batch, update, progress)
            self._next, self._layers, self._forget = Reading(), [], None
            files = [Path(data)] if isinstance(data, str | PathLike) else []
            self.barriers |= barriers_of([*files, *batch.photos])
            self._model.warn_of_one_label(task)
        return self

    def unlearn(self, data: Data, *, task: str | None = None) -> Self:
        """Take back any earlier batch, and return this model. For the exact head only.

        Args:
            data: The whole batch, as it was learned.
            task: The head that learned it, if the model has several.
        """
        self._model = arithmetic.unlearned(self._learned, data, self._reading(task, True))
        return self

    @classmethod
    def merge(cls, copies: Sequence["Model"], *, base: "Model", approximate: bool = False) -> Self:
        """Return a new model that has learned the batches of every copy. For the exact head only.

        Args:
            copies: Models that started as `base`, and then learned apart.
            base: What they had in common. Its evidence counts once.
            approximate: Go on even if the copies encode a column differently, or share rows.
        """
        named = [(str(c._path or f"copy {at}"), c._learned) for at, c in enumerate(copies, 1)]
        model = cls(device=base._device)
        model._embedder = base._embedder
        model.barriers = base.barriers.union(*(copy.barriers for copy in copies))
        model._model = arithmetic.merged(base._learned, named, approximate)
        return model

    @with_progress_bar
    def predict(
        self,
        data: Data | Mapping[str, Any] | pd.Series,
        *,
        task: str | None = None,
        interval: float | None = None,
        min_confidence: float | None = None,
        max_novelty: float | None = None,
        reject_share: float | None = None,
        explain: int | None = None,
        allow_missing: bool = False,
    ) -> pd.DataFrame:
        """Predict each row, as `pyro-vcl predict` does.

        Args:
            data: The rows to predict. Or one row, as a dict or a Series by the columns' names.
            task: The head to use, if the model has several.
            interval: The probability that a regression's interval covers. By default 0.9.
            min_confidence: Leave `prediction` empty where no class is this probable.
            max_novelty: Leave it empty where the `novelty` is higher, for "none of these".
            reject_share: Choose that limit so that this share of ordinary rows is lost, as in 0.05.
            explain: How many columns to give as the reasons for each prediction.
            allow_missing: Count a column that `data` lacks as empty.

        Returns:
            A row for each row of `data`, with its index if it has one. A regression has the
            columns `prediction`, `lower`, `upper` and `stddev`. Classes have `prediction` as text,
            `probability_<class>`, `entropy` and `mutual_information`. `novelty` comes with a limit
            on it, and with an exact head's classes of text or images. `explain` adds `reason_1`,
            `effect_1` and so on: each column's Shapley value, against the summary's `typical_row`.
        """
        if isinstance(data, Mapping | pd.Series):
            data = one_row(data)
        options = output.Options(interval, min_confidence, max_novelty, reject_share, explain)
        reading = self._reading(task, allow_missing)
        parts = list(output.predictions(self._learned, data, reading, options))
        frame = pd.concat([pd.DataFrame(dict(columns)) for columns in parts], ignore_index=True)
        return frame.set_axis(data.index) if isinstance(data, pd.DataFrame) else frame

    @with_progress_bar
    def write_predictions(
        self,
        data: Data,
        stream: TextIO,
        *,
        id_column: str | None = None,
        task: str | None = None,
        allow_missing: bool = False,
        **options: Any,
    ) -> None:
        """Write the result of `predict` as CSV, in memory that does not grow with the file.

        Args:
            data: The rows to predict.
            stream: An open text file to write to.
            id_column: A column of `data` to copy into the output.
            task: The head to use, if the model has several.
            allow_missing: Count a column that `data` lacks as empty.
            **options: The other arguments of `predict`, such as `interval` or `explain`.
        """
        model, reading = self._learned, self._reading(task, allow_missing)
        parts = output.predictions(model, data, reading, output.Options(**options), id_column)
        output.write_csv(parts, stream, digits=10 if model.schema.regression else 6)

    def evaluate(
        self,
        data: Data,
        *,
        task: str | None = None,
        allow_missing: bool = False,
        refine: bool = True,
    ) -> dict[str, Any]:
        """Score the model on labelled rows, as `pyro-vcl evaluate --json` does.

        Args:
            data: The rows, with the label.
            task: The head to use, if the model has several.
            allow_missing: Count a column that `data` lacks as empty.
            refine: Whether a network uses the posterior that it refined on its coreset.

        Returns:
            The number of `rows`, and the scores of the best constant guess as `baseline`. A
            regression adds `rmse`, `mean_absolute_error`, `bias`, and the `coverage` of its 90%
            intervals. Classes add `accuracy`, `nll`, `calibration_error`, `auc`,
            `average_precision`, each class's `precision`, `recall` and `confusions`, and
            `unknown_rows`: how many rows have a class that the model has not learned. Two classes
            also have `thresholds`, with the rarer one's precision and recall at each.
        """
        return self._learned.evaluate(data, self._reading(task, allow_missing), refine)

    def suggest(
        self,
        data: Data,
        count: int = 20,
        *,
        id_column: str | None = None,
        task: str | None = None,
        allow_missing: bool = False,
    ) -> pd.DataFrame:
        """Rank rows to label by predictive uncertainty, with a penalty for resembling each other.

        Args:
            data: The rows to choose from. Those that have a label are passed over.
            count: How many to choose.
            id_column: A column of `data` to copy into the result.
            task: The head to use, if the model has several.
            allow_missing: Count a column that `data` lacks as empty.

        Returns:
            The chosen rows, the best first: `row` is a row's place in a DataFrame or its number in
            a file, `prediction` is the model's guess, and `gain` is its score in the ranking.
        """
        frame = suggested(self._learned, data, self._reading(task, allow_missing), id_column, count)
        if isinstance(data, pd.DataFrame):
            frame.index = data.index[frame.iloc[:, 0]]
        return frame

    def summary(self, *, importance: bool = False) -> dict[str, Any]:
        """Return the `tasks`, `columns` and `updates`, as `pyro-vcl inspect --json` does.

        Args:
            importance: Also give each task's `typical_row`, and its columns' `importance`.
        """
        return self._learned.summary(importance)

    def report(self, path: str | PathLike[str]) -> None:
        """Write a web page of the model's updates and scores, and of its columns' effects.

        Args:
            path: The file to write, whose name ends in `.html`.
        """
        from .report import write_report  # Matplotlib is slow to import

        name = self._path.name if self._path else "Model"
        write_report(self._learned, name, Path(path), self.barriers)

    def save(self, path: str | PathLike[str], *, keep_previous: bool = True) -> None:
        """Write the model as `pyro-vcl learn` does, keeping the version that it replaces.

        Args:
            path: The file to write. It is refused if something else has written it since this
                model loaded or saved it.
            keep_previous: Whether to keep that version. If not, any older one is deleted too.
        """
        content, path = bytes(self), Path(path)
        with self._files.writing(path, only_writer):
            replace_model(path, content, self.barriers, keep_previous=keep_previous)

    @classmethod
    def load(cls, path: str | PathLike[str], **options: Any) -> Self:
        """Return the model in a file.

        Args:
            path: A file that `save` or `pyro-vcl learn` wrote.
            **options: Arguments of `Model`, such as `device` or `forget`.
        """
        model = cls(**options)
        model._path = model._files.note(Path(path))
        loaded = TableModel.load(model._path, model._device)
        model.barriers = barriers_of([model._path])
        model._model = replace(loaded, forget=model._forget or loaded.forget)
        return model

    def __bytes__(self) -> bytes:
        return self._learned.serialise()

    def __getstate__(self) -> dict[str, Any]:
        progress = silent if self._embedder.progress is silent else None
        embedder = replace(self._embedder, progress=progress)  # the copy has no networks loaded
        model, files = self._model and bytes(self), dict(self._files)
        return {**vars(self), "_model": model, "_embedder": embedder, "_files": files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrate_pickle(state)
        vars(self).update(state, _files=KnownFiles(state["_files"]))
        if state["_model"]:
            self._model = TableModel.load(Path("the model"), self._device, state["_model"])

    @property
    def _learned(self) -> TableModel:
        if self._model is None:
            raise InputError("The model has seen no data yet. Call learn first.")
        return self._model

    def _reading(self, task: str | None, allow_missing: bool) -> Reading:
        """How to read rows that are not to be learned."""
        self._embedder.require_in_use(self._learned.schema.encoders)
        task = self._learned.known_task(task)
        return Reading(
            task, dialect=self._dialect, allow_missing=allow_missing, embedder=self._embedder
        )


def as_names(given: Any) -> list[str]:
    """An argument that may be one name, several, or `None`, as a list."""
    return [str(name) for name in ([given] if isinstance(given, str | PathLike) else given or ())]


def settings_of(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str | PathLike):
        return read(config if isinstance(config, str) else Path(config))
    if not isinstance(config, Mapping | None):
        raise InputError(f"config must be a recipe's name, a TOML file or a dict, not {config!r}.")
    return config or {}
