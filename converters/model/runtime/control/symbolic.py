"""Follows a model's arithmetic on sizes that are symbolic, as they are in an export.

Traces and Paddle programs compute their sizes with small tensors, and scripts go through floats, as in `int(size / 2)`.
Such a value is traced as usual, but also keeps the formula of each element, so that it can become a shape again.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from converters.model.runtime.control.numbers import TracedNumber
from converters.model.runtime.handles import Handle, handles, unwrap
from converters.ops.arguments import is_symbolic
from converters.ops.deferred import Deferred
from converters.ops.python import PYTHON
from converters.ops.registry import OPERATORS, pure_form

_FROM_NUMBERS = ("NumToTensor", "tensor", "as_tensor", "scalar_tensor")
_CASTS = ("to", "_to_copy", "clone", "alias")
_LARGEST_DENOMINATOR = 1024
"""With a float that is no simple fraction, the source's rounding errors would matter."""


class Formulas(NamedTuple):
    elements: np.ndarray
    """Of Python objects: integers, symbolic sizes and `Ratio`s."""


class _Ratio:
    """A float that follows from sizes. Its denominator is a positive integer."""

    def __init__(self, numerator: Any, denominator: int = 1) -> None:
        self.numerator, self.denominator = numerator, denominator


def _as_ratio(number: Any) -> _Ratio:
    if isinstance(number, float):
        if not math.isfinite(number) or Fraction(number).denominator > _LARGEST_DENOMINATOR:
            raise NotImplementedError
        return _Ratio(*number.as_integer_ratio())
    return number if isinstance(number, _Ratio) else _Ratio(number)


def _is_whole(*numbers: Any) -> bool:
    return not any(isinstance(number, float | _Ratio) for number in numbers)


def _multiply(a: Any, b: Any) -> Any:
    if _is_whole(a, b):
        return a * b
    a, b = _as_ratio(a), _as_ratio(b)
    return _Ratio(a.numerator * b.numerator, a.denominator * b.denominator)


def _add(a: Any, b: Any, alpha: Any = 1) -> Any:
    b = _multiply(b, alpha)
    if _is_whole(a, b):
        return a + b
    a, b = _as_ratio(a), _as_ratio(b)
    return _Ratio(a.numerator * b.denominator + b.numerator * a.denominator, a.denominator * b.denominator)


def _floor(number: Any) -> Any:
    return _as_ratio(number).numerator // _as_ratio(number).denominator


def _ceil(number: Any) -> Any:
    ratio = _as_ratio(number)
    return (ratio.numerator + ratio.denominator - 1) // ratio.denominator


def _truncate(number: Any) -> Any:
    return _floor(number) if _is_whole(number) or _as_ratio(number).numerator >= 0 else _ceil(number)


def _divide(a: Any, b: Any, rounding_mode: str | None = None, truncates_integers: bool = False) -> Any:
    if _is_whole(a, b) and (rounding_mode or truncates_integers):
        return a // b if rounding_mode == "floor" or a >= 0 else -(-a // b)
    b = _as_ratio(b)
    if is_symbolic(b.numerator) or b.numerator <= 0 or rounding_mode:
        raise NotImplementedError
    return _multiply(a, _Ratio(b.denominator, b.numerator))


def are_equal(a: Any, b: Any) -> bool:
    """An export watches the comparisons that this file makes, and notes what it assumes where JAX cannot decide."""
    return bool(a == b)


