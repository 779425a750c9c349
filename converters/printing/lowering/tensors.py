"""Rules that bring ATen's casts, views and new tensors into the forms that a person would write."""

from typing import Any

import numpy as np

from converters.graph.builder import KEEP
from converters.graph.dataflow import is_constant
from converters.graph.nodes import Argument, Items, Literal, Node
from converters.ops.dtypes import CODES, has_64_bits, to_dtype
from converters.printing.lowering.numbers import number_in, plain, tensor_behind
from converters.printing.lowering.rewriter import Rewriter, rule, rule_for_any
from converters.printing.lowering.types import WHOLE, Span, Type, tensor
from converters.printing.syntax import Unwritable

LARGEST_INDEX = 2**31 - 1
_LARGEST_FACTOR = 2**16


def dtype_of(b: Rewriter, code: Argument, otherwise: Argument = None) -> Argument:
    """As `astype` takes it: a name, or a tensor that has the dtype. `KEEP` if it is only known as a number."""
    if made := b.maker(code, "dtype"):
        return made.args[0]
    if code is None:
        return otherwise
    return code if isinstance(code, str) else CODES.get(code, KEEP) if isinstance(code, int) else KEEP


@rule("clone", "contiguous", "alias", "lift_fresh", "lift_fresh_copy", "cpu", "cuda", "fusedops.function_input")
def same_values(b: Rewriter, x: Argument, *ignored: Argument) -> Argument:
    return x


@rule("detach", "data")
def detach(b: Rewriter, x: Argument) -> Argument:
    type = b.type(x)
    has_no_gradient = type.is_host or type.is_integer or type.dtype == "bool" or x in b.constants
    b.constants.add(result := x if has_no_gradient else b.add("detach", x))
    return result


@rule("to", "_to_copy")
def to(b: Rewriter, x: Argument, *how: Argument, dtype: Argument = None, **ignored: Argument) -> Argument:
    for argument in (dtype, *how):
        if b.is_tensor(argument):
            return b.emit("astype", x, argument)
        is_device = b.maker(argument, "device") or (argument is not dtype and isinstance(argument, str))
        if argument is not None and not isinstance(argument, bool) and not is_device:
            return KEEP if (name := dtype_of(b, argument)) is KEEP else b.emit("astype", x, name)
    return x


@rule("type_as")
def type_as(b: Rewriter, x: Argument, model: Argument) -> Argument:
    made = b.maker(x, "add", "sub", "mul", "div")  # as for a write in place
    return x if made and made.args[0] == model and b.type(model).dtype == "float32" else b.emit("astype", x, model)


@rule("astype")
def astype(b: Rewriter, x: Argument, dtype: Argument) -> Argument:
    name = to_dtype(dtype).name if isinstance(dtype, str) else b.type(dtype).dtype
    if name is None:
        return KEEP
    if b.type(x).dtype == name:
        return x
    if isinstance(x, Literal):
        return Literal.of(x.array.astype(name))
    if (number := number_in(b, x)) is not None and name in ("int32", "int64", "float32", "bool"):
        return b.emit("NumToTensor", b.emit(name.removesuffix("32").removesuffix("64"), number))
    return KEEP if isinstance(dtype, str) else b.add("astype", x, _as_in_source(name))


def _as_in_source(name: str) -> str:
    return "int64" if name == "int32" and not has_64_bits() else name


@rule("view", "_unsafe_view", "reshape")
def reshape(b: Rewriter, x: Argument, shape: Argument) -> Argument:
    if made := b.maker(x, "reshape", "flatten"):
        x = made.args[0]
    before = b.type(x).shape
    if isinstance(shape, tuple) and before is not None and len(before) == len(shape):
        sizes = [b.type(size).size for size in shape]
        if all(new == -1 or (new is not None and new == old) for new, old in zip(sizes, before, strict=True)):
            return x
    return b.add("reshape", x, shape)


@rule("expand", "broadcast_to")
def expand(b: Rewriter, x: Argument, size: Argument, implicit: Argument = False) -> Argument:
    if not isinstance(size, tuple) or any(not isinstance(each, int) and not b.maker(each, "size") for each in size):
        return KEEP  # a size that is computed may be -1
    rank = b.type(x).rank
    if rank == len(size) and all(
        new is not None and new in (-1, old) for new, old in zip(sizes_of(b, size), b.type(x).shape or (), strict=True)
    ):
        return x
    sizes = [b.emit("size", x, axis - len(size)) if each == -1 else each for axis, each in enumerate(size)]
    return b.add("broadcast_to", x, Items(sizes))


def sizes_of(b: Rewriter, shape: tuple) -> tuple:
    return tuple(b.type(size).size for size in shape)


