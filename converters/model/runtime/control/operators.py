"""Applies an operator whose operands may be traced numbers, scheduled values or the lists of a compiled loop."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from converters.common.errors import ConversionWarning
from converters.common.trees import nested_map
from converters.model.runtime import checks, selections
from converters.model.runtime.control import indexing, lists, symbolic
from converters.model.runtime.control.forms import leaves_of
from converters.model.runtime.control.lists import GrowingList
from converters.model.runtime.control.numbers import (
    NeedsValue,
    Scheduled,
    TracedNumber,
    as_condition,
    as_traced,
    at_turn,
    is_number,
    is_on_host,
    is_traced,
)
from converters.model.runtime.handles import Handle, unwrap
from converters.model.runtime.meshes import at_trace_time
from converters.model.runtime.selections.padded import Selection
from converters.model.runtime.wide_integers import is_wide
from converters.ops.guards import GUARDS
from converters.ops.promotion import integer
from converters.ops.python import MUTATORS, PYTHON
from converters.ops.registry import OPERATORS, pure_form
from converters.ops.tensors import QUERIES
from fusedops.kernels.boundaries import is_exporting

Apply = Callable[[str, tuple, dict[str, Any]], Any]
"""Applies an operator in the usual way."""

SKIPPED_CHECK = "it checks the values of a tensor, which are not known under `jit`. The check is skipped."

_LONGEST_PLAIN_UNBIND = 4

_ON_GROWING_LISTS: dict[str, Callable[..., Any]] = {
    "append": GrowingList.append,
    "add_": GrowingList.extend,
    "extend": GrowingList.extend,
    "len": GrowingList.length,
    "getitem": GrowingList.read,
    "array_write": GrowingList.write,
}

_INDEXING: dict[str, Callable[..., Any]] = {
    "select": indexing.select,
    "slice": indexing.slice_along,
    "narrow": indexing.narrow,
    "getitem": indexing.getitem,
}

_TO_NUMBER: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(("item", "_local_scalar_dense"), lambda x: x.astype(_number_dtype(x))),
    **dict.fromkeys(("bool", "is_nonzero"), lambda x: x.astype(bool)),
    "int": lambda x: x.astype(integer()),
    "float": lambda x: x.astype(float),
}

_SPECIAL = frozenset({*_TO_NUMBER, *selections.SELECTING, "tolist", "unbind", "stack", "cat"})

_AS_IN_PYTHON = (
    "sub mul neg eq ne lt le gt ge abs floordiv floor_divide remainder __and__ __or__ __xor__ __derive_index"
)
_ON_NUMBERS: dict[str, Callable[..., Array]] = {
    **{name: PYTHON[name] for name in _AS_IN_PYTHON.split()},
    **{name: getattr(jnp, name) for name in ("add", "sqrt", "exp", "log", "sin", "cos", "round")},
    "div": jnp.true_divide,
    "pow": lambda base, exponent: jnp.power(jnp.asarray(base, float), exponent),
    "min": jnp.minimum,
    "max": jnp.maximum,
    "floor": lambda x: jnp.floor(x).astype(integer()),
    "ceil": lambda x: jnp.ceil(x).astype(integer()),
    "__not__": jnp.logical_not,
    "__range_length": lambda start, stop, step: jnp.maximum(-((start - stop) // step), 0),
}

_ON_LARGE_NUMBERS = {name: name for name in ("add", "sub", "mul", "remainder", "__and__", "__or__", "__xor__")}
_ON_LARGE_NUMBERS |= {"floordiv": "floor_divide"}
"""The operators on tensors that stand in for these, since they compute in 64 bits where that is needed."""

_LARGE_FACTOR = 2**10
"""A product with a smaller one is taken for a position, as in a loop."""

_STRUCTURAL = frozenset(
    "identity list copy dict keys values items field fields named_tuple len format __is__ __isnot__".split()  # noqa: SIM905
)
"""These move values about without reading them."""

_CHECKS = frozenset({"_assert", *GUARDS})


def is_straight_line(op: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether it is an operator on tensors and constants, which `apply` would only pass on."""
    if op in _SPECIAL or is_exporting() or not (args and type(args[0]) is Handle):
        return False
    return not any(isinstance(operand, Scheduled | TracedNumber | Selection) for operand in leaves_of((args, kwargs)))


def apply(op: str, args: tuple, kwargs: dict[str, Any], usual: Apply, place: Callable[[], str]) -> Any:
    first = args[0] if args else None
    if isinstance(first, GrowingList):
        if op not in _ON_GROWING_LISTS:
            raise NeedsValue("it reads all of a list that grows in a loop")
        return _ON_GROWING_LISTS[op](*args)
    if _only_moves_values(op, args):
        return usual(op, args, kwargs)
    if (selected := selections.follow(op, args, kwargs, usual, place)) is not NotImplemented:
        return selected
    if is_exporting() and (sizes := symbolic.follow(op, args, kwargs)) is not NotImplemented:
        return sizes
    if op in ("stack", "cat") and lists.has_rows(first) and lists.are_alike(args[0]):
        return getattr(lists, op)(*args, **kwargs)
    if op == "unbind" and is_traced(first) and args[0].shape[_dim(*args, **kwargs)] > _LONGEST_PLAIN_UNBIND:
        return lists.unbind(*args, **kwargs)

    operands = leaves_of((args, kwargs))
    if any(isinstance(operand, Scheduled) for operand in operands):
        result = _scheduled(op, args, kwargs, usual)
        if result is not NotImplemented:
            return result
    elif op in _TO_NUMBER and is_traced(first):
        return _to_number(op, args[0].read())
    elif op == "tolist" and is_traced(first) and len(args[0].shape) == 1:
        return [_to_number("item", element) for element in args[0].read()]
    elif not any(isinstance(operand, TracedNumber) for operand in operands):
        return usual(op, args, kwargs)

    if op in _INDEXING and not (isinstance(first, list) and op == "slice"):
        return _INDEXING[op](as_traced(first), *args[1:], **kwargs)
    return _with_traced_numbers(op, as_traced(args), as_traced(kwargs), usual, place)


