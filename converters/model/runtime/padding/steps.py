"""Two traces of one call as a single list of steps, in which each value has its shape in both."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from converters.model.runtime.padding.intervals import Interval, unknown

_CALLS = ("jit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")

READS_SIZE = "the model computes with the number of steps, as `size(1)` and an index from the end do"


class OtherCode(Exception):
    """The traces differ in more than their sizes."""


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the longer trace. Its *padding* is the elements that the shorter trace lacks."""

    shape: tuple[int, ...]
    short_shape: tuple[int, ...]
    dtype: Any
    bounds: Interval
    padding: dict[int, Interval] = dataclasses.field(default_factory=dict)
    """For a time axis, tighter bounds on the elements that lie in the padding along it."""
    scattered: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    """For a time axis whose padding is not at its end, as after merging it with the batch: which places are real."""
    columns: "Sequence[Value]" = ()
    """If it was joined along its last axis, as the indices of a scatter are: the parts."""
    cause: str | None = None
    """Why its other elements may differ from those of the shorter trace."""

    @classmethod
    def of(cls, long: Any, short: Any) -> "Value":
        """Takes the value's type in each trace."""
        if len(long.shape) != len(short.shape):
            raise OtherCode
        return cls(long.shape, short.shape, long.dtype, unknown(long.dtype))

    @property
    def time_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if size != self.short_shape[axis]]

    def bounds_along(self, axis: int) -> Interval:
        return self.padding.get(axis, self.bounds)


class Step(NamedTuple):
    name: str
    operands: list[Value]
    results: list[Value]
    params: dict[str, Any]
    short_params: dict[str, Any]
    layer: str


def constant(long: Any, short: Any) -> Value:
    value = Value.of(jax.typeof(long), jax.typeof(short))
    is_known = not any(isinstance(x, jax.core.Tracer) for x in (long, short))
    is_weight = long is short and isinstance(long, jax.Array) and long.ndim > 0
    if not is_known or is_weight or 0 in value.shape or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return value

    long, short = np.asarray(long), np.asarray(short)
    if long[tuple(map(slice, short.shape))].tobytes() != short.tobytes():
        value.cause = READS_SIZE
    if not np.iscomplexobj(long):
        value.bounds = Interval.around(long, *([] if value.time_axes else [short]))
        for axis in value.time_axes:
            if short.shape[axis] < long.shape[axis]:
                value.padding[axis] = Interval.around(np.moveaxis(long, axis, 0)[short.shape[axis] :])
    return value


def pair_up(long: Any, short: Any, inputs: Sequence[Value], steps: list[Step], layer: str = "") -> list[Value]:
    """Appends the equations of two jaxprs to `steps`, with those of the functions they call. Returns the results."""
    constants = list(zip(getattr(long, "consts", ()), getattr(short, "consts", ()), strict=False))
    long, short = getattr(long, "jaxpr", long), getattr(short, "jaxpr", short)
    if _outline(long) != _outline(short):
        raise OtherCode
    values = dict(zip(long.invars, inputs, strict=True))
    values |= {var: constant(*pair) for var, pair in zip(long.constvars, constants, strict=True)}
    partners = dict(zip((*long.constvars, *long.invars), (*short.constvars, *short.invars), strict=True))

    def read(atom: Any, partner: Any) -> Value:
        if isinstance(atom, Literal) and isinstance(partner, Literal):
            return constant(atom.val, partner.val)
        if isinstance(atom, Literal) or partners[atom] is not partner:
            raise OtherCode
        return values[atom]

    for equation, other in zip(long.eqns, short.eqns, strict=True):
        name, operands = equation.primitive.name, list(map(read, equation.invars, other.invars))
        scope = ".".join(filter(None, [layer, *str(equation.source_info.name_stack).split("/")]))
        if name in _CALLS:
            bodies = [params.get("jaxpr") or params["call_jaxpr"] for params in (equation.params, other.params)]
            results = pair_up(bodies[0], bodies[1], operands, steps, scope)
        else:
            results = [Value.of(a.aval, b.aval) for a, b in zip(equation.outvars, other.outvars, strict=True)]
            steps.append(Step(name, operands, results, equation.params, other.params, scope))
        values.update(zip(equation.outvars, results, strict=True))
        partners.update(zip(equation.outvars, other.outvars, strict=True))
    return list(map(read, long.outvars, short.outvars))


def _outline(jaxpr: Any) -> tuple:
    equations = [(equation.primitive, len(equation.invars), len(equation.outvars)) for equation in jaxpr.eqns]
    return len(jaxpr.constvars), len(jaxpr.invars), len(jaxpr.outvars), equations
