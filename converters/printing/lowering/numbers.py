"""Rules for Python's values. Traces and Paddle programs keep their sizes in tensors, which become numbers again."""

import functools
import sys
from typing import Any

import jax
import numpy as np

from converters.graph.builder import KEEP
from converters.graph.dataflow import is_constant
from converters.graph.nodes import Argument, Items, Literal, Node, Ref, leaves
from converters.layers.recording import flag_for
from converters.ops.dtypes import narrow
from converters.ops.python import PYTHON
from converters.ops.registry import OPERATORS
from converters.printing.lowering.rewriter import Rewriter, is_elementwise, rule, rule_for_any
from converters.printing.lowering.types import ARITHMETIC, COMPARISONS, Type, tensor

_FOLDED: tuple[str, ...]
_FOLDED = (*ARITHMETIC, *COMPARISONS, "__is__", "__not__", "__and__", "__or__", "bool", "int", "float", "min", "max")
_FOLDED += ("__contains__", "sqrt")
_ON_NUMBERS = {op: op for op in (*ARITHMETIC, *COMPARISONS)}
_ON_NUMBERS |= {"logical_not": "__not__", "logical_and": "__and__", "logical_or": "__or__", "floor_divide": "floordiv"}
_TAKE_NUMBERS = (*ARITHMETIC, *COMPARISONS, "where", "masked_fill", "minimum", "maximum", "fill", "pow")
_CONVERSIONS = {"bool": "bool", "int": "int64", "float": "float32", "item": None}


def number_in(b: Rewriter, argument: Argument) -> Argument:
    """The Python number that a tensor without axes was made of, or None."""
    if isinstance(argument, Literal) and not isinstance(argument.values, tuple | complex):
        return argument.values
    made = b.maker(argument, "NumToTensor")
    return made.args[0] if made else None


def plain(b: Rewriter, argument: Argument) -> Argument:
    number = number_in(b, argument)
    return argument if number is None else number


def tensor_behind(b: Rewriter, argument: Argument) -> Argument:
    """A number that was taken out of a tensor is not known under `jit`. This is the tensor without axes."""
    made = b.maker(argument, *_CONVERSIONS)
    if made and made.op == "bool" and b.maker(made.args[0], *COMPARISONS) and not b.type(made.args[0]).kind:
        b.types[made.args[0].name] = tensor("bool")  # a comparison of numbers would need no `bool`
    if made is None or not b.type(made.args[0]).is_traced:
        return argument
    scalar = b.emit("reshape", made.args[0], Items())
    return b.emit("astype", scalar, dtype) if (dtype := _CONVERSIONS[made.op]) else scalar


@rule("size")
def size(b: Rewriter, x: Argument, dim: Argument = None) -> Argument:
    type = b.type(x)
    if dim is None:
        return KEEP
    if not (type.shape and isinstance(dim, int) and -len(type.shape) <= dim < len(type.shape)):
        return b.add("size", x, dim, gives=Type("number", "int"))
    axis = dim % len(type.shape)
    if (made := b.maker(x, "permute")) and isinstance(made.args[1], tuple) and isinstance(made.args[1][axis], int):
        return b.emit("size", made.args[0], made.args[1][axis])
    if (symbol := type.shape[axis]) in b.known:
        return b.known[str(symbol)]
    result = b.add("size", x, axis, gives=Type("number", "int", size=symbol))
    if not isinstance(symbol, int):
        symbol = symbol or result.name
        b.known[symbol], b.types[result.name] = result, Type("number", "int", size=symbol)
        if hasattr(x, "name"):
            b.types[x.name] = type.replace(shape=(*type.shape[:axis], symbol, *type.shape[axis + 1 :]))
    return result


