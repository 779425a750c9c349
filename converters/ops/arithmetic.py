"""Elementwise arithmetic and mathematical functions."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.scipy import special
from jax.typing import ArrayLike
from jaxtyping import Array

from converters.ops.arguments import choose
from converters.ops.dtypes import to_dtype
from converters.ops.facts import Lookup, RangeRule
from converters.ops.logic import clamp
from converters.ops.promotion import (
    Table,
    cast,
    is_inexact,
    pointwise,
    promoting,
    register_binary,
    register_unary,
    result_type,
)
from converters.ops.registry import operator
from fusedops.kernels.devices import computed_once


def _stored(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """XLA's CPU compiler takes sines for cheap, and would find a table of positions again for each layer and head."""
    return lambda x: computed_once(function(x))


OF_FLOATS: Table = {
    "exp": jnp.exp, "exp2": jnp.exp2, "expm1 special_expm1": jnp.expm1,
    "log": jnp.log, "log2": jnp.log2, "log10": jnp.log10, "log1p special_log1p": jnp.log1p,
    "sqrt": jnp.sqrt, "rsqrt": lax.rsqrt, "reciprocal": jnp.reciprocal,
    "sin": _stored(jnp.sin), "cos": _stored(jnp.cos), "tan": jnp.tan, "sinc": jnp.sinc,
    "asin arcsin": jnp.asin, "acos arccos": jnp.acos, "atan arctan": jnp.atan,
    "sinh": jnp.sinh, "cosh": jnp.cosh, "tanh": jnp.tanh,
    "asinh arcsinh": jnp.asinh, "acosh arccosh": jnp.acosh, "atanh arctanh": jnp.atanh,
    "deg2rad": jnp.deg2rad, "rad2deg": jnp.rad2deg,
}  # fmt: skip
OF_NUMBERS: Table = {
    "square": jnp.square, "sign": jnp.sign,
    "floor": jnp.floor, "ceil": jnp.ceil, "trunc fix": jnp.trunc,
}  # fmt: skip

register_unary(OF_FLOATS, floating=True)
register_unary(OF_NUMBERS)
register_binary({"hypot": jnp.hypot, "logaddexp": jnp.logaddexp, "logaddexp2": jnp.logaddexp2}, floating=True)
register_binary({"remainder": jnp.remainder, "fmod": lax.rem, "gcd": jnp.gcd, "lcm": jnp.lcm})


def _shifted_range(sign: int, constant: Lookup) -> RangeRule | None:
    if not constant("other") or constant("alpha") != 1:
        return None
    return RangeRule("affine", offset=sign * constant("other"))


def _multiplied_range(constant: Lookup) -> RangeRule | None:
    return RangeRule("affine", factor=constant("other")) if constant("other") else None


def _divided_range(constant: Lookup) -> RangeRule | None:
    if not constant("other") or constant("rounding_mode") is not None:
        return None
    return RangeRule("affine", factor=1 / constant("other"))


@pointwise("neg", "negative", int8_range=lambda constant: RangeRule("affine", factor=-1.0))
def neg(x: Array) -> Array:
    return jnp.negative(x)


@pointwise("mul", "multiply", operands=2, int8_range=_multiplied_range)
def mul(x: Array, other: Array) -> Array:
    return x * other


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


@pointwise(operands=2, int8_range=functools.partial(_shifted_range, 1))
def add(x: Array, other: Array, alpha: float = 1) -> Array:
    return x + _scaled(other, alpha)


@pointwise("sub", "subtract", operands=2, int8_range=functools.partial(_shifted_range, -1))
def sub(x: Array, other: Array, alpha: float = 1) -> Array:
    return x - _scaled(other, alpha)


@pointwise(operands=2)
def rsub(x: Array, other: Array, alpha: float = 1) -> Array:
    return other - _scaled(x, alpha)


@pointwise(operands=2, floating=True)
def true_divide(x: Array, other: Array) -> Array:
    return x / other


