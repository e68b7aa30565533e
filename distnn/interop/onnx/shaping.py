"""Translates the ops that rearrange elements or pick them out."""

from functools import reduce
from typing import Any

import numpy as np

from distnn.interop.onnx.dynamic_shapes import Size
from distnn.interop.onnx.graph import Graph, fixed, translates
from distnn.interop.onnx.trace import Refusal

_ALL = slice(None)
_FAR = 2**62


@translates("reshape")
def _reshape(graph: Graph, x: Any, *sizes: Any) -> str:
    shape = list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list | np.ndarray) else sizes)
    if -1 not in shape:  # One size can follow from the others: at best, one that has no formula.
        varying = [axis for axis, size in enumerate(shape) if isinstance(size, Size)]
        for axis in sorted(varying, key=lambda axis: shape[axis].terms is not None)[: 0 if 0 in shape else 1]:
            shape[axis] = -1
    return graph.node("Reshape", x, graph.ints(*shape), allowzero=int(0 in shape))


@translates("squeeze")
def _squeeze(graph: Graph, x: Any, dim: Any) -> str:
    fixed(dim)
    axes = [axis for axis in (range(x.ndim) if dim is None else [dim]) if x.shape[axis] == 1]
    return graph.node("Squeeze", x, graph.ints(*axes)) if axes else graph.tensor(x)


@translates("with_axis")
def _with_axis(graph: Graph, x: Any, axis: int) -> str:
    return graph.node("Unsqueeze", x, graph.ints(axis))


@translates("without_axis")
def _without_axis(graph: Graph, x: Any, axis: int) -> str:
    return graph.node("Squeeze", x, graph.ints(axis))


@translates("permute")
def _permute(graph: Graph, x: Any, *dims: Any) -> str:
    fixed(dims)
    return graph.node("Transpose", x, perm=(np.ravel(dims) % x.ndim).tolist()) if x.ndim else graph.tensor(x)


@translates("transpose")
def _transpose(graph: Graph, x: Any, first: int, second: int) -> str:
    fixed(first, second)
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return graph.node("Transpose", x, perm=order)


@translates("cat")
def _cat(graph: Graph, parts: Any, dim: int) -> str:
    fixed(dim)
    return graph.node("Concat", *parts, axis=int(dim))


@translates("stack")
def _stack(graph: Graph, parts: Any, dim: int) -> str:
    return _cat(graph, [graph.node("Unsqueeze", part, graph.ints(dim)) for part in parts], dim)


@translates("pad_channels")
def _pad_channels(graph: Graph, x: Any, margin: int) -> str:
    return graph.node("Pad", x, graph.ints(margin, margin), None, graph.ints(1))


@translates("embedding")
def _embedding(graph: Graph, ids: Any, weight: Any, padding_idx: Any) -> str:
    return graph.node("Gather", weight, _ids(graph, ids))


@translates("gather")
def _gather(graph: Graph, x: Any, dim: int, index: Any) -> str:
    fixed(dim)
    return graph.node("GatherElements", x, _ids(graph, index), axis=int(dim))


def _ids(graph: Graph, ids: Any) -> str:
    """ONNX would count a negative id from the end. One that is too large is an error, as it is for us."""
    whole, zero, far = (graph.tensor(each, np.int64) for each in (ids, 0, _FAR))
    return graph.node("Where", graph.node("Less", whole, zero), far, whole)


@translates("index")
def _index(graph: Graph, x: Any, key: Any) -> str:
    parts = [each for part in (key if isinstance(key, tuple) else [key]) for each in _positions(part)]
    picking = [place for place, part in enumerate(parts) if _picks(part)]
    are_neighbours = not picking or picking[-1] - picking[0] == len(picking) - 1
    rest = [_ALL] * (x.ndim - sum(part is not None and part is not ... for part in parts))
    dots = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    parts[dots : dots + 1] = rest

    y, sizes = graph.tensor(x), iter(x.shape)
    for axis, part in enumerate(parts):
        if part is None:
            y = graph.node("Unsqueeze", y, graph.ints(axis))
        elif next(sizes) and isinstance(part, slice) and part != _ALL:
            y = _slice(graph, y, axis, part)
    picks = {axis: part for axis, part in enumerate(parts) if _picks(part)}
    arrays = sum(getattr(part, "ndim", 0) > 0 for part in picks.values())
    if arrays == 0 or (arrays == 1 and are_neighbours):
        for axis, part in reversed(picks.items()):
            y = graph.node("Gather", y, graph.tensor(part, np.int64), axis=axis)
        return y
    return _pick_together(graph, y, len(parts), picks, are_neighbours)


def _picks(part: Any) -> bool:
    return not (part is None or part is ... or isinstance(part, slice))


def _positions(part: Any) -> list[Any]:
    """A part of a key, with a list as an array, and a mask as the positions that it picks."""
    if isinstance(part, list | tuple | bool):
        fixed(part)
        part = np.asarray(part)
    if getattr(part, "dtype", None) != np.dtype(bool):
        return [part]
    if not isinstance(part, np.ndarray) or not part.ndim:
        raise Refusal("is given a mask that varies, and with it the result's shape. Use `where` instead")
    return list(part.nonzero())


def _slice(graph: Graph, x: str, axis: int, part: slice) -> str:
    fixed(part.step)
    step = part.step or 1
    start = (0 if step > 0 else _FAR) if part.start is None else part.start
    stop = (_FAR if step > 0 else -_FAR) if part.stop is None else part.stop
    starts, stops = graph.ints(start), graph.ints(stop)
    if step < 0 and (isinstance(start, Size) or start < 0):
        # From before the first element NumPy takes nothing, but ONNX would start at that element.
        is_before = graph.node("Less", graph.node("Add", starts, graph.size_of(x, axis)), graph.ints(0))
        stops = graph.node("Where", is_before, graph.ints(0), stops)
    return graph.node("Slice", x, starts, stops, graph.ints(axis), graph.ints(step))


def _pick_together(graph: Graph, x: str, ndim: int, picks: dict[int, Any], are_neighbours: bool) -> str:
    """As in NumPy, the indices broadcast, and their axes come first unless they were neighbours."""
    indices = [graph.tensor(part, np.int64) for part in picks.values()]
    shape = graph.node("Shape", reduce(lambda a, b: graph.node("Add", a, b), indices))
    columns = [graph.node("Unsqueeze", graph.node("Expand", each, shape), graph.ints(-1)) for each in indices]
    others = [axis for axis in range(ndim) if axis not in picks]
    in_front = graph.node("Transpose", x, perm=[*picks, *others])
    y = graph.node("GatherND", in_front, graph.node("Concat", *columns, axis=-1))
    before, picked = min(picks) if are_neighbours else 0, graph.result.ndim - len(others)
    order = [*range(picked, picked + before), *range(picked), *range(picked + before, graph.result.ndim)]
    return graph.node("Transpose", y, perm=order)
