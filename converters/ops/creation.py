"""Operators that make a tensor from sizes and numbers."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from converters.ops.arguments import concrete, is_symbolic
from converters.ops.dtypes import DtypeCode, to_dtype
from converters.ops.indexing import in_range, spoiled_unless
from converters.ops.promotion import FLOAT, cast, integer, result_type
from converters.ops.registry import operator


@operator()
def full(size: Sequence[int], fill_value: ArrayLike, *, dtype: DtypeCode | None = None) -> Array:
    return jnp.broadcast_to(cast(fill_value, to_dtype(dtype)), tuple(size))


@operator("zeros", "empty")
def zeros(size: Sequence[int], *, dtype: DtypeCode | None = None) -> Array:
    return full(size, 0.0, dtype=dtype)


@operator()
def ones(size: Sequence[int], *, dtype: DtypeCode | None = None) -> Array:
    return full(size, 1.0, dtype=dtype)


@operator()
def scalar_tensor(s: ArrayLike, *, dtype: DtypeCode | None = None) -> Array:
    return cast(s, to_dtype(dtype, FLOAT))


@operator()
def new_full(x: Array, size: Sequence[int], fill_value: ArrayLike, *, dtype: DtypeCode | None = None) -> Array:
    return full(size, fill_value, dtype=x.dtype.name if dtype is None else dtype)


@operator("new_zeros", "new_empty")
def new_zeros(x: Array, size: Sequence[int], *, dtype: DtypeCode | None = None) -> Array:
    return new_full(x, size, 0, dtype=dtype)


@operator()
def new_ones(x: Array, size: Sequence[int], *, dtype: DtypeCode | None = None) -> Array:
    return new_full(x, size, 1, dtype=dtype)


@operator(elementwise=True)
def full_like(x: Array, fill_value: ArrayLike, *, dtype: DtypeCode | None = None) -> Array:
    return new_full(x, x.shape, fill_value, dtype=dtype)


@operator("zeros_like", "empty_like", "zero", elementwise=True)
def zeros_like(x: Array, *, dtype: DtypeCode | None = None) -> Array:
    return full_like(x, 0, dtype=dtype)


@operator(elementwise=True)
def ones_like(x: Array, *, dtype: DtypeCode | None = None) -> Array:
    return full_like(x, 1, dtype=dtype)


@operator(elementwise=True)
def fill(x: Array, value: ArrayLike) -> Array:
    return full_like(x, value)


@operator(elementwise=True)
def copy(x: Array, src: ArrayLike, non_blocking: bool = False) -> Array:
    return full_like(x, src)


@operator()
def arange(
    start: ArrayLike = 0, end: ArrayLike | None = None, step: ArrayLike = 1, *, dtype: DtypeCode | None = None
) -> Array:
    if end is None:
        start, end = 0, start
    if is_symbolic(start, end):
        return jnp.arange(start, end, concrete(step, "arange").item()).astype(to_dtype(dtype, result_type(step, 0)))
    first, stop, stride = (concrete(number, "arange").item() for number in (start, end, step))
    values = first + stride * np.arange(math.ceil((stop - first) / stride))  # in 64 bits, as PyTorch counts
    return cast(values, to_dtype(dtype, result_type(first, stop, stride, 0)))


@operator()
def linspace(start: ArrayLike, end: ArrayLike, steps: int, *, dtype: DtypeCode | None = None) -> Array:
    library = jnp if isinstance(start, jax.Array) or isinstance(end, jax.Array) else np  # NumPy has 64 bits
    return cast(library.linspace(start, end, steps), to_dtype(dtype, FLOAT))


@operator()
def logspace(
    start: ArrayLike, end: ArrayLike, steps: int, base: float = 10.0, *, dtype: DtypeCode | None = None
) -> Array:
    library = jnp if isinstance(start, jax.Array) or isinstance(end, jax.Array) else np
    return cast(library.logspace(start, end, steps, base=base), to_dtype(dtype, FLOAT))


@operator()
def eye(n: int, m: int | None = None, *, dtype: DtypeCode | None = None) -> Array:
    return jnp.eye(n, m, dtype=to_dtype(dtype, FLOAT))


@operator()
def tril(x: Array, diagonal: int = 0) -> Array:
    return jnp.tril(x, diagonal)


@operator()
def triu(x: Array, diagonal: int = 0) -> Array:
    return jnp.triu(x, diagonal)


@operator()
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: DtypeCode | None = None,
) -> Array:
    if window_length == 1:
        return ones([1], dtype=dtype)
    phase = np.linspace(0, 2 * np.pi, window_length, endpoint=not periodic)
    return cast(alpha - beta * np.cos(phase), to_dtype(dtype, FLOAT))


@operator()
def hann_window(window_length: int, periodic: bool = True, *, dtype: DtypeCode | None = None) -> Array:
    return hamming_window(window_length, periodic, 0.5, 0.5, dtype=dtype)


@operator()
def one_hot(x: Array, num_classes: int = -1) -> Array:
    if num_classes == -1:
        num_classes = int(concrete(x, "one_hot without num_classes").max()) + 1
    marks = jax.nn.one_hot(x, num_classes, dtype=integer())
    if not isinstance(x, jax.core.Tracer):
        return spoiled_unless(in_range(np.asarray(x), num_classes), marks)
    # One element for each wrong label is spoiled. A whole row could add up to zero, by overflow.
    is_wrong = ((x < 0) | (cast(x, integer()) >= num_classes))[..., None]
    is_first = jax.lax.broadcasted_iota(int, marks.shape, marks.ndim - 1) == 0
    return jnp.where(is_wrong & is_first, jnp.iinfo(marks.dtype).min, marks)


@operator()
def meshgrid(tensors: Sequence[Array], *, indexing: str = "ij") -> list[Array]:
    return list(jnp.meshgrid(*map(jnp.atleast_1d, tensors), indexing=indexing))


@operator("empty_strided", "empty_permuted")
def empty_strided(size: Sequence[int], stride: Sequence[int], *, dtype: DtypeCode | None = None) -> Array:
    return zeros(size, dtype=dtype)


@operator()
def new_empty_strided(x: Array, size: Sequence[int], stride: Sequence[int], *, dtype: DtypeCode | None = None) -> Array:
    return new_zeros(x, size, dtype=dtype)


@operator()
def tril_indices(row: int, col: int, offset: int = 0, *, dtype: DtypeCode | None = None) -> Array:
    return cast(np.stack(np.tril_indices(row, offset, col)), to_dtype(dtype, integer()))


@operator()
def triu_indices(row: int, col: int, offset: int = 0, *, dtype: DtypeCode | None = None) -> Array:
    return cast(np.stack(np.triu_indices(row, offset, col)), to_dtype(dtype, integer()))


def _window(symmetric: Callable[[int], np.ndarray], length: int, periodic: bool, dtype: DtypeCode | None) -> Array:
    """A periodic window is a symmetric one without its last point."""
    return cast(symmetric(length + (periodic and length > 1))[:length], to_dtype(dtype, FLOAT))


@operator()
def bartlett_window(window_length: int, periodic: bool = True, *, dtype: DtypeCode | None = None) -> Array:
    return _window(np.bartlett, window_length, periodic, dtype)


@operator()
def blackman_window(window_length: int, periodic: bool = True, *, dtype: DtypeCode | None = None) -> Array:
    return _window(np.blackman, window_length, periodic, dtype)


@operator()
def kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12, *, dtype: DtypeCode | None = None
) -> Array:
    return _window(lambda length: np.kaiser(length, beta), window_length, periodic, dtype)
