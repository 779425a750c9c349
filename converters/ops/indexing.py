"""Reading and writing at indices.

Compiled code cannot raise as PyTorch does, so reading out of range gives NaN, and writing there turns the whole result
into NaN. Integers have no NaN, and get their lowest value instead.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from converters.common.errors import InputError
from converters.ops.arguments import along, choose, concrete, fitted_slice, is_symbolic, scalar_as_vector
from converters.ops.promotion import align, cast, integer, is_inexact, result_type
from converters.ops.registry import operator
from converters.ops.tangents import with_gradient_of

Key = tuple[Any, ...]


def read(x: Array, key: Key) -> Array:
    """Only subscripts count negative indices from the end. To other operators they are out of range."""
    return cast(x).at[key].get(mode="fill", wrap_negative_indices=False)


def in_range(index: Array | np.ndarray, size: int, *, wraps: bool = False) -> ArrayLike:
    """Whether all of `index` lies on an axis of that size. If it `wraps`, negative indices count from the end."""
    is_known = isinstance(index, np.ndarray) and not is_symbolic(size)
    index = index.astype(np.int64) if is_known else cast(index, integer())
    return ((index >= (-size if wraps else 0)) & (index < size)).all()


def spoiled_unless(is_valid: ArrayLike, y: Array) -> Array:
    """`y`, or what stands for the source's error if an index was out of range."""
    if not isinstance(is_valid, jax.core.Tracer):
        if is_valid:
            return y
        if not is_inexact(y.dtype):
            raise InputError("An index is out of range.")
    if y.dtype == bool:
        return y
    return jnp.where(is_valid, y, np.array(np.nan if is_inexact(y.dtype) else jnp.iinfo(y.dtype).min, y.dtype))


def _writes_along_an_axis(function: Callable[..., Array]) -> Callable[..., Array]:
    """For an operator that takes `x`, `dim` and `index`, and drops what it would write out of range."""

    @functools.wraps(function)
    def checked(x: Array, dim: int, index: Array, *args: Any, **kwargs: Any) -> Array:
        return spoiled_unless(in_range(index, x.shape[dim]), function(x, dim, index, *args, **kwargs))

    return scalar_as_vector(checked)


def _overwrite(x: Array, key: Key, values: ArrayLike, *, wrap_negative_indices: bool = False) -> Array:
    """Where indices repeat, PyTorch and Paddle give every value the gradient. JAX gives it only to the one kept."""
    x = cast(x)
    written = lax.stop_gradient(x).at[key].set(lax.stop_gradient(values), wrap_negative_indices=wrap_negative_indices)
    if not is_inexact(x.dtype):
        return written
    cleared = x.at[key].set(0, wrap_negative_indices=wrap_negative_indices)
    return with_gradient_of(written, cleared.at[key].add(values, wrap_negative_indices=wrap_negative_indices))


def _on_axis(x: Array, dim: int, index: Any) -> Key:
    return (*[slice(None)] * range(x.ndim)[dim], index)


def _per_element(index: Array, dim: int) -> Key:
    """Each element of `index` replaces its own coordinate along `dim`."""
    key = [along(jnp.arange(size), axis, index) for axis, size in enumerate(index.shape)]
    key[dim] = cast(index)
    return tuple(key)


def _is_mask(index: Array) -> bool:
    return index.dtype in (jnp.bool_, jnp.uint8)


def _subscript(indices: Sequence[Array | None]) -> Key:
    def part(index: Array | None) -> Any:
        if index is None:
            return slice(None)
        return concrete(index, "Indexing with a mask").astype(bool) if _is_mask(index) else cast(index)

    return tuple(map(part, indices))


@operator()
@scalar_as_vector
def index_select(x: Array, dim: int, index: Array) -> Array:
    return read(x, _on_axis(x, dim, cast(index).ravel()))


@operator()
def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    if not index.size:  # then its axes need not match those of `x`
        return jnp.zeros(index.shape, result_type(x))
    if not x.ndim or not index.ndim:
        return gather(x.reshape(-1), 0, index.reshape(-1)).reshape(index.shape)
    corner = [slice(None) if axis == dim % x.ndim else slice(length) for axis, length in enumerate(index.shape)]
    return jnp.take_along_axis(x[tuple(corner)], cast(index), dim, mode="fill", wrap_negative_indices=False)


