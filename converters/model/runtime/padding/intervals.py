"""Bounds on the values that an elementwise primitive gives. They show that a mask hides the padding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Interval(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, *values: Any) -> "Interval":
        with np.errstate(invalid="ignore"):
            low, high = float(np.min(values)), float(np.max(values))
        return cls(low, high) if low <= high else ANYTHING  # NaN


ANYTHING = Interval(-math.inf, math.inf)
ZERO, ONE, EITHER = Interval(0, 0), Interval(1, 1), Interval(0, 1)

ORDINARY = Interval(-1e3, 1e3)
"""What a model takes its activations to stay within, when it hides a step by adding -1e4 to its score."""


def unknown(dtype: Any) -> Interval:
    if dtype == np.bool_:
        return EITHER
    return ORDINARY if jnp.issubdtype(dtype, jnp.floating) else ANYTHING


def _add(x: Interval, y: Interval) -> Interval:
    return Interval.around(x.low + y.low, x.high + y.high)


def _negate(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def _multiply(x: Interval, y: Interval) -> Interval:
    return Interval.around(*(a * b if a and b else 0 for a in x for b in y))


def _divide(x: Interval, y: Interval) -> Interval | None:
    if x == ZERO:
        return ZERO
    return _multiply(x, Interval(1 / y.high, 1 / y.low)) if y.low > 0 else None


def _less(x: Interval, y: Interval) -> Interval:
    return Interval(x.high < y.low, x.low < y.high)


def _equal(x: Interval, y: Interval) -> Interval:
    return Interval(x.low == x.high == y.low == y.high, x.low <= y.high and y.low <= x.high)


def _not(x: Interval) -> Interval:
    return Interval(1 - x.high, 1 - x.low)


def _largest(x: Interval, y: Interval) -> Interval:
    return Interval(max(x.low, y.low), max(x.high, y.high))


def _smallest(x: Interval, y: Interval) -> Interval:
    return Interval(min(x.low, y.low), min(x.high, y.high))


def _rising(function: Callable[[Any], Any]) -> Callable[[Interval], Interval]:
    def bound(x: Interval) -> Interval:
        with np.errstate(all="ignore"):
            return Interval.around(*function(np.array(x)))

    return bound


def _select(which: Interval, *cases: Interval) -> Interval:
    return cases[int(which.low)] if which in (ZERO, ONE) else Interval.around(*cases)


def _keeping_zero(x: Interval) -> Interval | None:
    return ZERO if x == ZERO else None


_ON_NUMBERS: dict[str, Callable[..., Interval | None]] = {
    "add": _add,
    "add_any": _add,
    "sub": lambda x, y: _add(x, _negate(y)),
    "neg": _negate,
    "mul": _multiply,
    "max": _largest,
    "min": _smallest,
    "clamp": lambda low, x, high: _smallest(_largest(x, low), high),
    "abs": lambda x: _largest(_largest(x, _negate(x)), ZERO),
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "le": lambda x, y: _not(_less(y, x)),
    "ge": lambda x, y: _not(_less(x, y)),
    "eq": _equal,
    "ne": lambda x, y: _not(_equal(x, y)),
    "select_n": _select,
    **{name: _rising(getattr(np, name)) for name in ("exp", "log", "tanh")},
    **dict.fromkeys(("copy", "stop_gradient", "name", "sharding_constraint", "reshard", "pvary"), lambda x: x),
    **dict.fromkeys(("square", "sqrt", "sign", "erf", "sin", "expm1", "log1p"), _keeping_zero),
}
_ON_BOOLEANS: dict[str, Callable[..., Interval]] = {"and": _smallest, "or": _largest, "not": _not}

ELEMENTWISE = frozenset(
    """convert_element_type bitcast_convert_type div rem pow integer_pow rsqrt cbrt exp2 logistic erfc erf_inv lgamma
    digamma cos tan asin acos atan atan2 sinh cosh asinh acosh atanh floor ceil round nextafter is_finite xor shift_left
    shift_right_logical shift_right_arithmetic eq_to lt_to le_to real imag complex conj reduce_precision
    threefry2x32""".split()  # noqa: SIM905
).union(_ON_NUMBERS, _ON_BOOLEANS)


def apply(name: str, operands: list[Interval], dtype: Any, params: dict[str, Any]) -> Interval:
    """`dtype` is that of the result."""
    found = None
    if name in _ON_NUMBERS:
        found = _ON_NUMBERS[name](*operands)
    elif name in _ON_BOOLEANS and dtype == np.bool_:
        found = _ON_BOOLEANS[name](*operands)
    elif name == "div" and jnp.issubdtype(dtype, jnp.floating):
        found = _divide(*operands)
    elif name == "integer_pow" and params["y"] > 0:
        found = _keeping_zero(*operands)
    elif name == "convert_element_type":
        found = _convert(operands[0], dtype)
    return found or unknown(dtype)


def _convert(x: Interval, dtype: Any) -> Interval | None:
    if dtype == np.bool_:
        return _not(_equal(x, ZERO))
    if jnp.issubdtype(dtype, jnp.integer):
        fits = jnp.iinfo(dtype).min <= x.low and x.high <= jnp.iinfo(dtype).max
        return _rising(np.trunc)(x) if fits else None
    return x
