"""Computes integers in 64 bits, as the source does, wherever JAX's 32 may be too few.

Such a result is a `Deferred` int32 tensor that carries its exact values. Further integer operators, casts to floats and
indexing all use those, so a hash such as `ids * prime % size` is exact and needs no check. Only when the values must
become int32, as for a model's output, are they checked. Under `jit` that is a branch which calls the host if it fails.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from converters.common.trees import nested_map
from converters.model.runtime.checks import zero_if
from converters.model.runtime.handles import Handle, handles, unwrap
from converters.model.runtime.magnitudes import (
    LARGEST_INT32,
    PRODUCTS,
    SUMS,
    dtype_of,
    gives_int32,
    largest,
    magnitude,
    operands_of,
    result_magnitude,
)
from converters.model.runtime.meshes import at_trace_time
from converters.ops.deferred import Deferred
from converters.ops.dtypes import IntegerOverflow, has_64_bits, narrow
from converters.ops.promotion import is_inexact
from converters.ops.registry import Operator
from fusedops.kernels.boundaries import is_exporting

_SMALL_OFFSET = 2**16
"""Adding a smaller constant to an int32 is left in 32 bits under `jit`. That is how positions and counters advance."""

_NARROW_FLOATS = {"float64": np.float32, "complex128": np.complex64}
_WITH_POSITIONS = frozenset({"sort", "topk", "max", "min", "kthvalue", "median", "mode", "cummax", "cummin"})
_CASTS = ("to", "type_as", "_to_copy")
_PROMOTING = frozenset({*_CASTS, "where", "cat", "concat", "stack"})
"""Like the elementwise operators, these turn integers into floats. Any other takes them for indices or lengths."""


Integers = Int[Array | np.ndarray, "..."]


class Wide(NamedTuple):
    """The `structure` of a tensor that may not fit in int32."""

    exact: Integers
    magnitude: float
    is_product: bool
    """If not, it comes from sums alone, as lengths and positions do. Those are checked only as a model's outputs."""
    made_by: str
    """For errors."""


def is_wide(value: Any) -> bool:
    return isinstance(value, Handle) and isinstance(value.structure, Wide)