@operator()
def take_along_dim(x: Array, indices: Array, dim: int | None = None) -> Array:
    return jnp.take_along_axis(x, cast(indices).ravel() if dim is None else cast(indices), dim, mode="fill")


@operator()
def take(x: Array, index: Array) -> Array:
    return jnp.take(x, cast(index), mode="fill")


@operator("index", "_unsafe_index")
def subscript(x: Array, indices: Sequence[Array | None]) -> Array:
    return cast(x).at[_subscript(indices)].get(mode="fill")


@operator()
def _unsafe_masked_index(x: Array, mask: Array, indices: Sequence[Array | None], fill: float) -> Array:
    """A decomposed export pads and resizes with this. Where `mask` is False, the indices may be out of range."""
    if not x.size:
        shape = jax.eval_shape(lambda: subscript(jnp.zeros([max(size, 1) for size in x.shape]), indices)).shape
        return jnp.full(shape, fill, x.dtype)
    chosen, values = align(cast(mask, bool), subscript(x, indices))
    return jnp.where(chosen, values, cast(fill, values.dtype))


@operator("nonzero", "argwhere")
def nonzero(x: Array) -> Array:
    return cast(np.argwhere(concrete(x != 0, "nonzero")), integer())


@operator()
def nonzero_numpy(x: Array) -> list[Array]:
    return list(nonzero(jnp.atleast_1d(x)).T)


@operator()
def nonzero_static(x: Array, *, size: int, fill_value: int = -1) -> Array:
    if not x.ndim or not x.size:
        return jnp.full((size, x.ndim), fill_value, integer())
    return jnp.argwhere(x != 0, size=size, fill_value=fill_value)


@operator()
def masked_select(x: Array, mask: Array) -> Array:
    shape = jnp.broadcast_shapes(x.shape, mask.shape)
    return jnp.broadcast_to(x, shape)[np.broadcast_to(concrete(mask, "masked_select"), shape)]


@operator()
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    if not source.size:
        return x
    return jnp.where(mask, take(source, mask.cumsum().reshape(mask.shape) - 1), x)


@operator("index_put", "_unsafe_index_put")
def index_put(x: Array, indices: Sequence[Array | None], values: ArrayLike, accumulate: bool = False) -> Array:
    x = cast(x)
    values = cast(values, x.dtype)
    (axis, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if not others and _is_mask(mask) and values.size == 1:  # needs no count of the chosen, so it can be compiled
        chosen = lax.broadcast_in_dim(cast(mask, bool), x.shape, range(axis, axis + mask.ndim))
        return jnp.where(chosen, x + values.reshape(()) if accumulate else values.reshape(()), x)
    key = _subscript(indices)
    y = x.at[key].add(values) if accumulate else _overwrite(x, key, values, wrap_negative_indices=True)

    axis = 0
    for index in indices:
        if index is not None and not _is_mask(index):
            y = spoiled_unless(in_range(index, x.shape[axis], wraps=True), y)
        axis += index.ndim if index is not None and _is_mask(index) else 1
    return y


@operator()
@_writes_along_an_axis
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: float = 1) -> Array:
    return cast(x).at[_on_axis(x, dim, cast(index).ravel())].add(alpha * source, wrap_negative_indices=False)


@operator()
@_writes_along_an_axis
def index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _overwrite(x, _on_axis(x, dim, cast(index).ravel()), source)


@operator()
@scalar_as_vector
def index_fill(x: Array, dim: int, index: Array, value: ArrayLike) -> Array:
    x = cast(x)
    is_filled = along(jnp.zeros(x.shape[dim], bool).at[cast(index)].set(True), dim, x)
    return spoiled_unless(in_range(index, x.shape[dim], wraps=True), jnp.where(is_filled, cast(value, x.dtype), x))


@operator()
@_writes_along_an_axis
def scatter(
    x: Array, dim: int, index: Array, src: ArrayLike | None = None, *, value: ArrayLike = 0, reduce: str | None = None
) -> Array:
    x = cast(x)
    if not index.size:
        return x
    src, index = cast(value if src is None else src, x.dtype), jnp.atleast_1d(index)
    key = _per_element(index, dim)
    values = src[tuple(map(slice, index.shape))] if src.ndim else src
    if reduce is None:
        return _overwrite(x, key, values)
    writers: dict[str, Callable[..., Array]] = {"add": x.at[key].add, "multiply": x.at[key].multiply}
    write = choose("scatter with reduce", reduce, writers)
    return write(values, wrap_negative_indices=False)