@rule("getitem", "field")
def getitem(b: Rewriter, container: Argument, key: Argument) -> Argument:
    if isinstance(container, tuple) and isinstance(key, int) and -len(container) <= key < len(container):
        return container[key]
    if (made := b.maker(container, "size")) and len(made.args) == 1 and not b.has_state:
        return b.emit("size", made.args[0], key)
    type = b.type(container)
    items = dict(type.items)
    if type.kind == "fields" and isinstance(key, str):
        return b.add("output_field", container, key, gives=items.get(key, Type()).replace(name=key))
    if isinstance(key, str) or type.kind not in ("tuple", "list") or b.has_state:
        return KEEP
    return b.add("getitem", container, key, gives=items.get(key, items.get(..., Type())))


@rule("fields")
def fields(b: Rewriter, pairs: Argument, declared: Argument = ()) -> Argument:
    if b.is_whole_model:  # `optional_outputs` fills those that are None, which must stand in their places
        places = list(declared[: max((declared.index(key) for key, _ in pairs if key in declared), default=0)])
        gaps = [(key, None) for key in places if flag_for(key) and key not in dict(pairs)]
        pairs = tuple(sorted((*pairs, *gaps), key=lambda pair: [*declared, pair[0]].index(pair[0]))) if gaps else pairs
    return b.add("fields", pairs, gives=Type("fields", items=tuple((key, b.type(value)) for key, value in pairs)))


@rule("named_tuple")
def named_tuple(b: Rewriter, name: Argument, keys: Argument, values: Argument) -> Argument:
    return b.add("named_tuple", name, keys, values, gives=b.type(values))


@rule("_assert")
def exporters_check(b: Rewriter, holds: Argument, message: Argument = "") -> Argument:
    """The exporter adds one for each size that depends on values, which says only that it is not empty."""
    made = b.maker(holds, "ge")
    is_idle = made and made.args[1] in (0, 1) and b.maker(made.args[0], "size") and str(message).startswith("Runtime")
    # A check of a tensor becomes three, which compare it with 1 as an integer. Under `jit` it cannot be made.
    comparison = b.maker(holds, "ge", "le", "eq") if str(message).startswith("Runtime") else None
    number = comparison and comparison.args[1] == 1 and b.maker(comparison.args[0], "int")
    if comparison and number and (item := b.maker(number.args[0], "item")):
        if comparison.op == "eq":
            fails = b.add("is_known_true", b.emit("logical_not", item.args[0]), gives=Type("number", "bool"))
            b.add("assert", b.emit("__not__", fails))
        return None
    return None if is_idle else KEEP


@rule("stride", "sym_stride")
def stride(b: Rewriter, x: Argument, dim: Argument = None) -> Argument:
    """`strides.py` has checked that it lies row by row."""
    strides = b.add("strides", x, gives=Type("list", items=((..., Type("number", "int")),)))
    return strides if dim is None else b.emit("getitem", strides, dim)


@rule("identity")
def identity(b: Rewriter, value: Argument) -> Argument:
    return value


@rule("undefined")
def undefined(b: Rewriter) -> Argument:
    return None


@rule("list")
def new_list(b: Rewriter, items: Argument = ()) -> Argument:
    return Items(items) if isinstance(items, tuple) and not b.has_state else KEEP


@rule("min")
def shortest(b: Rewriter, lengths: Argument) -> Argument:
    """A script's `zip` and `enumerate` run to the shortest length, and give an endless one as the largest integer."""
    if not isinstance(lengths, tuple) or len(lengths) < 2:
        return KEEP
    finite = [each for each in lengths if each != sys.maxsize] or [sys.maxsize]
    return functools.reduce(functools.partial(b.emit, "min"), finite)


@rule("len")
def length(b: Rewriter, value: Argument) -> Argument:
    if made := b.maker(value, "size"):
        return KEEP if b.has_state else b.emit("dim", made.args[0])
    return len(value) if isinstance(value, tuple) else KEEP


@rule("__isnot__")
def is_not(b: Rewriter, first: Argument, second: Argument) -> Argument:
    return b.emit("__not__", b.emit("__is__", first, second))