def _at_axis(b: Rewriter, x: Argument, dim: int, item: Argument) -> Argument:
    """Applies one item of a subscript to an axis, and joins it to the subscript that made `x`."""
    rank = b.type(x).rank
    if dim < 0 and rank is None:
        return b.emit("subscript", x, (..., item, *[WHOLE] * (-dim - 1)))
    axis = dim if dim >= 0 else dim + (rank or 0) + (item is None)
    if (made := b.maker(x, "subscript")) and ... not in made.args[1]:
        key = [*made.args[1], *[WHOLE] * (axis + 1)]
        position = [at for at, each in enumerate(key) if each is None or isinstance(each, Span)][axis]
        if item is None or key[position] == WHOLE:
            key[position : position + (item is not None)] = [item]
            return b.emit("subscript", made.args[0], trimmed(key))
    return b.emit("subscript", x, (*[WHOLE] * axis, item))


def trimmed(key: list) -> tuple:
    while key and key[-1] == WHOLE:
        key.pop()
    return tuple(key)


def _span(b: Rewriter, start: Argument, end: Argument, step: Argument) -> Span:
    start, end, step = (plain(b, bound) for bound in (start, end, step))
    is_from_first = isinstance(start, int) and (start == 0 or start <= -LARGEST_INDEX)
    is_to_last = isinstance(end, int) and end >= LARGEST_INDEX
    return Span((None if is_from_first else start, None if is_to_last else end, None if step == 1 else step))


@rule("slice")
def slice_along(b: Rewriter, x: Argument, *args: Argument, **kwargs: Argument) -> Argument:
    if b.type(x).kind in ("list", "tuple") and not kwargs:
        return b.add("getitem", x, _span(b, *args, *(None, None, 1)[len(args) :]), gives=Type("list"))
    given = {"dim": 0, "start": None, "end": None, "step": 1}
    given |= dict(zip(given, args, strict=False)) | kwargs
    dim, span = given["dim"], _span(b, given["start"], given["end"], given["step"])
    if not isinstance(dim, int) or not (b.is_tensor(x) or len(args) == 4):
        return b.add("slice", x, *(None if isinstance(a, int) and a >= LARGEST_INDEX else a for a in args), **kwargs)
    return x if span == WHOLE else _at_axis(b, x, dim, span)


def _open_ended(span: tuple, dropped: tuple) -> tuple:
    """One of Paddle's, with None for a bound that lies beyond the last element."""
    axis, start, end, step = span
    if axis in dropped:
        return axis, start, 0, step
    is_beyond = [isinstance(bound, int) and bound >= LARGEST_INDEX for bound in (start, end)]
    return axis, None if is_beyond[0] and step < 0 else start, None if is_beyond[1] and step > 0 else end, step


@rule("paddle.get_slice")
def paddle_slice(b: Rewriter, x: Argument, spans: tuple, dropped: tuple, is_old: bool) -> Argument:
    """Only a slice that goes backward differs from Python's."""
    if not all(isinstance(step, int) for *_, step in spans):
        return KEEP
    others = []
    for axis, start, end, step in spans:
        if step > 0 and axis not in dropped:
            x = b.emit("slice", x, axis, start, end, step)
        else:
            others.append(_open_ended((axis, start, end, step), dropped))
    if any(step < 0 for *_, step in others):
        return b.add("paddle.get_slice", x, Items(others), dropped, is_old)
    for axis, start, _, _ in sorted(others, key=lambda span: -span[0]):
        x = b.emit("select", x, axis, start)
    return x


@rule("paddle.set_slice")
def paddle_set_slice(b: Rewriter, x: Argument, spans: tuple, dropped: tuple, is_old: bool, value: Argument) -> Argument:
    if not all(isinstance(step, int) for *_, step in spans):
        return KEEP
    return b.add("paddle.set_slice", x, Items(_open_ended(span, dropped) for span in spans), dropped, is_old, value)


@rule("select")
def select(b: Rewriter, x: Argument, dim: Argument, index: Argument) -> Argument:
    return _at_axis(b, x, dim, tensor_behind(b, plain(b, index))) if isinstance(dim, int) else KEEP


@rule("unsqueeze")
def unsqueeze(b: Rewriter, x: Argument, dim: Argument) -> Argument:
    return _at_axis(b, x, dim, None) if isinstance(dim, int) else KEEP


@rule("index")
def index(b: Rewriter, x: Argument, indices: Argument) -> Argument:
    if not isinstance(indices, tuple) or not b.type(x).is_traced or b.maker(x, "fusedops.padding_mask"):
        return KEEP
    if any(b.type(each).dtype == "uint8" for each in indices):  # to PyTorch that is a mask
        return KEEP
    return b.add("take_at", x, tuple(WHOLE if each is None else each for each in indices))


