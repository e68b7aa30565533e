"""Activation functions as layers. `inplace` is accepted for code written for PyTorch, and changes nothing."""

from distnn.arguments import check_choice
from distnn.autodiff.field import DifferentiableField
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
