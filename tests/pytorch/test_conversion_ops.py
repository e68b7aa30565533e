"""Snippets of PyTorch as users write them, converted, and compared with PyTorch on other rows than the example's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from distnn.autodiff import constant
from distnn.interop import from_torch


class Snippet(nn.Module):
    """Runs `function(self, x)` on the result of a learned scale, so that every snippet has a gradient to pass on."""

    def __init__(self, function, shape, **layers):
        super().__init__()
        self.function, self.shape, self.scale = function, shape, nn.Parameter(torch.rand(shape[-1]) + 0.5)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x * self.scale)


def rows(function, **layers):
    return Snippet(function, (8,), **layers)


def sequences(function, **layers):
    return Snippet(function, (6, 8), **layers)


def images(function, **layers):
    return Snippet(function, (4, 6, 8), **layers)


def layers(shape, *each):
    return Snippet(lambda m, x: m.layers(x), shape, layers=nn.Sequential(*each))


def writes_through_views(m, x):
    y = x.new_zeros(x.shape[0], 6, 8)
    odd = y[:, :, 1::2]
    y[:, :, 0::2] = x[..., :4].sin()
    y[:, 0] += x[:, 1]
    y.transpose(1, 2)[:, 1].fill_(2).add_(x[:, :, 0])
    y.view(-1, 48).mul_(3)
    y[y > 2.5] = 0
    y[:, :3].relu_()
    return y, odd * 1


def stops_gradients(m, x):
    with torch.no_grad():
        gate = x.sigmoid()
    return x * gate + (x.round() - x).detach() + x.data * x


def steps_cells(m, x):
    state, hidden, plain, outputs = None, None, None, []
    for step in x.unbind(1):
        state = m.lstm(step, state)
        hidden = m.gru(state[0], hidden)
        plain = m.plain(hidden, plain)
        outputs.append(plain)
    return torch.stack(outputs, 1)


def masks_the_future(m, x):
    mask = nn.Transformer.generate_square_subsequent_mask(x.size(1))
    return m.encoder(x, mask=mask, src_key_padding_mask=(x[:, :, 0] > 9).float()), m.decoder(x, x[:, :4], tgt_mask=mask)


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, **options), 2)


ACTIVATIONS = "ReLU6 Hardswish Hardsigmoid Hardtanh Mish SELU CELU ELU PReLU Softsign Softplus LogSigmoid Tanhshrink"
SNIPPETS = {
    "activations": lambda: rows(
        lambda m, x: [each(x * 3) for each in m.each],
        each=nn.ModuleList([*(getattr(nn, name)() for name in ACTIVATIONS.split()), nn.GLU(), nn.Threshold(0.1, 2)]),
    ),
    "arithmetic": lambda: rows(
        lambda m, x: (
            (1 - x) / (x**2 + 1) + 2**x + x.abs() ** x + torch.addcmul(x, x, x, value=2) + torch.lerp(x, -x, 0.3),
            x.erf() + x.expm1() + x.abs().log1p() + x.atan() + x.cos() + x % 0.7 + x.detach() // 0.5 + x.sign() + x**0,
            torch.maximum(x, x.flip(1))
            + x.clamp(x.mean(1, keepdim=True))
            + torch.where(x > 0, x, 0.1)
            + x.nan_to_num(),
            ((x * 3).long() // 2 + (x > 0).int() * ~(x > 1)).float() * x,
        )
    ),
    "reductions": lambda: sequences(
        lambda m, x: (
            x.max(1)[0] + x.min(dim=1).values + x.std(1) + x.var(1, unbiased=False) + x.norm(dim=1) + x.logsumexp(1),
            x.cumsum(1) * x.argmax(2, keepdim=True) * (x > 1).any(1, keepdim=True) + x.sort(2, True)[0],
            x.topk(3, -1)[0].prod(2) + torch.std_mean(x, 2)[0] + F.normalize(x, dim=2).sum(2),
            F.cosine_similarity(x[:, 0], x[:, 1]) + F.pairwise_distance(x[:, 2], x[:, 3]),
        )
    ),
    "shapes": lambda: sequences(
        lambda m, x: (
            torch.cat(x.split([3, 5], 2)[::-1], 2).roll(2, 1).repeat(1, 2, 1).movedim(1, 2).unfold(1, 4, 2),
            torch.einsum("bif,bjf->bij", x, x).tril(-1) + torch.bmm(x, x.mT) + torch.eye(x.size(1)),
            x[:, torch.tensor([0, 2, 2])].squeeze().unsqueeze(-1).expand(-1, -1, -1, 2),
            x[torch.arange(x.size(0)), x[:, :, 0].argmax(1)]
            + F.one_hot(x[:, 0].argmax(1), 8) * torch.linspace(0, 1, 8),
            torch.zeros_like(x).scatter(2, x.topk(2)[1], x[..., :2]).scatter_add(1, x.argsort(1) // 2, x),
        )
    ),
    "writes through views": lambda: sequences(writes_through_views),
    "stops gradients": lambda: rows(stops_gradients),
    "padding": lambda: images(
        lambda m, x: [F.pad(x, (1, 2, 2, 0), mode) for mode in ("constant", "reflect", "replicate", "circular")]
    ),
    "interpolation": lambda: images(
        lambda m, x: (
            F.interpolate(x, scale_factor=2) + F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
            F.interpolate(x, (7, 5), mode="bicubic") + F.interpolate(x, (7, 5)) + F.interpolate(x, (7, 5), mode="area"),
            F.interpolate(x[:, :, 0], scale_factor=1.5, mode="linear"),
            F.pixel_unshuffle(F.pixel_shuffle(x, 2), 4),
        )
    ),
    "image layers": lambda: layers(
        (4, 6, 8),
        nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect", groups=2),
        nn.InstanceNorm2d(8, affine=True),
        nn.Conv2d(8, 8, 2, padding="same", dilation=2),
        nn.BatchNorm2d(8),
        nn.ReLU6(),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ZeroPad2d(1),
        nn.AvgPool2d(2, 1),
        nn.AdaptiveMaxPool2d(2),
    ),
    "signal layers": lambda: layers(
        (4, 12),
        nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)),
        nn.BatchNorm1d(6),
        nn.ConvTranspose1d(6, 4, 4, 2),
        nn.MaxPool1d(2),
        nn.AdaptiveAvgPool1d(5),
        nn.RMSNorm(5),
    ),
    "recurrent layers": lambda: sequences(
        lambda m, x: (m.lstm(x), m.gru(x.transpose(0, 1))[0], m.plain(x)[0] + m.rectified(x)[0]),
        lstm=nn.LSTM(8, 5, 2, batch_first=True, bidirectional=True),
        gru=nn.GRU(8, 5, bias=False),
        plain=nn.RNN(8, 5, 2, batch_first=True),
        rectified=nn.RNN(8, 5, nonlinearity="relu", batch_first=True),
    ),
    "cells": lambda: sequences(steps_cells, lstm=nn.LSTMCell(8, 5), gru=nn.GRUCell(5, 4), plain=nn.RNNCell(4, 3)),
    "attention weights": lambda: sequences(
        lambda m, x: m.attention(x, x[:, :4, :6], x[:, :4], key_padding_mask=x[:, :4, 0] > 9),
        attention=nn.MultiheadAttention(8, 2, kdim=6, batch_first=True),
    ),
    "transformers": lambda: sequences(
        masks_the_future,
        encoder=encoder(dropout=0.0, batch_first=True),
        decoder=nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16, 0.0, batch_first=True), 1),
    ),
    "bags and bilinear": lambda: rows(
        lambda m, x: m.bilinear(m.bag((x > 0).long() + (x > 1)), x) + m.mean((x > 0).long()),
        bag=nn.EmbeddingBag(3, 4, mode="sum"),
        mean=nn.EmbeddingBag(3, 2, padding_idx=0),
        bilinear=nn.Bilinear(4, 8, 2),
    ),
    "spectral norm": lambda: layers((8,), nn.utils.parametrizations.spectral_norm(nn.Linear(8, 5))),
    "losses": lambda: rows(
        lambda m, x: (
            F.mse_loss(x, x.flip(1), reduction="none") + F.binary_cross_entropy_with_logits(x, x.sigmoid()),
            F.cross_entropy(x, x.argmin(1)) + F.smooth_l1_loss(x, -x),
        )
    ),
}


def leaves(tree):
    return [leaf for each in tree for leaf in leaves(each)] if isinstance(tree, tuple | list) else [tree]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_has_pytorchs_outputs_and_gradients(name):
    torch.manual_seed(0)
    module = SNIPPETS[name]()
    model, x = from_torch(module, torch.zeros(1, *module.shape)), torch.randn(7, *module.shape)
    ours, theirs = leaves(model(x.numpy())), leaves(module(x))
    seeds = [torch.randn(each.shape) for each in theirs]
    sum((y * constant(seed.numpy())).sum() for y, seed in zip(ours, seeds, strict=True)).activate_sgd()
    sum((y * seed).sum() for y, seed in zip(theirs, seeds)).backward()
    for found, expected in zip(ours, theirs):
        np.testing.assert_allclose(found.forward, expected.detach(), rtol=1e-4, atol=1e-4, strict=False)
    for path, parameter in module.named_parameters():
        scale = max(1, parameter.grad.abs().max().item())
        np.testing.assert_allclose(dict(model.named_parameters())[path].grad, parameter.grad, atol=2e-4 * scale)
    for path, array in module.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[path], array, atol=1e-5)