def _written(b: Rewriter, x: Argument, dim: Argument, item: Argument, value: Argument) -> Argument:
    if not isinstance(dim, int) or (dim < 0 and b.type(x).rank is None):
        return KEEP
    if made := b.maker(value, "copy", "fill"):  # `set` broadcasts by itself
        value = made.args[1]
    key = (*[WHOLE] * (dim if dim >= 0 else dim + (b.type(x).rank or 0)), item)
    number = number_in(b, value) if b.is_tensor(value) else value
    if b.type(number).dtype == "int" or (b.type(number).dtype == "float" and b.type(x).is_float):
        return b.add("set_at", x, key, number)
    return b.add("set_at", x, key, b.emit("astype", value, x)) if b.type(value).kind != "number" else KEEP


@rule("slice_scatter")
def slice_scatter(
    b: Rewriter, x: Argument, src: Argument, dim: Argument = 0, start: Argument = None, end: Argument = None,
    step: Argument = 1,
) -> Argument:  # fmt: skip
    span = _span(b, start, end, step)
    if span == WHOLE and b.maker(src, "set_at"):
        return src
    result = _written(b, x, dim, span, src)
    return b.add("slice_scatter", x, src, dim, *span[:2], step) if result is KEEP else result


@rule("select_scatter")
def select_scatter(b: Rewriter, x: Argument, src: Argument, dim: Argument, index: Argument) -> Argument:
    return _written(b, x, dim, tensor_behind(b, plain(b, index)), src)


@rule("full")
def full(b: Rewriter, size: Argument, fill_value: Argument, *, dtype: Argument = None) -> Argument:
    value = plain(b, fill_value)
    name = dtype_of(b, dtype, {"int": "int64", "float": "float32", "bool": "bool"}.get(str(b.type(value).dtype), KEEP))
    if name is KEEP or b.type(value).kind != "number":
        return KEEP
    if not isinstance(name, str) and (known := b.type(name).dtype):
        name = _as_in_source(known)
    if size == () and isinstance(name, str) and is_constant(value):
        return Literal.of(np.array(value).astype(to_dtype(name)))
    return b.add("filled", size, value, name)


def _with_value(value: float, takes_model: bool) -> Any:
    def new(b: Rewriter, size: Argument, *, dtype: Argument = None) -> Argument:
        return full(b, size, value, dtype=dtype)

    def new_like(b: Rewriter, x: Argument, size: Argument, *, dtype: Argument = None) -> Argument:
        return full(b, size, value, dtype=b.emit("dtype", x) if dtype is None else dtype)

    return new_like if takes_model else new


rule("zeros", "empty")(_with_value(0.0, takes_model=False))
rule("ones")(_with_value(1.0, takes_model=False))
rule("new_zeros", "new_empty")(_with_value(0.0, takes_model=True))
rule("new_ones")(_with_value(1.0, takes_model=True))


@rule("arange")
def arange(b: Rewriter, *bounds: Argument, dtype: Argument = None) -> Argument:
    bounds = tuple(plain(b, bound) for bound in bounds)
    if any(b.type(bound).dtype != "int" for bound in bounds) or (name := dtype_of(b, dtype, "int64")) is KEEP:
        return KEEP
    bounds = bounds[:2] if bounds[2:] == (1,) else bounds
    return b.emit("astype", b.add("arange", *(bounds[1:] if bounds[:1] == (0,) and len(bounds) == 2 else bounds)), name)


def _extreme(op: str) -> Any:
    def of_two(b: Rewriter, x: Argument, other: Argument) -> Argument:
        if not (b.is_tensor(x) and b.is_tensor(other)):
            return KEEP
        made = b.maker(other, "full_like", "zeros_like")
        if made and made.args[0] == x and not made.kwargs and b.type((*made.args, 0)[1]).dtype == "int":
            other = (*made.args, 0)[1]
        return b.emit(op, x, other)

    return of_two


rule("min")(_extreme("minimum"))
rule("max")(_extreme("maximum"))


@rule("masked_fill")
def masked_fill(b: Rewriter, x: Argument, mask: Argument, value: Argument) -> Argument:
    type = b.type(x)
    if type.dtype is None and isinstance(value, float) and not value.is_integer():
        return b.emit("where", mask, value, x)
    if type.is_float and b.type(value).kind == "number":
        return b.emit("where", mask, value, x)
    if type.is_integer and isinstance(value, int | float) and float(value).is_integer():
        return b.emit("where", mask, int(value), x)
    return KEEP


