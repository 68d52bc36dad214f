"""The file of a table model whose learner is the exact head."""

from collections.abc import Mapping
from dataclasses import fields

import torch

from ..exact.basis import Basis
from ..exact.classes import ClassHead
from ..exact.quantities import QuantityHead
from ..exact.sums import Sums, symmetric
from . import container
from .container import ModelFile, Note

KIND = "Model"
HEADS: dict[str, type[ClassHead | QuantityHead]] = {"classes": ClassHead, "quantity": QuantityHead}
Heads = Mapping[str, ClassHead | QuantityHead]


def serialise(heads: Heads, note: Note) -> bytes:
    tensors: dict[str, torch.Tensor] = {}
    described = []
    for number, (task, head) in enumerate(heads.items()):
        values = {field.name: getattr(head, field.name) for field in fields(head)}
        sums, basis = values.pop("sums"), values.pop("basis")
        own = {
            "gram": sums.gram[_upper(len(basis))],
            "cross": sums.cross,
            "squares": sums.squares,
            "records": values.pop("records").float(),
        }
        tensors |= {f"exact/{number}/{name}": tensor for name, tensor in own.items()}
        kind = next(name for name, kind in HEADS.items() if isinstance(head, kind))
        counts = {"rows": sums.rows, "squared_weights": sums.squared_weights}
        described.append({"task": task, "kind": kind, "basis": basis.to_json(), **counts, **values})
    return container.serialise(KIND, {"heads": described}, tensors, note)


def restore(file: ModelFile) -> Heads:
    heads = {}
    with file.explained():
        for number, stored in enumerate(file.document["heads"]):
            values, names = dict(stored), ("gram", "cross", "squares", "records")
            packed, cross, squares, records = own = [
                file.tensors[f"exact/{number}/{name}"].double() for name in names
            ]
            basis = Basis.from_json(values.pop("basis"))
            size = len(basis)
            if len(packed) != size * (size + 1) // 2 or cross.shape != (size, len(squares)):
                raise ValueError("its sums do not fit its features")
            if not all(tensor.isfinite().all() for tensor in own):
                raise ValueError("its sums are not finite")
            gram = symmetric(packed.new_zeros(size, size).masked_scatter_(_upper(size), packed))
            sums = Sums(values.pop("rows"), values.pop("squared_weights"), gram, cross, squares)
            task, kind = values.pop("task"), HEADS[values.pop("kind")]
            heads[task] = kind(basis, sums, records=records, **values)
    return heads


def _upper(size: int) -> torch.Tensor:
    return torch.ones(size, size, dtype=torch.bool, device="cpu").triu_()
