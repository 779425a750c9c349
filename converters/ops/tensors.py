"""A tensor's shape and dtype, copies and casts, and the ways between tensors and Python numbers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import concrete_or_error
from jaxtyping import Array

from converters.ops.dtypes import CODES, DtypeCode, narrow, to_dtype
from converters.ops.facts import keeps_range
from converters.ops.registry import operator


def _size(x: Array, dim: int | None = None) -> int | list[int]:
    return list(x.shape) if dim is None else x.shape[dim]


QUERIES: dict[str, Callable[..., Any]] = {
    "size": _size,
    "dim": lambda x: x.ndim,
    "numel": lambda x: x.size,
    "len": lambda x: x.shape[0],
    "is_floating_point": lambda x: bool(jnp.issubdtype(x.dtype, jnp.floating)),
    "is_complex": lambda x: bool(jnp.issubdtype(x.dtype, jnp.complexfloating)),
    "device": lambda x: "cpu",
    "is_cpu": lambda x: True,
    "is_cuda": lambda x: False,
    "is_nested": lambda x: False,
    "is_sparse": lambda x: False,
    "requires_grad": lambda x: bool(jnp.issubdtype(x.dtype, jnp.inexact)),
}
"""Operators that read no element."""

for _name, _query in QUERIES.items():
    operator(_name)(_query)


@operator()
def dtype(x: Array) -> int:
    # Without 64 bits in JAX, a tensor of indices is int32 here and was int64 in the source.
    name = "int64" if x.dtype == to_dtype("int64") else x.dtype.name
    return next(code for code, known in CODES.items() if known == name)


def _concrete(x: Array) -> np.ndarray:
    return np.asarray(concrete_or_error(None, x))


operator("item", "_local_scalar_dense")(lambda x: _concrete(x).item())
operator("tolist")(lambda x: _concrete(x).tolist())
operator("int")(lambda x: int(_concrete(x).item()))
operator("float")(lambda x: float(_concrete(x).item()))
operator("bool", "is_nonzero")(lambda x: bool(_concrete(x).item()))


@operator("fusedops.known_or")
def known_or(x: Array, assumed: np.ndarray) -> np.ndarray:
    """The values of `x`, or `assumed` while JAX traces."""
    known = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    return np.asarray(assumed if known is None else known)


@operator("fusedops.is_same")
def is_same(x: Array, other: Array) -> Array | np.ndarray:
    """As `equal`, but it gives a tensor."""
    return (x == other).all() if x.shape == other.shape else np.array(False)


@operator()
def _shape_as_tensor(x: Array) -> np.ndarray:
    return np.array(x.shape, np.int64)


@operator("NumToTensor")
def from_number(value: int | float) -> np.ndarray:
    return np.array(value)


@operator("tensor", "as_tensor")
def tensor(data: Any, dtype: DtypeCode | None = None) -> np.ndarray | Array:
    if hasattr(data, "dtype"):
        return to(data, dtype)
    array = narrow(np.array(data), "A constant")
    return array.astype(to_dtype(dtype, np.float32 if array.dtype.kind == "f" else array.dtype))


@operator("clone", "lift_fresh_copy", "alias_copy", int8_range=keeps_range)
def clone(x: Array, *, channels_last: bool = False) -> Array:
    return x


@operator("fusedops.function_input")
def function_input(x: Array) -> Array:
    """A copy, which takes the gradient that a `custom_gradient` computes for `x`."""
    return x


@operator("alias", "positive", "lift_fresh", "cpu", "cuda", "resolve_conj", "resolve_neg", passes_through=True)
def alias(x: Array, *ignored: Any, channels_last: bool = False) -> Array:
    return x


@operator("to", "type_as", passes_through=True)
def to(
    x: Array, *how: Any, dtype: DtypeCode | None = None, non_blocking: bool = False, copy: bool = False,
    channels_last: bool = False,
) -> Array:  # fmt: skip
    """`how` is a device, a dtype, both, or a tensor to match, and then the flags `non_blocking` and `copy`."""
    flags = [argument for argument in how if isinstance(argument, bool)]
    codes = [argument for argument in how if type(argument) is int]
    models = [argument.dtype for argument in how if hasattr(argument, "dtype")]
    wanted = models[0] if models else to_dtype(codes[0] if codes else dtype, x.dtype)
    if wanted != x.dtype:
        with np.errstate(invalid="ignore"):  # T5 casts log(0) to an integer, and does not use the result
            return x.astype(wanted)
    return x.copy() if copy or flags[1:2] == [True] else x


@operator("_to_copy")
def to_copy(
    x: Array, *, dtype: DtypeCode | None = None, non_blocking: bool = False, channels_last: bool = False
) -> Array:
    return to(x, dtype=dtype)
