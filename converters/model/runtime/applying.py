"""Applies an operator to arrays. The executor and the functions of written source both end here."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from converters.common.trees import nested_map
from converters.model.runtime.meshes import at_trace_time
from converters.ops.arguments import is_symbolic
from converters.ops.registry import OPERATORS, Updates
from fusedops.kernels.boundaries import offer

_MAX_CONCRETE_ROWS, _MAX_CONCRETE_LENGTH = 64, 2**17


def apply_to_arrays(name: str, arrays: tuple, options: dict[str, Any], update: Callable[[str, Any], None]) -> Any:
    """`update(parameter, array)` stores a statistic that the operator has changed."""
    operator = OPERATORS[name]
    if (result := offer(name, *arrays, **options)) is NotImplemented:
        result = operator.function(*arrays, **options)
    if isinstance(result, Updates):
        for parameter, array in result.arguments.items():
            update(parameter, array)
        result = result.result
    if operator.passes_through and result is arrays[0]:
        return result

    operands = jax.tree.leaves((arrays, options))  # with the arrays in a `Ragged`
    if operator.is_random or any(isinstance(leaf, jax.Array) or is_symbolic(leaf) for leaf in operands):
        return result
    return _concretely(lambda: operator.function(*arrays, **options), result)


def _concretely(run: Callable[[], Any], result: Any) -> Any:
    """`result` as a NumPy array if it could be sizes or positions, which must stay known under `jit`."""
    if not isinstance(result, jax.Array):
        return nested_map(lambda leaf: np.asarray(leaf) if isinstance(leaf, np.generic) else leaf, result)
    if jnp.issubdtype(result.dtype, jnp.inexact):
        limit = 1
    else:
        limit = _MAX_CONCRETE_ROWS * min(max(result.shape, default=1), _MAX_CONCRETE_LENGTH)
    if result.size > limit:
        return result
    with at_trace_time():
        return np.asarray(run() if isinstance(result, jax.core.Tracer) else result)
