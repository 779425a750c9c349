"""Arithmetic, logic and activations."""

import functools
from typing import Any

from converters.common.errors import ConversionError
from converters.formats.paddle_tensors import dtype_name
from converters.frontends.paddle.operators.onednn import with_fused_activation
from converters.frontends.paddle.rules import rule
from converters.frontends.paddle.values import Emitter, Number, TensorArray, Value
from converters.graph.nodes import Argument

_SAME_NAME = """
    abs acos acosh angle asin asinh atan atanh bitwise_not ceil conj cos cosh digamma erf erfinv exp expm1 floor imag
    lgamma log log10 log1p log2 logical_not real reciprocal relu rsqrt sigmoid sign silu sin sinh sqrt square tan
    tanh trunc
"""

# ATen's name, then ProgramDesc's and PIR's.
_UNARY = [
    *((name, name, name) for name in _SAME_NAME.split()),
    *((name, f"{name}_v2", name) for name in ("isnan", "isinf", "isfinite")),
    ("log_sigmoid", "logsigmoid", "logsigmoid"),
]
_BINARY = [
    ("add", "elementwise_add fused_elementwise_add", "add fused_elementwise_add"),
    ("sub", "elementwise_sub fused_elementwise_sub", "subtract fused_elementwise_sub"),
    ("mul", "elementwise_mul fused_elementwise_mul", "multiply fused_elementwise_mul"),
    ("pow", "elementwise_pow", "elementwise_pow"),
    ("maximum", "elementwise_max", "maximum"),
    ("minimum", "elementwise_min", "minimum"),
    ("paddle.fmax", "elementwise_fmax", "fmax"),
    ("paddle.fmin", "elementwise_fmin", "fmin"),
    ("remainder", "elementwise_mod", "remainder"),
    ("floor_divide", "elementwise_floordiv", "floor_divide"),
    ("eq", "equal", "equal"),
    ("ne", "not_equal", "not_equal"),
    ("lt", "less_than", "less_than"),
    ("le", "less_equal", "less_equal"),
    ("gt", "greater_than", "greater_than"),
    ("ge", "greater_equal", "greater_equal"),
    *((f"{kind}_{gate}",) * 3 for kind in ("logical", "bitwise") for gate in ("and", "or", "xor")),
]


def to_dtype(dtype: int | str | None) -> str | None:
    """ProgramDesc numbers its dtypes, and PIR names them. Each has a value that stands for none."""
    if dtype in (None, -1, "Undefined(ALL_DTYPE)"):
        return None
    return dtype_name(dtype) if isinstance(dtype, int) else dtype


def _lined_up(b: Emitter, x: Value, rank: int, axis: int) -> Argument:
    """The operand with fewer axes starts at `axis` of the other, unless that is -1."""
    missing = rank - axis - x.rank
    if axis < -1:
        raise ConversionError(f"axis={axis} is not supported")
    if axis == -1 or x.rank in (0, rank) or missing == 0:
        return x
    if missing < 0:
        return b.squeeze(x, list(range(missing, 0)))
    if None not in x.shape:
        return b.reshape(x, [*x.shape, *[1] * missing])
    return functools.reduce(b.unsqueeze, [-1] * missing, x)


def _unary(op: str, b: Emitter, x: Value) -> Argument:
    return b.emit(op, x)


def _binary(op: str, b: Emitter, x: Value, y: Value, *, axis: int = -1) -> Argument:
    return b.emit(op, *(_lined_up(b, operand, max(x.rank, y.rank), axis) for operand in (x, y)))


for _op, _name, _pir in _UNARY:
    rule(_name, _pir, rows="x")(functools.partial(_unary, _op))
for _op, _name, _pir in _BINARY:
    rule(_name, _pir, rows="x y")(with_fused_activation(functools.partial(_binary, _op)))


def _is_integer(dtype: str) -> bool:
    return "int" in dtype


@rule("elementwise_div fused_elementwise_div", "divide fused_elementwise_div", rows="x y")
@with_fused_activation
def divide(b: Emitter, x: Value, y: Value, *, axis: int = -1) -> Argument:
    operands = (_lined_up(b, operand, max(x.rank, y.rank), axis) for operand in (x, y))
    return b.div(*operands, **({"rounding_mode": "trunc"} if _is_integer(b.declared.dtype) else {}))


@rule("sum", "add_n", rows="x")
def add_all(b: Emitter, x: list[Value]) -> Argument:
    return functools.reduce(b.add, x)


