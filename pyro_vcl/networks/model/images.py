"""Networks for images, and their augmentation."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ...errors import InputError, require_count
from ..layers.affine import Conv
from ..rows.arrays import checked_inputs
from ..rows.batches import as_float
from .network import BuiltinNetwork, Network, relu_layers

CHANNELS, STAGES, POOLED_SIDE = 16, 4, 2
FILTERS = 256
SAMPLED_PATCHES = 20_000
# Added to a patch's variance, and to the eigenvalues of the normalised patches' covariance, so
# that neither normalising nor whitening blows noise up.
CONTRAST_FLOOR, WHITENING_FLOOR = 10 / 255**2, 0.1
THRESHOLD = 0.25


def _checked_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    if len(shape) != 3:
        raise InputError(f"An image's shape is (channels, height, width), not {tuple(shape)}.")
    for size in shape:
        require_count("An image's size", size)
    channels, height, width = map(int, shape)
    return channels, height, width


def _as_images(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.ndim > 2 and x.shape[-2:] != tuple(shape[1:]):  # a reshape would scramble these
        raise InputError(
            f"Rows must be flat, or have the shape {tuple(shape)}, but have {tuple(x.shape[1:])}. "
            "If the channels come last, pass x.permute(0, 3, 1, 2)."
        )
    return x.reshape(len(x), *shape)


class AsImages(nn.Module):
    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        # Channels last in memory, in a form that `vmap` takes. Each layer keeps this layout, in
        # which a step on a CPU is about a third faster.
        return _as_images(x, self.shape).movedim(1, -1).contiguous().movedim(-1, 1)

    def plain(self) -> nn.Module:
        """The same function, from torch's own classes."""
        return nn.Sequential(nn.Flatten(), nn.Unflatten(1, tuple(self.shape)))


def cnn(
    shape: Sequence[int], channels: int = CHANNELS, width: int = 256, *, head: Sequence[int] = ()
) -> Network:
    """Four 3×3 convolutions, each with a batch norm for every task, and then one dense layer.

    Args:
        shape: An image's channels, height and width. Rows may be flat, or have this shape.
        channels: The first convolution's channels. Each later one doubles them, and halves the
            image's sides.
        width: The dense layer's units.
        head: The widths of each head's hidden layers, before its output layer.

    Example:
        >>> vcl.VCL(vcl.cnn((3, 32, 32))).sites()[:2]
        ['trunk.conv1.weight', 'trunk.conv2.weight']
    """
    depth, *sides = shape = _checked_shape(shape)
    require_count("channels", channels)
    require_count("A layer's width", width)
    layers: OrderedDict[str, nn.Module] = OrderedDict(images=AsImages(shape))
    for stage in range(1, STAGES + 1):
        outputs, stride = channels * 2 ** (stage - 1), min(stage, 2)
        layers[f"conv{stage}"] = Conv(
            nn.Conv2d(depth, outputs, 3, stride, 1, bias=False, device="meta")
        )
        layers[f"norm{stage}"], layers[f"relu{stage}"] = nn.BatchNorm2d(outputs), nn.ReLU(True)
        depth, sides = outputs, [math.ceil(side / stride) for side in sides]
    rows, columns = (min(side, POOLED_SIDE) for side in sides)
    dense, relu = relu_layers([depth * rows * columns, width])
    layers.update(pool=nn.AdaptiveAvgPool2d((rows, columns)), flatten=nn.Flatten())
    layers.update(dense=dense, relu=relu)
    recipe = {"kind": "cnn", "shape": shape, "channels": int(channels), "width": int(width)}
    recipe["head"] = [*map(int, head)]
    return BuiltinNetwork(nn.Sequential(layers), head=tuple(head), task_norms=True, recipe=recipe)