def prepared(name: str, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """The same arguments, with each wide tensor in 32 bits if the operator takes it for an index or for floats."""
    tensors = list(handles((args, kwargs)))
    if not any(is_wide(x) or _is_large_constant(x) for x in tensors):
        return args, kwargs
    if floats := [dtype_of(x) for x in tensors if is_inexact(dtype_of(x))]:
        if operator.elementwise or name in _PROMOTING:
            return unwrap((args, kwargs), functools.partial(_as_floats, dtype=floats[0]))
        return as_indices((args, kwargs))
    indices = {"index", "indices"}
    positions = {operator.positions.get(parameter) for parameter in indices}
    args = tuple(as_indices(arg) if position in positions else arg for position, arg in enumerate(args))
    return args, {key: as_indices(value) if key in indices else value for key, value in kwargs.items()}


def compute(name: str, operator: Operator, args: tuple, kwargs: dict[str, Any], place: Callable[[], str]) -> Any:
    """The operator's result if it needs 64 bits, and otherwise None."""
    if has_64_bits() or is_exporting():  # ONNX computes in 64 bits anyway
        return None
    tensors = list(handles((args, kwargs)))
    wide = [x.structure for x in tensors if is_wide(x)]
    if "rng" in kwargs or not (wide or _may_overflow(name, operator, args, kwargs, tensors)):
        return None

    known = result_magnitude(name, operator, args, kwargs)
    is_product = name in PRODUCTS or any(x.is_product for x in wide)
    made_by = f"The result of `{name}` in {place().replace('The model', 'the model')}"

    def to_handle(result: Any) -> Any:
        if not isinstance(result, jax.Array | np.ndarray):
            return result
        if result.dtype != np.int64:
            return Handle(result.astype(_NARROW_FLOATS.get(result.dtype.name, result.dtype)))
        handle = Handle(_in_32_bits(Wide(result, known, is_product, made_by)))
        if not handle.is_concrete:
            handle.magnitude = known
        return handle

    arrays, options = unwrap((args, kwargs), _exact)
    # What does not depend on traced values is computed at once, which tells exactly whether it fits.
    with jax.enable_x64(), at_trace_time() if _are_known((arrays, options)) else contextlib.nullcontext():
        results = operator.function(*arrays, **options)
        if name in _WITH_POSITIONS and isinstance(results, tuple):
            results = results[0], results[1].astype(np.int32)
        return nested_map(to_handle, results)


def views_of(base: Handle, take: Callable[[Any], Any]) -> Any:
    """What `take` makes of a wide tensor: an array, a `Deferred`, or a list of those."""
    with jax.enable_x64():
        return nested_map(lambda view: _in_32_bits(base.structure._replace(exact=view)), take(base.structure.exact))


def as_indices(value: Any) -> Any:
    """An index that is beyond int32 is out of range, and stays so as the nearest int32. It needs no check."""
    return unwrap(value, lambda x: Handle(_clipped(x.structure)) if is_wide(x) else x)


def as_outputs(value: Any) -> Any:
    return unwrap(value, lambda x: Handle(_checked(x.structure)) if is_wide(x) else x)


def _may_overflow(name: str, operator: Operator, args: tuple, kwargs: dict[str, Any], tensors: list[Handle]) -> bool:
    """Whether an operator without wide operands may take or give an integer beyond int32."""
    if not tensors:
        return False
    if name in _CASTS and is_inexact(dtype_of(tensors[0])):
        return _casts_large_floats(args, kwargs)
    if any(is_inexact(dtype_of(x)) for x in tensors):
        return False
    operands = operands_of(args, kwargs)
    if any(isinstance(operand, float) for operand in operands) or gives_int32(name, operator, args, kwargs):
        return False
    constants = [magnitude(x) for x in operands if isinstance(x, int) or (isinstance(x, Handle) and x.is_concrete)]
    if operator.elementwise and max(constants, default=0) > LARGEST_INT32:
        return True
    if name not in SUMS and name not in PRODUCTS:
        return False
    is_traced = [isinstance(x, Handle) and not x.is_concrete for x in operands]
    if name in SUMS and operator.elementwise and sum(is_traced) == 1 and math.prod(constants) < _SMALL_OFFSET:
        return False
    return result_magnitude(name, operator, args, kwargs) > LARGEST_INT32


def _casts_large_floats(args: tuple, kwargs: dict[str, Any]) -> bool:
    """Only floats that are known count, so that `x.long()` costs nothing under `jit`."""
    to_int64 = any(code in (4, "int64") for code in (*args[1:], kwargs.get("dtype")) if isinstance(code, int | str))
    return to_int64 and args[0].is_concrete and magnitude(args[0]) > LARGEST_INT32


def _exact(handle: Handle) -> Any:
    """The array, with the integer dtype that the source has for it."""
    if is_wide(handle):
        return handle.structure.exact
    array = handle.read()
    if array.dtype != np.int32 or handle.is_int32:
        return array
    with jax.enable_x64():
        return np.asarray(array, np.int64) if _are_known(array) else array.astype(np.int64)


def _are_known(arrays: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays))


def _in_32_bits(wide: Wide) -> Any:
    """An int32 array if it is known to fit, and otherwise a `Deferred` one."""
    if _are_known(wide.exact):
        exact = np.asarray(wide.exact)  # as NumPy's, it stays known under `jit`
        wide = wide._replace(exact=exact, magnitude=largest(exact))
    if wide.magnitude <= LARGEST_INT32:
        return wide.exact.astype(np.int32)
    force = _checked if wide.is_product or _are_known(wide.exact) else _clipped
    return Deferred(wide.exact.shape, np.dtype(np.int32), functools.cache(lambda: force(wide)), wide)


def _as_floats(handle: Handle, dtype: np.dtype) -> Handle:
    if not (is_wide(handle) or _is_large_constant(handle)):
        return handle
    with jax.enable_x64():
        return Handle(_exact(handle).astype(dtype))


def _is_large_constant(handle: Handle) -> bool:
    return (
        dtype_of(handle) == np.int64 and not has_64_bits() and handle.is_concrete and magnitude(handle) > LARGEST_INT32
    )


def _clipped(wide: Wide) -> Integers:
    with jax.enable_x64():
        return wide.exact.clip(-LARGEST_INT32 - 1, LARGEST_INT32).astype(np.int32)


def _checked(wide: Wide) -> Integers:
    if _are_known(wide.exact):
        with jax.enable_x64(False):
            return narrow(np.asarray(wide.exact), wide.made_by)
    with jax.enable_x64():
        narrowed = wide.exact.astype(np.int32)
        fits = (narrowed.astype(np.int64) == wide.exact).all()

    def refuse() -> None:
        raise IntegerOverflow(f"{wide.made_by} holds a value", "int32")

    return narrowed + zero_if(fits, refuse)