@rule("pad")
def pad(b: Rewriter, x: Argument, pad: Argument, mode: Argument = "constant", value: Argument = None) -> Argument:
    if not isinstance(pad, tuple) or not all(isinstance(width, int) and width >= 0 for width in pad):
        return KEEP
    if not any(pad):
        return x
    rank = b.type(x).rank
    if mode != "constant" or rank is None or rank > 3 or not is_constant(value):
        return KEEP
    widths = [(0, 0)] * (rank - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    value = int(value) if isinstance(value, float) and value.is_integer() else value or 0
    return b.add("padded", x, tuple(widths), value, gives=Type("tensor", b.type(x).dtype, (None,) * rank))


@rule("chunk")
def chunk(b: Rewriter, x: Argument, chunks: Argument, dim: Argument = 0) -> Argument:
    length = _length(b, x, dim)
    return _in_parts(b, x, chunks, dim) if isinstance(chunks, int) and length and length % chunks == 0 else KEEP


@rule("split")
def split(b: Rewriter, x: Argument, sizes: Argument, dim: Argument = 0) -> Argument:
    length = _length(b, x, dim)
    return _in_parts(b, x, length // sizes, dim) if isinstance(sizes, int) and length and length % sizes == 0 else KEEP


def _length(b: Rewriter, x: Argument, dim: Argument) -> int | None:
    shape = b.type(x).shape
    length = shape[dim] if shape and isinstance(dim, int) and -len(shape) <= dim < len(shape) else None
    return length if isinstance(length, int) else None


def _in_parts(b: Rewriter, x: Argument, count: int, dim: int) -> Argument:
    shape = list(b.type(x).shape or ())
    shape[dim] = (_length(b, x, dim) or 0) // count
    part = b.type(x).replace(shape=tuple(shape), name="")
    axis = -1 if dim == len(shape) - 1 else dim
    return b.add("equal_parts", x, count, axis, gives=Type("list", items=((..., part),)))


@rule("histc")
def count_values(b: Rewriter, x: Argument, bins: Argument = 100, min: Argument = 0, max: Argument = 0) -> Argument:
    """With a bin for each integer, as a mixture of experts counts its tokens."""
    made = b.maker(x, "astype")
    if made is None or not (b.type(made.args[0]).is_integer and isinstance(bins, int) and 0 == min < max == bins - 1):
        return KEEP
    counts = b.add("count_values", made.args[0], bins, gives=tensor(int, (bins,), name="counts"))
    return b.emit("astype", counts, x)


@rule("bitwise_not", "logical_not")
def other_side(b: Rewriter, x: Argument) -> Argument:
    match b.maker(x, "window"):
        case Node(args=(queries, keys, int(first), None)):
            return b.add("window", queries, keys, None, first - 1)
    return KEEP


@rule("softmax")
def softmax(b: Rewriter, x: Argument, dim: Argument, dtype: Argument) -> Argument:
    return b.emit("softmax", b.emit("astype", x, "float32"), dim) if dtype_of(b, dtype) == "float32" else KEEP


@rule("cumsum")
def cumsum(b: Rewriter, x: Argument, dim: Argument, *, dtype: Argument) -> Argument:
    made = b.maker(x, "astype")
    x = made.args[0] if made and b.maker(made.args[0], "count_values") else x
    name = dtype_of(b, dtype)
    return b.add("cumsum", b.emit("astype", x, name), dim) if name in ("int32", "int64", "float32") else KEEP


@rule("squeeze")
def squeeze(b: Rewriter, x: Argument, dim: Argument) -> Argument:
    length = _length(b, x, dim)
    return KEEP if length is None else _at_axis(b, x, dim, 0) if length == 1 else x


@rule_for_any
def refuse_wide_integers(b: Rewriter, node: Node) -> Argument:
    """The executor computes these in 64 bits, where plain JAX would overflow in silence."""
    if has_64_bits() or node.op not in ("mul", "add", "sub", "remainder", "__xor__", "bitwise_xor", "__lshift__"):
        return KEEP
    types = list(map(b.type, node.args))
    if any(type.is_float for type in types) or all(type.kind in ("number", "list") for type in types):
        return KEEP
    limit = {"mul": _LARGEST_FACTOR, "__lshift__": 16}.get(node.op, LARGEST_INDEX)
    for argument in node.args:
        values = (
            b.variable_at(argument).get_value() if hasattr(argument, "path") else getattr(argument, "array", argument)
        )
        if np.asarray(values).dtype.kind in "iu" and np.abs(np.asarray(values)).max(initial=0) >= limit:
            raise Unwritable(f"its `{node.op}` of integers may need 64 bits. Set `jax_enable_x64` first, and to run it")
    return KEEP
