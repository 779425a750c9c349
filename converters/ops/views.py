"""Operators that select or rearrange elements. Given NumPy arrays, they return NumPy views."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.lib.array_utils import normalize_axis_index

from converters.common.errors import ConversionError
from converters.ops.arguments import concrete, fitted_slice, is_symbolic, stored_axis
from converters.ops.facts import Lookup, joins_ranges
from converters.ops.promotion import result_type
from converters.ops.registry import operator

Sizes = Sequence[int]

MAY_COPY = frozenset({"reshape", "reshape_as", "flatten", "ravel", "contiguous"})
"""In the source, these share memory with their input only if its strides allow it."""


def _library(*arrays: Any) -> Any:
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


def _axis(x: Array, dim: int) -> int:
    return normalize_axis_index(dim, max(x.ndim, 1))


def _along(x: Array, dim: int, index: slice | int) -> Array:
    if isinstance(index, slice) and is_symbolic(index.start, index.stop):
        x = jnp.asarray(x)
    return x[(*[slice(None)] * _axis(x, dim), index, ...)]


def _as_another_dtype(argument: Lookup) -> str | None:
    return "as another dtype" if isinstance(argument("shape"), int) else None


@operator("view", "_unsafe_view", "reshape", view=True, refuses=_as_another_dtype)
def reshape(x: Array, shape: Sizes) -> Array:
    if isinstance(shape, int):
        raise ConversionError("viewing a tensor as another dtype is not supported")
    return x.reshape(tuple(shape))


@operator("view_as", "reshape_as", view=True)
def reshape_as(x: Array, other: Array) -> Array:
    return x.reshape(other.shape)


@operator(view=True)
def flatten(x: Array, start_dim: int = 0, end_dim: int = -1) -> Array:
    start, end = _axis(x, start_dim), _axis(x, end_dim) + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])


@operator(view=True)
def ravel(x: Array) -> Array:
    return x.ravel()


@operator(view=True)
def unflatten(x: Array, dim: int, sizes: Sizes) -> Array:
    dim = _axis(x, dim)
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


@operator(view=True)
def squeeze(x: Array, dim: int | Sizes | None = None) -> Array:
    dims = range(x.ndim) if dim is None else [_axis(x, d) for d in ([dim] if isinstance(dim, int) else dim)]
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in dims])


@operator(view=True)
def unsqueeze(x: Array, dim: int) -> Array:
    return _library(x).expand_dims(x, dim)


@operator(view=True)
def permute(x: Array, dims: Sizes) -> Array:
    return x.transpose(tuple(dims))


@operator("transpose", "swapaxes", "swapdims", view=True)
def transpose(x: Array, dim0: int, dim1: int) -> Array:
    return x.swapaxes(dim0, dim1) if x.ndim else x


@operator("t", "numpy_T", view=True)
def reverse_axes(x: Array) -> Array:
    return x.T


@operator("mT", view=True)
def matrix_transpose(x: Array) -> Array:
    return x.mT


@operator("movedim", "moveaxis", view=True)
def movedim(x: Array, source: int | Sizes, destination: int | Sizes) -> Array:
    return _library(x).moveaxis(x, source, destination)


@operator("expand", "broadcast_to", view=True)
def expand(x: Array, size: Sizes, implicit: bool = False) -> Array:
    old = (1,) * (len(size) - x.ndim) + x.shape
    shape = tuple(was if new == -1 else new for was, new in zip(old, size, strict=True))
    return (jnp if is_symbolic(*shape) else _library(x)).broadcast_to(x, shape)


@operator(view=True)
def expand_as(x: Array, other: Array) -> Array:
    return expand(x, other.shape)


@operator("slice", view=True)
def slice_along(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    return _along(x, dim, fitted_slice(x.shape[dim], start, end, step))


@operator(view=True)
def select(x: Array, dim: int, index: int) -> Array:
    if not -x.shape[dim] <= index < x.shape[dim]:  # JAX would take the last element instead
        raise IndexError(f"index {index} is out of range for axis {dim} of shape {x.shape}")
    return _along(x, dim, index)


@operator(view=True)
def narrow(x: Array, dim: int, start: int, length: int) -> Array:
    start = (start if is_symbolic(start) else int(start)) + (x.shape[dim] if start < 0 else 0)
    if not 0 <= start <= start + length <= x.shape[dim]:
        raise IndexError(f"{length} elements from {start} are out of range for axis {dim} of shape {x.shape}")
    return _along(x, dim, slice(start, start + length))


@operator("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes", view=True)
def split(x: Array, sizes: int | Sizes, dim: int = 0) -> list[Array]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)] or [0]
    if sum(sizes) != x.shape[dim]:
        raise ValueError(f"the sizes {list(sizes)} do not add up to axis {dim} of shape {x.shape}")
    return _library(x).split(x, list(itertools.accumulate(sizes[:-1])), dim)


@operator("chunk", "unsafe_chunk", view=True)
def chunk(x: Array, chunks: int, dim: int = 0) -> list[Array]:
    return split(x, math.ceil(x.shape[dim] / chunks) or [0] * chunks, dim)


@operator(view=True)
def tensor_split(x: Array, sections: int | Sizes | Array, dim: int = 0) -> list[Array]:
    cuts = concrete(sections, "tensor_split").tolist()
    if isinstance(cuts, int):
        return _library(x).array_split(x, cuts, dim)
    return [slice_along(x, dim, start, end) for start, end in itertools.pairwise([0, *cuts, None])]


@operator(view=True)
def vsplit(x: Array, sections: int | Sizes) -> list[Array]:
    return tensor_split(x, sections, 0)


@operator(view=True)
def hsplit(x: Array, sections: int | Sizes) -> list[Array]:
    return tensor_split(x, sections, min(1, x.ndim - 1))


@operator(view=True)
def dsplit(x: Array, sections: int | Sizes) -> list[Array]:
    return tensor_split(x, sections, 2)


@operator(view=True)
def unbind(x: Array, dim: int = 0) -> list[Array]:
    return list(_library(x).moveaxis(x, dim, 0))


@operator(view=True)
def diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return x.diagonal(offset, dim1, dim2)


@operator(view=True)
def linalg_diagonal(x: Array, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    return diagonal(x, offset, dim1, dim2)


@operator(view=True)
def unfold(x: Array, dimension: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x.reshape(1)[:size]
    dim = _axis(x, dimension)
    if isinstance(x, np.ndarray):
        return _along(np.lib.stride_tricks.sliding_window_view(x, size, dim), dim, slice(None, None, step))
    windows = jnp.arange(0, x.shape[dim] - size + 1, step)[:, None] + jnp.arange(size)[None]
    return jnp.moveaxis(x.take(windows, dim), dim + 1, -1)


@operator(view=True)
def contiguous(x: Array) -> Array:
    return np.asarray(x, order="C") if isinstance(x, np.ndarray) else x


@operator("detach", "data", view=True)
def detach(x: Array) -> Array:
    return x if isinstance(x, np.ndarray) else jax.lax.stop_gradient(x)


@operator("cat", "concat", "concatenate", row_major=True, int8_range=joins_ranges)
def cat(tensors: Sequence[Array], dim: int = 0, *, channels_last: bool = False) -> Array:
    dtype = result_type(*tensors)
    parts = [x.astype(dtype) for x in tensors if x.shape != (0,)]  # PyTorch lets an empty vector join any shape
    if not parts:
        return tensors[0].astype(dtype)
    return _library(*parts).concatenate(parts, stored_axis(parts[0], _axis(parts[0], dim), channels_last))


@operator(int8_range=joins_ranges)
def stack(tensors: Sequence[Array], dim: int = 0) -> Array:
    dtype = result_type(*tensors)
    return _library(*tensors).stack([x.astype(dtype) for x in tensors], dim)


@operator()
def broadcast_tensors(tensors: Sequence[Array]) -> list[Array]:
    shape = jnp.broadcast_shapes(*(x.shape for x in tensors))
    return [expand(x, shape) for x in tensors]


@operator("matrix_H", "mH", "adjoint")
def adjoint(x: Array) -> Array:
    return jnp.conj(jnp.swapaxes(x, -1, -2))


def _at_least(function: Callable[[Array], Array], x: Array | Sequence[Array]) -> Array | list[Array]:
    if isinstance(x, Sequence):
        return list(map(function, x))
    shaped = function(x)
    return x if shaped.ndim == x.ndim else shaped


for _function in (jnp.atleast_1d, jnp.atleast_2d, jnp.atleast_3d):
    operator(_function.__name__, passes_through=True)(functools.partial(_at_least, _function))

_COPIED: dict[str, Callable[..., Any]] = {
    "view_copy": reshape, "squeeze_copy": squeeze, "unsqueeze_copy": unsqueeze, "permute_copy": permute,
    "transpose_copy": transpose, "t_copy": reverse_axes, "expand_copy": expand, "slice_copy": slice_along,
    "select_copy": select, "narrow_copy": narrow, "split_copy": split, "split_with_sizes_copy": split,
    "unbind_copy": unbind, "diagonal_copy": diagonal, "unfold_copy": unfold, "detach_copy": detach,
}  # fmt: skip
"""The same elements as the view's, in memory of their own."""

for _name, _view in _COPIED.items():
    operator(_name, refuses=_as_another_dtype if _view is reshape else None)(_view)
