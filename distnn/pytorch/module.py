"""Wraps a PyTorch network as a distnn `Module`. PyTorch is optional, so what needs it is imported on first use."""

from __future__ import annotations

import copy
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from distnn.autodiff.field import Parameter
from distnn.extras import require
from distnn.kernels.memory import Array
from distnn.nn.loss import Loss, as_loss
from distnn.nn.module import Module
from distnn.nn.predicting import Transform

if TYPE_CHECKING:
    from distnn.pytorch.op import TorchParameter


class TorchModule(Module):
    """Lets a trainer train `module`, a `torch.nn.Module`, in place. Its weights are kept on the CPU between fits.

    - `loss` is a PyTorch loss, or a function of tensors, for a trainer whose own `loss` is None.
    - `device`: "auto" is the GPU that Spark assigned to the task, or outside Spark the first one, or else the CPU.
    - `autocast="bfloat16"` runs `forward` in mixed precision.
    """

    _synced_kinds = "fiub"  # Batch norm's count of batches is part of PyTorch's formula.
    _aligned_copies: Sequence[tuple[Any, Any]] = ()

    def __init__(
        self, module: Any, loss: Callable[..., Any] | None = None, device: str = "auto", autocast: Any = None
    ) -> None:
        torch = require("torch", "torch", "TorchModule")
        from distnn.pytorch.loss import TorchLoss

        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"TorchModule takes a torch.nn.Module, but got {module!r:.80}.")
        if autocast not in (None, False, True, "bfloat16", torch.bfloat16):
            raise ValueError(
                f"autocast must be 'bfloat16' or None, but it is {autocast!r}. float16 would need its loss scaled."
            )
        super().__init__()
        self.module, self.training = module.cpu(), module.training
        self.loss = loss if loss is None or isinstance(loss, Loss) else TorchLoss(loss)
        self.device = device if device == "auto" else str(torch.device(device))
        self.autocast = "bfloat16" if autocast else None
        self._fields: dict[Any, TorchParameter] = {}
        self._runs_on = "cpu"
        self._buffers_on_device = False
        self.parameters()

    def forward(self, *inputs: Any, **options: Any) -> Any:
        from distnn.pytorch.op import call_torch_module

        if self._runs_on != "cpu" and not self._buffers_on_device:
            self._move_buffers(self._runs_on)
        for aligned, weights in self._aligned_copies:
            aligned.copy_(weights)
        with self._same_mode():
            fields = list(self._fields.values())
            return call_torch_module(self.module, fields, inputs, options, self._runs_on, bool(self.autocast))

    def _predict(self, inputs: tuple[Any, ...], transform: Sequence[Transform], batch_size: int = 64) -> Any:
        from distnn.pytorch.devices import choose_device

        model = self
        if (device := choose_device(self.device)) != self._runs_on:
            model = copy.deepcopy(self, {id(self.predict_transform): self.predict_transform})
            model.module.to(device)
            model._runs_on = device
        return Module._predict(model, inputs, transform, batch_size)

    def train(self, mode: bool = True) -> TorchModule:
        """Sets the mode. As in distnn's own layers, a batch norm with frozen weights keeps its statistics too."""
        self.training = mode
        self.module.train(mode)
        for layer in self.module.modules():
            weights = list(layer.parameters(recurse=False)) if hasattr(layer, "running_mean") else []
            if weights and not any(weight.requires_grad for weight in weights):
                layer.eval()
        return self

    def upload(self, weights: Array) -> Any:
        """Returns a copy of the flat weights on this process's device, or None if that is the CPU."""
        from distnn.pytorch.devices import choose_device, upload

        return None if (device := choose_device(self.device)) == "cpu" else upload(weights, device)

    def run_on(self, uploaded: Any) -> None:
        """Makes this replica's weights views of the tensor that `upload` returned."""
        from distnn.pytorch.devices import bind, forbid_flattening

        self._aligned_copies = bind(list(self._fields.values()), uploaded)
        forbid_flattening(self.module)
        self._runs_on = str(uploaded.device).replace("cpu", "cpu:0")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_aligned_copies": ()}  # They view a task's weights on its device.

    def extra_repr(self) -> str:
        return f"{self.module!r}, autocast={self.autocast!r}"

    def _own_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Yields the module's parameters. They are looked up on each call, as the user may have replaced a layer."""
        from distnn.pytorch.op import TorchParameter

        named, known = list(self.module.named_parameters(remove_duplicate=False)), self._fields
        self._fields = {tensor: known[tensor] if tensor in known else TorchParameter(tensor) for _, tensor in named}
        for name, tensor in named:
            if self._runs_on == "cpu" and not tensor.is_cpu:  # Trained or loaded weights would go into a copy.
                raise ValueError(
                    f"The parameter '{name}' is on {tensor.device}, but a TorchModule keeps its weights on the CPU. "
                    "Call module.cpu(): `device` says where it runs."
                )
            yield name, self._fields[tensor].checked(name)

    def _own_buffers(self) -> Iterator[tuple[str, Array]]:
        if self._buffers_on_device:
            self._move_buffers("cpu")
        saved = self.module.state_dict(keep_vars=True)
        for name, buffer in self.module.named_buffers(remove_duplicate=False):
            if name in saved:
                yield name, buffer.detach().numpy()

    def _move_buffers(self, device: str) -> None:
        for buffer in self.module.buffers():
            buffer.data = buffer.data.to(device)
        self._buffers_on_device = device != "cpu"

    @contextmanager
    def _same_mode(self) -> Iterator[None]:
        """Puts the module's layers in this wrapper's mode for the block.

        They can differ, as `evaluating` sets only the wrapper's flag, and a newly added layer is in training mode.
        """
        agree = self.module.training if self.training else not any(layer.training for layer in self.module.modules())
        modes = [] if agree else [(layer, layer.training) for layer in self.module.modules()]
        if modes:
            self.train(self.training)
        try:
            yield
        finally:
            for layer, mode in modes:
                layer.training = mode


def free_gpu_memory() -> None:
    """Releases PyTorch's cached GPU memory. A Python worker outlives its task, and the next task needs that memory."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def loss_for(model: Module, given: Any) -> Loss:
    """Returns a fit's loss: the one given to the trainer, or a TorchModule's own."""
    if not isinstance(model, TorchModule):
        if type(given).__module__.startswith("torch."):
            raise TypeError(f"{given!r} is PyTorch's, which needs a TorchModule. Use the same loss from distnn.nn.")
        return as_loss(given)
    from distnn.pytorch.loss import TorchLoss

    if model.loss is not None and given is not None and given is not model.loss:
        raise ValueError("The TorchModule has a loss, and the fit has another. Make one of the two None.")
    is_torch_loss = isinstance(given, require("torch", "torch", "TorchModule").nn.Module)
    return TorchLoss(given) if is_torch_loss else as_loss(model.loss or given)
