"""Checking that our copy of a network has the outputs and gradients of the user's own module."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core.posterior import Posterior
from ...devices import seeded
from ...errors import InputError, listing
from ..layers.substitute import Substitute
from ..likelihoods.classes import Categorical
from ..parts import called, tensors_in
from .architecture import Architecture
from .checkpoints import without_checkpoints
from .export import plain_trunk
from .failures import NETWORK_ERRORS, UnfaithfulError, failing_part
from .modes import buffers_of, training
from .multi_head import MultiHead
from .readout import arranged, main_output
from .trunk import first_means

HEAD = "any"
SHIFT = 0.1  # of each weight from its start, where zeros and ones could hide a difference
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 2e-2  # one ReLU that rounding flips moves a gradient
ROUNDING, MARGIN = 1e-6, 10

Values = Mapping[str, Tensor]


class _Pass:
    """What one pass gave: the features, each site's gradient, and each run of a module."""

    def __init__(self) -> None:
        self.features = torch.empty(0)
        self.gradients: dict[str, Tensor] = {}
        self.outputs: dict[tuple[str, int], Tensor] = {}

    @contextmanager
    def recording(self, modules: Iterable[tuple[str, nn.Module]]) -> Iterator[None]:
        runs: Counter[str] = Counter()

        def record(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            if name and (first := next(tensors_in(output), None)) is not None:
                self.outputs[name, runs[name]] = first.detach().clone()
                runs[name] += 1

        with ExitStack() as hooks:
            for name, module in modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(partial(record, name)))
            yield

    def backward(self, features: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
        self.features = features.detach()
        if not (features.requires_grad and weights):
            return [torch.zeros_like(weight) for weight in weights]
        direction = torch.arange(features.numel()).to(features).add(1).square().sin()
        loss = features.flatten() @ direction
        return list(torch.autograd.grad(loss, weights, materialize_grads=True))


def require_faithful(architecture: Architecture, x: Any) -> None:
    """On the rows `x`: in a step's mode, and then in a prediction's with the state that it left."""
    parts: Any = {"first_prior": "normal", "likelihood": Categorical(), "pretrained": {}}
    architecture = replace(architecture, **parts, heads={HEAD: 2})
    with seeded(0, architecture.device), torch.enable_grad():
        sites = architecture.sites([HEAD])
        values = {n: _moved(first_means(s, architecture.device), SHIFT) for n, s in sites.items()}
        theirs = _their_passes(architecture, values, x, seed=0)
        ours = _our_passes(architecture, values, x, theirs)
        if not any(_culprit(ours[mode], theirs[mode], None) for mode in theirs):
            return
        # A network may be random, or magnify rounding. It then differs from itself as much.
        nudged = {name: _moved(value, ROUNDING) for name, value in values.items()}
        again = _their_passes(architecture, nudged, x, seed=1)
    for mode in theirs:
        if culprit := _culprit(ours[mode], theirs[mode], again.get(mode)):
            raise UnfaithfulError(f"{culprit} in {'training' if mode else 'evaluation'}", x)


def _moved(weights: Tensor, share: float) -> Tensor:
    """Each keeps its sign, which the network may rely on."""
    noise = share * torch.randn_like(weights)
    return weights * noise.exp() if weights.any() else noise.abs()


def _their_passes(
    architecture: Architecture, values: Values, x: Any, seed: int
) -> dict[bool, _Pass]:
    """By whether it trains. A mode in which the user's own module fails has nothing to match."""
    trunk, traits, passes = architecture.trunk, architecture.traits, {}
    module = plain_trunk(architecture, values, HEAD, {})
    norms = {module.get_submodule(norm.path) for norm in trunk.norms}
    trained = [part for part in module.modules() if vars(part).get("training")]
    module.eval()
    parameters = [p for p in module.parameters() if p.requires_grad]
    for mode in (True, False):
        found, active = _Pass(), [part for part in trained if mode and part not in norms]
        with suppress(*NETWORK_ERRORS), seeded(seed, architecture.device), training(active):
            with found.recording(module.named_modules()), without_checkpoints():
                output = main_output(called(module, x.clone()), bool(traits.feature_axis))
            features = arranged(output, traits.feature_axis)
            gradients = found.backward(features, parameters)
            if features.shape[-1] == traits.features:
                found.gradients = _by_site(architecture, module, parameters, gradients)
                passes[mode] = found
    return passes


def _by_site(
    architecture: Architecture, module: nn.Module, parameters: list[Any], gradients: list[Tensor]
) -> dict[str, Tensor]:
    """While the parameters hold their gradients, a site's own views give those in its layout."""
    weights, found = [parameter.data for parameter in parameters], {}
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.data = gradient
    for name, site in architecture.trunk.sites.items():
        if site.origin:
            found[name] = torch.cat(site.origin.views(module))
        elif site.places:
            found[name] = module.get_parameter(site.places[0]).data
    for parameter, weight in zip(parameters, weights, strict=True):
        parameter.data = weight
    return found


def _our_passes(
    architecture: Architecture, values: Values, x: Any, modes: Iterable[bool]
) -> dict[bool, _Pass]:
    """Through the model that fits and predicts. Each has a new one, as each of those has."""
    architecture = replace(architecture, traits=replace(architecture.traits, link=""))
    weights = {name: value.clone().requires_grad_() for name, value in values.items()}
    state, passes = Posterior(), {}
    for mode in modes:
        model, found = MultiHead(architecture, state, [HEAD]), _Pass()
        for statistics in model.statistics.values():
            statistics.is_measured = False
        parts = [*model.stem.layers.named_modules(), *model.trunk.named_modules()]

        def run(model: MultiHead = model) -> Tensor:
            with Substitute(weights):
                return model.encode(HEAD, x.clone())

        try:
            in_mode = model.in_training() if mode else nullcontext()
            with seeded(0, model.device), in_mode, found.recording(parts):
                gradients = found.backward(run(), [*weights.values()])
        except NETWORK_ERRORS as error:
            cause = error.__cause__ or error
            raise UnfaithfulError(f"fails at {failing_part(cause, parts)} ({cause})", x) from cause
        found.gradients, passes[mode] = dict(zip(weights, gradients, strict=True)), found
        state = Posterior(statistics=model.updated_buffers())
    if architecture.trunk.stateful and False in passes:
        _require_steady(model, run)
    return passes


def _require_steady(model: MultiHead, run: Callable[[], Tensor]) -> None:
    """Once it has seen these rows, so that a cache is full."""
    stateful = model.architecture.trunk.stateful
    before = {name: buffer.clone() for name, buffer in buffers_of(model.trunk, stateful).items()}
    with torch.no_grad():
        run()
    now = buffers_of(model.trunk, stateful).items()
    if moved := [name for name, buffer in now if not buffer.equal(before.get(name, buffer))]:
        raise InputError(
            f"The network changes {listing(moved)} as it predicts, so one row's prediction would "
            "depend on others. Make it keep its buffers fixed when self.training is false."
        )


def _culprit(ours: _Pass, theirs: _Pass, again: _Pass | None) -> str:
    """Where the two first part, if their features or their gradients differ."""
    again = again or theirs
    if _differs(ours.features, theirs.features, again.features, OUTPUT_TOLERANCE):
        for run, output in theirs.outputs.items():
            own, other = ours.outputs.get(run, output), again.outputs.get(run, output)
            if _differs(own, output, other, OUTPUT_TOLERANCE):
                return f"gives other outputs at {run[0]!r}"
        return "gives other outputs in the trunk's own forward"
    # Some gradients are zero but for rounding, such as that of a bias before a softmax.
    floor = OUTPUT_TOLERANCE * max(map(_size, theirs.gradients.values()), default=0)
    for site, gradient in reversed(theirs.gradients.items()):
        own, other = ours.gradients[site], again.gradients[site]
        if _differs(own, gradient, other, GRADIENT_TOLERANCE, floor):
            return f"gives other gradients at {site.removeprefix('trunk.')!r}"
    return ""


def _differs(ours: Tensor, theirs: Tensor, again: Tensor, share: float, floor: float = 0) -> bool:
    if not theirs.is_floating_point() or again.shape != theirs.shape:
        return False
    allowed = share * _size(theirs) + MARGIN * _size(again - theirs) + floor + ROUNDING
    return ours.shape != theirs.shape or _size(ours - theirs) > allowed


def _size(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).norm())
