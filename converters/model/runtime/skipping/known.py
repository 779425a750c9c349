"""The values of a traced model that follow from its inputs alone, such as masks. They can be computed first."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array

from converters.model.runtime.skipping.jaxprs import apply, kernel_of


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    function: Callable[..., Any]
    operands: tuple["Known", ...]
    may_have_gradient: bool = False

    @functools.cached_property
    def value(self) -> Array:
        return self.function(*(operand.value for operand in self.operands))


class KnownValues:
    """Gives the same `Known` for the same computation, so that the masks of all layers turn out to be one."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Known] = {}

    def given(self, value: Any) -> Known:
        return Known(lambda: value, (), may_have_gradient=isinstance(value, jax.core.Tracer) and _is_inexact(value))

    def literal(self, literal: Literal) -> Known:
        return self._made.setdefault((literal.aval, np.asarray(literal.val).tobytes()), Known(lambda: literal.val, ()))

    def derived(self, function: Callable[..., Array], *operands: Known) -> Known:
        """`function` must give booleans."""
        return self._made.setdefault((function, operands), Known(function, operands))

    def results(self, equation: JaxprEqn, operands: Sequence[Known | None]) -> list[Known] | None:
        known = tuple(operand for operand in operands if operand is not None)
        has_own_gradient = equation.primitive.name == "custom_vjp_call"  # its parameters cannot be hashed
        if len(known) < len(operands) or equation.effects or has_own_gradient or kernel_of(equation):
            return None
        step = equation.primitive, tuple(equation.params.items()), known
        results = self._made.setdefault(step, Known(functools.partial(apply, equation), known))
        has_gradient = any(operand.may_have_gradient for operand in known)
        return [
            self._made.setdefault((results, index), _item(results, index, has_gradient and _is_inexact(result.aval)))
            for index, result in enumerate(equation.outvars)
        ]


def _item(results: Known, index: int, may_have_gradient: bool) -> Known:
    return Known(lambda results: results[index], (results,), may_have_gradient)


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)
