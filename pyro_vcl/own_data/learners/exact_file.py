"""The file of a table model whose learner is the exact head."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch

from ...exact.basis import Basis
from ...exact.blend import RATES, Blend
from ...exact.classes import ClassHead
from ...exact.quantities import QuantityHead
from ...exact.sums import Sums, symmetric
from ...storage import container
from ...storage.container import ModelFile, Notes

KIND = "Model"
HEADS: dict[str, type[ClassHead | QuantityHead]] = {"classes": ClassHead, "quantity": QuantityHead}


def serialise(blends: Mapping[str, Blend], notes: Notes) -> bytes:
    tensors: dict[str, torch.Tensor] = {}
    described: list[dict[str, Any]] = []
    for task, blend in blends.items():
        for head, regret in zip(blend.heads, blend.regrets, strict=True):
            values = {field.name: getattr(head, field.name) for field in fields(head)}
            sums, basis = values.pop("sums"), values.pop("basis")
            del values["device"]
            own = {
                "gram": sums.gram[_upper(len(basis))],
                "cross": sums.cross,
                "squares": sums.squares,
                "records": values.pop("records").float(),
                "sources": values.pop("sources"),
                "novelties": values.pop("novelties").float(),
            }
            tensors |= {f"exact/{len(described)}/{name}": tensor for name, tensor in own.items()}
            kind = next(name for name, kind in HEADS.items() if isinstance(head, kind))
            values |= {"rows": sums.rows, "squared_weights": sums.squared_weights, "regret": regret}
            described.append({"task": task, "kind": kind, "basis": basis.to_json(), **values})
    return container.serialise(KIND, {"heads": described}, tensors, notes)


def restore(file: ModelFile, device: torch.device) -> dict[str, Blend]:
    blends: dict[str, Blend] = {}
    with file.explained():
        for number, stored in enumerate(file.document["heads"]):
            values = {**stored, "device": device}
            task, regret = values.pop("task"), values.pop("regret")
            blend, head = blends.get(task, Blend([], [])), _head(values, file, f"exact/{number}")
            blends[task] = Blend([*blend.heads, head], [*blend.regrets, regret])
        if any(len(blend.heads) not in (1, len(RATES)) for blend in blends.values()):
            raise ValueError("its heads do not fit its rates")
    return blends


def _head(values: dict[str, Any], file: ModelFile, prefix: str) -> ClassHead | QuantityHead:
    packed, cross, squares, records = own = [
        file.tensors[f"{prefix}/{name}"].double()
        for name in ("gram", "cross", "squares", "records")
    ]
    basis = Basis.from_json(values.pop("basis"))
    size = len(basis)
    if len(packed) != size * (size + 1) // 2 or cross.shape != (size, len(squares)):
        raise ValueError("its sums do not fit its features")
    if not all(tensor.isfinite().all() for tensor in own):
        raise ValueError("its sums are not finite")
    gram = symmetric(packed.new_zeros(size, size).masked_scatter_(_upper(size), packed))
    sums = Sums(values.pop("rows"), values.pop("squared_weights"), gram, cross, squares)

    sources = file.tensors[f"{prefix}/sources"]
    values["novelties"] = file.tensors[f"{prefix}/novelties"].double()
    for name in values.keys() & {"ledger", "ranges", "squares"}:  # JSON's keys are text
        values[name] = {int(source): value for source, value in values[name].items()}
    return HEADS[values.pop("kind")](basis, sums, records=records, sources=sources, **values)


def _upper(size: int) -> torch.Tensor:
    """A mask of the upper triangle, which is all that is stored of the symmetric Gram matrix."""
    return torch.ones(size, size, dtype=torch.bool, device="cpu").triu_()