@rule("scale", rows="x")
def scale(b: Emitter, x: Value, scale: Number = 1.0, *, bias: float = 0.0, bias_after_scale: bool = True) -> Argument:
    if _is_integer(x.dtype):  # Paddle casts both to the tensor's dtype
        scale, bias = int(scale) if isinstance(scale, int | float) else b.to(scale, dtype=x.dtype), int(bias)
    steps = [("mul", scale, 1), ("add", bias, 0)]
    y: Argument = x
    for op, operand, neutral in steps if bias_after_scale else reversed(steps):
        y = y if operand == neutral else b.emit(op, y, operand)
    return y


@rule("cast", rows="x", out_dtype="dtype")
def cast(b: Emitter, x: Value, *, dtype: int | str) -> Value:
    name = to_dtype(dtype) or x.dtype
    return Value(b.to(x, dtype=name), items=x.items if {name, x.dtype} <= {"int32", "int64"} else None)


@rule("assign", rows="x")
def assign(b: Emitter, x: Value) -> Value:
    return TensorArray(b.copy(x)) if isinstance(x, TensorArray) else x


@rule("", "assign_out")
def assign_to(b: Emitter, x: Value, output: Value) -> Value:
    return assign(b, x)


@rule("increment", step="value")
def increment(b: Emitter, x: Value, *, value: float = 1.0) -> Argument:
    return b.add(x, int(value) if "int" in x.dtype else value)


@rule("print", rows="x", In="x")
def show(
    b: Emitter, x: Value, *, first_n: int = -1, message: str = "", summarize: int = -1, print_phase: str = "",
    is_forward: bool = True, print_tensor_name: bool = True, print_tensor_type: bool = True,
    print_tensor_shape: bool = True, print_tensor_layout: bool = True, print_tensor_lod: bool = True,
) -> Value:  # fmt: skip
    """It passes its input on. Nothing is printed."""
    return x


@rule("share_data", rows="x")
def detach(b: Emitter, x: Value) -> Argument:
    return b.detach(x) if "float" in x.dtype and x.items is None else x


@rule("pow", rows="x", y="factor")
def power(b: Emitter, x: Value, *, factor: Number = 1.0) -> Argument:
    return b.pow(x, int(factor) if _is_integer(x.dtype) else factor)


@rule("clip", rows="x")
def clip(b: Emitter, x: Value, min: Number, max: Number) -> Argument:
    def bound(limit: Any) -> Any:
        if not (_is_integer(x.dtype) and isinstance(limit, int | float)):
            return limit
        return int(limit) if abs(limit) < 2**31 - 1 else None  # an open side is written as the dtype's limit

    return b.clamp(x, bound(min), bound(max))


@rule("round", rows="x")
def round_to(b: Emitter, x: Value, *, decimals: int = 0) -> Argument:
    """Paddle 3 rounds a half to even, and earlier versions away from zero."""
    if b.is_pir:
        return b.round(x, decimals=decimals)
    whole = b.trunc(x)
    return b.add(whole, b.trunc(b.mul(b.sub(x, whole), 2)))


@rule("atan2", rows="x1 x2")
def atan2(b: Emitter, x1: Value, x2: Value) -> Argument:
    return b.atan2(x1, x2)


@rule("lerp", rows="x y weight")
def lerp(b: Emitter, x: Value, y: Value, weight: Value) -> Argument:
    return b.lerp(x, y, weight)


@rule("where", rows="condition x y")
def where(b: Emitter, condition: Value, x: Value, y: Value) -> Argument:
    return b.where(condition, x, y)


@rule("", "masked_fill", rows="x mask")
def masked_fill(b: Emitter, x: Value, mask: Value, value: Value) -> Argument:
    return b.masked_fill(x, mask, value)


@rule("relu6", rows="x")
def relu6(b: Emitter, x: Value, *, threshold: float = 6.0) -> Argument:
    return b.relu6(x) if threshold == 6 else b.hardtanh(x, 0.0, threshold)


@rule("brelu", "hardtanh", rows="x")
def hardtanh(b: Emitter, x: Value, *, t_min: float = 0.0, t_max: float = 24.0) -> Argument:
    return b.hardtanh(x, t_min, t_max)


@rule("hard_sigmoid", "hardsigmoid", rows="x")
def hard_sigmoid(b: Emitter, x: Value, *, slope: float = 0.2, offset: float = 0.5) -> Argument:
    return b.hardtanh(b.add(b.mul(x, slope), offset), 0.0, 1.0)


@rule("hard_swish", "hardswish", rows="x")
def hard_swish(b: Emitter, x: Value, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0) -> Argument:
    if (threshold, scale, offset) == (6, 6, 3):
        return b.hardswish(x)
    return b.div(b.mul(x, b.hardtanh(b.add(x, offset), 0.0, threshold)), scale)


