"""ATen's conventions for axes, per-axis lists and options."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array
from numpy.lib.array_utils import normalize_axis_tuple

from converters.common.errors import ConversionError, UnknownSize

Ints = int | Sequence[int]
Key = TypeVar("Key")
Choice = TypeVar("Choice")


def as_tuple(values: Ints) -> tuple[int, ...]:
    return tuple(values) if isinstance(values, Sequence) else (values,)


def per_axis(values: Ints, rank: int) -> tuple[int, ...]:
    """One number stands for every axis."""
    values = as_tuple(values)
    return values * rank if len(values) == 1 else values


def axes_of(x: Array, dim: Ints | None) -> tuple[int, ...]:
    """The axes that `dim` names: all if it is None or empty. A tensor without axes accepts 0 and -1."""
    named = () if dim is None else normalize_axis_tuple(as_tuple(dim), max(x.ndim, 1))
    return named if named and x.ndim else tuple(range(x.ndim))


def scalar_as_vector(function: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator along an axis. ATen treats a tensor without axes as a vector of one, and drops the axis again."""

    @functools.wraps(function)
    def along_an_axis(x: Array, *args: Any, **kwargs: Any) -> Any:
        if x.ndim:
            return function(x, *args, **kwargs)
        results = function(x.reshape(1), *args, **kwargs)
        return jax.tree.map(lambda y: y.reshape(()) if y.size == 1 else y, results)

    return along_an_axis


def stored_axis(x: Array, axis: int, channels_last: bool) -> int:
    return [0, x.ndim - 1, *range(1, x.ndim - 1)][axis] if channels_last else axis


def spatial_axes(x: Array, rank: int, channels_last: bool = False) -> list[int]:
    """Where the source's last `rank` axes lie. Without a batch, axis 1 is one of them, and may have been moved."""
    return [stored_axis(x, axis, channels_last) for axis in range(x.ndim - rank, x.ndim)]


def along(vector: ArrayLike, axis: int, x: Array) -> Array:
    """`vector`, shaped to run along that axis of `x`."""
    return jax.numpy.reshape(vector, [-1 if other == axis % x.ndim else 1 for other in range(x.ndim)])


def is_symbolic(*sizes: Any) -> bool:
    """Whether any is a size that stays variable, as in an export."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def fitted_slice(length: int, start: int | None, end: int | None, step: int) -> slice:
    """The same slice with bounds that JAX can hold: ATen writes "to the end" as the largest int64."""
    if not is_symbolic(length, start, end):
        return slice(*slice(start, end, step).indices(length))

    def bound(position: int | None) -> int | None:
        return None if isinstance(position, int) and abs(position) >= np.iinfo(np.int32).max else position

    # An export notes that the end must not pass the length.
    if end is not None and is_symbolic(end) and not is_symbolic(length) and end > length:
        end = length
    return slice(bound(start), bound(end), step)


def choose(what: str, option: Key, choices: Mapping[Key, Choice]) -> Choice:
    if option not in choices:
        raise ConversionError(f"{what}={option!r} is not supported, only {', '.join(map(repr, choices))}")
    return choices[option]


def concrete(x: ArrayLike | Sequence[int], what: str) -> np.ndarray:
    """The values of `x`, for an operator whose result has a size that depends on them."""
    if isinstance(x, jax.core.Tracer):
        x = x.to_concrete_value()  # under `grad` alone, the values are known
    if x is None:
        raise unknown_size(what)
    return np.asarray(x)


def unknown_size(what: str) -> UnknownSize:
    return UnknownSize(
        f"{what} gives a result whose size depends on a tensor's values, which JAX does not know while it traces. "
        "Call the model outside `jit` and `vmap`, or pass `outputs=` to `load_model` to stop before this step."
    )
