"""Refusing data on a scale that the usual priors and learning rates cannot fit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.posterior import Posterior
from ..errors import InputError
from .coresets import TaskRows
from .layers.substitute import Recorder
from .likelihoods.gaussian import Gaussian
from .likelihoods.heteroscedastic import Heteroscedastic
from .model.architecture import Architecture
from .model.multi_head import MultiHead
from .model.priors import PRETRAINED, NamedPrior
from .model.trunk import first_means
from .parts import tensors_of
from .rows.batches import as_float
from .state import Spec, State

ROWS, LEAST_ROWS = 64, 10  # a few rows may lie close together by chance
# Beyond these, a small regression loses much of its R² under one guide or another.
LARGEST_INPUTS, LEAST_INPUT_SPREAD = 25.0, 0.02
LARGEST_TARGETS, LEAST_TARGET_SPREAD = 50.0, 0.04
LARGEST_FOR_CLASSES = 100.0  # of inputs, whose scale changes a class less than a quantity
OWN_PRIOR = "Or pass a prior that suits this scale."


def require_ordinary_scale(spec: Spec, state: State, task: TaskRows) -> None:
    """For a head's first task. Whoever widens the prior, or writes one, has seen to the scale."""
    prior, architecture = spec.prior, state.architecture
    is_usual = isinstance(prior, NamedPrior) and prior.name != PRETRAINED and prior.scale <= 1
    if not is_usual:
        return
    rows = torch.linspace(0, len(task.y) - 1, min(ROWS, len(task.y)), device=task.y.device).long()
    if spec.method.takes_steps:
        _check_inputs(architecture, task.head, as_float(task.x[rows]))
    likelihood = architecture.likelihood
    if isinstance(likelihood, Gaussian | Heteroscedastic):
        noise = getattr(likelihood, "noise", None)
        # A closed form has no steps to fall short, so only needs data that outweighs its prior.
        is_decided = not spec.method.takes_steps and len(task.y) > 100 * (noise or 0) ** 2
        largest = torch.inf if is_decided else LARGEST_TARGETS
        if fault := _fault([task.y[rows]], largest, 0 if noise else LEAST_TARGET_SPREAD):
            raise InputError(
                f"y {fault}, a scale that the prior cannot fit. Standardise it, as "
                f"(y - y.mean(0)) / y.std(0), or use VCLRegressor, which does. {OWN_PRIOR}"
            )


def _check_inputs(architecture: Architecture, head: str, x: Tensor) -> None:
    largest = LARGEST_FOR_CLASSES if architecture.likelihood.has_classes else LARGEST_INPUTS
    # A learned embedding may make up for small inputs, and is not among the layers looked at.
    limits = largest, 0 if architecture.traits.tables else LEAST_INPUT_SPREAD
    fault = _fault([part for part in tensors_of(x) if part.is_floating_point()], *limits)
    if fault and _fault(_first_learned_inputs(architecture, head, x), *limits):
        raise InputError(
            f"x {fault}, a scale that the prior cannot fit. Standardise it, as "
            "(x - x.mean(0)) / x.std(0), with the same numbers for every task. Pixels may come "
            f"as uint8, which is divided by 255. {OWN_PRIOR}"
        )


@torch.no_grad()
def _first_learned_inputs(architecture: Architecture, head: str, x: Tensor) -> list[Tensor]:
    """The network may scale its inputs itself, before anything that is learned."""
    architecture = architecture.with_heads({head: architecture.known_outputs(head) or 2})
    model = MultiHead(architecture, Posterior(), [head])
    values = {name: first_means(site, model.device) for name, site in model.active.items()}
    with Recorder(values) as recorder, model.in_training():
        features = model.encode(head, x)
    first = architecture.traits.first_layers
    return [each.inputs for each in recorder.records if each.layer.site in first] or [features]


def _fault(tensors: Sequence[Tensor], largest: float, least_spread: float) -> str:
    """One large column is enough, unless only its outliers are. To be too small, all must be."""
    matrices = [tensor.reshape(len(tensor), -1) for tensor in tensors]
    for sizes in map(torch.abs, matrices):
        if sizes.max() > largest:
            typical = float(sizes.kthvalue((3 * len(sizes) + 3) // 4, 0).values.max())
            if typical > largest:
                return f"has values around {typical:,.7g}"
    varied = [m for m in matrices if len(m) >= LEAST_ROWS and (m != m[0]).any()]
    spread = max((float(m.var(0).sum().sqrt()) for m in varied), default=least_spread)
    return f"varies by only {spread:.2g}" if spread < least_spread else ""
