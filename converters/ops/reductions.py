"""Sums, moments and vector norms."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from converters.ops.arguments import Ints, as_tuple, axes_of, scalar_as_vector
from converters.ops.arithmetic import absolute
from converters.ops.dtypes import DtypeCode, to_dtype
from converters.ops.logic import clamp
from converters.ops.promotion import align, cast, integer, is_inexact, promote, result_type, widened
from converters.ops.registry import operator
from fusedops.kernels.devices import computed_once


def _summand(x: Array, dtype: DtypeCode | None) -> Array:
    """Booleans and short integers are counted in long ones."""
    return cast(x, to_dtype(dtype, result_type(x) if is_inexact(x.dtype) else integer()))


@operator("sum")
def total(x: Array, dim: Ints | None = None, keepdim: bool = False, *, dtype: DtypeCode | None = None) -> Array:
    x = _summand(x, dtype)
    return x.sum(axes_of(x, dim), keepdims=keepdim).astype(x.dtype)


@operator()
def prod(x: Array, dim: int | None = None, keepdim: bool = False, *, dtype: DtypeCode | None = None) -> Array:
    x = _summand(x, dtype)
    return x.prod(axes_of(x, dim), keepdims=keepdim).astype(x.dtype)


@operator()
def mean(x: Array, dim: Ints | None = None, keepdim: bool = False, *, dtype: DtypeCode | None = None) -> Array:
    return cast(x, to_dtype(dtype)).mean(axes_of(x, dim), keepdims=keepdim)


@operator()
def cumsum(x: Array, dim: int, *, dtype: DtypeCode | None = None) -> Array:
    x = _summand(x, dtype)
    return jnp.cumsum(widened(x) if is_inexact(x.dtype) else x, dim).astype(x.dtype) if x.ndim else x


@operator()
def cumprod(x: Array, dim: int, *, dtype: DtypeCode | None = None) -> Array:
    x = _summand(x, dtype)
    return jnp.cumprod(widened(x) if is_inexact(x.dtype) else x, dim).astype(x.dtype) if x.ndim else x


@operator()
def diff(x: Array, n: int = 1, dim: int = -1, prepend: Array | None = None, append: Array | None = None) -> Array:
    return jnp.diff(x, n, dim, prepend, append)


@operator()
def logsumexp(x: Array, dim: Ints, keepdim: bool = False) -> Array:
    return jax.nn.logsumexp(widened(x), axes_of(x, dim), keepdims=keepdim).astype(result_type(x, floating=True))


@operator("any", "_is_any_true")
def any_true(x: Array, dim: Ints | None = None, keepdim: bool = False) -> Array:
    axes = () if dim is not None and not as_tuple(dim) else axes_of(x, dim)  # here an empty list names no axis
    return jnp.any(x, axes, keepdims=keepdim).astype(x.dtype if x.dtype == jnp.uint8 else bool)


@operator("all", "_is_all_true")
def all_true(x: Array, dim: Ints | None = None, keepdim: bool = False) -> Array:
    return (~any_true(x == 0, dim, keepdim)).astype(x.dtype if x.dtype == jnp.uint8 else bool)


@operator()
def count_nonzero(x: Array, dim: Ints | None = None) -> Array:
    return total(x != 0, dim)


def _root(x: Array, degree: float = 2) -> Array:
    """PyTorch gives a norm or a deviation of zero a gradient of zero, not NaN."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if degree == 2 else safe ** (1 / degree))


