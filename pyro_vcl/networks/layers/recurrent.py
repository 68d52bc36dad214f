"""Torch's recurrent layers, written as calls of dense layers so that a guide sees their inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .affine import Dense, Origin, dense_from, whole_matrix

State = tuple[Tensor, ...]
"""The hidden state h, and in an LSTM the cell state c too."""


def _next_state(mode: str, from_input: Tensor, from_state: Tensor, state: State) -> State:
    """One step, from the two dense layers' outputs. The gates are in torch's order."""
    if mode == "GRU":
        (*gates, candidate), (*own_gates, own) = from_input.chunk(3, -1), from_state.chunk(3, -1)
        reset, update = ((a + b).sigmoid() for a, b in zip(gates, own_gates, strict=True))
        return ((candidate + reset * own).tanh().lerp(state[0], update),)
    total = from_input + from_state
    if mode == "LSTM":
        write, keep, candidate, read = total.chunk(4, -1)
        cell = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
        return read.sigmoid() * cell.tanh(), cell
    return (total.relu() if mode == "RNN_RELU" else total.tanh(),)


def _matrix(source: nn.Module, name: str) -> Dense:
    """It serves every step, so its weights are drawn once for a whole sequence."""
    bias = f"bias_{name}" if getattr(source, f"bias_{name}", None) is not None else None
    layer = dense_from(source, Origin(f"weight_{name}", bias))
    layer.is_reused = True
    return layer


class RecurrentCell(nn.Module):
    """`nn.RNNCell`, `nn.GRUCell` or `nn.LSTMCell`."""

    def __init__(self, source: nn.RNNCellBase) -> None:
        super().__init__()
        self.hidden_size = source.hidden_size
        self.mode = type(source).__name__.removesuffix("Cell")
        if isinstance(source, nn.RNNCell):
            self.mode = f"RNN_{source.nonlinearity.upper()}"
        self.ih, self.hh = _matrix(source, "ih"), _matrix(source, "hh")

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        if hx is None:
            zeros = input.new_zeros(*input.shape[:-1], self.hidden_size)
            hx = (zeros, zeros) if self.mode == "LSTM" else zeros
        state = hx if self.mode == "LSTM" else (hx,)
        state = _next_state(self.mode, self.ih(input), self.hh(state[0]), state)
        return state if self.mode == "LSTM" else state[0]


class Recurrent(nn.Module):
    """`nn.RNN`, `nn.GRU` or `nn.LSTM`. `weight_ih_l0` and its bias become the layer `ih_l0`."""

    def __init__(self, source: nn.RNNBase) -> None:
        super().__init__()
        self.mode, self.batch_first = source.mode, source.batch_first
        self.hidden_size, self.bidirectional = source.hidden_size, source.bidirectional
        self.num_layers, self.proj_size = source.num_layers, source.proj_size
        self.between_layers = nn.Dropout(source.dropout).train(source.training)
        for name, _ in source.named_parameters():
            if name.startswith("weight_"):
                name = name.removeprefix("weight_")
                self.add_module(name, _matrix(source, name))

    def flatten_parameters(self) -> None:
        """Networks call this for cuDNN's sake, which is not used here."""

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        states = hx if hx is None or self.mode == "LSTM" else (hx,)
        output: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            states = states and _reordered(states, input.sorted_indices)
            rows, states = self._run(input.data, input.batch_sizes.tolist(), states)
            output, states = input._replace(data=rows), _reordered(states, input.unsorted_indices)
        elif input.ndim == 2:  # one sequence, with no batch
            states = states and tuple(state[:, None] for state in states)
            output, states = self._run(input, [1] * len(input), states)
            states = tuple(state[:, 0] for state in states)
        else:
            steps = input.transpose(0, 1) if self.batch_first else input
            length, batch, _ = steps.shape
            rows, states = self._run(steps.flatten(0, 1), [batch] * length, states)
            steps = rows.unflatten(0, (length, batch))
            output = steps.transpose(0, 1) if self.batch_first else steps
        return output, states if self.mode == "LSTM" else states[0]

    def _run(self, rows: Tensor, sizes: list[int], first: State | None) -> tuple[Tensor, State]:
        """On packed `rows`: step by step, with `sizes` sequences in each, the longest first."""
        directions = ["", "_reverse"] if self.bidirectional else [""]
        widths = [self.proj_size or self.hidden_size] + [self.hidden_size] * (self.mode == "LSTM")
        shapes = [(self.num_layers * len(directions), sizes[0], width) for width in widths]
        first = first or tuple(map(rows.new_zeros, shapes))
        if (given := [tuple(state.shape) for state in first]) != shapes:
            raise RuntimeError(f"The first state must have the shapes {shapes}, not {given}")
        last: list[State] = []
        for depth in range(self.num_layers):
            rows, outputs = self.between_layers(rows) if depth else rows, []
            for direction in directions:
                state = tuple(part[len(last)] for part in first)
                output, state = self._scan(f"l{depth}{direction}", rows, sizes, state)
                outputs.append(output)
                last.append(state)
            rows = torch.cat(outputs, 1)
        return rows, tuple(map(torch.stack, zip(*last, strict=True)))

    def _scan(
        self, name: str, rows: Tensor, sizes: list[int], state: State
    ) -> tuple[Tensor, State]:
        """One layer in one direction. A sequence that is not running keeps its state."""
        is_reversed = name.endswith("_reverse")
        entry, recurrence = (getattr(self, f"{part}_{name}") for part in ("ih", "hh"))
        if self.mode == "LSTM" and rows.is_cpu and sizes[0] == sizes[-1] and not self.proj_size:
            matrices = whole_matrix(entry), whole_matrix(recurrence)
            if None not in matrices and rows.shape[1] == entry.inputs:
                return _fused_lstm(
                    matrices, rows.unflatten(0, (len(sizes), -1)), state, is_reversed
                )
        order, outputs = slice(None, None, -1 if is_reversed else 1), []
        for from_input in entry(rows).split(sizes)[order]:
            running = len(from_input)
            old = tuple(part[:running] for part in state)
            new = _next_state(self.mode, from_input, recurrence(old[0]), old)
            if self.proj_size:
                new = getattr(self, f"hr_{name}")(new[0]), new[1]
            outputs.append(new[0])
            if running < sizes[0]:
                new = tuple(torch.cat([a, b[running:]]) for a, b in zip(new, state, strict=True))
            state = new
        return torch.cat(outputs[order]), state


def _fused_lstm(
    matrices: Sequence[Tensor], steps: Tensor, state: State, is_reversed: bool
) -> tuple[Tensor, State]:
    """Torch's own kernel, which is twice as fast. It has none for the other modes."""
    widths = steps.shape[-1], state[0].shape[-1]
    weights = [
        matrix[:width].T.contiguous() for matrix, width in zip(matrices, widths, strict=True)
    ]
    biases = [matrix[-1] for matrix in matrices] if len(matrices[0]) > widths[0] else []
    output, *last = torch.lstm(
        steps.flip(0) if is_reversed else steps,
        [part[None] for part in state],
        weights + biases,
        has_biases=bool(biases),
        num_layers=1,
        dropout=0.0,
        train=True,
        bidirectional=False,
        batch_first=False,
    )
    return (output.flip(0) if is_reversed else output).flatten(0, 1), tuple(p[0] for p in last)


def _reordered(states: State, order: Tensor | None) -> State:
    return states if order is None else tuple(state.index_select(1, order) for state in states)
