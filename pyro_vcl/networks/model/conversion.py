"""Giving every trainable parameter of a user's module a place in the posterior."""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...errors import InputError, listing
from ..layers.affine import Layer, as_bayesian
from ..layers.attention import Attention
from ..layers.embedding import Embedding
from ..layers.norms import NORMS, TaskNorm
from ..layers.recurrent import Recurrent, RecurrentCell
from ..layers.scripted import Scripted
from ..layers.stand_in import become
from .modes import has_hooks, is_shared_batch_norm
from .network import Network, StoredNetwork

REWRITTEN = {
    nn.MultiheadAttention: Attention,
    **dict.fromkeys([nn.RNN, nn.GRU, nn.LSTM], Recurrent),
    **dict.fromkeys([nn.RNNCell, nn.GRUCell, nn.LSTMCell], RecurrentCell),
}

Places = dict[nn.Parameter, list[tuple[nn.Module, str]]]
"""Each module and attribute that holds a parameter. A tied parameter has several."""


def convert(trunk: nn.Module, network: Network, unreplaced: Collection[str]) -> Places:
    """Change `trunk`, a copy of the network's around the same tensors, so it has no parameters.

    Matrices whose inputs a guide can see become layers, and what is fixed becomes a buffer. Any
    other parameter becomes a plain attribute, and is returned with its places.
    """
    frozen = _freeze(trunk, network)
    _refuse_unsupported(trunk, frozen, network.task_norms)
    _prepare_source(network, trunk, frozen)
    holders = Counter(id(p) for module in trunk.modules() for p in module.parameters(recurse=False))
    for path, module in list(trunk.named_modules()):
        if module in frozen:
            continue
        if network.task_norms and _is_norm(module):
            become(module, TaskNorm(module, path))
        elif path not in unreplaced and (
            replacement := _replacement(module, path, holders, network)
        ):
            for layer in replacement.modules():
                if isinstance(layer, Layer) and layer.origin:
                    layer.origin = layer.origin._replace(path=path)
            become(module, replacement)
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False
    _warn_of_unmeasured_norms(trunk, frozen)
    return _remove_parameters(trunk)


def _prepare_source(network: Network, trunk: nn.Module, frozen: set[nn.Module]) -> None:
    """Give the network's own module each mode of a step, and turn off both copies' fast paths."""
    keeps_fast_path = isinstance(network, StoredNetwork) and network.has_fast_path
    for path, module in trunk.named_modules():
        if isinstance(module, Scripted):  # the script is in evaluation mode already
            continue
        source = network.trunk.get_submodule(path)
        source.training = module.training and not is_shared_batch_norm(module)
        if not (keeps_fast_path and module in frozen):
            _turn_off_fast_path(module)
            _turn_off_fast_path(source)


def _turn_off_fast_path(module: nn.Module) -> None:
    """It reads its layers' weights, and zeroes padded positions in evaluation alone."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def _freeze(trunk: nn.Module, network: Network) -> set[nn.Module]:
    """Take the gradient from what stays fixed. Returns the modules that are fixed throughout."""
    frozen = {part for name in network.frozen for part in trunk.get_submodule(name).modules()}
    for module in trunk.modules():
        parameters = list(module.parameters())
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            frozen.update(module.modules())
    for module in frozen:
        module.eval()
    if any(map(nn.parameter.is_lazy, trunk.parameters())):
        name = next(n for n, p in trunk.named_parameters() if nn.parameter.is_lazy(p))
        raise InputError(f"{name!r} has no shape yet. Run a batch through the network first.")
    if isinstance(network, StoredNetwork):
        _fix_as_stored(trunk, network.fixed, frozen)
    else:
        for module in frozen:
            module.requires_grad_(False)
    return frozen


def _fix_as_stored(trunk: nn.Module, fixed: Collection[str], frozen: set[nn.Module]) -> None:
    """The file decides, whatever the module says. It may fix one end of a tie and not the other."""
    for path, module in trunk.named_modules():
        for name, parameter in list(module.named_parameters(path, recurse=False)):
            if name in fixed or module in frozen:
                untied = nn.Parameter(parameter.detach(), requires_grad=False)
                setattr(module, name.rpartition(".")[2], untied)
            else:
                parameter.requires_grad_(True)


def _refuse_unsupported(trunk: nn.Module, frozen: set[nn.Module], task_norms: bool) -> None:
    for name, module in trunk.named_modules():
        problem, is_learned = "", module not in frozen
        if isinstance(module, _BatchNorm) and not module.track_running_stats:
            if not (task_norms and _is_norm(module) and is_learned):
                problem = (
                    "normalises by its batch, so rows would affect each other. Track its "
                    "statistics."
                )
        elif is_learned and _is_wrapper(module):
            problem = "is compiled or parallel. Pass the plain module that it was made from."
        if problem:
            raise InputError(f"{name or 'The trunk'!r} {problem}")


def _warn_of_unmeasured_norms(trunk: nn.Module, frozen: set[nn.Module]) -> None:
    norms = (item for item in trunk.named_modules() if is_shared_batch_norm(item[1]))
    if names := [n for n, norm in norms if norm not in frozen and not norm.num_batches_tracked]:
        warnings.warn(
            f"The batch norms {listing(names)} have no statistics, and a shared norm measures "
            "none. For norms that do, pass Network(trunk, task_norms=True).",
            stacklevel=6,
        )


def _is_wrapper(module: nn.Module) -> bool:
    """It runs compiled code or replicas, which would not see the drawn weights."""
    is_parallel = isinstance(module, nn.parallel.DistributedDataParallel) or (
        isinstance(module, nn.DataParallel) and bool(module.device_ids)
    )
    is_compiled = isinstance(module, Scripted) or hasattr(module, "_orig_mod")
    return is_parallel or (is_compiled and any(p.requires_grad for p in module.parameters()))


def _is_norm(module: nn.Module) -> bool:
    return type(module) in NORMS and not has_hooks(module)


def _replacement(
    module: nn.Module, path: str, holders: Counter[int], network: Network
) -> nn.Module | None:
    """For torch's own classes alone, since a subclass may do anything in its `forward`."""
    parameters = list(module.parameters())
    is_learned = bool(parameters) and all(parameter.requires_grad for parameter in parameters)
    if not is_learned or has_hooks(module) or "forward" in vars(module):
        return None
    is_tied = any(holders[id(parameter)] > 1 for parameter in parameters)
    if type(module) is nn.Embedding and (module.max_norm is None or not is_tied):
        if isinstance(network, StoredNetwork):
            return Embedding(module, f"{path}.padding".lstrip(".") in network.fixed)
        return Embedding(module, not is_tied)
    if is_tied:
        return None
    if type(module) in REWRITTEN:
        return REWRITTEN[type(module)](module)
    # If the user has not imported transformers, this is none of its layers.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return as_bayesian(module, is_transposed=type(module) is conv1d)


def _remove_parameters(trunk: nn.Module) -> Places:
    places: Places = defaultdict(list)
    for module in trunk.modules():
        for key, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            delattr(module, key)
            if parameter.requires_grad:
                places[parameter].append((module, key))
                setattr(module, key, parameter.detach())
            else:
                module.register_buffer(key, parameter.detach())
    return places
