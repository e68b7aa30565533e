"""Runs a call of a PyTorch module as one of distnn's ops, so that it needs no step loop of its own.

Its parameters and results are fields, and PyTorch's backward pass is the op's adjoint. Its random numbers follow from
the fit's step and replica, so a repeated step gives the same bits.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, NoReturn

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from distnn.autodiff.field import DifferentiableField, GradientPort, Parameter, recording
from distnn.autodiff.tracing import traced
from distnn.kernels.memory import Array
from distnn.nn.module import changed_in_forward
from distnn.nn.random import generator, is_seeded
from distnn.pytorch import REENTRANT_FIX

_PLACEHOLDER = np.zeros((), np.float32)

# PyTorch has one random generator for all threads, so replicas take turns to use it.
_generator_lock = threading.RLock()
_backward = threading.local()
_fork_rng = torch.random.fork_rng


@traced
def call_torch_module(
    module: torch.nn.Module,
    parameters: Sequence[TorchParameter],
    inputs: tuple,
    options: dict[str, Any],
    device: str,
    autocast: bool,
) -> Any:
    """Calls the module, and returns its outputs as fields, in the same tuples and dicts."""
    learning = [field for field in parameters if field.tensor.requires_grad] if recording.enabled else []
    leaves: list[tuple[DifferentiableField, torch.Tensor]] = [(field, field.tensor) for field in learning]

    def as_tensor(field: DifferentiableField) -> torch.Tensor:
        tensor = to_tensor(field.forward, device)
        if recording.enabled and field.needs_gradient:
            leaves.append((field, tensor.requires_grad_()))
            return tensor.clone()  # PyTorch lets nothing change a leaf in place, as ReLU(inplace=True) would.
        return tensor

    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(recording.enabled))
        tensors, keywords = replaced((inputs, options), DifferentiableField, as_tensor)
        stack.enter_context(running_on(torch.device(device)))
        if is_seeded() and recording.enabled:
            stack.enter_context(_forbidding_weight_changes(module, parameters))
        if autocast:
            stack.enter_context(torch.autocast(torch.device(device).type, torch.bfloat16))
        if module.training and any(isinstance(x, torch.Tensor) and x.shape[:1] == (1,) for x in tensors[:1]):
            stack.enter_context(_allowing_one_row(module))
        output = module(*tensors, **keywords)
    if isinstance(output, Mapping) and len(output) == 1:  # As Hugging Face's models wrap their logits.
        [output] = output.values()
    graph = Graph(leaves)
    return replaced(output, torch.Tensor, lambda tensor: TorchField(tensor, graph))


def replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Returns `value` with each `kind` in it replaced. Named tuples and special dicts become plain ones."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, Mapping):
        return {key: replaced(item, kind, replace) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(replaced(item, kind, replace) for item in value)
    return value


@contextmanager
def running_on(device: torch.device, draws: bool = True) -> Iterator[None]:
    """Makes `device` the current one. If the block `draws` random numbers, it gets those of the fit's step and replica.

    PyTorch's generators are restored afterwards.
    """
    with ExitStack() as stack:
        if device.type == "cuda":  # Autocast and `.cuda()` use the thread's current GPU, which may be another task's.
            stack.enter_context(torch.cuda.device(device))
        if draws and is_seeded():
            seed = int(generator().integers(2**63))
            stack.enter_context(_generator_lock)
            on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
            for source in torch.default_generator, *on_gpu:
                stack.callback(source.set_state, source.get_state())
                source.manual_seed(seed)
        yield


@contextmanager
def _forbidding_weight_changes(module: torch.nn.Module, parameters: Sequence[TorchParameter]) -> Iterator[None]:
    """Raises if the block changes a parameter: replicas share the weights, and a replaced tensor gets no updates."""
    before = [(field.tensor, field.tensor.data_ptr(), field.tensor._version) for field in parameters]
    yield
    for tensor, address, version in before:
        if tensor.data_ptr() != address or tensor._version != version:
            name = next((name for name, each in module.named_parameters() if each is tensor), "?")
            raise changed_in_forward(name)


@contextmanager
def _allowing_one_row(module: torch.nn.Module) -> Iterator[None]:
    """Makes batch norm use its running statistics for a single row, which an epoch's last step may give a replica."""

    def choose_mode(layer: torch.nn.Module, inputs: tuple) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as restore:
        for layer in module.modules():
            if isinstance(layer, _BatchNorm) and layer.training:
                restore.callback(layer.train)
                restore.enter_context(layer.register_forward_pre_hook(choose_mode))
        yield


