"""Primitives that treat each element alone. Their result keeps the layout of their largest operand."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from converters.export.onnx.builder import Builder, Operand, working_dtype
from converters.export.onnx.lowering.interpreter import lower_function, rule
from converters.export.onnx.tensors import Tensor, broadcastable, broadcastable_shape, leader, with_axes

_OPERATORS = {
    **{name: name.title() for name in "abs neg sign floor ceil exp log sqrt erf pow min".split()},  # noqa: SIM905
    **{name: name.title() for name in "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh".split()},  # noqa: SIM905
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
}

_ERFC_COEFFICIENTS = (
    -0.183301955, 0.482511496, -0.266810331, -0.169496214, -0.044306453,
    0.069528574, 0.377122774, 0.999846595, -1.265508022,
)  # fmt: skip
"""From the highest power down. They are a least-squares fit for `x` from 0.5 to 30."""


def elementwise(b: Builder, result: Any, write: Callable[..., Operand], operands: Sequence[Tensor]) -> Tensor:
    """`write` gets an ONNX operand for each tensor. They broadcast against each other."""
    varying = {axis for x in operands for axis in x.varying_axes}
    axes = with_axes(leader(operands).axes, varying)
    values = [broadcastable(b, x, axes) for x in operands]
    stored_shape = tuple(result.shape[axis] if axis in varying else 1 for axis in axes)
    rank = max(len(broadcastable_shape(x, axes)) for x in operands)
    y = _wrap_around(b, write(*values), result.dtype)
    return Tensor.of(y, result, axes[len(axes) - rank :], stored_shape[len(axes) - rank :])


def _wrap_around(b: Builder, x: Operand, dtype: np.dtype) -> Operand:
    """Narrow integers overflow as they do in JAX. Its int32 stands for the source's int64, and does not."""
    if jnp.issubdtype(dtype, jnp.integer) and dtype not in (np.int32, np.int64):
        return b.cast(b.cast(x, dtype), np.int64)
    return x


def _operator(op: str, b: Builder, result: Any, *operands: Tensor, **ignored: Any) -> Tensor:
    def write(*values: Operand) -> Operand:
        if operands[0].dtype == bool and op != "Equal":  # ONNX does not order booleans
            y = b.op(op, *(b.cast(x, np.int64) for x in values))
            return b.cast(y, bool) if op in ("Max", "Min") else y
        if op == "Pow":  # the exponent may be an integer
            return b.op(op, values[0], b.cast(values[1], working_dtype(result.dtype)))
        return b.op(op, *values)

    return elementwise(b, result, write, operands)


for _primitive, _op in _OPERATORS.items():
    rule(_primitive)(functools.partial(_operator, _op))


def _arithmetic(op: str, neutral: int, b: Builder, result: Any, x: Tensor, y: Tensor, **ignored: Any) -> Tensor:
    if x.is_constant and (not y.is_constant or x.number == neutral) and op in ("Add", "Mul"):
        x, y = y, x  # runtimes look for a bias or a scale on the right
    if y.number == neutral and (x.shape, x.dtype) == (result.shape, result.dtype):
        return x
    return _operator(op, b, result, x, y)


rule("add", "add_any")(functools.partial(_arithmetic, "Add", 0))
rule("sub")(functools.partial(_arithmetic, "Sub", 0))
rule("mul")(functools.partial(_arithmetic, "Mul", 1))
rule("div")(functools.partial(_arithmetic, "Div", 1))


@rule("max")
def maximum(b: Builder, result: Any, x: Tensor, y: Tensor) -> Tensor:
    if x.is_constant:
        x, y = y, x
    if y.number == 0 and jnp.issubdtype(x.dtype, jnp.floating) and x.shape == result.shape:
        return _operator("Relu", b, result, x)
    return _operator("Max", b, result, x, y)


def _logical(op: str, b: Builder, result: Any, *operands: Tensor) -> Tensor:
    return elementwise(b, result, functools.partial(b.op, op if result.dtype == bool else f"Bitwise{op}"), operands)


for _primitive in ("and", "or", "xor", "not"):
    rule(_primitive)(functools.partial(_logical, _primitive.title()))


@rule("rem")
def remainder(b: Builder, result: Any, x: Tensor, y: Tensor) -> Tensor:
    def write(x: Operand, y: Operand) -> Operand:
        if jnp.issubdtype(result.dtype, jnp.floating):
            return b.op("Mod", x, y, fmod=1)
        return b.op("Sub", x, b.op("Mul", b.op("Div", x, y), y))  # onnxruntime's `fmod` goes through floats

    return elementwise(b, result, write, [x, y])


@rule("round")
def round_to_nearest(b: Builder, result: Any, x: Tensor, *, rounding_method: Any) -> Any:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return _operator("Round", b, result, x)
    return lower_function(b, _round_away_from_zero, x)


@rule("integer_pow")
def integer_power(b: Builder, result: Any, x: Tensor, *, y: int) -> Tensor:
    if y == -1:
        return _operator("Reciprocal", b, result, x)
    return elementwise(b, result, lambda x: b.op("Pow", x, np.array(y, working_dtype(result.dtype))), [x])


@rule("select_n")
def select(b: Builder, result: Any, which: Tensor, *cases: Tensor) -> Any:
    if all(case is cases[0] for case in cases):  # they differ only in their gradients
        return cases[0]
    if which.number is not None:
        return cases[int(which.number)]
    if which.dtype != bool:
        return lower_function(
            b, lambda i, *cases: jnp.select([i == n for n in range(len(cases))], cases), which, *cases
        )
    if result.dtype == bool:
        return lower_function(b, lambda which, no, yes: (which & yes) | (~which & no), which, *cases)
    return elementwise(b, result, functools.partial(b.op, "Where"), [which, cases[1], cases[0]])


