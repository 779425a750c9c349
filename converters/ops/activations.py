"""Activation functions, with PyTorch's choice of gradient at each kink."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from converters.ops.arguments import along, axes_of, choose
from converters.ops.dtypes import DtypeCode, to_dtype
from converters.ops.facts import RangeRule, never_negative
from converters.ops.promotion import Table, cast, pointwise, promote, register_unary, widened
from converters.ops.registry import operator
from fusedops.kernels import activations

SMOOTH: Table = {
    "sigmoid special_expit": jax.nn.sigmoid,
    "silu": activations.silu,
    "mish": activations.mish,
    "log_sigmoid": jax.nn.log_sigmoid,
}

register_unary(SMOOTH, floating=True)


@operator(elementwise=True, int8_range=never_negative)
def relu(x: Array) -> Array:
    return jax.nn.relu(cast(x))


@pointwise(int8_range=lambda constant: RangeRule("unsigned") if constant("min_val") == 0 else None)
def hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Array:
    return jnp.where(x <= min_val, cast(min_val, x.dtype), jnp.where(x >= max_val, cast(max_val, x.dtype), x))


@pointwise(int8_range=never_negative)
def relu6(x: Array) -> Array:
    return hardtanh(x, 0, 6)


@pointwise()
def hardsigmoid(x: Array) -> Array:
    return relu6(x + 3) / 6


@pointwise()
def hardswish(x: Array) -> Array:
    return x * hardsigmoid(x)


@pointwise()
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return jnp.where(x > 0, x, negative_slope * x)


@operator(weights=("weight",))
def prelu(x: Array, weight: Array, *, channels_last: bool = False) -> Array:
    x, weight = promote(x, weight)
    slope = along(weight, -1 if channels_last else 1, x) if weight.size > 1 else weight.reshape(())
    return jnp.where(x > 0, x, slope * x)


@pointwise()
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


@pointwise()
def celu(x: Array, alpha: float = 1) -> Array:
    return elu(x, alpha, input_scale=1 / alpha)


@pointwise()
def selu(x: Array) -> Array:
    return elu(x, alpha=1.6732632423543772, scale=1.0507009873554805)


@pointwise()
def gelu(x: Array, *, approximate: str = "none") -> Array:
    return choose("gelu with approximate", approximate, {"none": activations.gelu, "tanh": activations.tanh_gelu})(x)


@pointwise()
def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@pointwise()
def threshold(x: Array, threshold: float, value: float) -> Array:
    return jnp.where(x <= threshold, value, x)


@pointwise()
def hardshrink(x: Array, lambd: float = 0.5) -> Array:
    return jnp.where(jnp.abs(x) <= lambd, 0, x)


@pointwise()
def softshrink(x: Array, lambd: float = 0.5) -> Array:
    return jnp.where(jnp.abs(x) <= lambd, 0, x - lambd * jnp.sign(x))


@operator()
def glu(x: Array, dim: int = -1) -> Array:
    return jax.nn.glu(x, dim)


@operator("softmax", "special_softmax")
def softmax(x: Array, dim: int, dtype: DtypeCode | None = None) -> Array:
    x = cast(x, to_dtype(dtype))
    return jax.nn.softmax(widened(x), axes_of(x, dim)).astype(x.dtype)


@operator("log_softmax", "special_log_softmax")
def log_softmax(x: Array, dim: int, dtype: DtypeCode | None = None) -> Array:
    x = cast(x, to_dtype(dtype))
    return jax.nn.log_softmax(widened(x), axes_of(x, dim)).astype(x.dtype)


@operator()
def _softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return softmax(widened(x) if half_to_float else x, dim)


@operator()
def _log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return log_softmax(widened(x) if half_to_float else x, dim)


@operator()
def _softmax_backward_data(grad_output: Array, output: Array, dim: int, input_dtype: DtypeCode) -> Array:
    """A hand-written backward pass of a masked softmax calls this."""
    weighted = widened(grad_output) * widened(output)
    gradient = weighted - widened(output) * weighted.sum(axes_of(output, dim), keepdims=True)
    return cast(gradient, to_dtype(input_dtype))


@operator()
def _safe_softmax(x: Array, dim: int, dtype: DtypeCode | None = None) -> Array:
    """A row that is masked throughout gives zeros."""
    masked = jnp.isneginf(x).all(axes_of(x, dim), keepdims=True)
    return jnp.where(masked, 0, softmax(jnp.where(masked, 0, x), dim, dtype))