class TorchParameter(Parameter):
    """Presents a PyTorch parameter as a field. Its gradient arrives as a tensor, or as None if it was not used."""

    def __init__(self, tensor: torch.nn.Parameter) -> None:
        self.tensor, self.inputs = tensor, {}

    def checked(self, name: str) -> TorchParameter:
        """Checks the tensor, and takes its shape and memory format unless it has been cleared. Returns this field."""
        tensor = self.tensor
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"The parameter '{name}' has no shape yet. Run a batch through the module first.")
        if tensor.dtype != torch.float32:
            raise TypeError(f"The parameter '{name}' is {tensor.dtype}. Call module.float(), and consider autocast.")
        if tensor.numel() or not hasattr(self, "_shape"):
            self._shape = tuple(tensor.shape)
            self.order = tuple(sorted(range(tensor.ndim), key=lambda i: (-tensor.stride()[i], -tensor.shape[i])))
        return self

    @property
    def forward(self) -> Array:
        return self.tensor.detach().cpu().numpy()

    @forward.setter
    def forward(self, array: Array) -> None:
        self.tensor.data, self.tensor.grad = torch.from_numpy(array), None

    @property
    def gradient_consumer(self) -> bool:
        return self.tensor.requires_grad

    @gradient_consumer.setter
    def gradient_consumer(self, learns: bool) -> None:
        self.tensor.requires_grad = learns

    def add_gradients(self, earlier: Any, later: Any) -> Any:
        return earlier if later is None else earlier + later

    def receive(self, gradient: Any) -> None:
        if gradient is None:
            return
        gradient = gradient.to_dense()
        if self._overwrite:
            gradient = torch.from_numpy(self.grad).copy_(gradient)
            super().receive(self.grad)  # type: ignore[arg-type]
        else:
            super().receive(gradient.cpu().numpy())


class TorchField(DifferentiableField):
    """Holds one result of a call. It is copied from its device only if one of distnn's ops reads it."""

    def __init__(self, tensor: torch.Tensor, graph: Graph) -> None:
        self.tensor, self.graph, self.inputs = tensor, graph, {}
        if tensor.requires_grad:
            self.inputs = {"graph": GradientPort(graph, _no_tangent, partial(graph.backward_pass.seed, tensor))}
            self._leads_to_consumer = True

    def __getattr__(self, name: str) -> Array:
        if name != "forward":
            raise AttributeError(name)
        tensor = self.tensor.detach()
        self.forward = (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()
        return self.forward

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)


class Graph(DifferentiableField):
    """Links the results of a call to its `leaves`, so that one backward pass of PyTorch's serves all results."""

    def __init__(self, leaves: Sequence[tuple[DifferentiableField, torch.Tensor]]) -> None:
        self.backward_pass = _BackwardPass([tensor for _, tensor in leaves])
        ports = (
            GradientPort(field, _no_tangent, partial(self.backward_pass.gradient, i, isinstance(field, TorchParameter)))
            for i, (field, _) in enumerate(leaves)
        )
        super().__init__(_PLACEHOLDER, **{str(index): port for index, port in enumerate(ports)})


class _BackwardPass:
    def __init__(self, leaves: list[torch.Tensor]) -> None:
        self._leaves = leaves
        self._results: list[torch.Tensor] = []
        self._seeds: list[torch.Tensor] = []
        self._gradients: Sequence[Any] = ()

    def seed(self, result: torch.Tensor, gradient: Array) -> Array:
        self._results.append(result)
        self._seeds.append(to_tensor(gradient, result.device).to(result.dtype))
        return _PLACEHOLDER

    def gradient(self, index: int, as_tensor: bool, _: Array) -> Any:
        if not self._gradients:
            try:
                with _running_backward():
                    self._gradients = torch.autograd.grad(self._results, self._leaves, self._seeds, allow_unused=True)
            except RuntimeError as error:
                if "checkpoint" in str(error).lower() and ".grad()" in str(error):
                    raise ValueError(REENTRANT_FIX) from error
                raise
        gradient = self._gradients[index]
        if as_tensor:
            return gradient
        return (torch.zeros_like(self._leaves[index]) if gradient is None else gradient).cpu().numpy()


def to_tensor(array: Array, device: str | torch.device) -> torch.Tensor:
    """Copies an array into PyTorch's own memory, since its matrix products round differently at other alignments."""
    return torch.tensor(np.asarray(array, order="C"), device=device)


def _no_tangent(_: Array) -> NoReturn:
    raise NotImplementedError("total_derivative does not reach through a TorchModule. Use torch.func.jvp.")


@contextmanager
def _running_backward() -> Iterator[None]:
    """Marks this thread's backward pass, so that it locks the generator while `torch.utils.checkpoint` rewinds it."""
    _backward.is_running = True
    try:
        with torch.autograd.set_multithreading_enabled(False):  # A GPU's pass would run on a thread of PyTorch's.
            yield
    finally:
        _backward.is_running = False


@wraps(_fork_rng)
@contextmanager
def _fork_rng_in_turn(*args: Any, **options: Any) -> Iterator[None]:
    with _generator_lock if getattr(_backward, "is_running", False) else nullcontext(), _fork_rng(*args, **options):
        yield


# Every rewind calls this function, and PyTorch has no hook for it. Outside our backward passes it is unchanged.
torch.random.fork_rng = _fork_rng_in_turn
