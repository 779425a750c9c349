"""Arithmetic on the length of a selection, which keeps track of its upper bound."""

import functools
from typing import Any

from converters.model.runtime.selections.padded import Count
from converters.ops.arguments import is_symbolic
from converters.ops.python import PYTHON

_ORDERS = ("lt", "le", "gt", "ge")


def follow(op: str, args: tuple) -> Any:
    """Another `Count`, a comparison that the bounds decide, or `NotImplemented` for an ordinary traced number."""
    if op == "sum" and isinstance(args[0], list) and all(map(_is_length, args[0])):
        return functools.reduce(lambda a, b: _grown("add", a, b), args[0])
    if len(args) != 2 or not all(map(_is_length, args)):
        return NotImplemented
    if op in ("add", "mul") or (op == "floordiv" and not isinstance(args[1], Count)):
        return _grown(op, *args)
    if op in _ORDERS:  # an export asserts the bounds of each length
        first, second = ((0, x.capacity) if isinstance(x, Count) else (x,) for x in args)
        outcomes = {PYTHON[op](a, b) for a in first for b in second}
        return outcomes.pop() if len(outcomes) == 1 else NotImplemented
    return NotImplemented


def _is_length(value: Any) -> bool:
    return isinstance(value, Count) or is_symbolic(value) or (type(value) is int and value >= 0)


def _grown(op: str, *operands: Any) -> Any:
    """For an operator whose result is largest where its operands are."""
    counts = [x for x in operands if isinstance(x, Count)]
    value = PYTHON[op](*(x.value if isinstance(x, Count) else x for x in operands))
    capacity = PYTHON[op](*(x.capacity if isinstance(x, Count) else x for x in operands))
    return Count(value, capacity, counts[0].origin) if counts else value
