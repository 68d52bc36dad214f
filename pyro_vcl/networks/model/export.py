"""One head of a learner as a plain torch module."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...core.posterior import Posterior
from ...errors import require_count
from ..layers.affine import Conv, Layer, Origin
from ..layers.embedding import Embedding
from ..layers.norms import Statistics
from ..parts import takes_one_argument
from .architecture import Architecture
from .copying import copy_module
from .modes import set_buffers
from .network import relu_layers
from .probe import TrunkTraits
from .readout import LINKS
from .trunk import holder_of, state_in


@torch.no_grad()
def plain_module(
    architecture: Architecture, posterior: Posterior, head: str, seed: int | None
) -> nn.Module:
    """At the posterior's means, or at the draw that `seed` gives."""
    posterior = posterior.covering(architecture.sites([head]))
    values = _values(posterior, seed, architecture.device)
    trunk = plain_trunk(architecture, values, head, posterior.statistics)
    if architecture.has_own_head:
        return trunk.eval()
    layers = nn.Sequential(nn.Flatten(), *relu_layers(architecture.layer_widths(head))[:-1])
    if architecture.traits.feature_axis:
        layers[0] = nn.Identity()
    number = architecture.head_number(head)
    for at in range(1, len(layers), 2):
        layers[at] = _plain_layer(layers[at], values[f"heads.{number}.{at - 1}.weight"])
    return _in_sequence(trunk, layers, architecture.traits).eval()


def _values(posterior: Posterior, seed: int | None, device: torch.device) -> dict[str, Tensor]:
    if seed is None:
        return {site: posterior.mean(site) for site in posterior}
    require_count("seed", seed, least=0)
    generator = torch.Generator(device).manual_seed(int(seed))
    drawn = (item for factor in posterior.factors for item in factor.draw(generator).items())
    return {site: posterior.bases_of(site).turn_back(value) for site, value in drawn}


def _write(matrix: Tensor, origin: Origin, module: nn.Module) -> None:
    weight = module.get_submodule(origin.path).get_parameter(origin.weight)
    weight.data = weight.data.contiguous()  # or flattening it would give a copy
    views = origin.views(module)
    for view, rows in zip(views, matrix.split([len(view) for view in views]), strict=True):
        view.copy_(rows)


def _plain_layer(layer: nn.Module, matrix: Tensor) -> nn.Module:
    """For a layer of one of our own networks, which stands for no module of the user's."""
    assert isinstance(layer, Layer)
    has_bias = len(matrix) > layer.inputs
    plain: nn.Module = nn.Linear(layer.inputs, layer.shape[1], has_bias, device="meta")
    if isinstance(layer, Conv):
        sizes = layer.in_channels, layer.out_channels, tuple(layer.kernel_shape[2:]), layer.stride
        plain = nn.Conv2d(*sizes, layer.padding, bias=has_bias, device="meta")  # type: ignore[arg-type]
    plain.to_empty(device=matrix.device)
    _write(matrix, Origin("weight", "bias" if has_bias else None), plain)
    return plain


@torch.no_grad()
def plain_trunk(
    architecture: Architecture,
    values: Mapping[str, Tensor],
    head: str,
    statistics: Mapping[str, Tensor],
) -> nn.Module:
    """A copy of the user's module with these `values`, and the norms of `head`."""
    trunk = architecture.trunk
    root = nn.ModuleDict({"trunk": copy_module(trunk.source)})
    for name, site in trunk.sites.items():
        if site.origin:
            _write(values[name], site.origin, root["trunk"])
        elif site.places:
            parameter = root.get_parameter(name).copy_(values[name])
            holder, _ = holder_of(trunk.template, site.places[0])
            if isinstance(holder, Embedding) and holder.padding is not None:
                parameter[holder.padding_idx] = holder.padding
    for path, module in list(root.named_modules()):
        if isinstance(module, Layer):
            setattr(*holder_of(root, path), _plain_layer(module, values[f"{path}.weight"]))
        elif type(module).__module__.startswith("pyro_vcl."):
            setattr(*holder_of(root, path), module.plain())
    set_buffers(root["trunk"], state_in(statistics))
    _set_norms(root["trunk"], architecture, head, values, statistics)
    return root["trunk"]


def _set_norms(
    trunk: nn.Module,
    architecture: Architecture,
    head: str,
    values: Mapping[str, Tensor],
    statistics: Mapping[str, Tensor],
) -> None:
    for site, norm in zip(architecture.norm_sites(head), architecture.trunk.norms, strict=True):
        plain = trunk.get_submodule(norm.path)
        scale, shift = (norm.initial + values[site]).view(2, *norm.shape)
        plain.weight, plain.bias = nn.Parameter(scale.clone()), nn.Parameter(shift.clone())
        if norm.has_statistics:
            mean, variance = Statistics.of(statistics.get(site), norm).values
            plain.running_mean, plain.running_var = mean.clone(), variance.clone()


def _in_sequence(trunk: nn.Module, head: nn.Module, traits: TrunkTraits) -> nn.Module:
    """The result takes the arguments that the learner gives its trunk."""
    shape, graph = traits.input_shape, fx.Graph()
    takes_one = not isinstance(shape, dict | list) or takes_one_argument(trunk)
    if takes_one and not (traits.output_keys or traits.link or traits.feature_axis == 1):
        return nn.Sequential(OrderedDict(trunk=trunk, head=head))
    if isinstance(shape, dict) and not takes_one:
        returned = graph.call_module("trunk", kwargs={key: graph.placeholder(key) for key in shape})
    else:
        count = 1 if takes_one else len(shape or ())
        returned = graph.call_module(
            "trunk", tuple(graph.placeholder(f"x{n}") for n in range(count))
        )
    features: Any = LINKS[traits.link](reduce(getitem, traits.output_keys, fx.Proxy(returned)))
    if traits.feature_axis == 1:
        features = features.movedim(1, -1)
    graph.output(graph.call_module("head", (features.node,)))
    return fx.GraphModule({"trunk": trunk, "head": head}, graph)
