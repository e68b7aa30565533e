"""Every exported layer against PyTorch. A new layer needs a line in CASES."""

import numpy as np
import pytest
import torch

from distnn import nn, optim
from distnn.autodiff import ShapeError, parameter
from distnn.autodiff.field import write_gradients
from distnn.formats.model_file import load, save
from distnn.kernels.memory import Pool
from distnn.nn.flat import compact, init_grad_weight_bias, split_flat
from distnn.nn.random import drawing_from, manual_seed

ROWS, SIGNALS, IMAGES = (6, 5), (3, 4, 11), (3, 4, 7, 9)
IDS = np.array([[1, 3, 1], [0, 2, 4]])
VALUE = np.float32([[1, 2, 3]])


def same(name, x, *args, **options):
    """A case for a layer that PyTorch has under the same name, with the same arguments."""
    return name, lambda lib: getattr(lib, name)(*args, **options), x


def spatial(name):
    def make(lib):
        if lib is nn:
            return getattr(nn, name)(4, 6, 3, 2, 2, 1, 1, 0, 2)
        return lib.Conv2d(4, 6, (2, 3), (1, 2), (0, 1), groups=2)

    return name, make, IMAGES


def listed(lib):
    class Residuals(lib.Module):
        def __init__(self):
            super().__init__()
            self.blocks = lib.ModuleList([lib.Linear(5, 5), lib.Tanh()])
            self.blocks.append(self.blocks[0])

        def forward(self, x):
            for block in self.blocks:
                x = x + block(x)
            return x

    return Residuals()


