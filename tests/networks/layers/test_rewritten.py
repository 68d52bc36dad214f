"""Each rewritten layer against torch's own, in its outputs and in every gradient."""

import copy
from itertools import product

import pytest
import torch
from pyro.nn import PyroModule
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves

import pyro_vcl as vcl
from pyro_vcl.networks.layers.affine import Layer
from pyro_vcl.networks.model.trunk import Trunk, holder_of, layers_by_site

pytestmark = pytest.mark.usefixtures("doubles")


def floats_in(value):
    leaves = tree_leaves(value)
    return [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.is_floating_point()]


def assert_rewritten_equals(source, *arguments, **keywords):
    trunk = Trunk.of(vcl.Network(nn.ModuleDict({"part": source})), torch.device("cpu"))
    root, sites = PyroModule(), trunk.sites
    root.trunk = trunk.new_module()
    values = {name: site.initial.clone().requires_grad_() for name, site in sites.items()}
    for name, layer in layers_by_site(root).items():
        vars(layer)["weight"] = values[name]
    for name in trunk.parameter_sites:
        setattr(*holder_of(root, name), values[name])
    assert any(isinstance(part, Layer) for part in root.modules())

    outputs = root.trunk["part"](*arguments, **keywords)
    expected = source(*arguments, **keywords)
    torch.testing.assert_close(outputs, expected, equal_nan=False)
    weights = [torch.randn_like(leaf) for leaf in floats_in(expected)]
    inputs = [leaf for leaf in floats_in(arguments) if leaf.requires_grad]
    ours = torch.autograd.grad(floats_in(outputs), [*inputs, *values.values()], weights)
    theirs = torch.autograd.grad(floats_in(expected), [*inputs, *source.parameters()], weights)
    torch.testing.assert_close(ours[: len(inputs)], theirs[: len(inputs)])

    # A copy whose parameters hold torch's gradients gives those in the layout of our sites.
    holder = copy.deepcopy(source)
    for parameter, gradient in zip(holder.parameters(), theirs[len(inputs) :], strict=True):
        parameter.data = gradient
    laid_out = Trunk.of(vcl.Network(nn.ModuleDict({"part": holder})), torch.device("cpu")).sites
    torch.testing.assert_close(list(ours[len(inputs) :]), [s.initial for s in laid_out.values()])
    assert sum(v.numel() for v in values.values()) == sum(p.numel() for p in source.parameters())


def random(*shape):
    return torch.randn(shape, requires_grad=True)


RECURRENT = {
    "tanh": (nn.RNN, {}),
    "relu": (nn.RNN, {"nonlinearity": "relu"}),
    "gru": (nn.GRU, {}),
    "lstm": (nn.LSTM, {}),
    "projected": (nn.LSTM, {"proj_size": 2}),
}


@pytest.mark.parametrize("kind", RECURRENT)
@pytest.mark.parametrize("form", ["batch first", "time first", "unbatched", "packed", "sorted"])
def test_recurrent_layers(kind, form):
    build, options = RECURRENT[kind]
    for is_rich, has_state in product([False, True], repeat=2):
        shape = {"num_layers": 2, "bidirectional": True, "dropout": 0.5} if is_rich else {}
        layer = build(3, 4, bias=is_rich, batch_first=form == "batch first", **shape, **options)
        x, batch = random(3, 3) if form == "unbatched" else random(3, 3, 3), [3]
        if form in ("packed", "sorted"):
            lengths = [1, 3, 2] if form == "packed" else [3, 2, 2]
            x = pack_padded_sequence(x.detach(), lengths, enforce_sorted=form == "sorted")
            x = PackedSequence(x.data.requires_grad_(), *x[1:])
        sizes = [4 if is_rich else 1, *(batch if form != "unbatched" else [])]
        state = random(*sizes, layer.proj_size or 4)
        state = (state, random(*sizes, 4)) if build is nn.LSTM else state
        assert_rewritten_equals(layer.eval(), x, state if has_state else None)


@pytest.mark.parametrize("build", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_recurrent_cells(build):
    for batch, bias in [((), False), ((2,), True)]:
        state = (random(*batch, 4), random(*batch, 4))
        for given in (None, state if build is nn.LSTMCell else state[0]):
            assert_rewritten_equals(build(3, 4, bias), random(*batch, 3), given)


CAUSAL = torch.ones(3, 3, dtype=torch.bool).triu(1)
PADDING = torch.tensor([[False, False, True], [False, False, False]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False, "batch_first": True},
        {"add_bias_kv": True, "add_zero_attn": True, "dropout": 0.5},
        {"kdim": 5, "vdim": 6},
    ],
)
def test_attention(options):
    layer = nn.MultiheadAttention(4, 2, **options).eval()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)  # biases start at zero, which would hide a mistake
    widths = 4, layer.kdim, layer.vdim
    inputs = [random(*((2, 3) if layer.batch_first else (3, 2)), width) for width in widths]
    for keywords in [
        {},
        {"key_padding_mask": PADDING, "attn_mask": CAUSAL, "average_attn_weights": False},
        {"attn_mask": torch.randn(4, 3, 3), "need_weights": False},
        {"attn_mask": CAUSAL, "is_causal": True, "need_weights": False},
    ]:
        assert_rewritten_equals(layer, *inputs, **keywords)
    assert_rewritten_equals(layer, *(random(3, width) for width in widths))


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_whole_transformer(norm_first, recwarn):
    transformer = nn.Transformer(4, 2, 2, 1, 6, batch_first=True, norm_first=norm_first).eval()
    masks = {"tgt_mask": CAUSAL, "src_key_padding_mask": PADDING}
    assert_rewritten_equals(transformer, random(2, 3, 4), random(2, 3, 4), **masks)


def test_hugging_faces_transposed_layer():
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(4, 3)
    assert_rewritten_equals(layer, random(2, 5, 3))