@operator()
def var_mean(
    x: Array, dim: Ints | None = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> tuple[Array, Array]:
    if isinstance(dim, bool):
        return var_mean(x, unbiased=dim)
    axes = axes_of(x, dim)
    freedom = math.prod(x.shape[axis] for axis in axes) - (unbiased if correction is None else correction)
    centered = widened(x) - widened(x).mean(axes, keepdims=True)
    variance = (centered * centered.conj()).real.sum(axes, keepdims=keepdim) / max(freedom, 0)
    return variance.astype(jnp.finfo(result_type(x)).dtype), mean(x, dim, keepdim)


@operator()
def std_mean(
    x: Array, dim: Ints | None = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> tuple[Array, Array]:
    variance, average = var_mean(x, dim, unbiased, keepdim, correction=correction)
    return _root(variance), average


@operator()
def var(
    x: Array, dim: Ints | None = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Array:
    return var_mean(x, dim, unbiased, keepdim, correction=correction)[0]


@operator()
def std(
    x: Array, dim: Ints | None = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Array:
    return std_mean(x, dim, unbiased, keepdim, correction=correction)[0]


@operator()
def linalg_vector_norm(
    x: Array, ord: float = 2, dim: Ints | None = None, keepdim: bool = False, *, dtype: DtypeCode | None = None
) -> Array:
    x = cast(x, to_dtype(dtype))
    # A square needs no absolute value, whose kink would spoil its second derivative at zero.
    magnitude = x if ord == 2 and not jnp.iscomplexobj(x) else absolute(x)
    axes, wide = axes_of(x, dim), widened(magnitude)
    if math.isinf(ord):
        result = (jnp.max if ord > 0 else jnp.min)(computed_once(wide), axes, keepdims=keepdim)
    elif ord == 0:
        result = (wide != 0).sum(axes, keepdims=keepdim)
    else:
        result = _root((wide * wide if ord == 2 else wide**ord).sum(axes, keepdims=keepdim), ord)
    return result.astype(magnitude.dtype)


@operator()
def norm(
    x: Array, p: float | None = 2, dim: Ints | None = None, keepdim: bool = False, *, dtype: DtypeCode | None = None
) -> Array:
    return linalg_vector_norm(x, 2 if p is None else p, dim, keepdim, dtype=dtype)


@operator()
def frobenius_norm(x: Array, dim: Ints | None = None, keepdim: bool = False) -> Array:
    return linalg_vector_norm(x, 2, dim, keepdim)


@operator()
def cosine_similarity(x1: Array, x2: Array, dim: int = 1, eps: float = 1e-8) -> Array:
    def direction(x: Array) -> Array:
        length = linalg_vector_norm(x, 2, dim, keepdim=True)
        return x / (length + jax.lax.stop_gradient(jnp.maximum(eps - length, 0)))  # PyTorch hides the floor too

    x1, x2 = jnp.atleast_1d(*jnp.broadcast_arrays(*promote(x1, x2, floating=True)))
    return (direction(widened(x1)) * direction(widened(x2))).sum(dim).astype(x1.dtype)


@operator()
def pairwise_distance(x1: Array, x2: Array, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Array:
    return linalg_vector_norm(jnp.subtract(*align(x1, x2)) + eps, p, -1, keepdim)


@operator()
def cdist(x1: Array, x2: Array, p: float = 2, compute_mode: int | None = None) -> Array:
    return pairwise_distance(x1[..., None, :], x2[..., None, :, :], p, 0)


@operator()
def sum_to_size(x: Array, size: Sequence[int]) -> Array:
    """Undoes broadcasting, as a backward pass must."""
    leading = x.ndim - len(size)
    axes = [*range(leading), *(leading + axis for axis, length in enumerate(size) if length == 1)]
    return x.sum(tuple(axes)).reshape(size) if axes else x


@operator()
@scalar_as_vector
def logcumsumexp(x: Array, dim: int) -> Array:
    """Keeps each running sum apart from its scale. Added together, a large scale would spoil the gradient."""

    def rescaled(sums: Array, old: Array, new: Array) -> Array:
        return sums * jnp.exp(jnp.where(old == new, 0, old - new))  # both may be infinite

    def combine(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        scale = jnp.maximum(first[1], second[1])
        return rescaled(*first, scale) + rescaled(*second, scale), scale

    scales = jax.lax.stop_gradient(values := widened(x))
    ones = jnp.exp(jnp.where(jnp.isfinite(scales), values - scales, 0))  # these carry the gradient
    sums, scales = jax.lax.associative_scan(combine, (ones, scales), axis=dim % x.ndim)
    return (scales + jnp.log(sums)).astype(x.dtype)


@operator()
def _cdist_forward(x1: Array, x2: Array, p: float, compute_mode: int | None) -> Array:
    return cdist(x1, x2, p)


@operator("pdist", "_pdist_forward")
def pdist(x: Array, p: float = 2) -> Array:
    first, second = jnp.triu_indices(len(x), 1)
    return pairwise_distance(jnp.take(x, first, 0), jnp.take(x, second, 0), p, 0)


@operator()
def dist(x: Array, other: Array, p: float = 2) -> Array:
    return linalg_vector_norm(jnp.subtract(*align(*promote(x, other))), p)


@operator()
def renorm(x: Array, p: float, dim: int, maxnorm: float) -> Array:
    """Shrinks each slice along `dim` to at most that norm."""
    norms = linalg_vector_norm(x, p, [axis for axis in range(x.ndim) if axis != dim % x.ndim], keepdim=True)
    return x * jnp.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


@operator()
def trace(x: Array) -> Array:
    return total(x.diagonal())


@operator()
def nansum(x: Array, dim: Ints | None = None, keepdim: bool = False, *, dtype: DtypeCode | None = None) -> Array:
    return total(jnp.where(jnp.isnan(x), jnp.zeros_like(x), x), dim, keepdim, dtype=dtype)


@operator()
def nanmean(x: Array, dim: Ints | None = None, keepdim: bool = False, *, dtype: DtypeCode | None = None) -> Array:
    sums = nansum(x, dim, keepdim, dtype=dtype)
    return sums / total(~jnp.isnan(x), dim, keepdim).astype(sums.dtype)


@operator()
def cov(x: Array, *, correction: int = 1, fweights: Array | None = None, aweights: Array | None = None) -> Array:
    """Each row is a variable. `fweights` says how often an observation was made, and `aweights` what it weighs."""
    rows = jnp.atleast_2d(widened(x))
    ones = jnp.ones((1, rows.shape[1]), rows.real.dtype)
    importance = ones if aweights is None else ones * aweights.reshape(1, -1)
    weights = importance if fweights is None else importance * fweights.reshape(1, -1)
    centered = rows - (rows * weights).sum(1, keepdims=True) / weights.sum()
    freedom = weights.sum() - correction * (weights * importance).sum() / weights.sum()
    products = (centered * weights) @ centered.conj().T
    return (products / jnp.maximum(freedom, 0)).squeeze().astype(result_type(x, floating=True))


@operator()
def corrcoef(x: Array) -> Array:
    covariance = cov(x)
    if not covariance.ndim:
        return covariance / covariance
    deviations = jnp.sqrt(covariance.diagonal().real)
    correlation = covariance / deviations[:, None] / deviations[None]
    return correlation if jnp.iscomplexobj(correlation) else clamp(correlation, -1, 1)


def _trapezoids(y: Array, x: Array | None, dx: float, dim: int) -> Array:
    """The area under each step of `y`, on the last axis."""
    heights = jnp.moveaxis(cast(y, result_type(y, floating=True)), dim, -1)
    widths = cast(dx, heights.dtype)
    if x is not None:
        positions = x if x.ndim == 1 else jnp.moveaxis(jax.lax.broadcast_to_rank(x, y.ndim), dim, -1)
        widths = jnp.diff(positions)
    return jnp.multiply(*align(heights[..., 1:] + heights[..., :-1], widths)) / 2


@operator("trapezoid", "trapz")
def trapezoid(y: Array, x: Array | None = None, *, dx: float = 1, dim: int = -1) -> Array:
    return _trapezoids(y, x, dx, dim).sum(-1)


@operator()
def cumulative_trapezoid(y: Array, x: Array | None = None, *, dx: float = 1, dim: int = -1) -> Array:
    return jnp.moveaxis(_trapezoids(y, x, dx, dim).cumsum(-1), -1, dim)
