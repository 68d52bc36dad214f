"""From a run's configuration to its network and its augmentation."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..catalogue import BENCHMARKS
from ..devices import seeded
from ..errors import InputError
from ..networks.model.images import CHANNELS, FILTERS, FlipsAndCrops, cnn, patches
from ..networks.model.network import Network
from .build import head_widths
from .own_code import imported, is_own_code
from .run import RunConfig


def build_network(config: RunConfig, x: Tensor) -> Network | None:
    """The network for a first task with the inputs `x`, or `None` for the guide's dense one."""
    if is_own_code(config.network):
        return _own_network(config, tuple(x.shape[1:]))
    if config.network == "mlp":
        return None
    _require_images(config, x, f"--network {config.network}")
    if config.network == "cnn":
        channels = config.channels or CHANNELS
        return cnn(x.shape[1:], channels, config.width, head=head_widths(config))
    if config.head_layers > 1:
        raise InputError("--network patches has heads of one layer. Drop --head-layers.")
    return patches(x, config.channels or FILTERS, flips=_averages_flips(config), seed=config.seed)


def build_augmentation(config: RunConfig, x: Tensor) -> FlipsAndCrops | None:
    if not config.augment or _averages_flips(config):
        return None
    _require_images(config, x, "--augment")
    return FlipsAndCrops(x.shape[1:], _may_flip(config))


def _may_flip(config: RunConfig) -> bool:
    return config.tasks not in BENCHMARKS or BENCHMARKS[config.tasks].flips


def _averages_flips(config: RunConfig) -> bool:
    """A guide with no epochs sees each image once, so `patches` averages it with its mirror."""
    sees_rows_once = "epochs" not in config.guide_entry.uses
    return config.augment and config.network == "patches" and sees_rows_once and _may_flip(config)


def _require_images(config: RunConfig, x: Tensor, option: str) -> None:
    if x.ndim != 4:
        raise InputError(f"{option} needs images, and {config.tasks} is a table. Drop it.")


def _own_network(config: RunConfig, shape: tuple[int, ...]) -> Network:
    with seeded(config.seed, torch.device("cpu")):
        network = imported(config.network)(shape)
    if isinstance(network, nn.Module):
        network = Network(network, task_norms=True)
    if not isinstance(network, Network):
        raise InputError(
            f"--network {config.network} returned a {type(network).__name__}. Return an nn.Module "
            "that gives features, or a pyro_vcl.Network."
        )
    return replace(network, head=network.head or head_widths(config))
