"""Rewrites an exported program as a graph of distnn's ops.

Fields never change, so an op that writes to a tensor makes a new value, for that tensor and for all that share its
memory. An op that `aten` lacks is replaced by PyTorch's own definition of it, one op at a time: decomposing the whole
graph would lose `detach` and `no_grad`.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode

from distnn.pytorch.conversion.aten import IGNORED_ARGUMENTS, TRANSLATIONS, Unsupported
from distnn.pytorch.conversion.builder import SYMBOLIC, Builder, Value, type_name
from distnn.pytorch.conversion.capture import PREFIX, Captured
from distnn.pytorch.conversion.example import Refusal, tensors_in
from distnn.pytorch.op import replaced

_CHECKS = "_assert", "sym_constrain_range"
_MAX_DEPTH = 12  # Of definitions that use other ops' definitions.


class Tensor:
    """One of PyTorch's tensors, whose value may change. If it views a `parent`, `view` makes it from that."""

    def __init__(
        self, value: Value, parent: Tensor | None = None, view: Callable[[Value], Value] | None = None
    ) -> None:
        self.meta, self._value, self._parent, self._view = value.meta, value, parent, view
        self._viewed = parent and parent.value
        self.is_written = False

    @property
    def value(self) -> Value:
        if self._parent and self._view and self._viewed is not self._parent.value:
            self._viewed = self._parent.value
            self._value = self._view(self._viewed).with_meta(self.meta)
        return self._value

    def write(self, g: Builder, value: Value) -> None:
        if self._parent:
            self._parent.write(g, self._put_back(g, self._parent.value, value))
            self._viewed = self._parent.value
        self._value, self.is_written = value.with_meta(self.meta), True

    def _put_back(self, g: Builder, whole: Value, part: Value) -> Value:
        view: Any = self._view
        call = view(whole).call
        if call is whole.call:
            return part
        if call.op in ("index", "reshape") and call.arguments[0] is whole:
            return (
                g("index_put", whole, call.arguments[1], part)
                if call.op == "index"
                else g("reshape", part, whole.shape)
            )
        numbers = g("reshape", g("arange", 0, whole.meta.numel(), 1, "int64"), whole.shape).with_meta(whole.meta)
        return g("reshape", g("index_put", g("flatten", whole), view(numbers), part), whole.shape)