@operator()
def scatter_add(x: Array, dim: int, index: Array, src: Array) -> Array:
    return scatter(x, dim, index, src, reduce="add")


@operator()
@_writes_along_an_axis
def scatter_reduce(x: Array, dim: int, index: Array, src: Array, reduce: str, *, include_self: bool = True) -> Array:
    if not index.size:
        return cast(x)
    index, src = jnp.atleast_1d(index, src)
    return _reduce_at(cast(x), _per_element(index, dim), src[tuple(map(slice, index.shape))], reduce, include_self)


@operator()
@scalar_as_vector
def index_reduce(x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True) -> Array:
    source = jnp.atleast_1d(source)
    per_element = jnp.broadcast_to(along(cast(index), dim, source), source.shape)
    return scatter_reduce(x, dim, per_element, source, reduce, include_self=include_self)


def _reduce_at(x: Array, key: Key, values: Array, reduce: str, include_self: bool) -> Array:
    if x.dtype == bool:
        return _reduce_at(x.astype(integer()), key, values.astype(integer()), reduce, include_self) != 0
    lowest, highest = (-np.inf, np.inf) if is_inexact(x.dtype) else (jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    neutral = choose("reduce", reduce, {"sum": 0, "mean": 0, "prod": 1, "amax": lowest, "amin": highest})
    counts = jnp.zeros(x.shape, integer()).at[key].add(1, wrap_negative_indices=False)
    start = x if include_self else jnp.where(counts > 0, cast(neutral, x.dtype), x)
    if reduce == "prod":
        return start * _products_at(x.shape, key, values)

    write = getattr(start.at[key], {"amax": "max", "amin": "min"}.get(reduce, "add"))
    result = write(values, wrap_negative_indices=False)
    if reduce != "mean":
        return result
    divisor = jnp.maximum(counts + include_self, 1).astype(x.dtype)
    return result / divisor if is_inexact(x.dtype) else result // divisor


def _products_at(shape: tuple[int, ...], key: Key, values: Array) -> Array:
    """The product of the values that go to each place. JAX cannot differentiate that where places repeat."""
    zeros, factors = jnp.zeros(shape, values.dtype), lax.stop_gradient(values)
    products = jnp.ones_like(zeros).at[key].multiply(factors, wrap_negative_indices=False)
    if not is_inexact(values.dtype):
        return products
    # Each factor counts by its ratio to its present value, which is 1. Zeros are apart, since nothing divides by them.
    is_zero, nonzero_factors = factors == 0, jnp.where(factors == 0, 1, factors)
    ratios = jnp.exp(zeros.at[key].add(jnp.log(jnp.where(is_zero, 1, values / nonzero_factors))))
    counts, of_zeros = jnp.zeros(shape, integer()).at[key].add(is_zero), zeros.at[key].add(values * is_zero)
    others = jnp.ones_like(zeros).at[key].multiply(nonzero_factors) * ratios
    return with_gradient_of(products, others * jnp.where(counts == 1, of_zeros, counts == 0))


@operator()
def slice_scatter(
    x: Array, src: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    x = cast(x)
    span = fitted_slice(x.shape[dim], start, end, step)
    return x.at[_on_axis(x, dim, span)].set(cast(src, x.dtype))


@operator()
def select_scatter(x: Array, src: Array, dim: int, index: int) -> Array:
    x = cast(x)
    return x.at[_on_axis(x, dim, range(x.shape[dim])[index])].set(cast(src, x.dtype))


@operator()
def diagonal_scatter(x: Array, src: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    matrices, steps = jnp.moveaxis(x, (dim1, dim2), (-2, -1)), jnp.arange(src.shape[-1])
    written = matrices.at[..., steps + max(-offset, 0), steps + max(offset, 0)].set(cast(src, matrices.dtype))
    return jnp.moveaxis(written, (-2, -1), (dim1, dim2))


@operator()
def put(x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    return index_put(jnp.ravel(x), [index.ravel()], source.ravel(), accumulate).reshape(x.shape)


@operator("fusedops.check_classes", passes_through=True)
def check_classes(y: Array, labels: Array, count: int) -> Array:
    """`y` is computed from `one_hot(labels, count)`. If it has floats, it becomes NaN for a label that is no class."""
    if count == -1 or not is_inexact(y.dtype):
        return y
    return spoiled_unless(in_range(labels, count), y)
