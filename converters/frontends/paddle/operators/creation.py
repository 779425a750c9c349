"""Constants, and tensors that are made from sizes."""

from typing import Any

import numpy as np

from converters.frontends.paddle.operators.elementwise import to_dtype
from converters.frontends.paddle.rules import rule
from converters.frontends.paddle.values import MOST_ITEMS, Emitter, Number, Sequences, Sizes, Value
from converters.graph.builder import fresh
from converters.graph.nodes import Argument, Literal
from converters.graph.units import Tensor


def _constant(values: Any, shape: Sizes, dtype: int | str) -> Value:
    name = to_dtype(dtype)
    array = np.array(values, name).reshape(shape)
    if array.ndim > 1 or array.size > MOST_ITEMS:
        return Value(Tensor(fresh("constant").replace("%", "_"), array, "constant"))
    items = tuple(float(str(item)) if name == "float32" else item.item() for item in array.flat)
    return Value(Literal.of(array), items=items)


@rule("fill_constant", "full full_with_tensor")
def full(b: Emitter, value: Number = 0.0, shape: Sizes = (), *, dtype: int | str = 5, str_value: str = "") -> Argument:
    name = to_dtype(dtype) or ""
    if isinstance(value, int | float):
        value = float(str_value) if str_value else value  # ProgramDesc's `value` has only single precision
        if "int" in name:
            value = int(str_value) if str_value.isdigit() else int(value)
        if list(shape) in ([], [1]):
            return _constant(value, shape, name)
    return b.zeros(shape, dtype=name) if str(value) in ("0", "0.0") else b.full(shape, value, dtype=name)


@rule("", "full_int_array")
def full_int_array(b: Emitter, *, value: list[int], dtype: str) -> Value:
    return Value(Literal(tuple(value), dtype), items=tuple(value))


@rule("assign_value", **{f"{kind}_values": kind for kind in ("bool", "fp32", "fp64", "int32", "int64")})
def assign_value(
    b: Emitter, output: Value | None = None, *, shape: list[int], dtype: int | str, values: Any = (), bool: Any = (),
    fp32: Any = (), fp64: Any = (), int32: Any = (), int64: Any = (),
) -> Value:  # fmt: skip
    return _constant([*values, *bool, *fp32, *fp64, *int32, *int64], shape, dtype)


@rule("fill_any_like fill_zeros_like", "full_like", rows="x")
def full_like(b: Emitter, x: Value, value: Number = 0.0, *, dtype: int | str = -1) -> Argument:
    return b.full_like(x, value, dtype=to_dtype(dtype))


@rule("empty")
def empty(b: Emitter, shape: Sizes, *, dtype: int | str = 5) -> Argument:
    return b.zeros(shape, dtype=to_dtype(dtype))


@rule("", "empty_like", rows="x")
def empty_like(b: Emitter, x: Value, *, dtype: int | str = -1) -> Argument:
    return b.zeros_like(x, dtype=to_dtype(dtype))


@rule("fill_constant_batch_size_like", "full_batch_size_like")
def full_with_batch(
    b: Emitter, x: Value | Sequences, *, shape: list[int], dtype: int | str = 5, value: float = 0.0,
    str_value: str = "", input_dim_idx: int = 0, output_dim_idx: int = 0,
) -> Argument:  # fmt: skip
    """Of a LoD tensor it counts the sequences, as an initial state needs."""
    batch = (
        b.size(x, input_dim_idx) if x.lengths is None else x.shape[input_dim_idx] if input_dim_idx else b.len(x.lengths)
    )
    sizes = [batch if axis == output_dim_idx else size for axis, size in enumerate(shape)]
    return full(b, value, sizes, dtype=dtype, str_value=str_value)


@rule("range", "arange")
def arange(b: Emitter, start: Number, end: Number, step: Number, *, dtype: int | str = -1) -> Argument:
    return b.arange(start, end, step, dtype=b.declared.dtype)


@rule("linspace", num="count")
def linspace(b: Emitter, start: Number, stop: Number, count: Sizes, *, dtype: int | str) -> Argument:
    return b.linspace(start, stop, *count, dtype=to_dtype(dtype))


@rule("eye")
def eye(b: Emitter, num_rows: int, num_columns: int = -1, *, dtype: int | str = 5) -> Argument:
    return b.eye(num_rows, num_rows if num_columns == -1 else num_columns, dtype=to_dtype(dtype))


@rule("one_hot_v2", "one_hot", rows="x")
def one_hot(b: Emitter, x: Value, depth: int, *, dtype: int = 5, allow_out_of_range: bool = False) -> Argument:
    marks = b.eq(b.unsqueeze(x, -1), b.arange(int(depth))) if allow_out_of_range else b.one_hot(x, int(depth))
    return b.to(marks, dtype=to_dtype(dtype))


@rule("one_hot", "", rows="x")
def one_hot_of_column(
    b: Emitter, x: Value, depth: int, *, dtype: int = 5, allow_out_of_range: bool = False
) -> Argument:
    return one_hot(b, Value(b.squeeze(x, -1)), depth, dtype=dtype, allow_out_of_range=allow_out_of_range)


@rule("sequence_mask")
def sequence_mask(b: Emitter, x: Value, max_len: Sizes | int = -1, *, out_dtype: int | str) -> Argument:
    (steps,) = max_len if isinstance(max_len, list) else [max_len]
    steps = b.amax(x) if steps == -1 else steps
    return b.to(b.lt(b.arange(steps), b.unsqueeze(x, -1)), dtype=to_dtype(out_dtype))


@rule("tril_triu", "tril")
def triangle(b: Emitter, x: Value, *, diagonal: int = 0, lower: bool = True) -> Argument:
    return b.emit("tril" if lower else "triu", x, diagonal)


@rule("", "triu")
def upper_triangle(b: Emitter, x: Value, *, diagonal: int = 0) -> Argument:
    return b.triu(x, diagonal)


@rule("meshgrid")
def meshgrid(b: Emitter, x: list[Value]) -> Argument:
    return b.meshgrid(x, into=len(x))
