"""Exports a module's `forward` as a graph of PyTorch's ops, on tensors that have symbolic sizes and no values.

Recording real tensors would keep the branches that the example happened to take. A few of PyTorch's own functions have
stand-ins here, which export as ops that distnn runs well, and at any length.
"""

import contextlib
import linecache
import logging
import math
import os
import random
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from inspect import currentframe, signature
from io import StringIO
from itertools import takewhile
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from distnn import version
from distnn.pytorch.conversion.example import Example, Refusal, tensors_in

PREFIX = "module."  # Of the exported names of the module's weights.
_ROWS = 3  # Export takes a size of 0 or 1 as fixed.
_MAX_ASSUMPTIONS, _MAX_TEXT = 100, 200  # Export takes minutes to reason about more sizes, or longer formulas.
_LIBRARIES = tuple(os.path.dirname(each.__file__ or "") + os.sep for each in (torch, version))
_CELLS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}


class Captured(NamedTuple):
    program: ExportedProgram
    outputs: Any  # The module's containers, with a tensor for each of the program's outputs.


def capture(example: Example, training: bool, every_axis: bool) -> Captured:
    """Exports the module for any batch size. With `every_axis`, other sizes vary too where the module lets them."""
    outputs: list[Any] = []
    tensors, whole = tuple(example.with_rows(_ROWS)), _Flattened(example, outputs.append)
    axes = [range(each.ndim if every_axis else is_batched) for each, is_batched in zip(tensors, example.is_batched)]
    with example.in_mode(training), _capturing():
        try:
            shapes = {"tensors": tuple(dict.fromkeys(each, Dim.AUTO) for each in axes)}
            program = torch.export.export(whole, tensors, dynamic_shapes=shapes, strict=False)
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(_explained(error)) from error
    return Captured(program, outputs[0])