@rule("__is__")
def is_none(b: Rewriter, value: Argument, other: Argument) -> Argument:
    made = b.makers.get(getattr(value, "name", ""))
    is_tensor = made is not None and made.op in OPERATORS and made.op not in PYTHON and b.is_tensor(value)
    return False if other is None and (isinstance(value, tuple | Literal) or is_tensor) else KEEP


@rule("__not__")
def negation(b: Rewriter, value: Argument) -> Argument:
    if (made := b.maker(value, "__not__")) and b.type(made.args[0]).dtype == "bool":
        return made.args[0]
    return b.emit("logical_not", scalar) if b.is_tensor(scalar := tensor_behind(b, value)) else KEEP


def _connective(op: str, decisive: bool) -> Any:
    def connect(b: Rewriter, conditions: Argument) -> Argument:
        if not isinstance(conditions, tuple) or any(b.type(each) != Type("number", "bool") for each in conditions):
            return KEEP
        open_ones = [each for each in conditions if each is not (not decisive)]
        if not open_ones or decisive in open_ones:
            return decisive if open_ones else not decisive
        return open_ones[0] if len(open_ones) == 1 else b.add(op, *open_ones)

    return connect


rule("all")(_connective("and", decisive=False))
rule("any")(_connective("or", decisive=True))


@rule("fusedops.has_shapes")
def has_shapes(b: Rewriter, tensors: tuple, patterns: tuple) -> Argument:
    """A name in a pattern stands for any size, but for the same one each time."""
    named: dict[Any, Any] = {}
    for x, pattern in zip(tensors, patterns, strict=True):
        if b.type(x).rank != len(pattern):
            return KEEP
        for axis, (own, wanted) in enumerate(zip(b.type(x).shape or (), pattern, strict=True)):
            size = (x, axis) if own is None else own
            if size != (wanted if isinstance(wanted, int) else named.setdefault(wanted, size)):
                return KEEP
    return True


@rule("isinstance")
def is_instance(b: Rewriter, value: Argument, kinds: Argument) -> Argument:
    own = {"tensor": "Tensor", "none": "NoneType"}.get(b.type(value).kind)
    return own in kinds if own and "NoneType" not in kinds and getattr(value, "name", "%")[0] == "%" else KEEP


def _conversion(op: str) -> Any:
    def convert(b: Rewriter, x: Argument) -> Argument:
        if (number := number_in(b, x)) is not None:
            return number if op == "item" else b.emit(op, number)
        type = b.type(x)
        return x if type.kind == "number" and type.dtype == op else KEEP

    return convert


for _op in _CONVERSIONS:
    rule(_op)(_conversion(_op))
rule("_local_scalar_dense")(lambda b, x: b.emit("item", x))
rule("is_nonzero")(lambda b, x: b.emit("bool", x))


@rule("tolist")
def to_list(b: Rewriter, x: Argument) -> Argument:
    if isinstance(x, Literal) and x.array.ndim == 1:
        return Items(x.values)
    if (made := b.maker(x, "tensor")) and _holds_integers(b, made):
        return made.args[0]
    if (made := b.maker(x, "reshape")) and b.type(x).shape == (1,):
        return Items([b.emit("item", made.args[0])])
    return KEEP


def _holds_integers(b: Rewriter, made: Node) -> bool:
    """Whether a `tensor` node makes a vector of sizes."""
    data, *dtype = *made.args, *made.kwargs.values()
    are_sizes = isinstance(data, tuple) and all(b.type(item).dtype == "int" for item in data)
    return are_sizes and all(code in (3, 4, "int32", "int64", None) for code in dtype)


@rule("select")
def size_in_vector(b: Rewriter, x: Argument, dim: Argument, index: Argument) -> Argument:
    if (made := b.maker(x, "tensor")) and _holds_integers(b, made) and isinstance(index, int):
        return b.emit("NumToTensor", made.args[0][index])
    counted = b.maker(x, "arange")
    if counted and len(counted.args) == 1 and b.type(x).is_integer and b.type(index).kind == "number":
        return KEEP if isinstance(index, int) else b.emit("NumToTensor", b.emit("remainder", index, counted.args[0]))
    return KEEP


