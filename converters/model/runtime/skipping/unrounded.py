"""Runs equations in float32 that were traced in half precision, without rounding on the way in or out.

XLA would spend a pass over memory on each rounding beside a native kernel, and keep a rounded copy of each weight.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array

from converters.model.runtime.skipping.jaxprs import apply, kernel_of
from fusedops.kernels import native

Read = Callable[[Any], Any]


class Unrounded:
    """The float32 values behind some variables of one jaxpr."""

    def __init__(self) -> None:
        self._sources: dict[Any, Array] = {}
        self._results: dict[Any, Array] = {}

    def compute(self, equation: JaxprEqn, read: Read) -> list[Array]:
        """Runs an equation that has one result."""
        operands = [self._widen(atom, read) for atom in equation.invars]
        kernel, (variable,) = kernel_of(equation), equation.outvars
        (self._results[variable],) = native.run(kernel, *operands) if kernel else apply(equation, *operands)
        return [self._results[variable].astype(variable.aval.dtype)]  # type: ignore[attr-defined]

    def convert(self, equation: JaxprEqn, read: Read) -> list[Array] | None:
        """The result, if the equation widens what `compute` has rounded. A model's own round trip still rounds."""
        if equation.primitive.name != "convert_element_type" or isinstance(equation.invars[0], Literal):
            return None
        (source,), (target,) = equation.invars, equation.outvars
        if source.aval.dtype == jnp.float32:  # type: ignore[attr-defined]
            self._sources[target] = read(source)
        is_undone = equation.params["new_dtype"] == jnp.float32 and source in self._results
        return [self._results[source]] if is_undone else None

    def _widen(self, atom: Any, read: Read) -> Array:
        known = None if isinstance(atom, Literal) else self._results.get(atom, self._sources.get(atom))
        return jnp.asarray(read(atom) if known is None else known, jnp.float32)
