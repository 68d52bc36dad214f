"""Bayesian layers.

Each layer has one sample site, `weight`: a matrix with a row for each input and a column for
each output. The bias is its last row, so that an input with a 1 appended multiplies it whole.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from pyro.nn import PyroModule
from pyro.poutine.runtime import effectful
from torch import Tensor, nn

from ...core.bases import IDENTITY, Bases

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
AnyLayer = TypeVar("AnyLayer", bound="Layer")


class Origin(NamedTuple):
    """The parameters of a user's module that a layer's matrix stands for.

    Attributes:
        outputs: The layer's own outputs, in parameters that hold several layers' together.
        is_transposed: Whether the weight has a row for each input, unlike torch's own.
        path: The module's name in the trunk.
    """

    weight: str
    bias: str | None
    outputs: slice | None = None
    is_transposed: bool = False
    path: str = ""

    def views(self, trunk: nn.Module) -> list[Tensor]:
        """The matrix's rows for the inputs, and its row for any bias, as views to read or write."""
        module = trunk.get_submodule(self.path)
        weight = module.get_parameter(self.weight).data
        views = [weight if self.is_transposed else weight.flatten(1).T]
        views += [module.get_parameter(self.bias).data[None]] if self.bias else []
        if self.outputs is None:
            return views
        width = self.outputs.stop - self.outputs.start
        return [view if view.shape[1] == width else view[:, self.outputs] for view in views]


def affine(x: Tensor, matrix: Tensor, out: Tensor | None = None) -> Tensor:
    """`[x, 1] @ matrix`, or `x @ matrix` where the matrix has no row for a bias."""
    width = x.shape[-1]
    product = torch.matmul(x, matrix[:width], out=out)
    return product if len(matrix) == width else product.add_(matrix[width])


@effectful(type="preactivation")
def preactivation(layer: "Layer", x: Tensor, weight: Tensor) -> Tensor:
    """A layer's output. A handler may draw this directly, in place of drawing the weight."""
    return layer.linear_map(x, weight)


@effectful(type="rotation")
def rotation(x: Tensor, basis: Tensor) -> Tensor:
    """A layer's inputs in its basis. A handler may know them already."""
    return affine(x, basis)


@effectful(type="matrix")
def whole_matrix(layer: "Layer") -> Tensor | None:
    """The layer's weights for a fused kernel, if a handler has no need to see each use."""
    return None


