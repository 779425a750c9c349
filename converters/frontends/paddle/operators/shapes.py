"""Sizes, and operators that select or rearrange elements."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from converters.common.errors import ConversionError
from converters.frontends.paddle.operators.arrays import slice_of_array
from converters.frontends.paddle.operators.elementwise import to_dtype
from converters.frontends.paddle.rules import rule
from converters.frontends.paddle.values import Emitter, Number, Sizes, TensorArray, Value
from converters.graph.nodes import Argument
from converters.ops.arguments import choose


def _joined_items(values: list[Value]) -> tuple | None:
    known = [value.items for value in values if value.items is not None]
    return sum(known, ()) if len(known) == len(values) else None


@rule("shape", "shape shape64")
def shape_of(b: Emitter, x: Value) -> Value:
    sizes = [b.size(x, axis) for axis in range(x.rank)]
    return Value(b.tensor(sizes, b.declared.dtype), items=tuple(sizes))


@rule("size", "numel")
def count(b: Emitter, x: Value) -> Argument:
    return b.scalar_as_declared(b.tensor(b.numel(x), "int64"))


@rule("reshape reshape2", "reshape", rows="x")
def reshape(b: Emitter, x: Value, shape: Sizes) -> Value:
    """A size of 0 keeps that of the input."""
    if x.lengths is not None and shape[0] != 0:
        row, new_row = x.shape[1:], [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)][1:]
        if not all(isinstance(size, int) for size in (*row, *new_row)) or math.prod(row) != math.prod(new_row):  # type: ignore[arg-type]
            raise ConversionError("it changes the number of rows of a LoD tensor")
        shape = [-1, *new_row]
    sizes = [b.size(x, axis) if size == 0 else size for axis, size in enumerate(shape)]
    return Value(b.reshape(x, sizes), items=x.items if len(shape) < 2 else None)


@rule("transpose transpose2", "transpose", rows="x", axis="perm")
def transpose(b: Emitter, x: Value, *, perm: list[int]) -> Argument:
    if perm[0] != 0:
        x.require_dense()
    return b.permute(x, perm)


@rule("squeeze squeeze2", "squeeze", rows="x")
def squeeze(b: Emitter, x: Value, axis: Sequence[int] = ()) -> Value:
    axes = [x.axis(each) for each in axis or range(x.rank)]
    return Value(b.squeeze(x, axes[0] if len(axes) == 1 else axes), items=x.items)


def _axes_in(b: Emitter, axes: int | Value) -> Sequence[Argument]:
    if isinstance(axes, int):
        return [axes]
    if axes.items is not None:
        return axes.items
    return b.tolist(b.reshape(axes, [-1]), into=axes.shape[0] if axes.shape else 1)


@rule("unsqueeze unsqueeze2", "unsqueeze", rows="x")
def unsqueeze(b: Emitter, x: Value, axis: Sequence[int] | list[Value]) -> Value:
    axes = [each for part in axis for each in _axes_in(b, part)]
    axes = [x.axis(each, added) if isinstance(each, int) else each for added, each in enumerate(axes, 1)]
    return Value(functools.reduce(b.unsqueeze, axes, x.ref), items=x.items if x.rank + len(axes) < 2 else None)


@rule("flatten_contiguous_range", "flatten", rows="x")
def flatten(b: Emitter, x: Value, *, start_axis: int = 1, stop_axis: int = 1) -> Argument:
    return b.flatten(x, x.axis(start_axis), stop_axis)


@rule("flatten flatten2", "", rows="x")
def to_matrix(b: Emitter, x: Value, *, axis: int = 1) -> Argument:
    if axis != 1:
        x.require_dense()
    return b.reshape(x, [functools.reduce(b.mul, [b.size(x, each) for each in range(axis)], 1), -1])


@rule("concat", rows="x")
def concat(b: Emitter, x: list[Value], axis: int = 0) -> Value:
    return Value(b.cat(x, x[0].axis(axis)), items=_joined_items(x))


@rule("stack", rows="x")
def stack(b: Emitter, x: list[Value], *, axis: int = 0) -> Value:
    return Value(b.stack(x, x[0].axis(axis, 1)), items=_joined_items(x) if x[0].rank == 0 else None)


@rule("split", rows="x")
def split(b: Emitter, x: Value, sections: Sizes = (), axis: int = 0, *, num: int = 0) -> Argument:
    axis = x.axis(axis)
    if not sections:
        return b.chunk(x, num, axis, into=num)
    if -1 in sections:
        rest = functools.reduce(b.sub, [size for size in sections if size != -1], b.size(x, axis))
        sections = [rest if size == -1 else size for size in sections]
    return b.split(x, sections, axis, into=len(sections))


@rule("", "split_with_num", rows="x")
def split_evenly(b: Emitter, x: Value, axis: int, *, num: int) -> Argument:
    return split(b, x, axis=axis, num=num)


@rule("unstack unbind", rows="x")
def unstack(b: Emitter, x: Value, *, axis: int = 0, num: int = 0) -> Argument:
    return b.unbind(x, x.axis(axis), into=num or x.shape[axis])


def _view(b: Emitter, x: Argument, spans: list[tuple[int, Any, Any]], dropped: list[int]) -> Argument:
    for axis, start, end in sorted(spans, key=lambda span: -span[0]):
        x = b.select(x, axis, start) if axis in dropped else b.slice(x, axis, start, end)
    return x


@rule("slice", rows="x")
def slice_of(
    b: Emitter, x: Value, starts: Sizes, ends: Sizes, *, axis: list[int], decrease_axis: Sequence[int] = ()
) -> Value:
    """The axes in `decrease_axis` keep one element, and are dropped."""
    if isinstance(x, TensorArray):
        return slice_of_array(b, x, starts, ends, is_one_item=bool(decrease_axis))
    dropped = [x.axis(each) for each in decrease_axis]
    y = _view(b, x.ref, list(zip(map(x.axis, axis), starts, ends, strict=True)), dropped)
    if len(dropped) == x.rank:
        y = b.scalar_as_declared(y)
    if x.items is None or not all(isinstance(bound, int) for bound in (*starts, *ends)):
        return Value(y)
    return Value(y, items=(x.items[starts[0]],) if dropped else x.items[starts[0] : ends[0]])


@rule("strided_slice", rows="x")
def strided_slice(
    b: Emitter, x: Value, starts: Sizes, ends: Sizes, strides: Sizes, *, axis: list[int],
    decrease_axis: Sequence[int] = (),
) -> Argument:  # fmt: skip
    spans = list(zip(map(x.axis, axis), starts, ends, strides, strict=True))
    y = b.emit("paddle.get_slice", x, spans, list(decrease_axis), not b.is_pir)
    return b.scalar_as_declared(y) if len(decrease_axis) == x.rank else y


@rule("", "set_value_with_tensor")
def set_slice(
    b: Emitter, x: Value, value: Value, starts: Sizes, ends: Sizes, steps: Sizes, *, axis: list[int],
    decrease_axes: Sequence[int] = (), none_axes: Sequence[int] = (),
) -> Argument:  # fmt: skip
    if none_axes:
        raise ConversionError("assigning through a new axis is not supported")
    spans = list(zip(map(x.axis, axis), starts, ends, steps, strict=True))
    if b.is_in_loop and set(steps) == {1}:  # a compiled loop can write to a view at a position that moves
        y = b.clone(x)
        b.copy_(_view(b, y, [span[:3] for span in spans], list(map(x.axis, decrease_axes))), _fitted(b, value))
        return y
    return b.emit("paddle.set_slice", x, spans, list(decrease_axes), not b.is_pir, value)


def _fitted(b: Emitter, value: Value) -> Argument:
    """Paddle lets an assigned value have more axes than its place, if the leading ones have length 1."""
    y = value.ref
    for _ in itertools.takewhile(lambda size: size == 1, value.shape):
        y = b.squeeze(y, 0)
    return y


@rule("set_value", ValueTensor="tensor")
def set_value(
    b: Emitter, x: Value, starts: Sizes, ends: Sizes, steps: Sizes, *, axis: list[int], tensor: Value | None = None,
    values: Sequence[float] = (), shape: Sequence[int] = (), dtype: int = -1, decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
) -> Argument:  # fmt: skip
    value = tensor or Value(b.reshape(b.tensor(list(values), to_dtype(dtype) or x.dtype), list(shape)))
    return set_slice(b, x, value, starts, ends, steps, axis=axis, decrease_axes=decrease_axes, none_axes=none_axes)


@rule("expand_v2", "expand", expand_shapes_tensor="shape")
def expand(b: Emitter, x: Value, shape: Sizes) -> Argument:
    return b.expand(x, shape)


@rule("expand_as_v2", "expand_as")
def expand_as(b: Emitter, x: Value, y: Value | None = None, *, target_shape: Sequence[int] = ()) -> Argument:
    return b.expand(x, list(target_shape)) if y is None else b.expand_as(x, y)


@rule("tile expand", "tile", expand_times="repeat_times")
def tile(b: Emitter, x: Value, repeat_times: Sizes) -> Argument:
    return b.tile(x, repeat_times)


@rule("broadcast_tensors")
def broadcast_tensors(b: Emitter, x: list[Value]) -> Argument:
    return b.broadcast_tensors(x, into=len(x))


@rule("repeat_interleave", "repeat_interleave repeat_interleave_with_tensor_index", rows="x")
def repeat_interleave(b: Emitter, x: Value, repeats: Value | int, *, axis: int = 0, output_size: int = -1) -> Argument:
    if isinstance(repeats, int) or output_size <= 0:
        return b.repeat_interleave(x, repeats, x.axis(axis))
    return b.repeat_interleave(x, repeats, x.axis(axis), output_size=output_size)


def _columns(b: Emitter, matrices: list[Value], start: int, length: int) -> list[Argument]:
    """A length of -1 reaches to the end."""
    if length < 0:
        return [b.slice(x, 1, start) for x in matrices]
    return [b.narrow(x, 1, start, length) for x in matrices]


@rule("partial_concat", rows="x")
def partial_concat(b: Emitter, x: list[Value], *, start_index: int = 0, length: int = -1) -> Argument:
    return b.cat(_columns(b, x, start_index, length), 1)


@rule("partial_sum", rows="x")
def partial_sum(b: Emitter, x: list[Value], *, start_index: int = 0, length: int = -1) -> Argument:
    return functools.reduce(b.add, _columns(b, x, start_index, length))


@rule("diagonal")
def diagonal(b: Emitter, x: Value, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Argument:
    return b.diagonal(x, offset, axis1, axis2)


@rule("flip reverse", rows="x")
def flip(b: Emitter, x: Value, *, axis: list[int]) -> Argument:
    return b.flip(x, list(map(x.axis, axis)))


@rule("roll")
def roll(b: Emitter, x: Value, shifts: Sizes, *, axis: Sequence[int] = ()) -> Argument:
    return b.roll(x, shifts, list(axis))


@rule("pad")
def pad(b: Emitter, x: Value, pad_value: Number = 0.0, *, paddings: list[int]) -> Argument:
    pairs = list(zip(paddings[::2], paddings[1::2], strict=True))
    return b.pad(x, [side for pair in reversed(pairs) for side in pair], "constant", pad_value)


@rule("gather index_select")
def gather(b: Emitter, x: Value, index: Value, axis: int = 0, *, overwrite: bool = True) -> Argument:
    return b.index(x, [*[None] * x.axis(axis), b.flatten(index) if index.rank > 1 else index])


@rule("gather_nd")
def gather_nd(b: Emitter, x: Value, index: Value) -> Argument:
    return b.index(x, b.unbind(index, -1))


@rule("take_along_axis index_sample", outputs="Result|Out")
def take_along_axis(b: Emitter, x: Value, index: Value, *, axis: int = 1) -> Argument:
    return b.take_along_dim(x, index, axis)


def _from_the_start(b: Emitter, x: Value, index: Value, axis: int) -> Argument:
    """Paddle counts a negative index from the end, where ATen's scatters refuse it."""
    return b.where(b.lt(index, 0), b.add(index, b.size(x, axis)), index)


