"""Networks from torch, torchvision and transformers, built small from configs, with rows."""

import pytest
import torch
import torch.nn.functional as F
from networks import FLOATS, IDS, Of, last_state
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torchvision import models

ROWS, WORDS = FLOATS[:6], IDS[:6]
IMAGES = torch.linspace(0, 999, 6 * 3 * 16 * 16).sin().view(6, 3, 16, 16)
PADDED = {"rows": ROWS, "padding": torch.arange(3) > torch.arange(6)[:, None] % 3}
TEXT = {"input_ids": WORDS, "attention_mask": (WORDS > 0).long()}
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 12, "vocab_size": 8}


def resnet():
    model = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1])
    model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(64, 3)
    return model


def mobilenet():
    blocks = [[1, 8, 1, 1], [2, 8, 2, 2]]
    return models.MobileNetV2(3, inverted_residual_setting=blocks)


def convnext():
    blocks = [models.convnext.CNBlockConfig(4, 6, 1), models.convnext.CNBlockConfig(6, None, 1)]
    return models.ConvNeXt(blocks, 0.3, num_classes=3)


def hugging_face(name, checkpoints=False, **settings):
    def build():
        kind = getattr(pytest.importorskip("transformers"), name)
        model = kind(kind.config_class(**SMALL | settings))
        if checkpoints:
            model.gradient_checkpointing_enable()
        return model

    return build


class Encoder(nn.Module):
    def __init__(self, is_frozen):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True)
        self.embed = nn.Linear(4, 4)
        self.encoder = nn.TransformerEncoder(layer, 2).requires_grad_(not is_frozen)

    def forward(self, rows, padding):
        return self.encoder(self.embed(rows), src_key_padding_mask=padding).mean(1)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.mean = self.mean.lerp(x.detach().mean((0, 1)), 0.5)
            self.steps += 1
        return x - self.mean


def block():
    return nn.Sequential(nn.Linear(4, 5), nn.Dropout(0.3), nn.Tanh(), nn.Linear(5, 4))


def checkpointed(is_reentrant):
    def forward(self, x):
        x = checkpoint(self.block, self.first(x), use_reentrant=is_reentrant)
        return checkpoint_sequential(self.block, 2, x, use_reentrant=is_reentrant)

    return Of(forward, first=nn.Linear(4, 4), block=block())


def asks_its_layers(self, x):
    x = F.pad(x, (self.conv.kernel_size[0] - 1, 0)).to(next(self.conv.parameters()).dtype)
    x = self.conv(x) * self.conv.gain
    for layer in self.layers[:2]:
        x = layer(x).tanh() if isinstance(layer, nn.Linear) and layer.bias is not None else layer(x)
    state = self.rnn(x)[1]
    return state[0][0] if isinstance(self.rnn, nn.LSTM) else state[0]


def with_attributes():
    conv, layers = nn.Conv1d(3, 3, 2), [nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.ReLU()]
    conv.gain = 3.0
    rnn = nn.LSTM(4, 2, batch_first=True)
    return Of(asks_its_layers, conv=conv, layers=nn.ModuleList(layers), rnn=rnn)


def reads_weights(self, x):
    x = self.called(self.read(x) @ self.read.weight)
    return self.sized(x) / self.sized.weight.shape[0]


def tied(**options):
    trunk = nn.Sequential(nn.Embedding(8, 4, **options), nn.Linear(4, 8, bias=False))
    trunk[1].weight = trunk[0].weight
    return trunk


def scripted():
    script = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False))
    return nn.Sequential(nn.Linear(4, 4), script, nn.Linear(4, 2))


def parametrized():
    layers = [nn.Linear(4, 4) for _ in range(6)]
    parametrizations.spectral_norm(layers[0])
    parametrizations.orthogonal(layers[1])
    parametrizations.weight_norm(layers[2])
    nn.utils.spectral_norm(layers[3])
    nn.utils.weight_norm(layers[4])
    prune.l1_unstructured(layers[5], "weight", 0.5)
    return nn.Sequential(*layers)


def hooked_chain():
    trunk = nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
    trunk.register_forward_hook(lambda module, inputs, output: 2 * output)
    trunk[2].register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))
    return trunk


def in_containers():
    values = [nn.Parameter(torch.randn(4)) for _ in range(3)]
    parts = {"list": nn.ParameterList(values[:2]), "dict": nn.ParameterDict({"shift": values[2]})}
    return Of(lambda self, x: x * self.list[0] * self.list[1] + self.dict["shift"], **parts)


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 6, (3, 2), 2, 1, 2, groups=3, padding_mode="reflect"),
        nn.GroupNorm(2, 6),
        nn.PReLU(6),
        nn.Conv2d(6, 4, 3, padding="same", bias=False, padding_mode="circular"),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.ConvTranspose2d(4, 2, 2),
    )


def around(*middle):
    return lambda: nn.Sequential(nn.Linear(4, 4), *(build() for build in middle), nn.Linear(4, 2))


ZOO = {
    "resnet": (resnet, IMAGES),
    "mobilenet": (mobilenet, IMAGES),
    "densenet": (lambda: models.DenseNet(2, (2, 1), 4, 2, 0.2, 3, memory_efficient=True), IMAGES),
    "convnext": (convnext, IMAGES),
    "vit": (lambda: models.VisionTransformer(16, 8, 1, 2, 8, 12, num_classes=3), IMAGES),
    "swin": (lambda: models.SwinTransformer([4, 4], 4, [2], [2], [2, 2], num_classes=3), IMAGES),
    "bert": (hugging_face("BertModel"), TEXT),
    "bert classifier": (hugging_face("BertForSequenceClassification", checkpoints=True), TEXT),
    "masked bert": (hugging_face("BertForMaskedLM"), TEXT),
    "gpt-2": (hugging_face("GPT2LMHeadModel", bos_token_id=0, eos_token_id=0), TEXT),
    "hugging face's vit": (hugging_face("ViTModel", image_size=16, patch_size=8), IMAGES),
    "encoder": (lambda: Encoder(False), PADDED),
    "frozen encoder": (lambda: Encoder(True), PADDED),
    "lstm": (
        lambda: Of(last_state, rnn=nn.LSTM(4, 3, 2, bidirectional=True, batch_first=True)),
        ROWS,
    ),
    "convolutions": (convolutions, IMAGES),
    "checkpoints": (lambda: checkpointed(False), ROWS),
    "reentrant checkpoints": (lambda: checkpointed(True), ROWS),
    "attributes": (with_attributes, ROWS),
    "read weights": (
        lambda: Of(
            reads_weights, read=nn.Linear(4, 5), called=nn.Linear(4, 4), sized=nn.Linear(4, 2)
        ),
        ROWS,
    ),
    "bounded embedding": (lambda: nn.Embedding(8, 4, 0, max_norm=1.0, norm_type=1), WORDS),
    "embedding by frequency": (lambda: nn.Embedding(8, 4, scale_grad_by_freq=True), WORDS),
    "tied embedding": (lambda: tied(padding_idx=0), WORDS),
    "tied bounded embedding": (lambda: tied(max_norm=1.0), WORDS),
    "script": (scripted, ROWS),
    "parametrizations": (parametrized, ROWS),
    "hooks": (hooked_chain, ROWS),
    "containers": (in_containers, ROWS),
    "state": (around(RunningMean), ROWS),
    "state at the start": (lambda: nn.Sequential(RunningMean(), nn.Linear(4, 2)), ROWS),
}
UNREPLACED = {
    "swin": [f"features.1.{block}.attn.{name}" for block in "01" for name in ("proj", "qkv")],
    "read weights": ["read", "sized"],
}
