"""Batch normalisation, accurate when the mean is far larger than the spread."""

from collections.abc import Hashable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

PerChannel = Float[Array, " channels"]


def _spread(vector: PerChannel, like: Array, axis: int) -> Array:
    return jnp.expand_dims(vector.astype(like.dtype), [other for other in range(like.ndim) if other != axis])


def center(x: Float[Array, "*shape"], mean: PerChannel, axis: int) -> Float[Array, "*shape"]:
    return x - _spread(mean, x, axis)


def center_on_batch(
    x: Float[Array, "*shape"], axis: int, axis_name: Hashable | None
) -> tuple[Float[Array, "*shape"], PerChannel, PerChannel]:
    """`x` less its mean, that mean, and the biased variance, over every axis but `axis` and over `axis_name`."""

    def average(values: Array) -> PerChannel:
        local = values.mean([other for other in range(x.ndim) if other != axis])
        return local if axis_name is None else lax.pmean(local, axis_name)

    # A float32 mean near 1e4 is off by 1e-3. Subtracting it is exact, so a second pass finds what it missed.
    rough = average(lax.stop_gradient(x))
    x = center(x, rough, axis)
    rest = average(x)
    return center(x, rest, axis), rough + rest, jnp.maximum(average(x * x) - rest * rest, 0)


def gain(variance: PerChannel, scale: PerChannel | None, epsilon: float) -> PerChannel:
    inverse = lax.rsqrt(variance + epsilon)
    return inverse if scale is None else inverse * scale.astype(inverse.dtype)


def rescale(
    centered: Float[Array, "*shape"], gain: PerChannel, bias: PerChannel | None, axis: int
) -> Float[Array, "*shape"]:
    scaled = centered * _spread(gain, centered, axis)
    return scaled if bias is None else scaled + _spread(bias, centered, axis)