@rule("swish", rows="x")
def swish(b: Emitter, x: Value, *, beta: float = 1.0) -> Argument:
    return b.silu(x) if beta == 1 else b.mul(x, b.sigmoid(b.mul(x, beta)))


@rule("leaky_relu", rows="x", negative_slope="alpha")
def leaky_relu(b: Emitter, x: Value, *, alpha: float = 0.02) -> Argument:
    return b.leaky_relu(x, alpha)


@rule("rrelu", rows="x")
def randomized_leaky_relu(b: Emitter, x: Value, *, lower: float, upper: float, is_test: bool = True) -> Argument:
    return b.emit("rrelu", x, lower, upper, b.is_training(is_test))


@rule("prelu", rows="x")
def prelu(b: Emitter, x: Value, alpha: Value, *, mode: str = "all", data_format: str = "NCHW") -> Argument:
    if mode == "element" or data_format.endswith("C"):
        slopes = b.reshape(alpha, [1, *x.shape[1:]] if mode == "element" else [-1])
        return b.where(b.gt(x, 0), x, b.mul(x, slopes))
    return b.prelu(x, alpha)


@rule("elu", rows="x")
def elu(b: Emitter, x: Value, *, alpha: float = 1.0) -> Argument:
    return b.elu(x, alpha)


@rule("celu", rows="x")
def celu(b: Emitter, x: Value, *, alpha: float = 1.0) -> Argument:
    return b.celu(x, alpha)


@rule("selu", rows="x")
def selu(b: Emitter, x: Value, *, scale: float, alpha: float) -> Argument:
    return b.elu(x, alpha, scale)


@rule("gelu", rows="x")
def gelu(b: Emitter, x: Value, *, approximate: bool = False) -> Argument:
    return b.gelu(x, approximate="tanh" if approximate else "none")


@rule("softplus fused_softplus", rows="x")
@with_fused_activation
def softplus(b: Emitter, x: Value, *, beta: float = 1.0, threshold: float = 20.0) -> Argument:
    return b.softplus(x, beta, threshold)


@rule("mish", rows="x", **{"lambda": "threshold"})
def mish(b: Emitter, x: Value, *, threshold: float = 20.0) -> Argument:
    return b.mul(x, b.tanh(b.softplus(x, 1.0, threshold)))


@rule("softsign", rows="x")
def softsign(b: Emitter, x: Value) -> Argument:
    return b.div(x, b.add(b.abs(x), 1))


@rule("stanh", rows="x")
def scaled_tanh(b: Emitter, x: Value, *, scale_a: float, scale_b: float) -> Argument:
    return b.mul(b.tanh(b.mul(x, scale_a)), scale_b)


@rule("tanh_shrink", rows="x")
def tanh_shrink(b: Emitter, x: Value) -> Argument:
    return b.sub(x, b.tanh(x))


@rule("hard_shrink", "hardshrink", rows="x")
def hard_shrink(b: Emitter, x: Value, *, threshold: float = 0.5) -> Argument:
    return b.hardshrink(x, threshold)


@rule("softshrink", rows="x", **{"lambda": "threshold"})
def soft_shrink(b: Emitter, x: Value, *, threshold: float = 0.5) -> Argument:
    return b.softshrink(x, threshold)


@rule("thresholded_relu", rows="x")
def thresholded_relu(b: Emitter, x: Value, *, threshold: float = 1.0, value: float = 0.0) -> Argument:
    return b.threshold(x, threshold, value)


@rule("logit", rows="x")
def logit(b: Emitter, x: Value, *, eps: float = 0.0) -> Argument:
    return b.logit(x, eps or None)


@rule("maxout", rows="x")
def maxout(b: Emitter, x: Value, *, groups: int, axis: int = 1) -> Argument:
    return b.amax(b.unflatten(x, x.axis(axis), [-1, groups]), [x.axis(axis) + 1])


@rule("", "swiglu", rows="x y")
def swiglu(b: Emitter, x: Value, y: Value | None = None) -> Argument:
    gate, value = b.chunk(x, 2, -1, into=2) if y is None else (x, y)
    return b.mul(b.silu(gate), value)


@rule("softmax", rows="x")
def softmax(b: Emitter, x: Value, *, axis: int = -1) -> Argument:
    return b.softmax(x, -1 if x.axis(axis) == x.rank - 1 else axis)


@rule("log_softmax", rows="x")
def log_softmax(b: Emitter, x: Value, *, axis: int = -1) -> Argument:
    return b.log_softmax(x, x.axis(axis))
