"""Keeps the exporter's formulas for sizes short.

Code that pads an image names its size several times, as in `n + (7 - n % 7) % 7`. Each such layer multiplies the length
of the formula, and the exporter then takes minutes. Yet nearly all these sizes are staircases, which grow by equal
steps at equal distances, and `7 * ((n - 1) // 7) + 7` names `n` only once.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
from torch.utils._sympy.functions import FloorDiv

_SIZES = np.concatenate([np.arange(1, 2**13), 2**30 + np.arange(2**13)])
"""Two formulas that agree on these are taken to be equal. The large ones lie beyond any limit in a `min`."""

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: functools.reduce(operator.mul, factors),
    "Max": lambda *values: functools.reduce(np.maximum, values),
    "Min": lambda *values: functools.reduce(np.minimum, values),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.true_divide),
    "ToFloat": np.float64,
    "CeilToInt": np.ceil,
    "FloorToInt": np.floor,
    "TruncToInt": np.trunc,
}


def simplified(formula: Any) -> Any:
    """An equal formula that names its size only once, or else `formula` itself."""
    return _simplified(formula) if isinstance(formula, sympy.Expr) and formula.args else formula


@functools.lru_cache(maxsize=4096)
def _simplified(formula: Any) -> Any:
    if len(formula.free_symbols) != 1 or not formula.is_integer:
        return formula
    (size,) = formula.free_symbols
    if not size.is_positive:  # it comes from a tensor's values, and may be any number
        return formula
    try:
        with np.errstate(all="raise"):
            values = _evaluate(formula)
    except (KeyError, FloatingPointError):
        return formula

    steps = np.flatnonzero(np.diff(values))
    if len(steps) < 2:
        return formula if len(steps) else sympy.Integer(int(values[0]))
    rise, run = int(values[steps[0] + 1] - values[steps[0]]), int(steps[1] - steps[0])
    start = int(_SIZES[steps[0] + 1]) % run
    offsets = values - rise * ((_SIZES - start) // run)
    if (offsets != offsets[0]).any():
        return formula
    return rise * FloorDiv(size - start, sympy.Integer(run)) + int(offsets[0])


def _evaluate(formula: Any) -> Any:
    if formula.is_Symbol:
        return _SIZES.astype(np.float64)
    if formula.is_Number:
        return float(formula)
    return _FUNCTIONS[type(formula).__name__](*map(_evaluate, formula.args))
