"""Batch and layer normalisation, accurate when the mean is far larger than the spread."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from fusedops.kernels import backends, native
from fusedops.kernels.boundaries import boundary
from fusedops.kernels.devices import on_one_cpu

PerChannel = Float[Array, " channels"]


def batch_norm(
    x: Float[Array, "*shape"], scale: PerChannel | None, bias: PerChannel | None, epsilon: float, axis: int,
    axis_name: Hashable | None = None,
) -> tuple[Float[Array, "*shape"], PerChannel, PerChannel]:  # fmt: skip
    """`x` normalised over every axis but `axis`, and over `axis_name`; then its mean and its biased variance."""
    implementation = backends.resolve(None)
    if axis_name is None and _is_native(implementation, x, axis):
        kernel = native.BatchNorm(is_required=implementation == "native", in_xla=_by_batch, epsilon=float(epsilon))
        y, mean, variance = native.run(kernel, x, *_filled(scale, bias, x))
    else:
        y, mean, variance = _by_batch(x, scale, bias, epsilon, axis, axis_name)
    return y, *lax.stop_gradient((mean, variance))


@boundary
def static_batch_norm(
    x: Float[Array, "*shape"], scale: PerChannel | None, bias: PerChannel | None, mean: PerChannel,
    variance: PerChannel, epsilon: float, axis: int,
) -> Float[Array, "*shape"]:  # fmt: skip
    implementation = backends.resolve(None)
    if not _is_native(implementation, x, axis):
        return _by_stored(x, scale, bias, mean, variance, epsilon, axis)
    kernel = native.StaticBatchNorm(is_required=implementation == "native", in_xla=_by_stored, epsilon=float(epsilon))
    return native.run(kernel, x, *_filled(scale, bias, x), mean.astype(x.dtype), variance.astype(x.dtype))[0]


@boundary
def layer_norm(
    x: Float[Array, "*batch channels"], scale: PerChannel | None, bias: PerChannel | None, epsilon: float
) -> Float[Array, "*batch channels"]:
    """`x` normalised over its last axis."""
    implementation = backends.resolve(None)
    if not native.applies(implementation, x):
        return _by_row(x, scale, bias, epsilon)
    kernel = native.LayerNorm(is_required=implementation == "native", in_xla=_by_row, epsilon=float(epsilon))
    return native.run(kernel, x, *_filled(scale, bias, x))[0]


def rms_norm(x: Float[Array, "*batch channels"], scale: PerChannel, epsilon: float) -> Float[Array, "*batch channels"]:
    implementation = backends.resolve(None)
    if not native.applies(implementation, x):
        return _by_row(x, scale, None, epsilon, centers=False)
    is_required = implementation == "native"
    kernel = native.LayerNorm(is_required=is_required, in_xla=_by_row, epsilon=float(epsilon), centers=False)
    return native.run(kernel, x, *_filled(scale, None, x))[0]


def _is_native(implementation: str | None, x: Array, axis: int) -> bool:
    return axis == x.ndim - 1 and native.applies(implementation, x, pays=lambda: x.shape[-1] >= 4)


def _filled(scale: PerChannel | None, bias: PerChannel | None, x: Array) -> tuple[PerChannel, PerChannel]:
    """Both as arrays in the dtype of `x`."""
    ones = jnp.ones(x.shape[-1], x.dtype)
    return ones if scale is None else scale.astype(x.dtype), 0 * ones if bias is None else bias.astype(x.dtype)


def _by_batch(
    x: Array, scale: PerChannel | None, bias: PerChannel | None, epsilon: float, axis: int = -1,
    axis_name: Hashable | None = None,
) -> tuple[Array, PerChannel, PerChannel]:  # fmt: skip
    axis %= x.ndim

    def average(values: Array) -> PerChannel:
        local = values.mean([other for other in range(x.ndim) if other != axis])
        return local if axis_name is None else lax.pmean(local, axis_name)

    # A float32 mean near 1e4 is off by 1e-3. Subtracting it is exact, so a second pass finds what it missed.
    rough = average(lax.stop_gradient(x))
    x = _center(x, rough, axis)
    rest = average(x)
    variance = jnp.maximum(average(x * x) - rest * rest, 0)
    return rescale(_center(x, rest, axis), gain(variance, scale, epsilon), bias, axis), rough + rest, variance


def _by_stored(
    x: Array, scale: PerChannel | None, bias: PerChannel | None, mean: PerChannel, variance: PerChannel,
    epsilon: float, axis: int = -1,
) -> Array:  # fmt: skip
    axis %= x.ndim
    return rescale(_center(x, mean, axis), gain(variance.astype(x.dtype), scale, epsilon), bias, axis)


@functools.partial(jax.jit, static_argnames="centers")  # so that layers of one shape are traced once
def _by_row(x: Array, scale: PerChannel | None, bias: PerChannel | None, epsilon: float, centers: bool = True) -> Array:
    centered = x - _row_means(x) if centers else x
    y = centered * lax.rsqrt(_row_means(centered * centered) + epsilon)
    y = y if scale is None else y * _spread(scale, x, x.ndim - 1)
    return y if bias is None else y + _spread(bias, x, x.ndim - 1)


def _row_means(x: Float[Array, "*batch channels"]) -> Float[Array, "*batch 1"]:
    if not on_one_cpu(x):
        return x.mean(-1, keepdims=True)
    # A product's operand must exist in memory. Before a plain mean, XLA's CPU compiler would compute it afresh from all
    # earlier layers' results, and compiling would take time quadratic in a model's depth.
    channels = x.shape[-1]
    return jnp.matmul(x, jnp.ones((channels, 1), x.dtype), precision="highest") / channels


def _spread(vector: PerChannel, like: Array, axis: int) -> Array:
    return jnp.expand_dims(vector.astype(like.dtype), [other for other in range(like.ndim) if other != axis])


def _center(x: Float[Array, "*shape"], mean: PerChannel, axis: int) -> Float[Array, "*shape"]:
    return x - _spread(mean, x, axis)


def gain(variance: PerChannel, scale: PerChannel | None, epsilon: float) -> PerChannel:
    inverse = lax.rsqrt(variance + epsilon)
    return inverse if scale is None else inverse * scale.astype(inverse.dtype)


def rescale(
    centered: Float[Array, "*shape"], gain: PerChannel, bias: PerChannel | None, axis: int
) -> Float[Array, "*shape"]:
    scaled = centered * _spread(gain, centered, axis)
    return scaled if bias is None else scaled + _spread(bias, centered, axis)