class PatchFeatures(nn.Module):
    """Each patch's likeness to some fixed ones, rectified both ways and pooled on a grid."""

    filters: Tensor
    offsets: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        count: int,
        size: int,
        stride: int,
        grid: int,
        flips: bool = False,
    ) -> None:
        super().__init__()
        self.shape, self.size, self.stride, self.flips = shape, size, stride, flips
        positions = [(side - size) // stride + 1 for side in shape[1:]]
        self.grid = (min(grid, positions[0]), min(grid, positions[1]))
        self.register_buffer("filters", torch.zeros(shape[0] * size**2, count, device="cpu"))
        self.register_buffer("offsets", torch.zeros(count, device="cpu"))

    def normalised_patches(self, images: Tensor) -> Tensor:
        """With the shape (rows, down, across, values in a patch)."""
        windows = images.unfold(2, self.size, self.stride).unfold(3, self.size, self.stride)
        values = windows.permute(0, 2, 3, 1, 4, 5).flatten(3)
        return F.layer_norm(values, values.shape[3:], eps=CONTRAST_FLOOR)

    def forward(self, x: Tensor) -> Tensor:
        # A few rows at a time, since the responses before pooling would not stay in the cache.
        return torch.cat([self._features(rows) for rows in _as_images(x, self.shape).split(8)])

    def plain(self) -> nn.Module:
        """The same function, from torch's own classes."""
        traced = fx.symbolic_trace(lambda images: self._features(images))
        return nn.Sequential(AsImages(self.shape).plain(), traced)

    def _features(self, images: Tensor) -> Tensor:
        features = self._pooled(images)
        return features.lerp_(self._pooled(images.flip(3)), 0.5) if self.flips else features

    def _pooled(self, x: Tensor) -> Tensor:
        likeness = F.linear(self.normalised_patches(x), self.filters.T, self.offsets)
        likeness = likeness.permute(0, 3, 1, 2)
        signs = (likeness - THRESHOLD, likeness.neg_().sub_(THRESHOLD))
        pooled = [F.adaptive_avg_pool2d(sign.relu_(), self.grid) for sign in signs]
        features = torch.cat(pooled, 1).flatten(1).sqrt_()
        return features.mul_(features.shape[1] ** -0.5)

    def sample_filters(self, x: Tensor, generator: torch.Generator) -> None:
        rows = torch.randperm(len(x), generator=generator, device="cpu")[: SAMPLED_PATCHES // 20]
        found = self.normalised_patches(_as_images(as_float(x[rows].cpu()), self.shape))
        found = found.flatten(0, 2)
        found = found[found.any(1)]  # a blank patch is no filter
        if not len(found):
            raise InputError("These images are blank, so they have no patches to take.")
        rows = torch.randint(len(found), (SAMPLED_PATCHES,), generator=generator, device="cpu")
        found = found[rows].double()
        mean = found.mean(0)
        values, vectors = torch.linalg.eigh(found.T.cov())
        whitening = vectors * (values + WHITENING_FLOOR).rsqrt() @ vectors.T
        chosen = found[torch.arange(len(self.offsets), device="cpu") % len(found)]
        filters = whitening @ F.normalize((chosen - mean) @ whitening, dim=1).T
        self.filters.copy_(filters)
        self.offsets.copy_(-mean @ filters)


def patches(
    images: Any,
    filters: int = FILTERS,
    *,
    shape: Sequence[int] | None = None,
    flips: bool = False,
    seed: int = 0,
) -> Network:
    """Frozen filters that are whitened patches of some images (Coates, Lee and Ng, 2011).

    It learns no features, so under `guide="exact"` it forgets nothing.

    Args:
        images: Those to take the patches from, such as the first task's. Bytes are pixels / 255.
        filters: How many patches to take. Each gives 18 features.
        shape: An image's channels, height and width, if `images` are flat.
        flips: Average each image's features with its mirror image's, which suits photos.
        seed: Fixes the choice.

    Example:
        >>> x, y = vcl.benchmark("split-digits")[0].train
        >>> learner = vcl.VCL(vcl.patches(x, 8, shape=(1, 8, 8)), guide="exact").observe(x, y)
        >>> bool((learner.predict(x).labels == y).all())
        True
    """
    x = checked_inputs(images, None)
    shape = _checked_shape(shape or x.shape[1:])
    require_count("filters", filters)
    side = min(shape[1:])
    if x[0].numel() != math.prod(shape) or side < 4:
        raise InputError(f"Rows of shape {tuple(x.shape[1:])} must be images of 4×4 or more.")
    size = max(round(side / 5.5), 3)
    sizes = {"count": int(filters), "size": size, "stride": max(size // 3, 1), "grid": 3}
    network = blank_patches({"kind": "patches", "shape": shape, "flips": bool(flips), **sizes})
    assert isinstance(network.trunk, PatchFeatures)
    network.trunk.sample_filters(x, torch.Generator().manual_seed(seed))
    return network


def blank_patches(recipe: dict[str, Any]) -> Network:
    trunk = PatchFeatures(**{key: value for key, value in recipe.items() if key != "kind"})
    return BuiltinNetwork(trunk, frozen=("",), recipe=recipe)


@dataclass(frozen=True)
class FlipsAndCrops:
    """For `VCL(augment=...)`: moves each image by up to an eighth of its side, and may mirror it.

    Args:
        shape: An image's channels, height and width. Rows may be flat, or have this shape.
        flips: Whether to mirror half of them. That would spoil digits and letters.

    Example:
        >>> vcl.FlipsAndCrops((1, 8, 8))(torch.rand(5, 64)).shape
        torch.Size([5, 64])
    """

    shape: Sequence[int]
    flips: bool = True

    def __post_init__(self) -> None:
        vars(self)["shape"] = _checked_shape(self.shape)

    def __call__(self, x: Tensor) -> Tensor:
        _, height, width = self.shape
        rows, columns = _shifted(x, height), _shifted(x, width)
        if self.flips:
            columns = columns.where(torch.rand(len(x), 1, device=x.device) < 0.5, columns.flip(1))
        pixels = (rows[:, :, None] * width + columns[:, None]).view(len(x), 1, -1)
        planes = _as_images(x, self.shape).flatten(2)
        return planes.gather(2, pixels.expand_as(planes)).view(x.shape)


def _shifted(x: Tensor, side: int) -> Tensor:
    """For each row of `x`, the pixels to read along one side. The edge repeats."""
    shifts = torch.randint(-(side // 8), side // 8 + 1, (len(x), 1), device=x.device)
    return (torch.arange(side, device=x.device) + shifts).clamp_(0, side - 1)