def _on_whole_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*numbers: Any) -> Any:
        if not all(isinstance(number, int) or is_symbolic(number) for number in numbers):
            raise NotImplementedError
        return function(*numbers)

    return checked


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": lambda a, b, alpha=1: _add(a, b, _multiply(alpha, -1)),
    "rsub": lambda a, b, alpha=1: _add(b, a, _multiply(alpha, -1)),
    "mul": _multiply,
    "neg": lambda a: _multiply(a, -1),
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": _on_whole_numbers(lambda a, b: a % b),
    "minimum": _on_whole_numbers(jax.core.min_dim),
    "maximum": _on_whole_numbers(jax.core.max_dim),
    "floor": _floor,
    "ceil": _ceil,
    "trunc": _truncate,
}
"""For each element of a tensor, and for Python's numbers."""

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    "int": _truncate,
    "float": _as_ratio,
    "eq": _on_whole_numbers(are_equal),
    "ne": _on_whole_numbers(lambda a, b: not are_equal(a, b)),
    "bool": _on_whole_numbers(lambda a: not are_equal(a, 0)),
    "__not__": _on_whole_numbers(lambda a: are_equal(a, 0)),
    "lt": _on_whole_numbers(lambda a, b: a < b),
    "le": _on_whole_numbers(lambda a, b: a <= b),
    "gt": _on_whole_numbers(lambda a, b: a > b),
    "ge": _on_whole_numbers(lambda a, b: a >= b),
    "min": _ARITHMETIC["minimum"],
    "max": _ARITHMETIC["maximum"],
    "__range_length": lambda start, stop, step: jax.core.max_dim(-((start - stop) // step), 0),
}


def follow(op: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The operator's result if it works on symbolic sizes alone, and otherwise `NotImplemented`."""
    tensors = list(handles((args, kwargs)))
    has_formulas = any(isinstance(x.structure, Formulas) for x in tensors)
    if not (has_formulas or is_symbolic(*jax.tree.leaves(args))) or not all(map(_is_known, tensors)):
        return NotImplemented
    try:
        if all(isinstance(x, TracedNumber) for x in tensors):
            return _on_numbers(op, unwrap(args, lambda x: _elements(x).item()), kwargs)
        return _on_tensors(op, args, kwargs)
    except NotImplementedError:
        return NotImplemented


def _is_known(x: Handle) -> bool:
    if x.structure is not None:
        return isinstance(x.structure, Formulas)
    if not isinstance(array := x.stored(), np.ndarray):
        return False
    return array.ndim <= 1 and array.size <= 8 and array.dtype.kind in "if"


def _elements(x: Handle) -> np.ndarray:
    return x.read().astype(object) if x.structure is None else x.structure.elements


def _traced(number: Any, dtype: Any) -> jax.Array:
    if isinstance(number, _Ratio):
        return jnp.asarray(number.numerator, dtype) / number.denominator
    return jnp.asarray(number, dtype)


def _tensor(elements: Any, dtype: Any, kind: type[Handle] = Handle) -> Handle:
    convert = _truncate if jnp.issubdtype(dtype, jnp.integer) else _as_ratio
    elements = np.array(np.frompyfunc(convert, 1, 1)(np.array(elements, object)), object)
    if all(isinstance(element, int) for element in elements.flat):
        return kind(elements.astype(dtype))
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    array = jnp.stack([_traced(element, dtype) for element in elements.flat]).reshape(elements.shape)
    return kind(Deferred(elements.shape, dtype, lambda: array, Formulas(elements)))


def _number(value: Any) -> Any:
    return _tensor(value, np.float32, TracedNumber) if isinstance(value, _Ratio) else value


def _on_numbers(op: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    if op in _FROM_NUMBERS:
        like = 0 if _is_whole(*jax.tree.leaves(args[0])) else 0.0
        dtype = (
            OPERATORS["scalar_tensor" if op == "scalar_tensor" else "tensor"].function(like, *args[1:], **kwargs).dtype
        )
        return NotImplemented if dtype.kind == "b" else _tensor(args[0], dtype)
    if op in ("min", "max") and len(args) == 1:
        return functools.reduce(_ON_NUMBERS[op], args[0])
    if op in ("eq", "ne") and all(isinstance(arg, list | tuple) for arg in args):  # whole shapes
        return are_equal(*map(list, args)) == (op == "eq")
    if op == "__contains__" and isinstance(args[0], list | tuple):
        return any(are_equal(item, args[1]) for item in args[0])
    if any(isinstance(arg, list | tuple | str | dict) or arg is None for arg in args):
        return NotImplemented
    if op in ("sqrt", "log", "pow"):
        return TracedNumber(getattr(jnp, op)(*(_traced(arg, np.float32) for arg in args)))
    if op not in _ON_NUMBERS:
        return NotImplemented
    try:
        return _number(
            _ON_NUMBERS[op](*args, **({"rounding_mode": kwargs["rounding_mode"]} if "rounding_mode" in kwargs else {}))
        )
    except NotImplementedError:
        if op not in ("add", "sub", "mul", "div"):
            raise
    return TracedNumber(PYTHON[op](*(_traced(arg, np.float32) for arg in args)))


def _on_tensors(op: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    name = pure_form(op)
    dtype = np.result_type(*(x.shape_and_dtype().dtype for x in handles((args, kwargs))))
    operands, options = unwrap((args, kwargs), _elements)
    if op in ("item", "_local_scalar_dense"):
        return _number(operands[0].item())
    if op in ("int", "float"):
        return _number(_ON_NUMBERS[op](operands[0].item()))
    if op == "tolist":
        return jax.tree.map(_number, operands[0].tolist())
    if op in _CASTS and len(list(handles(args))) == 1:
        dtype = OPERATORS[op].function(np.zeros((), dtype), *args[1:], **kwargs).dtype
        return NotImplemented if dtype.kind == "b" else _tensor(operands[0], dtype)
    if op == "type_as" and (dtype := args[1].shape_and_dtype().dtype).kind != "b":
        return _tensor(operands[0], dtype)
    if op in ("cat", "stack"):
        join = np.concatenate if op == "cat" else np.stack
        return _tensor(join(operands[0], *operands[1:], *options.values()), dtype)
    if op in OPERATORS and OPERATORS[op].view and isinstance(args[0].structure, Formulas):
        if is_symbolic(*jax.tree.leaves(args[1:])):
            return NotImplemented
        views = OPERATORS[op].function(*operands, **options) if op not in ("detach", "data") else operands[0]
        return [_tensor(view, dtype) for view in views] if isinstance(views, list) else _tensor(views, dtype)
    if name not in _ARITHMETIC or "out" in options:
        return NotImplemented

    compute = np.frompyfunc(functools.partial(_ARITHMETIC[name], **options), len(operands), 1)
    elements = np.array(compute(*(np.array(x, object) for x in operands)), object)
    result = _tensor(elements, dtype if _is_whole(*elements.flat) else np.float32)
    if name == op:
        return result
    args[0].write(result)
    return args[0]
