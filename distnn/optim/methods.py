"""The stock optimizers. Those that PyTorch has follow its formulas and defaults; the rules are in kernels.update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from distnn.arguments import check_range
from distnn.kernels import update as rules
from distnn.optim.optimizer import Optimizer, Span
from distnn.optim.schedules import Schedule


def _check_not_negative(optimizer: Optimizer, *names: str) -> None:
    for name in names:
        check_range(optimizer, name, getattr(optimizer, name))


def _check_betas(optimizer: Optimizer, betas: Sequence[float]) -> None:
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise ValueError(f"{type(optimizer).__name__}'s betas must be a pair such as (0.9, 0.999), but got {betas!r}.")
    for beta in betas:
        check_range(optimizer, "betas", beta, below=1)


@dataclass
class SGD(Optimizer):
    """Descends the gradient, with optional momentum: `v = momentum * v + (1 - dampening) * g`, `w -= lr * v`."""

    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    @property
    def slots(self) -> Sequence[str]:
        return ("momentum_buffer",) if self.momentum else ()

    def check(self) -> None:
        _check_not_negative(self, "momentum", "dampening", "weight_decay")
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError(
                f"nesterov=True needs a momentum above 0 and no dampening, but got momentum={self.momentum} and "
                f"dampening={self.dampening}."
            )

    def update(self, span: Span, lr: float) -> None:
        if self.momentum:
            gain = 1 if span.count == 1 else 1 - self.dampening
            span.apply(rules.nesterov if self.nesterov else rules.momentum, lr, self.weight_decay, self.momentum, gain)
        else:
            span.apply(rules.descent, lr, self.weight_decay)


@dataclass
class Adam(Optimizer):
    """Divides the gradient's moving average by its moving root mean square (Kingma and Ba, 2015)."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False

    _decoupled: ClassVar[bool] = False

    @property
    def slots(self) -> Sequence[str]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if self.amsgrad else 2]

    def check(self) -> None:
        _check_betas(self, self.betas)
        _check_not_negative(self, "eps", "weight_decay")

    def update(self, span: Span, lr: float) -> None:
        beta1, beta2 = self.betas
        decay, keep = (0, 1 - lr * self.weight_decay) if self._decoupled else (self.weight_decay, 1)
        root = math.sqrt(1 - beta2**span.count)  # Both bias corrections are folded into the rate and eps.
        rate = lr * root / (1 - beta1**span.count)
        rule = rules.amsgrad if self.amsgrad else rules.adam
        span.apply(rule, rate, decay, keep, 1 - beta1, 1 - beta2, self.eps * root)


@dataclass
class AdamW(Adam):
    """Adam whose decay shrinks the weights directly, by `lr * weight_decay` (Loshchilov and Hutter, 2019)."""

    weight_decay: float = 1e-2

    _decoupled: ClassVar[bool] = True


@dataclass
class Adamax(Optimizer):
    """Adam with a decaying maximum of |g| in place of the root mean square."""

    lr: float | Schedule = 2e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    slots = ("exp_avg", "exp_inf")

    def check(self) -> None:
        _check_betas(self, self.betas)
        _check_not_negative(self, "eps", "weight_decay")

    def update(self, span: Span, lr: float) -> None:
        beta1, beta2 = self.betas
        span.apply(rules.adamax, lr / (1 - beta1**span.count), self.weight_decay, 1 - beta1, beta2, self.eps)


@dataclass
class Adagrad(Optimizer):
    """Divides by the root of the sum of all squared gradients so far (Duchi et al., 2011)."""

    lr: float | Schedule = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    slots = ("sum",)

    def check(self) -> None:
        _check_not_negative(self, "lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def update(self, span: Span, lr: float) -> None:
        rate = lr / (1 + (span.count - 1) * self.lr_decay)
        span.apply(rules.adagrad, rate, self.weight_decay, self.initial_accumulator_value, self.eps)


@dataclass
class Adadelta(Optimizer):
    """Scales the gradient by the ratio of recent steps to recent gradients (Zeiler, 2012)."""

    lr: float | Schedule = 1.0
    rho: float = 0.9
    eps: float = 1e-6
    weight_decay: float = 0.0

    slots = ("square_avg", "acc_delta")

    def check(self) -> None:
        check_range(self, "rho", self.rho, below=1)
        _check_not_negative(self, "eps", "weight_decay")

    def update(self, span: Span, lr: float) -> None:
        span.apply(rules.adadelta, lr, self.weight_decay, 1 - self.rho, self.eps)


@dataclass
class RMSprop(Optimizer):
    """Divides by the gradient's moving root mean square or, if `centered`, its moving standard deviation."""

    lr: float | Schedule = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    @property
    def slots(self) -> Sequence[str]:
        return ("square_avg", "momentum_buffer", "grad_avg")[: 3 if self.centered else 2]

    def check(self) -> None:
        check_range(self, "alpha", self.alpha, below=1)
        _check_not_negative(self, "eps", "weight_decay", "momentum")

    def update(self, span: Span, lr: float) -> None:
        rule = rules.centered if self.centered else rules.rmsprop
        span.apply(rule, lr, self.weight_decay, 1 - self.alpha, self.eps, self.momentum)


@dataclass
class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013, algorithm 1), whose `l1` sets weights to exactly zero.

    Each step recomputes a weight from its past gradients, so a weight whose gradients have all been zero is zero.
    """

    l1: float = 0.0
    l2: float = 0.0
    beta: float = 0.0
    initial_accumulator_value: float = 0.1

    slots = ("sum", "linear")

    def check(self) -> None:
        _check_not_negative(self, "l1", "l2", "beta", "initial_accumulator_value")

    def update(self, span: Span, lr: float) -> None:
        if lr:  # The rule divides by it.
            span.apply(rules.ftrl, lr, self.l1, self.l2, self.beta, self.initial_accumulator_value)


@dataclass
class LARS(Optimizer):
    """SGD with momentum for large batches (You et al., 2017).

    Each parameter's decayed gradient is scaled by `trust_coefficient * |w| / (|g| + weight_decay * |w| + eps)`,
    or by 1 where either norm is zero.
    """

    lr: float | Schedule = 1.0
    momentum: float = 0.9
    weight_decay: float = 0.0
    trust_coefficient: float = 1e-3
    eps: float = 1e-8

    slots = ("momentum_buffer",)
    per_parameter = True

    def check(self) -> None:
        _check_not_negative(self, "momentum", "weight_decay", "trust_coefficient", "eps")

    def update(self, span: Span, lr: float) -> None:
        w, g = span.norm(rules.weight), span.norm(rules.gradient)
        trust = self.trust_coefficient * w / (g + self.weight_decay * w + self.eps) if w and g else 1
        span.apply(rules.momentum, lr, self.weight_decay, self.momentum, trust)


@dataclass
class LAMB(Optimizer):
    """Adam for large batches (You et al., 2020): each parameter moves along AdamW's direction by `lr * |w|`."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6
    weight_decay: float = 0.0

    slots = ("exp_avg", "exp_avg_sq")
    per_parameter = True

    def check(self) -> None:
        _check_betas(self, self.betas)
        _check_not_negative(self, "eps", "weight_decay")

    def update(self, span: Span, lr: float) -> None:
        beta1, beta2 = self.betas
        root = math.sqrt(1 - beta2**span.count)
        direction = root / (1 - beta1**span.count), self.weight_decay, self.eps * root
        w, step = span.norm(rules.weight), span.norm(rules.lamb_moments, 1 - beta1, 1 - beta2, *direction)
        span.apply(rules.lamb, lr * w / step if w and step else lr, *direction)