@rule("NumToTensor")
def from_number(b: Rewriter, value: Argument) -> Argument:
    return Literal.of(np.array(value)) if isinstance(value, int | float) else KEEP


@rule("add", "sub")
def plus_zero(b: Rewriter, x: Argument, other: Argument, alpha: Argument = 1) -> Argument:
    return x if _is_neutral(b, x, other, 0) else KEEP


@rule("add")
def plus_negative(b: Rewriter, x: Argument, other: Argument) -> Argument:
    return b.emit("sub", x, -other) if type(other) in (int, float) and other < 0 and b.type(x).is_float else KEEP


@rule("mul")
def times_one(b: Rewriter, x: Argument, other: Argument) -> Argument:
    return x if _is_neutral(b, x, other, 1) else KEEP


@rule("div")
def by_one(b: Rewriter, x: Argument, other: Argument) -> Argument:
    return x if b.type(x).is_float and _is_neutral(b, x, other, 1) else KEEP


def _is_neutral(b: Rewriter, x: Argument, other: Argument, neutral: int) -> bool:
    keeps_dtype = b.type(x).is_float or (b.type(x).is_integer and type(other) is int)
    return type(other) in (int, float) and other == neutral and keeps_dtype


@rule_for_any
def constant(b: Rewriter, node: Node) -> Argument:
    """Computes what depends on no input."""
    given = list(leaves(node))
    if node.op in ("eq", "ne") and isinstance(node.args[0], int) and isinstance(node.args[1], Ref):
        return b.emit(node.op, *node.args[::-1])
    if node.op in _FOLDED and is_constant(*given):
        try:
            result = PYTHON[node.op](*node.args, **node.kwargs)
        except (ArithmeticError, TypeError, ValueError):  # it may lie in a branch that never runs
            return KEEP
        return result if isinstance(result, int | float) else KEEP
    are_scalars = all(
        isinstance(x, int | float | str | None) or number_in(b, x) is getattr(x, "values", b) for x in given
    )
    if not (is_elementwise(node) and are_scalars and node.op not in _ON_NUMBERS):
        return KEEP
    arrays = [narrow(x.array, "A constant") if isinstance(x, Literal) else x for x in node.args]
    with jax.ensure_compile_time_eval():
        return Literal.of(np.asarray(OPERATORS[node.op].function(*arrays, **node.kwargs)))


@rule_for_any
def on_numbers(b: Rewriter, node: Node) -> Argument:
    """Arithmetic takes numbers in place of the tensors that were made of them, and the reverse under `jit`."""
    if node.op not in _ON_NUMBERS and node.op not in (*_TAKE_NUMBERS, "__and__", "__or__"):
        return KEEP
    if (traced := tuple(tensor_behind(b, arg) for arg in node.args)) != node.args:
        return b.emit("floor_divide" if node.op == "floordiv" else node.op, *traced, **node.kwargs)
    numbers = tuple(plain(b, arg) for arg in node.args)
    if numbers == node.args or "truncates_integers" in node.kwargs:
        return KEEP
    types = list(map(b.type, numbers))
    if node.op in _ON_NUMBERS and all(type.kind == "number" for type in types):
        if node.op in ("logical_and", "logical_or") and any(type.dtype != "bool" for type in types):
            return KEEP
        return b.emit("NumToTensor", b.emit(_ON_NUMBERS[node.op], *numbers, **node.kwargs))
    has_tensor = any(type.kind in ("tensor", "") for type in types)
    keeps_first = node.op not in ("masked_fill", "fill") or numbers[0] == node.args[0]
    if node.op in _TAKE_NUMBERS and has_tensor and keeps_first:
        return b.emit(node.op, *numbers, **node.kwargs)
    return KEEP
