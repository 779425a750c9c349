"""The expression for each operator. One that has no entry, or whose entry does not apply, is imported by its name."""

import ast
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from converters.functional import public_name
from converters.graph.dataflow import arguments
from converters.graph.nodes import Argument, Items, Node
from converters.graph.variables import Member
from converters.layers.recording import flag_for
from converters.ops.dtypes import CODES, has_64_bits, to_dtype
from converters.ops.python import PYTHON
from converters.ops.registry import OPERATORS
from converters.printing.lowering.types import WHOLE, Span, Type
from converters.printing.syntax import (
    FUNCTIONAL,
    Global,
    Symbol,
    Unwritable,
    attribute,
    call,
    code,
    dtype_symbol,
    is_identifier,
    negated,
    size_literal,
)

if TYPE_CHECKING:
    from converters.printing.code.statements import Body

SYMBOLS = {
    "add": "a + b", "sub": "a - b", "rsub": "b - a", "mul": "a * b", "div": "a / b", "neg": "-a", "floordiv": "a // b",
    "eq": "a == b", "ne": "a != b", "lt": "a < b", "le": "a <= b", "gt": "a > b", "ge": "a >= b", "remainder": "a % b",
    "__and__": "a & b", "__or__": "a | b", "__xor__": "a ^ b", "bitwise_and": "a & b", "bitwise_or": "a | b",
    "bitwise_not": "~a", "matmul": "a @ b", "mm": "a @ b", "bmm": "a @ b", "__is__": "a is b", "__contains__": "b in a",
    "dim": "a.ndim", "numel": "a.size", "len": "len(a)", "int": "int(a)", "float": "float(a)", "bool": "bool(a)",
    "item": "a.item()", "t": "a.T", "numpy_T": "a.T", "mT": "a.mT", "transpose": "a.swapaxes(b, c)",
    "view_as": "a.reshape(b.shape)", "reshape_as": "a.reshape(b.shape)", "ravel": "a.ravel()",
    "append": "a.append(b)", "extend": "a.extend(b)", "extended": "(*a, *b)", "is_known_true": "F.is_known_true(a)",
    "__range_length": "len(range(a, b, c))", "__derive_index": "b + a * c",
    "has_sizes": "a.shape[b:c] == d", "detached": "F.detached(a)", "rotate_half": "H.rotate_half(a)",
    "straight_through": "F.straight_through(a, b)", "packed_rows": "a.read()", "packed_shape": "a.shape_and_dtype()",
    "strides": "[math.prod(a.shape[i + 1 :]) for i in range(a.ndim)]",
    "count_values": "(a.reshape(-1, 1) == jnp.arange(b)).sum(axis=0)",
}  # fmt: skip
"""For a node that has just these arguments. They hold for NumPy's arrays and for Python's numbers too."""

FUNCTIONS = {
    **{name: f"jnp.{name}" for name in "exp expm1 log log1p log2 sqrt tanh cos sin floor ceil square".split()},  # noqa: SIM905
    **{name: f"jnp.{name}" for name in "isnan isinf isfinite logical_not logical_and logical_or".split()},  # noqa: SIM905
    **{name: f"jnp.{name}" for name in "minimum maximum zeros_like ones_like full_like outer tril triu".split()},  # noqa: SIM905
    "relu": "jax.nn.relu", "sigmoid": "jax.nn.sigmoid", "rsqrt": "jax.lax.rsqrt", "detach": "jax.lax.stop_gradient",
    "identity": "jax.nn.identity", "empty_like": "jnp.empty_like", "movedim": "jnp.moveaxis", "flip": "jnp.flip",
    "repeat": "jnp.tile", "tile": "jnp.tile", "broadcast_to": "jnp.broadcast_to",
}  # fmt: skip
"""JAX's functions that take the same arguments by position, and give the same values and gradients."""