class Translation(Builder):
    """Translates one mode of a module. Arrays that are no part of its `state_dict` are added to `constants`."""

    def __init__(self, module: torch.nn.Module, captured: Captured, training: bool, constants: list[Any]) -> None:
        program = captured.program
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        specs = list(zip(program.graph_signature.input_specs, placeholders))
        self.metas = [node.meta["val"] for spec, node in specs if spec.kind == InputKind.USER_INPUT]
        super().__init__(1 + len(self.metas))
        self.result: Any = None  # The shape and type of what the current op returns.
        self.sparse_tables: set[Any] = set()
        self._training, self._constants, self._grad_enabled = training, constants, True
        self._layers, self._path, self._depth = dict(module.named_modules(remove_duplicate=False)), "", 0
        self._saved = module.state_dict(keep_vars=True)
        self._held: dict[str, tuple[Tensor, Value]] = {}  # Each weight and buffer, with its first value.

        given = iter(map(Value.with_meta, self.inputs[1:], self.metas))
        tensors = [
            self._bound(Tensor(next(given))) if spec.kind == InputKind.USER_INPUT else self._state(spec, node, program)
            for spec, node in specs
        ]
        results = iter(self._interpret(program.graph_module, tensors))
        outputs = replaced(captured.outputs, torch.Tensor, lambda _: next(results).value)
        for name, (tensor, first) in self._held.items():
            if tensor.is_written:
                self._assign(name, first, tensor.value)
        self.graph = self.finished(outputs)

    def layer(self, path: str) -> Value:
        parent, _, name = path.rpartition(".")
        return self.once(("layer", path), lambda: self("member", self.layer(parent), name)) if path else self.inputs[0]

    def is_random(self, flag: bool) -> Any:
        """Returns what tells dropout to run. In training that is its layer's mode, so that `eval` on a part works."""
        return flag and (self("is_training", self.layer(self._path)) if self._training else self("always"))

    def is_learning(self, flag: bool, statistics: Value | None) -> Any:
        """Returns what tells batch norm to use the batch's statistics, so that `freeze` works."""
        if flag and statistics is not None and (statistics.call is None or statistics.call.op != "buffer"):
            raise Unsupported
        return flag and (statistics is None or not self._training or self("is_learning", statistics.call.arguments[0]))  # type: ignore[union-attr]

    def scratch(self) -> Value:
        return self.once("scratch", lambda: self("scratch", self.inputs[0]))

    def mark_sparse(self, table: Value) -> None:
        self.sparse_tables |= {self._saved[name] for name, (_, first) in self._held.items() if first is table}

    def _state(self, spec: Any, node: Node, program: Any) -> Tensor:
        name, meta = spec.target.removeprefix(PREFIX), node.meta["val"]
        path, _, own = name.rpartition(".")
        if spec.kind == InputKind.PARAMETER:
            value = self("member", self.layer(path), own)
        elif spec.kind == InputKind.BUFFER and name in self._saved:
            value = self("buffer", self.layer(path), own, False)
        else:
            value = self.constant(program.constants[spec.target])
        self._held[name] = Tensor(value := value.with_meta(meta)), value
        return self._held[name][0]

    def constant(self, tensor: torch.Tensor) -> Value:
        type_name(tensor.dtype)
        array = tensor.detach().cpu().numpy()
        same = (
            i for i, each in enumerate(self._constants) if each.dtype == array.dtype and np.array_equal(each, array)
        )
        if (place := next(same, None)) is None:
            place = len(self._constants)
            self._constants.append(array.copy())
        return self("constant", self.inputs[0], place)

    def _assign(self, name: str, first: Value, last: Value) -> None:
        call: Any = first.call
        if call.op != "buffer":
            kind = "parameter" if call.op == "member" else "unsaved tensor"
            raise Refusal(f"`forward` changes the {kind} '{name}', and in a fit only a saved buffer may change")
        call.arguments = (*call.arguments[:2], True)
        self("assign", *call.arguments[:2], last)

    def _bound(self, tensor: Tensor) -> Tensor:
        """Learns the sizes that first appear in this tensor's shape."""
        for axis, size in enumerate(tensor.meta.shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                self.symbols.setdefault(size.node.expr, partial(self, "size", tensor.value, axis))
        return tensor

    def _interpret(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        known: dict[Node, Any] = {}
        given = iter(inputs)
        for node in module.graph.nodes:
            args, options = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "call_function":
                known[node] = self._node(node, args, options)
            else:
                known[node] = next(given) if node.op == "placeholder" else getattr(module, node.target)

    def _node(self, node: Node, args: Any, options: Any) -> Any:
        op, meta = node.target, node.meta.get("val")
        name = getattr(op, "__name__", "").partition(".")[0]
        if op is operator.getitem:
            return args[0][args[1]]
        if name == "wrap_with_set_grad_enabled":
            before, self._grad_enabled = self._grad_enabled, args[0]
            results, self._grad_enabled = self._interpret(args[1], list(args[2:])), before
            return results
        if name == "wrap_with_autocast" and (args[0] != "cpu" or not args[2]):
            return self._interpret(args[4], list(args[5:]))
        stack = [
            path.removeprefix(PREFIX[:-1]).lstrip(".") for path, _ in node.meta.get("nn_module_stack", {}).values()
        ]
        self._path = next((path for path in reversed(stack) if path in self._layers), "")
        try:
            return self.translate(op, args, options, meta)
        except Unsupported:
            layer = f" in the {type(self._layers[self._path]).__name__} '{self._path}'" if self._path else ""
            place = node.meta.get("custom", {}).get("place", "")
            raise Refusal(f"distnn lacks the op {op}, with the arguments that it has{layer}{place}") from None

    def translate(self, op: Any, args: Any, options: Any, meta: Any) -> Any:
        """Adds the calls for one op, and returns its tensors or its number."""
        name = getattr(op, "__name__", "").partition(".")[0]
        if name in ("item", "_local_scalar_dense") and isinstance(meta, SYMBOLIC):
            self.symbols.setdefault(meta.node.expr, partial(self, "item", args[0].value))
        if name == "_assert_scalar" and isinstance(args[0], torch.SymBool):
            self("require", args[0], str(args[0]))
        if name.startswith(_CHECKS) or isinstance(meta, (*SYMBOLIC, int, float)):
            return meta
        if not isinstance(op, torch._ops.OpOverload):
            raise Unsupported
        named = dict(zip((each.name for each in op._schema.arguments), args)) | dict(options)
        writes = name.endswith("_") and not name.endswith("__")
        target = named.pop("out", args[0] if writes or (op._schema.is_mutable and name.startswith("__i")) else None)
        name = name[:-1] if writes else name.strip("_")[bool(target) :] if name.endswith("__") else name
        try:
            return self._directly(TRANSLATIONS.get(name), op, named, meta, target)
        except Unsupported:
            return self._decomposed(op, args, options)

    def _directly(self, translation: Any, op: Any, named: dict[str, Any], meta: Any, target: Tensor | None) -> Any:
        if translation is None:
            raise Unsupported
        metas, first = (
            tensors_in(meta),
            None if op.__name__.startswith("lift_fresh") else next(iter(named.values()), None),
        )
        arguments = _arguments_for(translation, op, replaced(named, Tensor, partial(self._read, metas[0])))

        def compute(place: int, viewed: Value) -> Value:
            self.result = meta
            return tensors_in(translation(self, viewed, *arguments[1:]), Value)[place]

        self.result = meta
        values = tensors_in(translation(self, *arguments), Value)
        # NumPy's rules for whole numbers differ from PyTorch's.
        values = [
            each if own.dtype == torch.float32 else self("to", each, own.dtype) for each, own in zip(values, metas)
        ]
        if target is not None:
            target.write(self, values[0])
            return target
        tensors = []
        for place, (value, own) in enumerate(zip(values, metas, strict=True)):
            is_view = isinstance(first, Tensor) and own.untyped_storage()._cdata == first.meta.untyped_storage()._cdata
            tensors.append(
                self._bound(Tensor(value.with_meta(own), *((first, partial(compute, place)) if is_view else ())))
            )
        return tensors[0] if isinstance(meta, torch.Tensor) else tensors

    def _read(self, result: torch.Tensor, tensor: Tensor) -> Value:
        value, meta = tensor.value, tensor.meta
        if meta.dtype == torch.float64 and result.dtype == torch.float32:
            value = self("to", value, torch.float32).with_meta(meta)
        is_buffer = value.call is not None and value.call.op == "buffer"
        return value if self._grad_enabled or is_buffer else self("detach", value).with_meta(meta)

    def _decomposed(self, op: Any, args: Any, options: Any) -> Any:
        is_composite = op._can_decompose()
        if self._depth > _MAX_DEPTH or not (is_composite or op in decomposition_table):
            raise Unsupported
        mode = _Translating(self, tensors_in((args, options), Tensor))
        args, options = replaced((args, options), Tensor, lambda tensor: tensor.meta)
        self._depth += 1
        try:
            with self.metas[0].fake_mode, torch.no_grad(), mode:
                result = (op.decompose if is_composite else decomposition_table[op])(*args, **options)
        except RuntimeError as error:
            raise Unsupported from error
        finally:
            self._depth -= 1
        return replaced(result, torch.Tensor, mode.tensor_of)


class _Translating(TorchDispatchMode):
    """Translates each op that a decomposition calls."""

    def __init__(self, translation: Translation, tensors: list[Tensor]) -> None:
        super().__init__()
        self._translation, self._tensors = translation, {id(each.meta): (each, each.meta) for each in tensors}

    def tensor_of(self, meta: torch.Tensor) -> Tensor:
        if id(meta) in self._tensors:
            return self._tensors[id(meta)][0]
        real = getattr(meta, "constant", meta)  # PyTorch wraps a number as a tensor by itself.
        if real is None:
            raise Unsupported
        with torch.utils._mode_utils.no_dispatch():
            return Tensor(self._translation.constant(real).with_meta(meta))

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), options: Any = None) -> Any:
        result = op(*args, **options or {})
        if metas := tensors_in(result):
            args, options = replaced((args, options or {}), torch.Tensor, self.tensor_of)
            tensors = tensors_in(self._translation.translate(op, args, options, result), Tensor)
            self._tensors |= {id(meta): (tensor, meta) for meta, tensor in zip(metas, tensors)}
        return result


def _arguments_for(translation: Callable[..., Any], op: Any, named: dict[str, Any]) -> list[Any]:
    """Returns the op's leading arguments, as many as `translation` takes. The others must have their defaults."""
    schema = [each for each in op._schema.arguments if each.name not in IGNORED_ARGUMENTS]
    values = [named.get(each.name, each.default_value) for each in schema]
    parameters = list(inspect.signature(translation).parameters.values())[1:]
    count = len(values) if parameters and parameters[-1].kind == parameters[-1].VAR_POSITIONAL else len(parameters)
    count = getattr(translation, "arguments", count)
    if any(value is not None and value != each.default_value for each, value in zip(schema[count:], values[count:])):
        raise Unsupported
    return values[:count]
