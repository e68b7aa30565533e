"""Activation functions as layers. `inplace` is accepted for code written for PyTorch, and changes nothing."""

from distnn.arguments import check_choice, whole_number
from distnn.autodiff.field import DifferentiableField, parameter
from distnn.autodiff.ops import activations
from distnn.nn.module import Module


class ReLU(Module):
    """Computes `max(x, 0)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.relu(x)


class LeakyReLU(Module):
    """Computes `x` above 0, and `negative_slope * x` below."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope = float(negative_slope)

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.leaky_relu(x, self.negative_slope)


class ELU(Module):
    """Computes `x` above 0, and `alpha * (exp(x) - 1)` below."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha = float(alpha)

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.elu(x, self.alpha)


class GELU(Module):
    """Multiplies `x` by the normal distribution function of `x`, or by that function's approximation with "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        check_choice("GELU's approximate", approximate, "none", "tanh")
        self.approximate = approximate

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.gelu(x, self.approximate)


class SiLU(Module):
    """Computes `x * sigmoid(x)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.silu(x)


class Softplus(Module):
    """Computes `log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = float(beta), float(threshold)

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.softplus(x, self.beta, self.threshold)


class Tanh(Module):
    """Computes the hyperbolic tangent."""

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.tanh(x)


class Sigmoid(Module):
    """Computes `1 / (1 + exp(-x))`."""

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.sigmoid(x)


class Softmax(Module):
    """Turns scores into probabilities along `dim`, which defaults to the class axis."""

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.softmax(x, self.dim)


class LogSoftmax(Module):
    """Turns scores into log-probabilities along `dim`, which defaults to the class axis."""

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.log_softmax(x, self.dim)


class ReLU6(Module):
    """Limits `x` to [0, 6]."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.relu6(x)


class Hardtanh(Module):
    """Limits `x` to [min_val, max_val]."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.min_val, self.max_val = float(min_val), float(max_val)

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.hardtanh(x, self.min_val, self.max_val)


class Hardsigmoid(Module):
    """Computes `relu6(x + 3) / 6`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.hardsigmoid(x)


class Hardswish(Module):
    """Computes `x * hardsigmoid(x)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.hardswish(x)


class Mish(Module):
    """Computes `x * tanh(softplus(x))`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.mish(x)


class SELU(Module):
    """Computes an `ELU` that is scaled to keep a mean of 0 and a variance of 1."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.selu(x)


class PReLU(Module):
    """Works like `LeakyReLU`, with one learned slope, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        super().__init__()
        self.weight = parameter([init] * whole_number("num_parameters", num_parameters))

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.prelu(x, self.weight)


class GLU(Module):
    """Multiplies the first half of `x` along `dim` by the sigmoid of the second."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return activations.glu(x, self.dim)
