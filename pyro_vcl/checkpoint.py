"""The model file: safetensors, with one JSON document as its metadata. See docs/formats.md."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from . import __version__, settings
from .coresets import Kept
from .errors import InputError, listing, require_format
from .files import write_atomically
from .inference.posterior import Diagonal, Factor, Joint, Posterior

if TYPE_CHECKING:
    from .learner import VCL

FORMAT = 1
METADATA_KEY = "pyro_vcl"
Learner = TypeVar("Learner", bound="VCL")


def serialise(learner: "VCL", notes: Mapping[str, Any] | None = None) -> bytes:
    """`notes` is JSON that travels with the model, so that one write keeps both in step."""
    model = learner._model
    tensors = {f"fixed/{name}": tensor for name, tensor in model.fixed_tensors().items()}
    for number, part in enumerate(learner._kept):
        tensors |= {f"coreset/{number}/x": part.x, f"coreset/{number}/y": part.y}
    refined = [(h, q) for h, (how, q) in learner._refined.items() if how == learner._refined_by]
    document = {
        "format": FORMAT,
        "written_by": __version__,
        "settings": settings.describe(learner),
        "input_shape": model.input_shape,
        "heads": list(model.outputs.items()),
        "tasks": [part.head for part in learner._kept],
        "posterior": _store(learner.posterior, "posterior", tensors),
        "refined": [[h, _store(q, f"refined/{i}", tensors)] for i, (h, q) in enumerate(refined)],
        "notes": notes or {},
    }
    copies = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    text = json.dumps(document, default=lambda number: number.item())  # NumPy's scalars
    return safetensors.torch.save(copies, {METADATA_KEY: text})


def save(learner: "VCL", path: Path, notes: Mapping[str, Any] | None = None) -> None:
    write_atomically(path, serialise(learner, notes))


def _store(posterior: Posterior, prefix: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    for number, factor in enumerate(posterior.factors):
        for key, value in vars(factor).items():
            if isinstance(value, Tensor):
                tensors[f"{prefix}/{number}/{key}"] = value
    tensors |= {f"{prefix}/basis/{site}": basis for site, basis in posterior.bases.items()}
    factors = [list(factor.shapes.items()) for factor in posterior.factors]
    return {"factors": factors, "bases": list(posterior.bases)}


def _restore(stored: Mapping[str, Any], prefix: str, tensors: Mapping[str, Tensor]) -> Posterior:
    factors: list[Factor] = []
    for number, sites in enumerate(stored["factors"]):
        key = f"{prefix}/{number}"
        loc = tensors[f"{key}/loc"]
        if f"{key}/factor" in tensors:
            shapes = {site: (rows, columns) for site, (rows, columns) in sites}
            factors.append(
                Joint(shapes, loc, tensors[f"{key}/factor"], tensors.get(f"{key}/scale"))
            )
        else:
            factors.append(Diagonal(sites[0][0], loc, tensors[f"{key}/scale"]))
    bases = {site: tensors[f"{prefix}/basis/{site}"] for site in stored["bases"]}
    return Posterior(tuple(factors), bases)


class DamagedModelError(InputError):
    pass


def damaged(path: Path, detail: object) -> InputError:
    return DamagedModelError(
        f"{path} is cut off, damaged, or not a pyro-vcl model ({detail}). Restore it from a copy."
    )


@torch.inference_mode(False)
def load(
    kind: type[Learner], path: Path, device: str | torch.device, parts: Mapping[str, Any]
) -> tuple[Learner, dict[str, Any]]:
    """The learner, and the notes that were saved with it."""
    if not path.is_file():
        raise InputError(f"There is no model file at {path}. Check the path.")
    try:
        with safe_open(path, "pt") as file:
            document = json.loads((file.metadata() or {})[METADATA_KEY])
            require_format(path, document["format"], FORMAT)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise damaged(path, error) from error
    try:
        learner = kind(**settings.arguments(document["settings"], parts), device=device)
        if parts.keys() & {"refinement", "guide", "point_scale", "seed"}:
            document["refined"] = []  # perhaps made under other settings
        _restore_state(learner, document, tensors)
        return learner, document["notes"]
    except InputError as error:
        raise InputError(f"Cannot load {path}: {error}") from error
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise damaged(path, repr(error)) from error


def _restore_state(learner: "VCL", document: Mapping[str, Any], stored: dict[str, Tensor]) -> None:
    model = learner._model
    # Copies: tensors that are mapped from the file would change when it is replaced in place.
    tensors = {
        name: t.to(
            model.device, torch.get_default_dtype() if t.is_floating_point() else None
        ).clone()
        for name, t in stored.items()
    }
    fixed = {name[6:]: tensor for name, tensor in tensors.items() if name.startswith("fixed/")}
    own = model.fixed_tensors()
    _require_same({n: t.shape for n, t in fixed.items()}, {n: t.shape for n, t in own.items()})
    for name, tensor in own.items():
        tensor.copy_(fixed[name])
    if document["input_shape"] is None:
        return
    with learner._isolated("load"):
        model.measure(tuple(document["input_shape"]))
        model.set_heads(dict(document["heads"]))
    posterior = _restore(document["posterior"], "posterior", tensors)
    _require_same(
        {site: posterior[site].shapes[site] for site in posterior},
        {name: site.shape for name, site in model.sites(model.outputs).items()},
    )
    if not posterior.is_finite():
        raise ValueError("its posterior is not finite")
    learner._posterior = posterior
    learner._kept = [
        Kept(head, tensors[f"coreset/{number}/x"], tensors[f"coreset/{number}/y"])
        for number, head in enumerate(document["tasks"])
    ]
    learner._refined = {
        head: (learner._refined_by, _restore(refined, f"refined/{number}", tensors))
        for number, (head, refined) in enumerate(document["refined"])
    }


def _require_same(saved: Mapping[str, object], own: Mapping[str, object]) -> None:
    if differing := sorted(name for name in {*saved, *own} if saved.get(name) != own.get(name)):
        raise InputError(
            f"the network differs from the saved one at {listing(differing)}. Pass the same one."
        )