_SIZED = {"broadcast_to": 1, "repeat": 1, "has_sizes": 3, "count_values": 1}
"""The position of an argument that holds sizes."""
_PYTHON_FUNCTIONS = {"min": "min", "max": "max", "abs": "abs", "sqrt": "math.sqrt", "floor": "math.floor"}
_PYTHON_FUNCTIONS |= {"ceil": "math.ceil", "log": "math.log", "exp": "math.exp", "pow": "math.pow"}
_CLASSES = {"Tensor": "jax.Array | np.ndarray", "List": "list", "Tuple": "tuple", "Dict": "dict"}
_CLASSES |= {"NoneType": "type(None)", **{name: name for name in ("int", "float", "bool", "str", "list", "tuple")}}


class Entry(NamedTuple):
    function: Callable[..., Any]
    keeps_known: bool
    """Whether its result stays known under `jit` if its operands are."""


_ENTRIES: dict[str, Entry] = {}


def writes(*ops: str, keeps_known: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function that takes the `Body` and a node's arguments. It returns the expression, or None."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _ENTRIES.update(dict.fromkeys(ops, Entry(function, keeps_known)))
        return function

    return register


def expression(body: "Body", node: Node, must_stay_known: bool) -> Any:
    op, args = node.op, node.args
    if (entry := _ENTRIES.get(op)) and (entry.keeps_known or not must_stay_known or op not in OPERATORS):
        try:
            inspect.signature(entry.function).bind(body, *args, **node.kwargs)
        except TypeError:
            pass
        else:
            if (result := entry.function(body, *args, **node.kwargs)) is not None:
                return result
    if node.kwargs or any(isinstance(arg, str) for arg in args[:1]):
        return imported(body, node)

    if op == "strides":
        body.named(args[0])
    values = [_sizes(body, arg) if _SIZED.get(op) == at else body.value(arg) for at, arg in enumerate(args)]
    if op in SYMBOLS and len(args) == _count_names(SYMBOLS[op]):
        return _without_none(code(SYMBOLS[op], **dict(zip("abcd", values, strict=False))))
    if op in _PYTHON_FUNCTIONS and all(body.type(arg).kind == "number" for arg in args):
        return call(Symbol(_PYTHON_FUNCTIONS[op]), *values)
    is_on_tensors = op not in PYTHON or any(body.type(arg).kind == "tensor" for arg in args)
    needs_promotion = op == "rsqrt" and body.type(args[0]).is_integer
    if op in FUNCTIONS and is_on_tensors and not (needs_promotion or (must_stay_known and op in OPERATORS)):
        return call(Symbol(FUNCTIONS[op]), *map(_as_tuple, values))
    return imported(body, node)


@functools.cache
def _count_names(template: str) -> int:
    return len({node.id for node in ast.walk(ast.parse(template)) if isinstance(node, ast.Name)} & set("abcd"))


def _without_none(node: Any) -> Any:
    for inner in ast.walk(node):
        for field in ("lower", "upper") if isinstance(inner, ast.Slice) else ():
            if getattr(getattr(inner, field), "value", ...) is None:
                setattr(inner, field, None)
    return node


def _as_tuple(node: Any) -> Any:
    return ast.Tuple(node.elts) if isinstance(node, ast.List) else node


def _sizes(body: "Body", shape: Argument) -> Any:
    return _as_tuple(size_literal(body.value(shape), "shape"))


def operator_name(op: str) -> ast.Name:
    if not is_identifier(name := public_name(op).strip("_")) and not name.isidentifier():
        raise Unwritable(f"the operator {op!r} has no name that Python could import")
    return Global(FUNCTIONAL, public_name(op)).node


def options_of(node: Node) -> dict[str, Argument]:
    """The arguments by name, without those that are at their defaults. A dtype is no number."""
    parameters = OPERATORS[node.op].signature.parameters
    given = {}
    for name, value in arguments(node).items():
        default = parameters[name].default
        if not (value == default and isinstance(value, bool) == isinstance(default, bool)) and "cudnn" not in name:
            is_dtype = name.endswith("dtype") and type(value) in (int, str)
            given[name] = dtype_symbol(CODES.get(value, value)) if is_dtype else value
    return given


def imported(body: "Body", node: Node) -> Any:
    function, operator = operator_name(node.op), OPERATORS.get(node.op)
    parameters = list(operator.signature.parameters.values()) if operator else []
    is_plain = all(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    if operator is None or not is_plain or (node.op in PYTHON and body.type(node.args[0]).kind != "tensor"):
        return call(function, *map(body.value, node.args), **{k: body.value(v) for k, v in node.kwargs.items()})

    given = options_of(node)
    statistics = [name for name in (*operator.statistics, "batches") if operator.statistics and given.get(name)]
    if given.get(operator.mode_flag or "") and not all(isinstance(given[name], Member) for name in statistics):
        raise Unwritable(f"its `{node.op}` updates statistics that are no buffers")
    values = {
        name: body.access(value.path) if name in statistics and isinstance(value, Member) else body.value(value)
        for name, value in given.items()
    }
    values |= {name: _sizes(body, given[name]) for name in ("size", "shape", "normalized_shape", "k") if name in given}
    positional = []
    for parameter in parameters:
        is_tensor = body.type(given.get(parameter.name)).kind == "tensor"
        is_flag = isinstance(given.get(parameter.name), bool)
        if parameter.kind is parameter.KEYWORD_ONLY or parameter.name not in values or is_flag:
            break
        if parameter.default is not parameter.empty and not is_tensor:
            break
        positional.append(values.pop(parameter.name))
    if operator.is_random:
        values["rng"] = code("self.rngs")
    return call(function, *positional, **values)


@writes("size", keeps_known=True)
def _size(body: "Body", x: Argument, dim: Argument = None) -> Any:
    return code("list(x.shape)" if dim is None else "x.shape[dim]", x=body.value(x), dim=body.value(dim))


@writes("__not__", keeps_known=True)
def _not(body: "Body", value: Argument) -> Any:
    return negated(body.value(value))


@writes("and", "or")
def _connective(body: "Body", *conditions: Argument) -> Any:
    return ast.BoolOp(ast.And() if body.node.op == "and" else ast.Or(), list(map(body.value, conditions)))


@writes("list")
def _list(body: "Body", items: Argument) -> Any:
    return body.value(Items(items)) if isinstance(items, tuple) else code("list(items)", items=body.value(items))


@writes("dict")
def _dict(body: "Body", pairs: Argument = ()) -> Any:
    if not isinstance(pairs, tuple) or not all(isinstance(pair, tuple) for pair in pairs):
        return None
    return ast.Dict([body.value(key) for key, _ in pairs], [body.value(value) for _, value in pairs])


@writes("fields")
def _fields(body: "Body", pairs: Argument) -> Any:
    if any((value is None and not flag_for(key)) or key == "cls" for key, value in pairs):
        return None
    return call(Symbol("F.ModelOutput"), **{key: body.value(value) for key, value in pairs})


@writes("output_field")
def _field(body: "Body", output: Argument, key: str) -> Any:
    if is_identifier(key) and not key.startswith("_") and not hasattr(dict, key) and key != "to_tuple":
        return attribute(body.value(output), key)
    return code("output[key]", output=body.value(output), key=key)


@writes("getitem")
def _getitem(body: "Body", container: Argument, key: Argument) -> Any:
    return ast.Subscript(body.value(container), _item(body, key))


@writes("format")
def _format(body: "Body", template: Argument, *values: Argument) -> Any:
    """Only the script's own `{}` are fields."""
    if not isinstance(template, str) or len(pieces := template.split("{}", len(values))) <= len(values):
        return None
    text = "{}".join(piece.replace("{", "{{").replace("}", "}}") for piece in pieces)
    return code("text.format(values)", text=text, values=list(map(body.value, values)))


@writes("isinstance")
def _isinstance(body: "Body", value: Argument, kinds: tuple) -> Any:
    classes = Symbol(" | ".join(_CLASSES[kind] for kind in kinds if kind in _CLASSES) or "()")
    return code("isinstance(value, classes)", value=body.value(value), classes=classes)


@writes("get_state")
def _get_state(body: "Body", member: Member) -> Any:
    return code("F.get_state(variable)", variable=body.access(member.path))


def _item(body: "Body", item: Argument) -> Any:
    if not isinstance(item, Span):
        return body.value(item)
    return size_literal(ast.Slice(*(None if bound is None else body.value(bound) for bound in item)), "bound")


def _key(body: "Body", x: Argument, key: tuple) -> Any:
    rank = body.type(x).rank
    leading = next((at for at, item in enumerate(key) if item != WHOLE), len(key))
    if rank is not None and ... not in key and sum(item is not None for item in key) == rank and leading > 1:
        key = (..., *key[leading:])
    items = [_item(body, item) for item in key]
    return items[0] if len(items) == 1 else ast.Tuple(items)


@writes("subscript", "take_at", keeps_known=True)
def _subscript(body: "Body", x: Argument, key: tuple) -> Any:
    return ast.Subscript(body.value(x), _key(body, x, key))


@writes("set_at")
def _set_at(body: "Body", x: Argument, key: tuple, value: Argument) -> Any:
    is_from_jax = body.maker(x) is not None and body.maker(x).op in ("set_at", "filled")  # type: ignore[union-attr]
    array = body.value(x) if is_from_jax or isinstance(x, Member) else code("jnp.asarray(x)", x=body.value(x))
    return code("x.at[key].set(value)", x=array, key=_key(body, x, key), value=body.value(value))


def _dtype(body: "Body", dtype: Argument) -> Any:
    return dtype_symbol(dtype) if isinstance(dtype, str) else code("x.dtype", x=body.value(dtype))


@writes("astype", keeps_known=True)
def _astype(body: "Body", x: Argument, dtype: Argument) -> Any:
    return code("x.astype(dtype)", x=body.value(x), dtype=_dtype(body, dtype))


@writes("filled")
def _filled(body: "Body", shape: Argument, value: Argument, dtype: Argument) -> Any:
    is_default = dtype == "float32" and not has_64_bits() and (value in (0, 1) or isinstance(value, float))
    name = {0: "zeros", 1: "ones"}.get(value, "full")
    library = "np" if body.must_stay_known else "jnp"
    rest = [body.value(value)] * (name == "full") + [_dtype(body, dtype)] * (library == "np" or not is_default)
    if library == "jnp" and (model := _with_shape(body, shape)):
        is_same = (isinstance(dtype, str) and body.type(model).dtype == to_dtype(dtype).name) or dtype == model
        rest = [body.value(value)] * (name == "full") + [_dtype(body, dtype)] * (not is_same)
        return call(Symbol(f"jnp.{name}_like"), body.value(model), *rest)
    return call(Symbol(f"{library}.{name}"), _sizes(body, shape), *rest)


def _with_shape(body: "Body", shape: Argument) -> Argument:
    """The tensor whose sizes these are, or None."""
    makers = [body.maker(size) for size in shape] if isinstance(shape, tuple) else []
    if not makers or not all(made and made.op == "size" for made in makers):
        return None
    x = makers[0].args[0]  # type: ignore[union-attr]
    is_whole = [made.args for made in makers if made] == [(x, axis) for axis in range(body.type(x).rank or 0)]
    return x if is_whole else None


@writes("arange")
def _arange(body: "Body", *bounds: Argument) -> Any:
    if any(body.type(bound).dtype != "int" or body.type(bound).kind != "number" for bound in bounds):
        return None
    return call(Symbol("jnp.arange"), *(size_literal(body.value(bound), "shape") for bound in bounds))


@writes("window")
def _window(body: "Body", queries: Argument, keys: Argument, first: Argument, last: Argument) -> Any:
    def up_to(offset: Any) -> Any:
        sizes = [body.value(queries), *[body.value(keys)] * (keys != queries)]
        return call(Symbol("jnp.tri"), *sizes, **({"k": offset} if offset != 0 else {}), dtype=Symbol("bool"))

    parts = [] if last is None else [up_to(last if isinstance(last, int) else body.value(last))]
    if first is not None:
        before = first - 1 if isinstance(first, int) else code("first - 1", first=body.value(first))
        parts.append(code("~x", x=up_to(before)))
    return parts[0] if len(parts) == 1 else code("a & b", a=parts[0], b=parts[1])


@writes("reshape", keeps_known=True)
def _reshape(body: "Body", x: Argument, shape: Argument) -> Any:
    if model := _with_shape(body, shape):
        return code("x.reshape(model.shape)", x=body.value(x), model=body.value(model))
    sizes = _sizes(body, shape)
    return code("x.reshape(sizes)", x=body.value(x), sizes=sizes.elts if isinstance(shape, tuple) and shape else sizes)


@writes("flatten", keeps_known=True)
def _flatten(body: "Body", x: Argument, start_dim: Argument = 0, end_dim: Argument = -1) -> Any:
    if not (isinstance(start_dim, int) and isinstance(end_dim, int)):
        return None
    if (start_dim, end_dim) == (0, -1):
        return code("x.ravel()", x=body.value(x))
    array = body.named(x)
    before = {0: "", 1: "x.shape[0], "}.get(start_dim, "*x.shape[:start], ")
    after = "" if end_dim == -1 or end_dim + 1 == body.type(x).rank else ", *x.shape[end:]"
    return code(f"x.reshape({before}-1{after})", x=array, start=start_dim, end=end_dim + 1)


@writes("permute", keeps_known=True)
def _permute(body: "Body", x: Argument, dims: Argument) -> Any:
    if not isinstance(dims, tuple):
        return code("x.transpose(dims)", x=body.value(x), dims=body.value(dims))
    moved = [axis for axis, source in enumerate(dims) if axis != source]
    if len(moved) == 2:
        template = "x.T" if len(dims) == 2 else "x.mT" if moved[0] == len(dims) - 2 else "x.swapaxes(axes)"
        return code(template if len(dims) != 3 or moved[0] == 0 else "x.swapaxes(axes)", x=body.value(x), axes=moved)
    return code("x.transpose(dims)", x=body.value(x), dims=list(map(body.value, dims)))


def _joining(function: str) -> Callable[..., Any]:
    def join(body: "Body", tensors: Argument, dim: Argument = 0) -> Any:
        return call(Symbol(function), body.value(tensors), **({"axis": body.value(dim)} if dim != 0 else {}))

    return join


writes("cat")(_joining("jnp.concatenate"))
writes("stack")(_joining("jnp.stack"))
writes("unbind")(_joining("jnp.unstack"))


@writes("equal_parts")
def _equal_parts(body: "Body", x: Argument, count: int, axis: int) -> Any:
    return call(Symbol("jnp.split"), body.value(x), body.value(count), axis=body.value(axis))


@writes("padded")
def _padded(body: "Body", x: Argument, widths: tuple, value: Argument) -> Any:
    options = {"constant_values": body.value(value)} if value else {}
    return call(Symbol("jnp.pad"), body.value(x), body.value(widths), **options)


@writes("where")
def _where(body: "Body", condition: Argument, x: Argument, other: Argument) -> Any:
    return call(Symbol("jnp.where"), *map(body.value, (condition, x, other)))


@writes("pow")
def _power(body: "Body", x: Argument, exponent: Argument) -> Any:
    if body.type(x).kind != "tensor" or not isinstance(exponent, int | float):
        return None
    if float(exponent).is_integer() and body.type(x).is_float:
        exponent = int(exponent)
    return code("x ** exponent", x=body.value(x), exponent=exponent)


@writes("div", "floor_divide", keeps_known=True)
def _divide(body: "Body", x: Argument, other: Argument, *, rounding_mode: Argument = None) -> Any:
    are_whole = all(body.type(each).is_integer for each in (x, other))
    is_floor = rounding_mode == "floor" or body.node.op == "floor_divide"
    return code("a // b", a=body.value(x), b=body.value(other)) if is_floor and are_whole else None


@writes("abs")
def _abs(body: "Body", x: Argument) -> Any:
    """For floats, JAX has another gradient at zero."""
    type = body.type(x)
    return code("jnp.abs(x)", x=body.value(x)) if type.kind == "tensor" and type.is_integer else None


def _axes(body: "Body", dim: Argument) -> Any:
    return body.value(dim[0] if len(dim) == 1 else tuple(dim)) if isinstance(dim, tuple) else body.value(dim)


def _is_usual(type: Type) -> bool:
    """JAX counts short integers in other dtypes, and computes on half precision without widening it."""
    return type.kind == "tensor" and type.dtype in (None, "bool", "int32", "int64", "float32", "float64")


@writes("sum", "mean", "argmax", "argmin", "any", "all", keeps_known=True)
def _reduce(body: "Body", x: Argument, dim: Argument = None, keepdim: Argument = False) -> Any:
    if not _is_usual(body.type(x)) or not isinstance(dim, int | tuple | None) or dim == ():
        return None
    options = {} if dim is None else {"axis": _axes(body, dim)}
    options |= {} if keepdim is False else {"keepdims": body.value(keepdim)}
    return call(ast.Attribute(body.value(x), body.node.op), **options)


@writes("cumsum", keeps_known=True)
def _cumsum(body: "Body", x: Argument, dim: Argument) -> Any:
    return code("x.cumsum(axis=dim)", x=body.value(x), dim=body.value(dim)) if _is_usual(body.type(x)) else None


@writes("softmax", "log_softmax")
def _softmax(body: "Body", x: Argument, dim: Argument, dtype: Argument = None) -> Any:
    is_cast = dtype is not None and CODES.get(dtype, dtype) != body.type(x).dtype
    if is_cast or body.type(x).dtype in ("float16", "bfloat16"):
        return None
    return call(Symbol(f"jax.nn.{body.node.op}"), body.value(x), **({} if dim == -1 else {"axis": body.value(dim)}))


@writes("topk")
def _topk(body: "Body", x: Argument, k: Argument, dim: Argument = -1) -> Any:
    return code("jax.lax.top_k(x, k)", x=body.value(x), k=_sizes(body, k)) if dim == -1 else None


@writes("einsum")
def _einsum(body: "Body", equation: Argument, tensors: Argument, *, path: Argument = None) -> Any:
    if not (isinstance(equation, str) and isinstance(tensors, tuple)):
        return None
    return call(Symbol("jnp.einsum"), equation.replace(" ", ""), *map(body.value, tensors))


@writes("dot_product_attention")
def _attention(body: "Body", query: Argument, key: Argument, value: Argument, **options: Argument) -> Any:
    heads = [body.named(x) for x in (query, key, value)]
    # A mask from `functional` knows its window, and one of an unknown dtype may have to be added.
    bias = body.type(options["bias"])
    if options["mask"] is None and bias.is_float and bias.name.endswith("mask"):
        options["mask"], options["bias"] = options["bias"], None
    mask, made = options["mask"], body.maker(options["mask"])
    is_plain = body.type(mask).dtype == "bool" and made is not None and not made.op.endswith("_mask")
    masks = [] if mask is None or is_plain else [x for x in map(options.pop, ("mask", "bias")) if x is not None]
    options = {name: value for name, value in options.items() if value is not None and value is not False}
    result = call(Symbol("fusedops.dot_product_attention"), *heads, **{k: body.value(v) for k, v in options.items()})
    if masks:
        result.keywords.insert(0, ast.keyword(None, call(Symbol("F.mask_options"), *map(body.value, masks))))
    return result


@writes("expand_mask")
def _expand_mask(
    body: "Body", mask: Argument, batch: Argument, queries: Argument, keys: Argument, *, dtype: str | None,
    **options: Argument,
) -> Any:  # fmt: skip
    given = {name: body.value(value) for name, value in options.items() if value is not None}
    if options.get("last_offset") == 0:
        given = {"is_causal": True} | {name: value for name, value in given.items() if name != "last_offset"}
    sizes = map(body.value, (batch, queries) if keys == queries else (batch, queries, keys))
    given |= {"dtype": dtype_symbol(dtype)} if dtype else {}
    return call(Symbol("F.expand_mask"), body.value(mask), *sizes, **given)


@writes("linear_cross_entropy")
def _loss(body: "Body", x: Argument, kernel: Argument, labels: Argument, **options: Argument) -> Any:
    defaults = {"ignore_index": -100, "reduction": "mean", "label_smoothing": 0.0, "transposed": False}
    given = {name: body.value(value) for name, value in options.items() if value != defaults.get(name)}
    return call(Symbol("fusedops.linear_cross_entropy"), *map(body.value, (x, kernel, labels)), **given)