def _dim(x: Handle, dim: int = 0) -> int:
    return dim


def _only_moves_values(op: str, args: tuple) -> bool:
    """Such an operator may get a long list at every turn, so its operands are not searched."""
    if op in _STRUCTURAL:
        return not (op == "len" and isinstance(args[0], Scheduled))
    if op not in MUTATORS and op not in ("getitem", "slice"):
        return False
    if not isinstance(args[0], list | tuple | dict):
        return False
    keys = () if op in ("append", "add_", "extend", "update") else args[1:2]
    keys = args[1:] if op == "slice" else keys
    if op != "getitem" and any(isinstance(key, Scheduled | TracedNumber) for key in keys):
        raise NeedsValue("a position in a list depends on a tensor's value or on the iteration of a loop")
    return not any(isinstance(key, Scheduled | TracedNumber) for key in keys)


def _number_dtype(x: Array) -> Any:
    if x.dtype == bool:
        return bool
    return integer() if jnp.issubdtype(x.dtype, jnp.integer) else float


def _to_number(op: str, x: Array) -> TracedNumber:
    return TracedNumber(_TO_NUMBER[op](jax.lax.stop_gradient(x).reshape(())))


def _scheduled(op: str, args: tuple, kwargs: dict[str, Any], usual: Apply) -> Any:
    """The result as a scheduled value, or `NotImplemented` if the host cannot work it out."""
    first, name = args[0] if args else None, pure_form(op)
    if isinstance(first, Scheduled) and isinstance(first.at(0), Handle):
        if name != op:
            raise NeedsValue("it writes to a tensor that follows from the index of a loop")
        if op in QUERIES or op == "dtype":
            first.traced()  # fails unless all turns have one shape
            return usual(op, (first.at(0), *args[1:]), kwargs)

    operands = leaves_of((args, kwargs))
    loops = {operand.turns for operand in operands if isinstance(operand, Scheduled)}
    is_random = name in OPERATORS and OPERATORS[name].is_random
    needs_device = any(isinstance(operand, Handle) and not is_on_host(operand) for operand in operands)
    if len(loops) > 1 or is_random or needs_device or name != op or "out" in kwargs:
        return NotImplemented

    as_they_are = unwrap((args, kwargs), Handle.snapshot)

    def at(turn: int) -> Any:
        given_args, given_kwargs = nested_map(functools.partial(at_turn, turn=turn), as_they_are)
        with at_trace_time():
            return usual(op, given_args, given_kwargs)

    result = Scheduled(loops.pop(), at)
    if op in _CHECKS:
        result.values()
        return None
    if not all(map(is_on_host, leaves_of(result.at(0)))):
        return NotImplemented
    return list(result) if isinstance(result.at(0), list | tuple) else result


def _may_need_64_bits(op: str, args: tuple) -> bool:
    has_large_factor = op == "mul" and any(isinstance(arg, int) and abs(arg) >= _LARGE_FACTOR for arg in args)
    return has_large_factor or any(map(is_wide, args))


def _with_traced_numbers(op: str, args: tuple, kwargs: dict[str, Any], usual: Apply, place: Callable[[], str]) -> Any:
    if op in ("_assert", "check_guard"):
        if not checks.defer(as_condition(args[0]), functools.partial(PYTHON[op], False, *args[1:])):
            warnings.warn(f"{place()}: {SKIPPED_CHECK}", ConversionWarning, stacklevel=1)
        return None
    if op in _TO_NUMBER:
        return _to_number(op, args[0].read())
    if op in ("NumToTensor", "scalar_tensor", "tensor", "as_tensor"):
        array = jnp.asarray(unwrap(args[0]))
        dtype = kwargs.get("dtype", args[1] if len(args) > 1 else None)
        if dtype is None and op == "scalar_tensor":
            dtype = "float32"
        return usual("to", (Handle(array),), {"dtype": dtype})
    is_plain = kwargs.keys() <= {"truncates_integers"}  # which holds only for tensors
    if op in _ON_NUMBERS and is_plain and all(is_number(arg) or isinstance(arg, TracedNumber) for arg in args):
        if op in _ON_LARGE_NUMBERS and _may_need_64_bits(op, args):
            result = usual(_ON_LARGE_NUMBERS[op], args, {})
            return TracedNumber(result.deferred or result.stored())
        return TracedNumber(jnp.asarray(_ON_NUMBERS[op](*unwrap(args))))
    takes_tensor = any(type(arg) is Handle for arg in args)
    if op in GUARDS or (op in PYTHON and not takes_tensor):
        raise NeedsValue("it needs the value of a tensor as a Python number")
    try:
        return usual(op, args, kwargs)
    except (TypeError, ValueError) as error:  # JAX's complaint would be about a tracer where a size should be
        raise NeedsValue("it takes a size or a position from a tensor's value") from error
