"""Runs a PyTorch module on fields, so that a repeated step gives the same bits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from distnn.autodiff.field import DifferentiableField, recording
from distnn.autodiff.tracing import traced
from distnn.nn.module import changed_in_forward
from distnn.nn.random import is_seeded
from distnn.pytorch.fields import Graph, TorchField, TorchParameter, to_tensor
from distnn.pytorch.random import seeded


@traced
def call_torch_module(
    module: torch.nn.Module,
    parameters: Sequence[TorchParameter],
    inputs: tuple,
    options: dict[str, Any],
    device: str,
    autocast: bool,
) -> Any:
    """The module's outputs as fields, in the tuples and dicts that it gave them in."""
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
            stack.enter_context(_left_alone(module, parameters))
        if autocast:
            stack.enter_context(torch.autocast(torch.device(device).type, torch.bfloat16))
        if module.training and any(isinstance(x, torch.Tensor) and x.shape[:1] == (1,) for x in tensors[:1]):
            stack.enter_context(_taking_one_row(module))
        output = module(*tensors, **keywords)
    if isinstance(output, Mapping) and len(output) == 1:  # As Hugging Face's models wrap their logits.
        [output] = output.values()
    graph = Graph(leaves)
    return replaced(output, torch.Tensor, lambda tensor: TorchField(tensor, graph))


def replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`value` with each `kind` in it replaced. Named tuples and special dicts become plain ones."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, Mapping):
        return {key: replaced(item, kind, replace) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(replaced(item, kind, replace) for item in value)
    return value


@contextmanager
def running_on(device: torch.device, draws: bool = True) -> Iterator[None]:
    """For the user's code. Unless it `draws` no random numbers, it gets those of the fit's step and replica."""
    with ExitStack() as stack:
        if device.type == "cuda":  # Autocast and `.cuda()` use the thread's current GPU, which may be another task's.
            stack.enter_context(torch.cuda.device(device))
        if draws and is_seeded():
            stack.enter_context(seeded(device))
        yield


@contextmanager
def _left_alone(module: torch.nn.Module, parameters: Sequence[TorchParameter]) -> Iterator[None]:
    """Replicas share their weights, and a tensor that stopped being a view of them would never see another update."""
    before = [(field.tensor, field.tensor.data_ptr(), field.tensor._version) for field in parameters]
    yield
    for tensor, address, version in before:
        if tensor.data_ptr() != address or tensor._version != version:
            name = next((name for name, each in module.named_parameters() if each is tensor), "?")
            raise changed_in_forward(name)


@contextmanager
def _taking_one_row(module: torch.nn.Module) -> Iterator[None]:
    """An epoch's last step may leave a replica one row, of which batch norm cannot take statistics."""

    def choose_mode(layer: torch.nn.Module, inputs: tuple) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as restore:
        for layer in module.modules():
            if isinstance(layer, _BatchNorm) and layer.training:
                restore.callback(layer.train)
                restore.enter_context(layer.register_forward_pre_hook(choose_mode))
        yield