@rule("put_along_axis", outputs="Result")
def put_along_axis(
    b: Emitter, x: Value, index: Value, value: Value, *, axis: int, reduce: str = "assign", include_self: bool = True
) -> Argument:
    reductions = {"assign": None, "add": "sum", "amax": "amax", "amin": "amin"}
    places = _from_the_start(b, x, index, axis)
    if reduction := choose("reduce", reduce, reductions):
        return b.scatter_reduce(x, axis, places, value, reduction, include_self=include_self)
    return b.scatter(x, axis, places, value)


@rule("scatter")
def scatter_rows(b: Emitter, x: Value, ids: Value, updates: Value, *, overwrite: bool = True) -> Argument:
    """Without `overwrite`, a row becomes the sum of its updates, without its old value."""
    rows = [b.flatten(ids)]
    cleared = x if overwrite else b.index_put(x, rows, b.zeros_like(updates))
    return b.index_put(cleared, rows, updates, not overwrite)


@rule("scatter_nd_add")
def scatter_nd_add(b: Emitter, x: Value, index: Value, updates: Value) -> Argument:
    return b.index_put(x, b.unbind(index, -1), updates, True)


@rule("index_add")
def index_add(b: Emitter, x: Value, index: Value, add_value: Value, *, axis: int = 0) -> Argument:
    return b.index_add(x, axis, _from_the_start(b, x, index, axis), add_value)


@rule("index_put", outputs="out")
def index_put(b: Emitter, x: Value, indices: list[Value], value: Value, *, accumulate: bool = False) -> Argument:
    return b.index_put(x, indices, value, accumulate)


@rule("crop_tensor", "crop")
def crop(b: Emitter, x: Value, shape: Sizes, offsets: Sizes) -> Argument:
    """A size of -1 reaches to the end."""
    y = x.ref
    for axis, (start, size) in enumerate(zip(offsets, shape, strict=True)):
        y = b.slice(y, axis, start) if size == -1 else b.narrow(y, axis, start, size)
    return y
