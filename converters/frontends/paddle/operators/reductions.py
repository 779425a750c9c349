"""Reductions, running sums and sorting."""

import functools
from collections.abc import Sequence

from converters.common.errors import ConversionError
from converters.frontends.paddle.operators.elementwise import to_dtype
from converters.frontends.paddle.rules import rule
from converters.frontends.paddle.values import Emitter, Sizes, Value
from converters.graph.nodes import Argument
from converters.ops.arguments import choose

# ATen's name, then ProgramDesc's and PIR's.
_REDUCTIONS = [
    ("sum", "reduce_sum", "sum"),
    ("mean", "reduce_mean mean", "mean"),
    ("amax", "reduce_max reduce_amax", "max amax"),
    ("amin", "reduce_min reduce_amin", "min amin"),
    ("prod", "reduce_prod", "prod"),
    ("all", "reduce_all", "all"),
    ("any", "reduce_any", "any"),
    ("logsumexp", "logsumexp", "logsumexp"),
]


def _reduce(
    op: str, b: Emitter, x: Value, axis: Sequence[int] = (), *, keepdim: bool = False, reduce_all: bool = False,
    dtype: int | str = -1,
) -> Argument:  # fmt: skip
    axes = [x.axis(each) for each in (range(x.rank) if reduce_all or not axis else axis)]
    wanted = to_dtype(dtype)
    return b.scalar_as_declared(b.emit(op, b.to(x, dtype=wanted) if wanted else x, axes, keepdim))


def _position(
    op: str, b: Emitter, x: Value, axis: int = -1, *, keepdim: bool = False, flatten: bool = False,
    dtype: int | str = -1,
) -> Argument:  # fmt: skip
    if flatten:
        x.require_dense()
    return b.scalar_as_declared(b.emit(op, x, None if flatten else x.axis(axis), keepdim))


for _op, _name, _pir in _REDUCTIONS:
    rule(_name, _pir, rows="x", out_dtype="dtype")(functools.partial(_reduce, _op))
for _end in ("max", "min"):
    rule(f"arg_{_end}", f"arg{_end}", rows="x")(functools.partial(_position, f"arg{_end}"))


@rule("p_norm", rows="x")
def p_norm(
    b: Emitter, x: Value, *, porder: float = 2.0, axis: int = -1, epsilon: float = 0.0, keepdim: bool = False,
    asvector: bool = False,
) -> Argument:  # fmt: skip
    """Only Paddle's gradient uses `epsilon`."""
    axes = list(map(x.axis, range(x.rank) if asvector else [axis]))
    return b.scalar_as_declared(b.linalg_vector_norm(x, porder, axes, keepdim))


@rule("dist")
def distance(b: Emitter, x: Value, y: Value, *, p: float = 2.0) -> Argument:
    return b.scalar_as_declared(b.linalg_vector_norm(b.sub(x, y), p))


@rule("frobenius_norm", rows="x")
def frobenius_norm(
    b: Emitter, x: Value, axis: Sequence[int] = (), *, keepdim: bool = False, reduce_all: bool = False,
    out_dtype: int = -1,
) -> Argument:  # fmt: skip
    return _reduce("frobenius_norm", b, x, axis, keepdim=keepdim, reduce_all=reduce_all, dtype=out_dtype)


@rule("norm", rows="x")
def normalize(b: Emitter, x: Value, *, axis: int, epsilon: float = 1e-10) -> Argument:
    return b.mul(x, b.rsqrt(b.add(b.sum(b.square(x), [x.axis(axis)], True), epsilon)))


@rule("cumsum", rows="x")
def cumsum(
    b: Emitter, x: Value, axis: int = -1, *, flatten: bool = False, exclusive: bool = False, reverse: bool = False
) -> Argument:
    axis = x.axis(0 if flatten else axis)
    terms = b.flatten(x) if flatten else x
    terms = b.flip(terms, [axis]) if reverse else terms
    if exclusive:
        terms = b.cat([b.zeros_like(b.slice(terms, axis, 0, 1)), b.slice(terms, axis, 0, -1)], axis)
    return b.flip(b.cumsum(terms, axis), [axis]) if reverse else b.cumsum(terms, axis)


@rule("cumprod", rows="x")
def cumprod(b: Emitter, x: Value, *, axis: int, exclusive: bool = False, reverse: bool = False) -> Argument:
    if exclusive or reverse:
        raise ConversionError("exclusive=True and reverse=True are not supported")
    return b.cumprod(x, x.axis(axis))


@rule("top_k top_k_v2", "topk", outputs="Out Indices", rows="x")
def top_k(
    b: Emitter, x: Value, k: Sizes | int, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> Argument:
    return b.topk(x, k[0] if isinstance(k, list) else k, x.axis(axis), largest, into=2)


@rule("argsort", outputs="Out Indices", rows="x")
def sort(b: Emitter, x: Value, *, axis: int = -1, descending: bool = False, stable: bool = False) -> Argument:
    return b.sort(x, x.axis(axis), descending, into=2)


@rule("kthvalue", outputs="Out Indices", rows="x")
def kth_value(b: Emitter, x: Value, *, k: int, axis: int = -1, keepdim: bool = False) -> Argument:
    return b.kthvalue(x, k, x.axis(axis), keepdim, into=2)


@rule("", "median", outputs="Out Indices")
def median(
    b: Emitter, x: Value, *, axis: Sequence[int] = (), keepdim: bool = True, mode: str = "avg"
) -> tuple[Argument, Argument]:
    """Of an even number of elements it gives the mean of the middle two, or with `mode="min"` the lower."""
    values, along = (x, x.axis(*axis)) if axis else (b.flatten(x), 0)
    middle, indices = b.median(values, along, keepdim, into=2)
    if choose("mode", mode, {"avg": True, "min": False}):
        upper = b.neg(b.getitem(b.median(b.neg(values), along, keepdim), 0))
        middle = b.div(b.add(middle, upper), 2)
    if keepdim and not axis:
        middle = b.reshape(middle, [1] * x.rank)
    return middle, indices


@rule("searchsorted")
def searchsorted(
    b: Emitter, sorted_sequence: Value, values: Value, *, out_int32: bool = False, right: bool = False
) -> Argument:
    return b.searchsorted(sorted_sequence, values, out_int32=out_int32, right=right)
