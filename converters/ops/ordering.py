"""Extremes and sorting. Where an operator gives indices, only the elements that they name get a gradient."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from converters.ops.arguments import Ints, axes_of, choose, scalar_as_vector
from converters.ops.arithmetic import lerp
from converters.ops.logic import maximum, minimum
from converters.ops.promotion import cast, integer, is_inexact, promote
from converters.ops.registry import operator
from converters.ops.tangents import with_gradient_of
from fusedops.kernels.devices import computed_once


@operator()
def amax(x: Array, dim: Ints = (), keepdim: bool = False) -> Array:
    # The gradient looks for the elements that equal the result. Computed twice, they might round differently.
    return jnp.max(computed_once(x), axes_of(x, dim), keepdims=keepdim)


@operator()
def amin(x: Array, dim: Ints = (), keepdim: bool = False) -> Array:
    return jnp.min(computed_once(x), axes_of(x, dim), keepdims=keepdim)


@operator()
def aminmax(x: Array, *, dim: int | None = None, keepdim: bool = False) -> tuple[Array, Array]:
    axes = () if dim is None else dim
    return amin(x, axes, keepdim), amax(x, axes, keepdim)


@operator()
def argmax(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return jnp.argmax(x, dim if x.ndim else None, keepdims=keepdim)


@operator()
def argmin(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return jnp.argmin(x, dim if x.ndim else None, keepdims=keepdim)


def _with_values(x: Array, indices: Array, dim: int, keepdim: bool = True) -> tuple[Array, Array]:
    if not x.ndim:
        return jnp.asarray(x), indices
    values = jnp.take_along_axis(x, indices, dim)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@operator("max")
def largest(
    x: Array, dim: int | Array | None = None, keepdim: bool = False, *, other: Array | None = None
) -> Array | tuple[Array, Array]:
    if isinstance(dim, int):
        return _with_values(x, argmax(x, dim, keepdim=True), dim, keepdim)
    other = other if dim is None else dim
    return amax(x) if other is None else maximum(x, other)


@operator("min")
def smallest(
    x: Array, dim: int | Array | None = None, keepdim: bool = False, *, other: Array | None = None
) -> Array | tuple[Array, Array]:
    if isinstance(dim, int):
        return _with_values(x, argmin(x, dim, keepdim=True), dim, keepdim)
    other = other if dim is None else dim
    return amin(x) if other is None else minimum(x, other)


@operator()
def argsort(x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Array:
    return (
        jnp.argsort(lax.stop_gradient(jnp.atleast_1d(x)), dim, descending=descending).reshape(x.shape).astype(integer())
    )


@operator()
def sort(x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Array, Array]:
    return _with_values(x, argsort(x, dim, descending), dim)


@operator()
@scalar_as_vector
def topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, Array]:
    if largest:
        values, indices = lax.top_k(x, k, axis=dim)
        return values, indices.astype(integer())
    return _with_values(x, lax.slice_in_dim(argsort(x, dim), 0, k, axis=dim), dim)


@operator()
def searchsorted(
    sorted_sequence: Array, x: ArrayLike, *, out_int32: bool = False, right: bool = False, side: str | None = None,
    sorter: Array | None = None,
) -> Array:  # fmt: skip
    """A sequence with several axes is a batch of them, with one for each row of `x`."""
    sequence, x = lax.stop_gradient(promote(sorted_sequence, x))
    if sorter is not None:
        sequence = jnp.take_along_axis(sequence, cast(sorter), -1)
    search = functools.partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    for _ in sequence.shape[:-1]:
        search = jax.vmap(search)
    return search(sequence, x).astype(jnp.int32 if out_int32 else integer())


@operator()
def bucketize(x: ArrayLike, boundaries: Array, *, out_int32: bool = False, right: bool = False) -> Array:
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)


@operator()
@scalar_as_vector
def kthvalue(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Array, Array]:
    return _with_values(x, lax.index_in_dim(argsort(x, dim), k - 1, dim), dim, keepdim)


@operator()
def msort(x: Array) -> Array:
    return sort(x, 0)[0]


def _median(skips_nan: bool, x: Array, dim: int | None = None, keepdim: bool = False) -> Array | tuple[Array, Array]:
    """The lower of two middle elements."""
    if dim is None:
        value = lax.stop_gradient(_median(skips_nan, jnp.ravel(x), 0)[0])
        # Without an index to name one of them, equal elements share the gradient.
        is_median = (x == value) | (jnp.isnan(x) & jnp.isnan(value))
        return with_gradient_of(value, jnp.mean(x, where=is_median)) if is_inexact(x.dtype) else value
    if not x.ndim:
        return _with_values(x, argsort(x), dim)
    counts = (~jnp.isnan(x)).sum(dim, keepdims=True)  # sorting puts these first
    ranks = jnp.maximum(counts - 1, 0) // 2
    if not skips_nan:
        ranks = jnp.where(counts < x.shape[dim], counts, ranks)
    return _with_values(x, jnp.take_along_axis(argsort(x, dim), ranks, dim), dim, keepdim)


operator("median")(functools.partial(_median, False))
operator("nanmedian")(functools.partial(_median, True))

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda rank: rank,
    "lower": jnp.floor,
    "higher": jnp.ceil,
    "nearest": jnp.round,
    "midpoint": lambda rank: (jnp.floor(rank) + jnp.ceil(rank)) / 2,
}


def _quantile(
    skips_nan: bool, x: Array, q: ArrayLike, dim: int | None = None, keepdim: bool = False, *,
    interpolation: str = "linear",
) -> Array:  # fmt: skip
    axes = axes_of(x, dim)
    rows = jnp.ravel(x) if dim is None or not x.ndim else jnp.moveaxis(x, dim, -1)
    counts = (~jnp.isnan(rows)).sum(-1, keepdims=True)  # sorting puts these first
    fractions = lax.broadcast_to_rank(cast(q, rows.dtype), rows.ndim)
    ranks = choose("interpolation", interpolation, _ROUNDINGS)(fractions * jnp.maximum(counts - 1, 0))
    if not skips_nan:
        ranks = jnp.where(counts < rows.shape[-1], rows.shape[-1] - 1, ranks)

    ordered = sort(rows)[0]
    below, above = (jnp.take_along_axis(ordered, side(ranks).astype(int), -1) for side in (jnp.floor, jnp.ceil))
    quantiles = lerp(below, above, ranks - jnp.floor(ranks))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)] if keepdim else rows.shape[:-1]
    return jnp.moveaxis(quantiles, -1, 0).reshape((*jnp.shape(q), *shape))


operator("quantile")(functools.partial(_quantile, False))
operator("nanquantile")(functools.partial(_quantile, True))


def _running_extreme(x: Array, dim: int, extremes: Array) -> tuple[Array, Array]:
    """Of equal elements, the latest counts."""
    axis = dim % x.ndim
    positions = lax.broadcasted_iota(integer(), x.shape, axis)
    indices = lax.cummax(jnp.where((x == extremes) | jnp.isnan(x), positions, 0), axis)
    return jnp.take_along_axis(x, indices, axis), indices


@operator()
@scalar_as_vector
def cummax(x: Array, dim: int) -> tuple[Array, Array]:
    return _running_extreme(x, dim, lax.cummax(lax.stop_gradient(x), dim % x.ndim))


@operator()
@scalar_as_vector
def cummin(x: Array, dim: int) -> tuple[Array, Array]:
    return _running_extreme(x, dim, lax.cummin(lax.stop_gradient(x), dim % x.ndim))


@operator()
@scalar_as_vector
def mode(x: Array, dim: int = -1, keepdim: bool = False) -> tuple[Array, Array]:
    """The smallest of the commonest values, and the last place where it stands."""
    axis, order = dim % x.ndim, argsort(x, dim)
    ordered = jnp.take_along_axis(lax.stop_gradient(x), order, axis)
    positions = lax.broadcasted_iota(integer(), x.shape, axis)
    run_starts = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1, axis), positions, 0), axis)
    longest = jnp.argmax(positions - run_starts, axis, keepdims=True)
    return _with_values(x, jnp.take_along_axis(order, longest, axis), axis, keepdim)