@pointwise(operands=2)
def floor_divide(x: Array, other: Array) -> Array:
    x, other = lax.stop_gradient((x, other))
    return jnp.where(other == 0, x / other, x // other) if is_inexact(x.dtype) else x // other


def _truncating_divide(x: Array, other: Array) -> Array:
    return jnp.trunc(x / other) if is_inexact(x.dtype) else lax.div(x, other)


@operator("div", "divide", elementwise=True, int8_range=_divided_range)
def div(x: ArrayLike, other: ArrayLike, *, rounding_mode: str | None = None, truncates_integers: bool = False) -> Array:
    """`truncates_integers` is what `div` meant before PyTorch 1.6."""
    if truncates_integers and not is_inexact(result_type(x, other)):
        rounding_mode = "trunc"
    divisions = {None: true_divide, "floor": floor_divide, "trunc": promoting(_truncating_divide, operands=2)}
    return choose("div with rounding_mode", rounding_mode, divisions)(x, other)


def _power(x: Array, exponent: Array) -> Array:
    return jnp.where((x == 0) & (exponent == 0), jnp.ones_like(x), x) ** exponent  # there JAX's gradient is NaN


@operator("pow", elementwise=True)
def power(x: ArrayLike, exponent: ArrayLike) -> Array:
    if isinstance(exponent, int | float) and float(exponent).is_integer():
        return lax.integer_pow(cast(x, result_type(x, exponent)), int(exponent))
    return promoting(_power, operands=2)(x, exponent)


@operator(elementwise=True)
def float_power(x: ArrayLike, exponent: ArrayLike) -> Array:
    widest = to_dtype("complex128" if jnp.iscomplexobj(x) or jnp.iscomplexobj(exponent) else "float64")
    return power(cast(x, widest), exponent)


@operator("abs", "absolute", elementwise=True)
def absolute(x: ArrayLike) -> Array:
    x = cast(x)
    return jnp.where(x == 0, 0, jnp.abs(x))  # JAX's own gradient at zero is one


@pointwise()
def sgn(x: Array) -> Array:
    return jnp.where(x == 0, 0, x / jnp.abs(jnp.where(x == 0, 1, x))) if jnp.iscomplexobj(x) else jnp.sign(x)


@pointwise("atan2", "arctan2", operands=2, floating=True)
def atan2(x: Array, other: Array) -> Array:
    origin = (x == 0) & (other == 0)  # where PyTorch's gradient is zero and JAX's is NaN
    x, other = (jnp.where(origin, lax.stop_gradient(side), side) for side in (x, other))
    return jnp.atan2(x, other)


@pointwise("round")
def round_half_to_even(x: Array, *, decimals: int = 0) -> Array:
    return jnp.round(x, decimals)


@pointwise()
def frac(x: Array) -> Array:
    return x - jnp.trunc(x)


@pointwise("logit", "special_logit", floating=True)
def logit(x: Array, eps: float | None = None) -> Array:
    return special.logit(x if eps is None else clamp(x, eps, 1 - eps))


@pointwise(operands=3)
def lerp(x: Array, end: Array, weight: Array) -> Array:
    return jnp.where(jnp.abs(weight) < 0.5, x + weight * (end - x), end - (1 - weight) * (end - x))  # exact at the ends


@pointwise(operands=3)
def addcmul(x: Array, tensor1: Array, tensor2: Array, *, value: float = 1) -> Array:
    return x + _scaled(tensor1, value) * tensor2


@pointwise(operands=3, floating=True)
def addcdiv(x: Array, tensor1: Array, tensor2: Array, *, value: float = 1) -> Array:
    return x + _scaled(tensor1, value) / tensor2


@operator(elementwise=True)
def nan_to_num(x: Array, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Array:
    return jnp.nan_to_num(x, nan=nan or 0.0, posinf=posinf, neginf=neginf)


@pointwise(operands=2, floating=True)
def copysign(x: Array, other: Array) -> Array:
    magnitude = absolute(x)
    return jnp.where(jnp.signbit(other), -magnitude, magnitude)


@pointwise(operands=2, floating=True)
def ldexp(x: Array, other: Array) -> Array:
    return x * 2**other


@operator(elementwise=True)
def frexp(x: Array) -> tuple[Array, Array]:
    return jnp.frexp(x)


@pointwise(operands=2)
def heaviside(x: Array, values: Array) -> Array:
    return jnp.where(x == 0, values, x > 0)