def place_of(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Describes the first of these (frame, line number) pairs that is outside PyTorch and distnn, if there is one."""
    for frame, line in frames:
        if not (file := frame.f_code.co_filename).startswith((*_LIBRARIES, "<frozen", contextlib.__file__)):
            code = linecache.getline(file, line).strip()
            return f" ({file}, line {line}{code and f': `{code}`'})"
    return ""


def place_of_error(error: Exception) -> str:
    return place_of(reversed([*traceback.walk_tb(error.__traceback__)]))


def _explained(error: Exception) -> str:
    place = place_of_error(error)
    if "DataDependent" in type(error).__name__ or "DynamicOutputShape" in type(error).__name__:
        return f"its control flow depends on a tensor's values{place}. In place of an `if`, `torch.where` converts"
    return f"PyTorch cannot export it{place}: {type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}"


class _Flattened(torch.nn.Module):
    def __init__(self, example: Example, keep: Callable[[Any], None]) -> None:
        super().__init__()
        self.module, self._call, self._keep = example.module, example.call, keep

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        before = _random_states()
        with torch.fx.traceback.preserve_node_meta(), _StandIns(tensors[0].fake_mode.shape_env.guards):  # type: ignore[attr-defined]
            output = self._call(tensors)
        if _random_states() != before:
            raise Refusal("it draws from Python's or NumPy's random numbers, and a graph would keep one draw")
        self._keep(output)
        return tensors_in(output)


def _random_states() -> str:
    return repr((random.getstate(), [np.asarray(each).tolist() for each in np.random.get_state()]))


@contextmanager
def _capturing() -> Iterator[None]:
    """Turns off PyTorch's checks and shortcuts that read values but change no result, and its reports on an export."""
    with ExitStack() as stack:
        transformer = torch.nn.modules.transformer
        stack.enter_context(
            patch.object(transformer, "_detect_is_causal_mask", lambda _, hint=None, size=None: hint is True)
        )
        stack.enter_context(patch.object(torch.distributions.Distribution, "_validate_args", False))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.enter_context(redirect_stderr(StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


class _StandIns(TorchFunctionMode):
    def __init__(self, assumptions: list[Any]) -> None:
        super().__init__()
        self._assumptions = assumptions

    def __torch_function__(self, function: Any, _: Any, args: Any = (), options: Any = None) -> Any:
        # Export's own record of an op's place skips functions that are not named `forward`.
        frames = takewhile(
            lambda each: each[0].f_code is not _Flattened.forward.__code__, traceback.walk_stack(currentframe())
        )
        with torch.fx.traceback.annotate({"place": place_of(frames)}):
            return self._call(function, args, options or {})

    def _call(self, function: Any, args: Any, options: dict[str, Any]) -> Any:
        if len(self._assumptions) > _MAX_ASSUMPTIONS or any(
            len(str(each.expr)) > _MAX_TEXT for each in self._assumptions[-1:]
        ):
            raise Refusal("its sizes depend on each other in too many ways")
        if function == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if function in _CELLS and isinstance(args[3], bool):  # A packed sequence has its weights there.
            x, state, weights, *settings = args
            if len(weights) % (4 if settings[0] else 2) or weights[1].shape[1] != tensors_in(state)[-1].shape[2]:
                raise Refusal("it has an LSTM with proj_size, which distnn lacks")
            return tuple(torch.ops.distnn.run_layers(_CELLS[function], x, tensors_in(state), weights, *settings))
        if function is torch.Tensor.__getitem__ and (sliced := _leading_part(*args)) is not None:
            return sliced
        if function is F.multi_head_attention_forward:
            bound = signature(function).bind(*args, **options)
            bound.apply_defaults()
            given = SimpleNamespace(**bound.arguments)
            if (
                given.query.ndim == 3
                and not given.add_zero_attn
                and given.bias_k is given.static_k is given.static_v is None
            ):
                return _attention_by_rows(given)
        return function(*args, **options)


@torch.library.custom_op("distnn::run_layers", mutates_args=())
def _run_layers(
    cell: str,
    x: torch.Tensor,
    state: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    p: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[torch.Tensor]:
    """Stands for a recurrent layer, which export would unroll. It is only ever called on tensors without values."""
    raise NotImplementedError


@_run_layers.register_fake
def _(cell: str, x: torch.Tensor, state: Sequence[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    features = state[0].shape[2] * (2 if settings[-2] else 1)
    return [x.new_empty(*x.shape[:2], features), *map(torch.empty_like, state)]


@torch.library.custom_op("distnn::narrow", mutates_args=())
def _narrow(x: torch.Tensor, dim: int, start: int, length: int) -> torch.Tensor:
    return x.narrow_copy(dim, start, length)


@_narrow.register_fake
def _(x: torch.Tensor, dim: int, start: int, length: int) -> torch.Tensor:
    return x.new_empty(*x.shape[:dim], length, *x.shape[dim + 1 :])


def _leading_part(table: torch.Tensor, key: Any) -> torch.Tensor | None:
    """Cuts a table of fixed size to a length that varies, as in `mask[:length, :length]`, or returns None.

    As a view, the part would be contiguous only at the table's full size, and export would hold for that alone.
    """
    parts = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(size, int) for size in table.shape) or not all(isinstance(part, slice) for part in parts):
        return None
    cuts = {axis: part for axis, part in enumerate(parts) if not part.start is part.stop is part.step is None}
    if not cuts or not all(
        isinstance(part.stop, torch.SymInt) and part.start is part.step is None for part in cuts.values()
    ):
        return None
    for axis, part in cuts.items():
        if not 0 <= part.stop <= table.shape[axis]:
            return None
        table = torch.ops.distnn.narrow(table, axis, 0, part.stop)
    return table


def _attention_by_rows(given: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Computes `MultiheadAttention` with the batch axis first. PyTorch's joins it to the heads, at a cost."""
    inputs = [each.transpose(0, 1) for each in (given.query, given.key, given.value)]
    if given.query is given.key is given.value and not given.use_separate_proj_weight:
        projected = F.linear(inputs[0], given.in_proj_weight, given.in_proj_bias).chunk(3, 2)
    else:
        separate = given.q_proj_weight, given.k_proj_weight, given.v_proj_weight
        weights = separate if given.use_separate_proj_weight else given.in_proj_weight.chunk(3)
        biases = [None] * 3 if given.in_proj_bias is None else given.in_proj_bias.chunk(3)
        projected = tuple(map(F.linear, inputs, weights, biases))
    q, k, v = (each.unflatten(2, (given.num_heads, -1)).transpose(1, 2) for each in projected)

    masks, p = [], given.dropout_p if given.training else 0.0
    is_causal = given.is_causal and not given.need_weights and given.key_padding_mask is None
    if given.attn_mask is not None and not is_causal:
        masks.append(
            given.attn_mask.unflatten(0, (-1, given.num_heads)) if given.attn_mask.ndim == 3 else given.attn_mask
        )
    if given.key_padding_mask is not None:
        masks.append(given.key_padding_mask[:, None, None])
    masks = [each if each.is_floating_point() else torch.where(each, -math.inf, 0.0) for each in masks]
    bias, shares = sum(masks[1:], masks[0]) if masks else None, None
    if given.need_weights:
        scores = q * q.shape[3] ** -0.5 @ k.transpose(2, 3)
        shares = F.dropout((scores if bias is None else scores + bias).softmax(3), p)
        y, shares = shares @ v, shares.mean(1) if given.average_attn_weights else shares
    else:
        y = F.scaled_dot_product_attention(q, k, v, bias, p, is_causal)
    return F.linear(y.transpose(1, 2).flatten(2), given.out_proj_weight, given.out_proj_bias).transpose(0, 1), shares