def shifted(lib):
    class Shifted(lib.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Constant(VALUE) if lib is nn else lambda x: torch.tensor(VALUE)

        def forward(self, x):
            return x * self.shift(x)

    return Shifted()


def stacked(lib):
    return lib.Sequential(
        *(lib.Conv2d(4, 6, 3, padding=1, bias=False), lib.BatchNorm2d(6), lib.ReLU()),
        *(lib.Conv2d(6, 8, 3), lib.ReLU(), lib.MaxPool2d(2), lib.GroupNorm(2, 8), lib.GELU(), lib.Flatten()),
        lib.Sequential(lib.Linear(48, 7), lib.ReLU(), lib.Linear(7, 3)),
    )


def sequence(name, *args, **options):
    """A case for a layer that takes or returns several fields. tests/nn/test_sequences.py has their options."""

    def make(lib):
        return (FirstOutput if lib is nn else TorchFirstOutput)(getattr(lib, name)(*args, batch_first=True, **options))

    return name, make, SIGNALS


class _FirstOutput:
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return (self.layer(x, x, x) if hasattr(self.layer, "num_heads") else self.layer(x))[0]


class FirstOutput(_FirstOutput, nn.Module):
    pass


class TorchFirstOutput(_FirstOutput, torch.nn.Module):
    pass


def encoder(lib):
    layer = lib.TransformerEncoderLayer(6, 2, 8, 0.0, "gelu", batch_first=True, norm_first=True)
    return lib.TransformerEncoder(layer, 2, lib.LayerNorm(6), enable_nested_tensor=False)


# (layer, function from distnn.nn or torch.nn to a module, the input or its shape)
CASES = [
    *[same(name, IMAGES) for name in ("ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Softplus", "Tanh", "Sigmoid")],
    *[same(name, IMAGES) for name in ("ReLU6", "Hardtanh", "Hardsigmoid", "Hardswish", "Mish", "SELU")],
    same("PReLU", IMAGES, 4),
    same("GLU", IMAGES, 1),
    same("ConvTranspose1d", SIGNALS, 4, 3, 4, stride=2, padding=1),
    same("InstanceNorm2d", IMAGES, 4, affine=True),
    same("RMSNorm", SIGNALS, 11),
    same("Upsample", IMAGES, scale_factor=2),
    same("Upsample", IMAGES, (5, 11), mode="bilinear"),
    same("PixelShuffle", IMAGES, 2),
    same("ZeroPad2d", IMAGES, (1, 0, 2, 1)),
    same("ReflectionPad2d", IMAGES, 2),
    same("GRUCell", ROWS, 5, 4, bias=False),
    ("LSTMCell", lambda lib: (FirstOutput if lib is nn else TorchFirstOutput)(lib.LSTMCell(5, 4)), ROWS),
    sequence("RNN", 11, 5, 2, bidirectional=True),
    sequence("RNN", 11, 5, nonlinearity="relu"),
    same("LeakyReLU", ROWS, 0.3),
    same("ELU", ROWS, 0.5),
    same("GELU", ROWS, "tanh"),
    same("Softplus", ROWS, 2.0, 1.0),
    same("Softmax", IMAGES, 1),
    same("LogSoftmax", IMAGES, dim=-1),
    same("Identity", ROWS, 5, bias=False),
    same("Flatten", IMAGES),
    same("Flatten", IMAGES, 1, 2),
    same("Unflatten", IMAGES, 1, (2, 2)),
    same("Linear", ROWS, 5, 7),
    same("Linear", SIGNALS, 11, 2, bias=False),
    same("Embedding", IDS, 6, 3),
    same("Embedding", IDS, 6, 3, padding_idx=-5),
    same("Conv1d", SIGNALS, 4, 5, 3),
    same("Conv1d", SIGNALS, 4, 6, 3, stride=2, padding=2, dilation=2, groups=2, bias=False),
    same("Conv2d", IMAGES, 4, 5, 3),
    same("Conv2d", IMAGES, 4, 4, 3, padding="same", groups=4),
    same("Conv2d", IMAGES, 4, 6, (2, 3), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2, bias=False),
    same("ConvTranspose2d", IMAGES, 4, 3, 2, stride=2),
    same("ConvTranspose2d", IMAGES, 4, 6, (3, 2), (2, 3), padding=1, output_padding=(1, 2), groups=2, dilation=(1, 2)),
    spatial("SpatialConvolution"),
    spatial("SpatialShareConvolution"),
    same("MaxPool1d", SIGNALS, 3, stride=2, padding=1, dilation=2),
    same("AvgPool1d", SIGNALS, 3, stride=2, padding=1, ceil_mode=True),
    same("MaxPool2d", IMAGES, 2, ceil_mode=True),
    same("AvgPool2d", IMAGES, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    same("MaxPool2d", IMAGES, 2),
    same("MaxPool2d", IMAGES, (3, 2), stride=2, padding=1),
    same("AvgPool2d", IMAGES, 2),
    same("AvgPool2d", IMAGES, (3, 2), stride=2, padding=1),
    same("AdaptiveAvgPool1d", SIGNALS, 4),
    same("AdaptiveMaxPool1d", SIGNALS, 1),
    same("AdaptiveAvgPool2d", IMAGES, 1),
    same("AdaptiveAvgPool2d", IMAGES, (3, None)),
    same("AdaptiveMaxPool2d", IMAGES, (3, 4)),
    same("BatchNorm1d", ROWS, 5),
    same("BatchNorm1d", SIGNALS, 4, affine=False),
    same("BatchNorm2d", IMAGES, 4, eps=0.01, momentum=0.3),
    same("BatchNorm2d", IMAGES, 4, track_running_stats=False),
    same("LayerNorm", ROWS, 5),
    same("LayerNorm", IMAGES, (7, 9), eps=0.01, bias=False),
    same("LayerNorm", ROWS, [5], elementwise_affine=False),
    same("GroupNorm", IMAGES, 2, 4),
    same("GroupNorm", ROWS, 1, 5, 0.01, affine=False),
    sequence("LSTM", 11, 5, 2, bidirectional=True),
    sequence("GRU", 11, 5, 2, bias=False),
    sequence("MultiheadAttention", 11, 1),
    same("TransformerEncoderLayer", (3, 4, 6), 6, 3, 8, 0.0, batch_first=True),
    ("TransformerEncoder", encoder, (3, 4, 6)),
    # Their random masks are checked below.
    same("Dropout", ROWS, 0.0),
    same("Dropout2d", IMAGES, 1.0),
    same("EmbeddingBag", IDS, 5, 3, padding_idx=1),
    same("EmbeddingBag", IDS, 5, 3, mode="max"),
    ("Constant", shifted, (4, 3)),
    ("ModuleList", listed, ROWS),
    ("Sequential", stacked, IMAGES),
]
every_case = pytest.mark.parametrize(("make", "x"), [case[1:] for case in CASES], ids=[case[0] for case in CASES])


def twins(make):
    """Our module and PyTorch's with equal weights, which are moved off their initial ones and zeros."""
    manual_seed(0)
    ours, theirs = make(nn), make(torch.nn)
    rng = np.random.default_rng(0)
    for array in [p.forward for p in ours.parameters()] + ours.extra_parameters():
        array += rng.uniform(0, 0.1, array.shape)
    theirs.load_state_dict({name: torch.tensor(array) for name, array in ours.state_dict().items()})
    return ours, theirs


def input_of(x):
    return x if isinstance(x, np.ndarray) else np.random.default_rng(1).standard_normal(x, np.float32)


def state_of(theirs):
    return {name: tensor for name, tensor in theirs.state_dict().items() if not name.endswith("num_batches_tracked")}


def assert_close(ours, theirs):
    theirs = theirs.detach().numpy()
    assert (ours.shape, ours.dtype) == (theirs.shape, np.float32)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def test_every_layer_has_a_case():
    found = {name for name in nn.__all__ if nn.Module in getattr(getattr(nn, name), "__mro__", ())[1:]}
    assert found == {case[0] for case in CASES}


@every_case
def test_names_shapes_and_initial_weights_are_pytorchs(make, x):
    samples = []
    for seed in range(30):
        manual_seed(seed)
        torch.manual_seed(seed)
        samples.append((make(nn).state_dict(), state_of(make(torch.nn))))
    assert [(k, v.shape) for k, v in samples[0][0].items()] == [(k, v.shape) for k, v in samples[0][1].items()]
    for name in samples[0][0]:
        ours, theirs = (np.array([np.asarray(pair[side][name]) for pair in samples]) for side in (0, 1))
        error = 4 * theirs.std() / np.sqrt(theirs.size)
        assert (ours.mean(), ours.std()) == pytest.approx((theirs.mean(), theirs.std()), abs=1.5 * error)


@every_case
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_values_and_gradients_match_pytorch(make, x, training):
    (ours, theirs), x = twins(make), input_of(x)
    learnable = x.dtype == np.float32
    field, tensor = parameter(x) if learnable else x, torch.tensor(x, requires_grad=learnable)
    output, expected = ours.train(training)(field), theirs.train(training)(tensor)
    seed = np.random.default_rng(2).standard_normal(output.shape, np.float32) / 4
    output.activate_sgd(seed)
    expected.backward(torch.tensor(seed))
    assert_close(output.forward, expected)
    if learnable:
        assert_close(field.grad, tensor.grad)
    for name, weight in ours.named_parameters():
        assert_close(weight.grad, theirs.get_parameter(name).grad)


@every_case
def test_full_batch_steps_match_pytorch(make, x):
    x = input_of(x)
    # A layer in front, so that one with no weights of its own has a gradient to pass on.
    ours, theirs = twins(
        lambda lib: make(lib) if x is IDS else lib.Sequential(lib.Linear(*x.shape[-1:] * 2), make(lib))
    )
    labels = np.random.default_rng(2).standard_normal(ours.predict(x).shape, np.float32)
    flat = compact(ours)
    gradient = init_grad_weight_bias(split_flat(flat, ours), ours)
    updater = optim.SGD(0.1, 0.9, weight_decay=0.01).bind([(k, p.forward.size) for k, p in ours.named_parameters()])
    optimizer, pool = torch.optim.SGD(theirs.parameters(), 0.1, 0.9, weight_decay=0.01), Pool()
    for step in range(3):
        with pool:
            total, weight = nn.MSELoss().total(ours(x), labels)
            updater.step(flat, gradient, weight, write_gradients(total, ours.parameters()), step, 3, 1)
        optimizer.zero_grad()
        torch.nn.MSELoss()(theirs(torch.tensor(x)), torch.tensor(labels)).backward()
        optimizer.step()
    for name, array in ours.state_dict().items():
        assert_close(array, state_of(theirs)[name])


@every_case
def test_a_batch_may_have_no_rows(make, x):
    module, x = make(nn), input_of(x)
    output = module(parameter(x[:0]) if x.dtype == np.float32 else x[:0])
    output.sum().activate_sgd()
    assert output.shape == (0, *module(x).shape[1:])
    assert not any(weight.grad.any() for weight in module.parameters())


@pytest.mark.parametrize(
    ("make", "x"), [pytest.param(*case[1:], id=case[0]) for case in CASES if case[1] not in (listed, shifted)]
)
def test_a_saved_layer_loads_with_its_settings(make, x, tmp_path):
    module, x = twins(make)[0], input_of(x)
    save(module, str(tmp_path / "layer.safetensors"))
    loaded = load(str(tmp_path / "layer.safetensors"))
    assert repr(loaded) == repr(module)
    np.testing.assert_array_equal(loaded.predict(x), module.predict(x))


@pytest.mark.parametrize(("layer", "shared_axes"), [(nn.Dropout(0.3), ()), (nn.Dropout2d(0.3), (2, 3))])
def test_dropout_masks(layer, shared_axes):
    def mask(*key):
        x = parameter(np.ones((101, 99, 3, 1)))
        with drawing_from(*key):
            y = layer(x)
        y.sum().activate_sgd()
        np.testing.assert_array_equal(x.grad, y.forward)
        return y.forward

    first = mask(0, 5, 1)
    assert np.unique(first) == pytest.approx([0, 1 / 0.7])
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.015)
    assert not np.ptp(first, shared_axes).any()
    np.testing.assert_array_equal(mask(0, 5, 1), first)
    assert (mask(0, 6, 1) == first).mean() == pytest.approx(0.3**2 + 0.7**2, abs=0.015)
    np.testing.assert_array_equal(layer.predict(first), first)


@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(4),
        nn.GroupNorm(1, 4),
        nn.Unflatten(1, (2, 2)),
        nn.Dropout2d(),
        nn.AdaptiveMaxPool2d(1),
        nn.Softmax(2),
    ],
)
def test_a_shape_error_names_the_layer_and_the_shape(layer):
    with pytest.raises(ShapeError, match=rf"Layer '1\.0' \({type(layer).__name__}\).*\(6, 5\)"):
        nn.Sequential(nn.Identity(), nn.Sequential(layer))(input_of(ROWS))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Dropout(50), "from 0 to 1, but got 50"),
        (lambda: nn.GroupNorm(3, 4), "must divide"),
        (lambda: nn.LayerNorm(0), "at least 1"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), "padding_idx=3"),
        (lambda: nn.AdaptiveAvgPool2d((1, 2, 3)), "output_size"),
        (lambda: nn.GELU("fast"), "'none' or 'tanh'"),
    ],
)
def test_bad_settings_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