class Layer(PyroModule):
    """A map that is linear in `weight`, a `PyroSample` that the model sets when it is built.

    Under bases, the site holds the rotated weights. A layer that a row meets many times rotates
    those back, once in a pass, which costs far less than rotating the inputs of each use.
    """

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.inputs = inputs
        self.shape = (inputs + 1 if bias else inputs, outputs)
        self.is_reused = False  # whether one row meets these weights several times
        self.initial: Tensor | None = None  # the weights of the module that this replaced
        self.origin: Origin | None = None
        self.weight_bases = IDENTITY
        self.turned: dict[Tensor, Tensor] = {}  # the model empties it before each pass

    @property
    def site(self) -> str:
        return f"{self._pyro_name}.weight"

    def rotate(self, bases: Bases, by_caller: bool = False) -> None:
        self.weight_bases = bases

    def turned_back(self, weight: Tensor) -> Tensor:
        if self.weight_bases.inputs is None:
            return weight
        if weight not in self.turned:
            self.turned.clear()
            self.turned[weight] = self.weight_bases.turn_back(weight)
        return self.turned[weight]

    def linear_map(self, x: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def as_rows(
        self, x: Tensor, gradient: Tensor, most: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each use of the weights as a row: its inputs with the bias's 1, and its `gradient`.

        Both are in the bases of the site. More than `most` uses are thinned to a sample, whose
        squared gradients have the same expected sums. A use's chance is in proportion to those, so
        the few that matter are not missed.
        """
        by_use, chosen = self.output_rows(gradient), None
        if most and len(by_use) > max(most, len(x)):
            sizes = by_use.square().sum(1).clamp_min_(torch.finfo(by_use.dtype).tiny)
            ends = sizes.cumsum(0)
            spacing = ends[-1] / most
            points = torch.arange(most, device=x.device) + torch.rand((), device=x.device)
            chosen = torch.searchsorted(ends, points * spacing).clamp_max_(len(ends) - 1)
            by_use = by_use[chosen] / sizes[chosen, None].sqrt() * spacing.sqrt()
        inputs, outputs = self.weight_bases
        for a, columns in self.input_rows(x, chosen):
            g = by_use
            if columns != slice(None):  # a group of channels, which feeds only some outputs
                g = torch.zeros_like(by_use)
                g[:, columns] = by_use[:, columns]
            yield a if inputs is None else a @ inputs, g if outputs is None else g @ outputs

    def output_rows(self, output: Tensor) -> Tensor:
        """An output, or its gradient, with a row for each use of the weights."""
        raise NotImplementedError

    def input_rows(self, x: Tensor, uses: Tensor | None = None) -> Iterator[tuple[Tensor, slice]]:
        """The inputs of the numbered `uses`, or of all, and the outputs that they feed."""
        raise NotImplementedError

    def _with_one(self, rows: Tensor) -> Tensor:
        return rows if rows.shape[1] == self.shape[0] else F.pad(rows, (0, 1), value=1.0)

    def forward(self, x: Tensor) -> Tensor:
        return preactivation(self, x, self.weight)

    def extra_repr(self) -> str:
        return f"{self.shape[0]}×{self.shape[1]}"


class Dense(Layer):
    """If a row meets it once, it rotates inputs and outputs, so that it can still draw those."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.in_features, self.out_features = inputs, outputs
        self.rotate(IDENTITY)

    def rotate(self, bases: Bases, by_caller: bool = False) -> None:
        """With `by_caller`, inputs will arrive already rotated, the bias's 1 included."""
        turns_weights = self.is_reused and not by_caller
        self.weight_bases, own = (bases, IDENTITY) if turns_weights else (IDENTITY, bases)
        self.row_bases = Bases(None, own.outputs) if by_caller else own
        self.width = self.shape[0] if by_caller and bases.inputs is not None else self.inputs

    def linear_map(self, x: Tensor, weight: Tensor) -> Tensor:
        return affine(x, self.turned_back(weight))

    def output_rows(self, output: Tensor) -> Tensor:
        return output.flatten(0, -2)

    def input_rows(self, x: Tensor, uses: Tensor | None = None) -> Iterator[tuple[Tensor, slice]]:
        rows = x.flatten(0, -2)
        yield self._with_one(rows if uses is None else rows[uses]), slice(None)

    def forward(self, x: Tensor) -> Tensor:
        # One input too many would pass for the 1 of the bias.
        if x.shape[-1] != self.width:
            raise RuntimeError(f"{self.site} takes {self.width} inputs, not {x.shape[-1]}")
        inputs, outputs = self.row_bases
        y = super().forward(x if inputs is None else rotation(x, inputs))
        return y if outputs is None else y @ outputs.T


class Conv(Layer):
    def __init__(self, source: Convolution) -> None:
        self.kernel_shape = source.weight.shape
        super().__init__(source.weight[0].numel(), source.out_channels, source.bias is not None)
        self.in_channels, self.out_channels = source.in_channels, source.out_channels
        self.convolve = (F.conv1d, F.conv2d, F.conv3d)[len(source.kernel_size) - 1]
        self.stride, self.dilation, self.groups = source.stride, source.dilation, source.groups
        self.padding, self.padding_mode = source.padding, source.padding_mode
        self.margins = source._reversed_padding_repeated_twice  # noqa: SLF001 (torch has no other)

    def linear_map(self, x: Tensor, weight: Tensor) -> Tensor:
        weight = self.turned_back(weight)
        kernel = weight[: self.inputs].T.reshape(self.kernel_shape)
        bias = weight[-1] if len(weight) > self.inputs else None
        padding: object = self.padding
        if self.padding_mode != "zeros":
            x, padding = F.pad(x, self.margins, mode=self.padding_mode), 0
        return self.convolve(x, kernel, bias, self.stride, padding, self.dilation, self.groups)  # type: ignore[call-overload]

    def output_rows(self, output: Tensor) -> Tensor:
        return output.movedim(1, -1).flatten(0, -2)

    def input_rows(self, x: Tensor, uses: Tensor | None = None) -> Iterator[tuple[Tensor, slice]]:
        """Each position's patch is a row. Each group of channels has rows of its own."""
        x = F.pad(
            x, self.margins, "constant" if self.padding_mode == "zeros" else self.padding_mode
        )
        windows = zip(self.kernel_shape[2:], self.stride, self.dilation, strict=True)
        for side, (size, stride, dilation) in enumerate(windows, 2):
            x = x.unfold(side, dilation * (size - 1) + 1, stride)[..., ::dilation]
        sides = len(self.stride)
        x = x.movedim(1, sides + 1)  # by row and position, then by channel and offset
        if uses is not None:  # before the patches are copied
            sizes = x.shape[: sides + 1]
            x = x[tuple(uses // sizes[at + 1 :].numel() % size for at, size in enumerate(sizes))]
        patches, outputs = x.reshape(-1, self.groups, self.inputs), self.shape[1] // self.groups
        for group, rows in enumerate(map(self._with_one, patches.unbind(1))):
            yield rows, slice(group * outputs, (group + 1) * outputs)


def _starting_at(layer: AnyLayer, source: nn.Module, origin: Origin) -> AnyLayer:
    layer.origin = origin
    layer.initial = torch.cat(origin.views(source))
    return layer


def dense_from(source: nn.Module, origin: Origin) -> Dense:
    weight, *bias = origin.views(source)
    return _starting_at(Dense(len(weight), weight.shape[1], bool(bias)), source, origin)


def as_bayesian(module: nn.Module, is_transposed: bool = False) -> Layer | None:
    """The Bayesian layer for a plain linear or convolutional one, starting at its weights."""
    bias = None if getattr(module, "bias", None) is None else "bias"
    origin = Origin("weight", bias, is_transposed=is_transposed)
    if type(module) is nn.Linear or is_transposed:
        return dense_from(module, origin)
    if isinstance(module, Convolution) and type(module) in Convolution.__args__:
        return _starting_at(Conv(module), module, origin)
    return None