@rule("convert_element_type", folds=False)
def convert(b: Builder, result: Any, x: Tensor, **ignored: Any) -> Tensor:
    if isinstance(x.data, np.ndarray):
        return dataclasses.replace(x, data=x.data.astype(result.dtype, copy=False), dtype=result.dtype)
    data: Operand = x.data
    if working_dtype(x.dtype) != working_dtype(result.dtype):
        data = b.cast(data, working_dtype(result.dtype))
    if x.dtype != result.dtype:
        data = _wrap_around(b, data, result.dtype)
    return Tensor.of(data, result, x.axes, x.stored_shape)


@rule(*("copy", "stop_gradient", "name", "sharding_constraint", "reshard", "pvary"), folds=False)
def unchanged(b: Builder, result: Any, x: Tensor, **ignored: Any) -> Tensor:
    return x


@rule("optimization_barrier", "device_put", folds=False)
def all_unchanged(b: Builder, results: Any, *operands: Tensor, **ignored: Any) -> Sequence[Tensor]:
    return operands


# onnxruntime's `Where` turns -0.0 into 0.0 in its first choice. So what can be -0.0 is the second choice below.


def _sign_bit(x: Any) -> Any:
    return (x < 0) | (1 / x < 0)


def _with_sign_of(x: Any, magnitude: Any) -> Any:
    return magnitude * jnp.where(_sign_bit(x), -1, 1).astype(x.dtype)


def _atan2(y: Any, x: Any) -> Any:
    height, width = jnp.abs(y), jnp.abs(x)
    slope = jnp.where(height == width, jnp.sign(height), height / width)  # also for two zeros or two infinities
    angle = jnp.arctan(slope)
    return _with_sign_of(y, jnp.where(_sign_bit(x), math.pi - angle, angle))


def _round_away_from_zero(x: Any) -> Any:
    """Adding a half would round too."""
    whole = jnp.floor(jnp.abs(x))
    return _with_sign_of(x, jnp.where(jnp.abs(x) - whole >= 0.5, whole + 1, whole))


def _log1p(x: Any) -> Any:
    """Dividing by the rounded increment makes up for what `1 + x` loses."""
    y = 1 + x
    return jnp.where((jnp.abs(y - 1) > 0) & (y < jnp.inf), jnp.log(y) * (x / (y - 1)), x)


def _expm1(x: Any) -> Any:
    return jnp.where(jnp.abs(x) > 1, jnp.exp(x) - 1, jnp.tanh(x / 2) * (jnp.exp(x) + 1))


def _erfc(x: Any) -> Any:
    """`1 - erf(x)` has no digits left in the tail. There it is `t * exp(polynomial(t) - x**2)`."""
    t = 1 / (1 + jnp.abs(x) / 2)
    polynomial: Any = 0
    for coefficient in _ERFC_COEFFICIENTS:
        polynomial = polynomial * t + coefficient
    tail_start = 4.5 if x.dtype == np.float64 else 0.5
    return jnp.where(x > tail_start, t * jnp.exp(polynomial - x * x), 1 - lax.erf(x))


def _shift_in_zeros(x: Any, bits: Any) -> Any:
    """The first place is shifted apart, since a negative number then loses its sign."""
    halved = x // 2 + (x < 0) * np.array(jnp.iinfo(x.dtype).max, x.dtype) + (x < 0)
    return jnp.where(bits == 0, x, halved // _two_to_the(jnp.maximum(bits, 1) - 1))


_IN_SIMPLER_TERMS: dict[str, Callable[..., Any]] = {
    "ne": lambda x, y: ~(x == y),
    "eq_to": lambda x, y: (x == y) | ((x != x) & (y != y)),
    "lt_to": lambda x, y: (x < y) | ((x == x) & (y != y)),
    "le_to": lambda x, y: (x <= y) | (y != y),
    "square": lambda x: x**2,
    "rsqrt": lambda x: lax.reciprocal(jnp.sqrt(x)),
    "cbrt": lambda x: _with_sign_of(x, jnp.abs(x) ** (1 / 3)),
    "exp2": lambda x: 2.0**x,
    "expm1": _expm1,
    "log1p": _log1p,
    "erfc": _erfc,
    "logistic": lambda x: lax.reciprocal(1 + jnp.exp(-x)),  # onnxruntime's `Sigmoid` is 0 from -18 down
    "atan2": _atan2,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "shift_left": lambda x, bits: x * _two_to_the(bits),
    "shift_right_arithmetic": lambda x, bits: x // _two_to_the(bits),
    "shift_right_logical": _shift_in_zeros,
}


def _two_to_the(bits: Any) -> Any:
    return jnp.round(2.0 ** bits.astype(jnp.float32)).astype(bits.dtype)


def _spelled_out(function: Callable[..., Any], b: Builder, result: Any, *operands: Tensor, **ignored: Any) -> Any:
    """In the dtype that the file computes in, so that the function's constants are not rounded to half precision."""
    wide = [convert(b, _in_working_dtype(x), x) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in operands]
    return convert(b, result, lower_function(b, function, *wide)[0])


def _in_working_dtype(x: Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, working_dtype(x.dtype))


for _primitive, _function in _IN_SIMPLER_TERMS.items():
    rule(_primitive)(functools.partial(_spelled_out, _function))
