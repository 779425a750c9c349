"""What is known of an integer tensor while JAX traces: how large it may be, and how many bits the source gives it.

JAX's int32 stands both for the source's int64 and for its int32. `wide_integers.py` needs to tell the two apart, and
leaves in 32 bits whatever is known to fit there.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from converters.graph.provenance import TensorSpec
from converters.model.runtime.handles import Handle, handles
from converters.model.runtime.layout import array_in
from converters.ops.arguments import is_symbolic
from converters.ops.dtypes import CODES, has_64_bits
from converters.ops.registry import Operator

LARGEST_INT32 = 2**31 - 1

Rule = Callable[..., float]
"""From the size of the first tensor, and then the magnitude of each argument, to the magnitude of the result."""


def _table(rules: dict[str, Any]) -> dict[str, Rule]:
    return {name: rule for names, rule in rules.items() for name in names.split()}


def _power(base: float, exponent: float) -> float:
    return 1 if base <= 1 else base ** min(exponent, 32)  # a higher power is too large anyway


SUMS = _table({
    "add sub subtract rsub": lambda size, x, other, alpha=1: x + other * alpha,
    "sum cumsum nansum trace": lambda size, x, *_: x * size,
    "diff": lambda size, x, n=1, *others: max([x, *others]) * _power(2, n),
})  # fmt: skip
PRODUCTS = _table({
    "mul multiply lcm outer ger kron": lambda size, x, other: x * other,
    "square": lambda size, x: x * x,
    "addcmul": lambda size, x, *factors: x + math.prod(factors),
    "pow": lambda size, x, exponent: _power(x, exponent),
    "bitwise_left_shift __lshift__": lambda size, x, bits: x * _power(2, bits),
    "prod cumprod": lambda size, x, *_: _power(x, size),
    "matmul linalg_matmul mm bmm mv dot vdot inner einsum": lambda size, *factors: math.prod(factors) * size,
})  # fmt: skip
_OTHERS = _table({
    "remainder fmod": lambda size, x, other: other,
    "clamp clip fusedops.clamp": lambda size, x, *limits: max(limits if len(limits) == 2 else (x, *limits)),
    "argmax argmin argsort count_nonzero": lambda size, *_: size,
    "one_hot sign zeros_like ones_like new_zeros new_ones": lambda size, *_: 1,
    "bitwise_or __or__ bitwise_xor __xor__ bitwise_and __and__": lambda size, x, other: 2 * max(x, other),
    "cat concat stack where masked_fill maximum minimum clamp_min clamp_max": lambda size, *operands: max(operands),
    "to type_as _to_copy clone neg abs floor_divide div bitwise_right_shift __rshift__ amax amin flip roll repeat "
    "index index_select gather": lambda size, x, *_: x,
})  # fmt: skip
_RULES = SUMS | PRODUCTS | _OTHERS

_SELECTING = frozenset("clone flip roll repeat index index_select gather amax amin type_as".split())  # noqa: SIM905
_JOINING = frozenset({"cat", "concat", "stack", "where"})


def dtype_of(handle: Handle) -> np.dtype:
    return handle.shape_and_dtype().dtype


def magnitude(value: Any) -> float:
    """No element of this tensor or number is further from zero."""
    if not isinstance(value, Handle):
        return math.inf if is_symbolic(value) else abs(value)
    if dtype_of(value).kind == "b":
        return 1
    if (known := value.magnitude) is not None:
        return known
    if hasattr(value.structure, "magnitude"):  # it is wide
        return value.structure.magnitude
    array = array_in(value.stored())
    if not isinstance(array, jax.core.Tracer):
        return largest(array)
    return min(2 ** (8 * array.dtype.itemsize), LARGEST_INT32) if array.dtype.kind in "iu" else math.inf


def largest(array: Any) -> float:
    """Infinities and NaNs do not count, since no integer has their value in the source either."""
    values = np.abs(np.asarray(array).astype(np.float64))
    return float(values.max(initial=0, where=np.isfinite(values)))


def operands_of(args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """The tensors and the numbers among the arguments."""
    leaves = jax.tree.leaves((args, list(kwargs.values())))
    return [leaf for leaf in leaves if isinstance(leaf, Handle | int | float) or is_symbolic(leaf)]


def result_magnitude(name: str, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> float:
    """Infinite if there is no rule for the operator."""
    if operator.view:
        return magnitude(args[0])
    operands = operands_of(args, kwargs)
    if name in ("bitwise_and", "__and__") and (masks := list(filter(_is_known_not_negative, operands))):
        return min(map(magnitude, masks))
    if name not in _RULES or not (tensors := list(handles(operands))):
        return math.inf
    size = math.prod(tensors[0].shape)
    # A magnitude of at least 1 keeps infinity from being multiplied by zero.
    magnitudes = (max(float(magnitude(operand)), 1) for operand in operands)
    try:
        return _RULES[name](math.inf if is_symbolic(size) else max(size, 1), *magnitudes)
    except OverflowError:
        return math.inf


def _is_known_not_negative(operand: Any) -> bool:
    if isinstance(operand, Handle):
        return operand.is_concrete and bool(np.min(operand.read(), initial=0) >= 0)
    return not is_symbolic(operand) and operand >= 0


def gives_int32(name: str, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether the source has int32 for a result that is int32 here. Where that cannot be told, it has int64."""
    codes = [kwargs["dtype"]] if kwargs.get("dtype") is not None else []
    if name == "to":
        codes += [arg for arg in args[1:] if type(arg) is int]
    if codes:
        return CODES.get(codes[0], codes[0]) == "int32"
    tensors = list(handles((args, kwargs)))
    if name in ("to", "type_as"):
        return tensors[-1].is_int32
    if operator.view or name in _SELECTING:
        return tensors[0].is_int32
    if not (operator.elementwise or name in _JOINING):
        return False
    # A tensor without axes has no say beside one that has some.
    integers = [x for x in tensors if dtype_of(x).kind in "iu"]
    deciding = [x for x in integers if x.shape] or integers
    return any(x.is_int32 for x in deciding) and all(x.is_int32 or dtype_of(x).itemsize < 4 for x in deciding)


def mark_int32(declared: Sequence[TensorSpec], inputs: Mapping[str, Any]) -> None:
    """Marks the inputs that the source takes as int32."""
    for spec in declared:
        if spec.dtype == "int32" and isinstance(given := inputs.get(spec.name), Handle):
            given.is_int32 = True


def noted(result: Any, name: str, operator: Operator, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The operator's result, with what is known of it if it holds integers."""
    if has_64_bits():
        return result
    if isinstance(result, list) and operator.view:
        return [noted(view, name, operator, args, kwargs) for view in result]
    if not isinstance(result, Handle) or dtype_of(result) != np.int32:
        return result
    is_int32 = gives_int32(name, operator, args, kwargs)
    if args and result is args[0]:
        if is_int32 == result.is_int32:
            return result
        result = result.snapshot()  # a cast that copies in the source
    result.is_int32 = is_int32
    is_unknown = result.magnitude is None and not result.is_concrete and result.deferred is None
    if is_unknown and all(x.deferred is None for x in handles((args, kwargs))):
        result.magnitude = min(result_magnitude(name, operator, args, kwargs), LARGEST_INT32)
    return result
