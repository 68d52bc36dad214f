"""`Model`: the one class behind the own-data commands and the estimators."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self, TextIO, TypeAlias

import pandas as pd

from ..catalogue import DEFAULT_HEAD
from ..config.recipes import read
from ..errors import InputError, unknown
from ..networks.recursion import Progress
from . import arithmetic, output
from .drift import check_min_score, checked_forget
from .encoders.batches import Batch, Reading, read_first, read_later
from .encoders.labels import Labeller, labelled
from .model import TableModel, first_batch
from .pretrained.embedder import Embedder
from .pretrained.hub import RECOMMENDED
from .readers.frames import FRAME, from_frame
from .readers.images import FILE_COLUMN
from .readers.request import Dialect
from .readers.table import Table
from .suggestions import suggested
from .versions import only_writer, replace_model, stamp

Data: TypeAlias = pd.DataFrame | str | PathLike[str]
Settings = str | PathLike[str] | Mapping[str, Any] | None
ADVICE = f"For photos, start again with --encoder {RECOMMENDED['image']}."
IN_MEMORY = Path("the model")  # what messages call its bytes


class Model:
    """The model of `pyro-vcl learn`. It encodes and scales raw columns, and learns in batches.

    Wherever a method takes `data`, that is a DataFrame, or the path of any file or folder that the
    commands read. A model pickles as the bytes of its file, which `bytes(model)` gives too.

    Args:
        label: The column to predict.
        regression: Whether it is a quantity, not a class.
        ignore: Columns to drop, such as an id.
        categorical: Columns whose numbers are names.
        text: Columns of free text. With no encoder for text, they become hashed n-grams.
        image: Columns of images' paths, which need an encoder.
        encoder: A pretrained network's name on Hugging Face, or its folder; or one for text and
            one for images. For a loaded model, it says where the same weights are now.
        image_size: The side in pixels that an encoder sees, in place of its own.
        cache: A folder that keeps the encoders' vectors, so that no content is encoded twice.
        weight: A column of each row's weight.
        forget: The share of the old evidence to keep at each batch, or `"auto"`. By default 1.
        config: A recipe's name, a TOML file, a dict of `learn`'s settings, or a list of those.
        dialect: How text is written, as the flags say it: such as `{"decimal": ","}`.
        device: Where a network or an encoder runs. The exact head runs on the CPU.
        progress: As in `VCL.observe`, with the further phase `"encode"`.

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
        progress: Progress | None = None,
    ) -> None:
        ignore, categorical, text, image, encoders = map(
            _names, (ignore, categorical, text, image, encoder)
        )
        # These wait for the next batch. From then on the model itself remembers them.
        self._next = Reading(
            None, label, regression, ignore, categorical, weight=weight, text=text, image=image
        )
        self._embedder = Embedder(
            encoders, image_size, Path(cache) if cache else None, device, progress
        )
        self._dialect, self._device = _dialect_of(dialect or {}), device
        self._configure(config, forget)
        self._model: TableModel | None = None
        self._path: Path | None = None
        self._stamp: tuple[object, ...] | None = None

    def learn(
        self,
        data: Data,
        *,
        task: str | None = None,
        add_columns: bool = False,
        allow_missing: bool = False,
        force: bool = False,
        min_score: float | None = None,
        dry_run: bool = False,
        on_score: Callable[[dict[str, Any]], None] | None = None,
    ) -> Self:
        """Score a batch, and then learn it. If this raises, the model is as it was.

        Args:
            data: Its rows, with the label.
            task: The head to update, if the model has several. A new name adds one.
            add_columns: Take in columns that the model has not met.
            allow_missing: Count a column that `data` lacks as empty.
            force: Learn rows that the model has seen before.
            min_score: Refuse a batch whose accuracy, or R² in a regression, is lower.
            dry_run: Check and score the batch, but learn nothing.
            on_score: Called with the batch's scores, unless it is its task's first.
        """
        check_min_score(min_score)
        reading = replace(self._next, task=task, dialect=self._dialect, embedder=self._embedder)
        reading = replace(reading, add_columns=add_columns, allow_missing=allow_missing)
        model, task, batch = self._batch(data, reading)
        update = model.checked(batch, task, _source(data), force, min_score, on_score)
        if not dry_run:
            self._become(model.updated(batch, update, self._embedder.progress))
            self._learned.warn_of_one_label(task)
        return self

    def unlearn(self, data: Data, *, task: str | None = None) -> Self:
        """Take back the batch `data`, which `task` learned at any time. For the exact head only."""
        model = self._learned
        arithmetic.require_exact(model, "unlearn a batch")
        reading = self._reading(task, allow_missing=True)
        self._model = arithmetic.unlearned(model, self._table(data, reading), reading)
        return self

    @classmethod
    def merge(cls, copies: Sequence["Model"], *, base: "Model", approximate: bool = False) -> Self:
        """A new model that has learned the batches of all the `copies`. For the exact head only.

        Args:
            copies: Models that started as `base`, and then learned apart.
            base: What they had in common. Its evidence counts once.
            approximate: Go on even if the copies encode a column differently.
        """
        names = [str(copy._path or f"copy {at}") for at, copy in enumerate(copies, 1)]
        sites = [(name, copy._learned) for name, copy in zip(names, copies, strict=True)]
        model = cls(device=base._device)
        model._embedder = base._embedder
        model._model = arithmetic.merged(base._learned, sites, approximate)
        return model

    def predict(
        self,
        data: Data,
        *,
        task: str | None = None,
        interval: float | None = None,
        min_confidence: float | None = None,
        max_novelty: float | None = None,
        allow_missing: bool = False,
    ) -> pd.DataFrame:
        """The columns that `pyro-vcl predict` writes, under a DataFrame's index. Classes are text.

        Args:
            data: The rows to predict.
            task: The head to use, if the model has several.
            interval: The probability that a regression's interval covers. By default 0.9.
            min_confidence: Leave `prediction` empty where no class is this probable.
            max_novelty: Leave it empty where the `novelty` is higher, for "none of these". Try 0.5.
            allow_missing: Count a column that `data` lacks as empty.
        """
        reading, ids = self._reading(task, allow_missing), self._ids(data, None)
        tables = self._chunks(data, reading, ids)
        answers = output.Answers(interval, min_confidence, max_novelty)
        parts = output.predictions(self._learned, tables, reading, ids, answers)
        frame = pd.concat([pd.DataFrame(dict(columns)) for columns in parts], ignore_index=True)
        return frame.set_axis(data.index) if isinstance(data, pd.DataFrame) else frame

    def write_predictions(
        self,
        data: Data,
        stream: TextIO,
        *,
        id_column: str | None = None,
        task: str | None = None,
        interval: float | None = None,
        min_confidence: float | None = None,
        max_novelty: float | None = None,
        allow_missing: bool = False,
    ) -> None:
        """Write CSV to `stream`, in memory that does not grow with the file `data`.

        `id_column` is copied into the output. `task`, `interval`, `min_confidence`,
        `max_novelty` and `allow_missing` are as for `predict`.
        """
        model, reading, ids = (
            self._learned,
            self._reading(task, allow_missing),
            self._ids(data, id_column),
        )
        tables = self._chunks(data, reading, ids)
        answers = output.Answers(interval, min_confidence, max_novelty)
        parts = output.predictions(model, tables, reading, ids, answers)
        output.write_csv(parts, stream, digits=10 if model.schema.regression else 6)

    def evaluate(
        self,
        data: Data,
        *,
        task: str | None = None,
        allow_missing: bool = False,
        refine: bool = True,
    ) -> dict[str, Any]:
        """The scores of `pyro-vcl evaluate --json` on `data`.

        `task` and `allow_missing` are as for `predict`. Without `refine`, a network leaves its
        coreset out.
        """
        reading = self._reading(task, allow_missing)
        return self._learned.evaluate(self._table(data, reading), reading, refine)

    def suggest(
        self,
        data: Data,
        count: int = 20,
        *,
        id_column: str | None = None,
        task: str | None = None,
        allow_missing: bool = False,
    ) -> pd.DataFrame:
        """The `count` unlabelled rows of `data` that are most worth labelling, the best first.

        `row` is a row's place in a DataFrame, or its number in a file. `id_column` is copied
        into the result. `task` and `allow_missing` are as for `predict`.
        """
        reading, ids = self._reading(task, allow_missing), self._ids(data, id_column)
        frame = suggested(self._learned, self._chunks(data, reading, ids), reading, ids, count)
        return (
            frame.set_axis(data.index[frame.iloc[:, 0]])
            if isinstance(data, pd.DataFrame)
            else frame
        )

    def summary(self) -> dict[str, Any]:
        """What `pyro-vcl inspect --json` prints: the tasks, the columns and every update."""
        return self._learned.summary()

    def report(self, path: str | PathLike[str]) -> None:
        """Write a page of the model's life to `path`, as HTML."""
        from .report import write_report  # Matplotlib is slow to import

        write_report(self.summary(), self._path.name if self._path else "Model", Path(path))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to `path` as `pyro-vcl learn` does, keeping the version it replaces.

        It refuses if something else has written that file since this model loaded or saved it.
        """
        content, path = bytes(self), Path(path)
        with only_writer(path):
            if (
                self._stamp
                and (now := stamp(path))
                and now[0] == self._stamp[0]
                and now != self._stamp
            ):
                raise InputError(
                    f"{path} has changed since this model read it, and saving would lose that "
                    "change. Save under another name, or load it and learn the batch again."
                )
            replace_model(path, content)
            self._stamp = stamp(path)

    @classmethod
    def load(cls, path: str | PathLike[str], **options: Any) -> Self:
        """Read the file at `path`. `options` are those of `Model`, such as `device` or `forget`."""
        model = cls(**options)
        model._path, model._stamp = Path(path), stamp(Path(path))
        loaded = TableModel.load(model._path, model._device)
        model._model = replace(loaded, forget=model._forget or loaded.forget)
        return model

    def __bytes__(self) -> bytes:
        return self._learned.serialise()

    def __getstate__(self) -> dict[str, Any]:
        embedder = replace(self._embedder, progress=None)  # with no networks loaded
        return {**vars(self), "_model": self._model and bytes(self), "_embedder": embedder}

    def __setstate__(self, state: dict[str, Any]) -> None:
        content = state["_model"]
        vars(self).update(
            state, _model=content and TableModel.load(IN_MEMORY, state["_device"], content)
        )

    @property
    def _learned(self) -> TableModel:
        if self._model is None:
            raise InputError("The model has seen no data yet. Call learn first.")
        return self._model

    def _configure(self, config: Settings | Sequence[Settings], forget: object) -> None:
        """For the next batch, and those after it."""
        layers = config if isinstance(config, list | tuple) else [config]
        self._layers = [settings_of(layer) for layer in layers]
        self._forget = None if forget is None else checked_forget(forget)

    def _move(self, device: str) -> None:
        if device != self._device:
            self._model, self._device = TableModel.load(IN_MEMORY, device, bytes(self)), device

    def _become(self, model: TableModel) -> None:
        self._model, self._next = model, Reading()
        self._configure(None, None)

    def _batch(
        self, data: Data | Table, reading: Reading, labeller: Labeller = labelled
    ) -> tuple[TableModel, str, Batch]:
        """The model with its newest settings, the task, and `data` as its next batch."""
        if self._model is None:
            path = _source(data)
            table, images = (
                (_in_memory(data), None) if path is FRAME else read_first(path, reading, ADVICE)
            )
            model, batch = first_batch(table, images, reading, self._layers, self._device, labeller)
            task = reading.task or DEFAULT_HEAD
        else:
            model = self._model.configured(self._layers)
            task, batch = model.later_batch(self._table(data, reading), reading, labeller)
        self._embedder.require_in_use(batch.schema.encoders)
        return replace(model, forget=self._forget or model.forget), task, batch

    def _reading(self, task: str | None, allow_missing: bool) -> Reading:
        task = self._learned.known_task(task)
        self._embedder.require_in_use(self._learned.schema.encoders)
        return Reading(
            task, dialect=self._dialect, allow_missing=allow_missing, embedder=self._embedder
        )

    def _ids(self, data: Data, id_column: str | None) -> list[str]:
        is_images = (path := _source(data)) is not FRAME and self._learned.schema.images_in(path)
        return [id_column] if id_column else [FILE_COLUMN] * bool(is_images)

    def _table(self, data: Data | Table, reading: Reading) -> Table:
        path = _source(data)
        return _in_memory(data) if path is FRAME else self._learned.read(path, reading)

    def _chunks(self, data: Data, reading: Reading, ids: Sequence[str]) -> Iterator[Table]:
        if (path := _source(data)) is FRAME:
            return _in_memory(data).split()
        return output.in_chunks(read_later(path, self._learned.schema, reading, ids=ids))


def _names(given: Any) -> list[str]:
    return [str(name) for name in ([given] if isinstance(given, str | PathLike) else given or ())]


def _source(data: Data | Table) -> Path:
    return Path(data) if isinstance(data, str | PathLike) else FRAME


def _in_memory(data: Data | Table) -> Table:
    return data if isinstance(data, Table) else from_frame(data)


def _dialect_of(given: Mapping[str, Any]) -> Dialect:
    names = [field.name for field in fields(Dialect)]
    for name in given.keys() - names:
        raise unknown("key of dialect", name, names)
    return Dialect(**given)


def settings_of(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str | PathLike):
        return read(config if isinstance(config, str) else Path(config))
    if not isinstance(config, Mapping | None):
        raise InputError(f"config must be a recipe's name, a TOML file or a dict, not {config!r}.")
    return config or {}
