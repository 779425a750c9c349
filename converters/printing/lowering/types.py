"""What is known of each value without running the model. Where too little is known, `functional` has the operator."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from converters.graph.dataflow import arguments, is_constant
from converters.graph.nodes import Argument, Node, leaves
from converters.layers import TiedLinear
from converters.layers.containers import channel_axis_of
from converters.ops.dtypes import to_dtype
from converters.ops.python import PYTHON
from converters.ops.registry import OPERATORS
from fusedops import MultiHeadAttention
from fusedops.recurrent import Recurrent

Size = int | str | None
"""A number, a symbol that stands for the same size throughout one graph, or unknown."""
Shape = tuple[Size, ...]

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "neg", "floordiv", "floor_divide", "remainder")
_LOGICAL = ("logical_not", "logical_and", "logical_or", "logical_xor", "isnan", "isinf", "isfinite")
_PROMOTING = ("minimum", "maximum", "abs", "pow", "bitwise_not", "__and__", "__or__", "clamp", "fusedops.clamp")
_KEEPING = (
    "flip", "roll", "tril", "triu", "detach", "softmax", "log_softmax", "layer_norm", "rms_norm", "set_at",
    "rotate_half", "dropout", "fusedops.dropout",
)  # fmt: skip
"""Their result has the shape and the dtype of their first argument."""


class Span(tuple):
    """A slice in a subscript: its start, its end and its step."""


WHOLE = Span((None, None, None))


@dataclasses.dataclass(frozen=True)
class Varying:
    """A constant with a value for each module of a class. It becomes an attribute."""

    values: tuple
    name: str = ""
    """The source's, if it is one of its attributes."""


@dataclasses.dataclass(frozen=True)
class Type:
    kind: str = ""
    """One of "tensor", "number", "tuple", "list", "fields", "packed" and "none". Empty if it is not known."""
    dtype: str | None = None
    """JAX's name for that of a tensor, and Python's for that of a number."""
    shape: Shape | None = None
    size: Size = None
    """The value of a number."""
    items: tuple[tuple[Any, "Type"], ...] = ()
    """Those of a tuple or of an output class, each with its key."""
    is_host: bool = False
    """It is a tensor that follows from sizes and constants alone."""
    name: str = dataclasses.field(default="", compare=False)
    """What to call it, if nothing better is found."""
    label: str = dataclasses.field(default="", compare=False)
    """What a script calls it."""

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in (self.dtype or "")

    @property
    def is_integer(self) -> bool:
        return "int" in (self.dtype or "")

    @property
    def is_traced(self) -> bool:
        return self.kind == "tensor" and not self.is_host

    def replace(self, **changes: Any) -> "Type":
        return dataclasses.replace(self, **changes)

    def for_another_graph(self) -> "Type":
        shape = self.shape and tuple(size if isinstance(size, int) else None for size in self.shape)
        items = tuple((key, item.for_another_graph()) for key, item in self.items)
        return self.replace(shape=shape, size=None, items=items, is_host=False, label="")


TypeOf = Callable[[Argument], Type]


def tensor(dtype: Any = None, shape: Sequence[Size] | None = None, **known: Any) -> Type:
    name = None if dtype is None else jax.dtypes.canonicalize_dtype(dtype).name
    return Type("tensor", name, None if shape is None else tuple(shape), **known)


def joined(first: Type, second: Type) -> Type:
    """What holds for both. Code that gets None does not read it, so that adds nothing."""
    if "none" in (first.kind, second.kind):
        return second if first.kind == "none" else first
    names = {"name": first.name or second.name, "label": first.label or second.label}
    if first.kind != second.kind or dict(first.items).keys() != dict(second.items).keys():
        return Type().replace(**names)
    shape = None
    if first.shape is not None and second.shape is not None and first.rank == second.rank:
        shape = tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
    items = tuple((key, joined(item, dict(second.items)[key])) for key, item in first.items)
    dtype = first.dtype if first.dtype == second.dtype else None
    size = first.size if first.size == second.size else None
    return Type(first.kind, dtype, shape, size, items, first.is_host and second.is_host, **names)


def result_of_layer(layer: Any, x: Type, options: Collection[str] = ()) -> Type:
    """For an input that has its channels last."""
    is_norm = isinstance(layer, nnx.LayerNorm | nnx.RMSNorm) or channel_axis_of(layer) == 1
    if isinstance(layer, nnx.Dropout):
        return tensor(x.dtype, x.shape)
    if isinstance(layer, MultiHeadAttention) and "return_weights" not in options:
        width = getattr(layer.out_proj, "out_features", None)
        return tensor(result_of_layer(layer.q_proj, x).dtype, x.shape and (*x.shape[:-1], width), name="attn_output")
    if isinstance(layer, Recurrent):
        sequence = Type() if x.kind != "tensor" else tensor(None, x.shape and (*x.shape[:-1], None))
        return Type("tuple", items=((0, sequence), (1, Type(name="state"))))
    if not (is_norm or isinstance(layer, nnx.Linear | TiedLinear | nnx.Embed | nnx.Conv | nnx.ConvTranspose)):
        return Type()
    dtype = layer.dtype or getattr(layer, "param_dtype", jnp.float32)
    if layer.dtype is None and not isinstance(layer, nnx.Embed):
        dtype = jnp.promote_types(dtype, x.dtype) if x.dtype else dtype if dtype == jnp.float32 else None
    if is_norm or x.shape is None:
        return tensor(dtype, x.shape)
    if isinstance(layer, nnx.Embed):
        return tensor(dtype, (*x.shape, layer.features))
    space = len(getattr(layer, "kernel_size", ()))
    return tensor(dtype, (*x.shape[: -space - 1], *[None] * space, layer.out_features))


def result_of(node: Node, type_of: TypeOf) -> Type:
    operands = [type_of(arg) for arg in node.args]
    is_on_tensors = node.op in OPERATORS and (node.op not in PYTHON or any(x.kind == "tensor" for x in operands))
    if node.op in _OF_PYTHON_VALUES:
        return _OF_PYTHON_VALUES[node.op]
    if node.op in PYTHON and not is_on_tensors:
        return _of_numbers(node.op, operands)
    given = [type_of(leaf) for leaf in leaves(node)]
    is_random = node.op in OPERATORS and OPERATORS[node.op].is_random
    is_host = not is_random and all(x.is_host or x.kind in ("number", "none", "text") for x in given)
    return _of_tensors(node, operands, type_of).replace(is_host=is_host)


_OF_PYTHON_VALUES = {
    **dict.fromkeys(("dim", "numel", "len", "int", "dtype", "__range_length", "__derive_index"), Type("number", "int")),
    **dict.fromkeys(("__is__", "__not__", "__contains__", "bool", "isinstance", "and", "or"), Type("number", "bool")),
    **dict.fromkeys(("fusedops.has_shapes", "is_floating_point"), Type("number", "bool")),
    "float": Type("number", "float"),
    "item": Type("number"),
    "list": Type("list"),
    "size": Type("list"),
    "tolist": Type(),
}


def _of_numbers(op: str, operands: list[Type]) -> Type:
    if op in ("add", "slice", "mul", "copy") and operands[0].kind == "list":
        return Type("list")
    if not all(x.kind in ("number", "none") for x in operands):
        return Type()
    if op in COMPARISONS or (op in ("__and__", "__or__") and operands[0].dtype == "bool"):
        return Type("number", "bool")
    if op not in (*ARITHMETIC, "min", "max", "abs", "sqrt", "pow", "log", "exp", "floor", "ceil"):
        return Type()
    is_whole = op in (*ARITHMETIC, "min", "max") and op != "div" and all(x.dtype == "int" for x in operands)
    return Type("number", "int" if is_whole else None)


def _promoted(operands: Sequence[Type]) -> str | None:
    if any(x.dtype is None for x in operands) or not (tensors := [x.dtype for x in operands if x.kind == "tensor"]):
        return None
    numbers = [{"int": 0, "float": 0.0}.get(str(x.dtype), False) for x in operands if x.kind == "number"]
    return jnp.result_type(*tensors, *numbers).name


def _broadcast(operands: Sequence[Type]) -> Shape | None:
    shapes = [x.shape for x in operands if x.kind != "number"]
    if None in shapes:
        return None
    rank = max((len(shape or ()) for shape in shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape or ())) + (shape or ()) for shape in shapes), strict=True)

    def size_of(column: Shape) -> Size:
        sizes = set(column) - {1} or {1}
        return next((size for size in sizes if isinstance(size, int) or len(sizes) == 1), None)

    return tuple(map(size_of, columns))


def _elementwise(node: Node, operands: list[Type]) -> Type:
    values = [x for x in operands if x.kind not in ("none", "text")]
    dtype = _promoted(values[1:] if node.op == "where" else values)
    if node.op in (*COMPARISONS, *_LOGICAL):
        dtype = "bool"
    elif node.op in ("masked_fill", "copy", "fill") or node.op.endswith("_like"):
        dtype = operands[0].dtype if node.kwargs.get("dtype") is None else None
    elif node.op == "div" and not node.kwargs and dtype and "float" not in dtype:
        dtype = "float32"
    elif node.op not in (*ARITHMETIC, *_PROMOTING, "where") and not (dtype == "float32" and _keeps_floats(node.op)):
        dtype = None
    shape = _broadcast(values) if is_constant(*node.kwargs.values()) else None
    return tensor(dtype, shape)


@functools.cache
def _keeps_floats(op: str) -> bool:
    """Whether an elementwise operator turns floats into floats of the same dtype."""
    operator, x = OPERATORS[op], jax.ShapeDtypeStruct((2,), jnp.float32)
    required = sum(p.default is p.empty for p in operator.signature.parameters.values())
    try:
        return jax.eval_shape(operator.function, *[x] * required).dtype == x.dtype
    except (TypeError, AttributeError, ValueError):
        return False


def _subscripted(shape: Shape | None, key: tuple) -> Shape | None:
    if shape is None or ... in key:
        return None
    remaining, result = iter(shape), list[Size]()
    for item in key:
        size = 1 if item is None else next(remaining, None)
        if item is None or item == WHOLE:
            result.append(size)
        elif isinstance(item, Span):
            is_known = isinstance(size, int) and all(isinstance(bound, int | None) for bound in item)
            result.append(len(range(size)[slice(*item)]) if is_known else None)  # type: ignore[arg-type]
    return (*result, *remaining)


def _reshaped(x: Type, sizes: list[Size]) -> Shape:
    if -1 not in sizes or x.shape is None:
        return tuple(None if size == -1 else size for size in sizes)
    before, after = list(x.shape), [size for size in sizes if size != -1]
    for size in [size for size in after if size is not None]:
        if size in before:
            before.remove(size)
            after.remove(size)
    rest: Size = before[0] if len(before) == 1 and not after else None
    if all(isinstance(size, int) and size for size in (*before, *after)):
        rest = math.prod(before) // math.prod(after)  # type: ignore[arg-type]
    return tuple(rest if size == -1 else size for size in sizes)


def _reduced(x: Type, dim: Any, keepdim: Any) -> Shape | None:
    dims = [dim] if isinstance(dim, int) else dim
    if not dims and keepdim is False:
        return ()
    if not x.shape or not isinstance(dims, tuple | list) or not all(type(d) is int for d in dims):
        return None
    axes = {d % len(x.shape) for d in dims} or set(range(len(x.shape)))
    sizes = (1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim is True or axis not in axes)
    return tuple(sizes) if isinstance(keepdim, bool) else None


def _of_tensors(node: Node, operands: list[Type], type_of: TypeOf) -> Type:
    op, args, x = node.op, node.args, operands[0] if operands else Type()

    def sizes(shape: Argument) -> Any:
        return [type_of(size).size for size in shape] if isinstance(shape, tuple) else None

    match op:
        case "astype":
            return x.replace(kind="tensor", dtype=to_dtype(args[1]).name if isinstance(args[1], str) else None)
        case "subscript":
            return tensor(x.dtype, _subscripted(x.shape, args[1]), name=x.name)
        case "permute" if sizes(args[1]) and all(type(axis) is int for axis in args[1]):
            return tensor(x.dtype, [x.shape[axis] if x.shape else None for axis in args[1]], name=x.name)
        case "reshape" | "broadcast_to":
            return tensor(x.dtype, _reshaped(x, sizes(args[1])) if isinstance(args[1], tuple) else None, name=x.name)
        case "flatten" if x.shape and all(type(axis) is int for axis in args[1:]):
            start, end = (arguments(node)[name] % len(x.shape) for name in ("start_dim", "end_dim"))
            return tensor(x.dtype, (*x.shape[:start], None, *x.shape[end + 1 :]))
        case "filled":
            return tensor(to_dtype(args[2]) if isinstance(args[2], str) else None, sizes(args[0]))
        case "arange" if all(x.dtype == "int" for x in operands) and not node.kwargs:
            return tensor(int, [x.size if len(args) == 1 else None], name="positions")
        case "fusedops.padding_mask":
            return tensor(bool, sizes(args[1:]), name="padding")
        case "window":
            return tensor(bool, sizes(args[:2]), name="window")
        case "NumToTensor":
            return tensor({"int": int, "float": jnp.float32, "bool": bool}.get(str(x.dtype)), ())
        case "cat" | "stack" if isinstance(args[0], tuple) and args[0]:
            parts, dim = list(map(type_of, args[0])), arguments(node)["dim"]
            if len({part.rank for part in parts}) > 1 or not parts[0].shape or type(dim) is not int:
                return tensor(_promoted(parts))
            shape = list(parts[0].shape)
            if op == "stack":
                shape.insert(dim % (len(shape) + 1), len(parts))
            else:
                lengths: list[Any] = [(part.shape or ())[dim] for part in parts]
                shape[dim] = sum(lengths) if all(isinstance(length, int) for length in lengths) else None
            return tensor(_promoted(parts), shape)
        case "chunk" | "split" | "unbind":
            of_each = None if x.shape is None else (None,) * (len(x.shape) - (op == "unbind"))
            return Type("list", items=((..., tensor(x.dtype, of_each)),))
        case "sort" | "topk":
            ranked = x.shape and (None,) * len(x.shape)
            return Type("tuple", items=((0, tensor(x.dtype, ranked)), (1, tensor(int, ranked))))
        case "unflatten" if x.shape and type(args[1]) is int and isinstance(args[2], tuple):
            axis = args[1] % len(x.shape)
            split = _reshaped(x.replace(shape=x.shape[axis : axis + 1]), sizes(args[2]))
            return tensor(x.dtype, (*x.shape[:axis], *split, *x.shape[axis + 1 :]))
        case "sum" | "mean" | "amax" | "amin" | "argmax" | "cumsum":
            given = arguments(node)
            dtype = "int64" if op == "argmax" or x.dtype in ("bool", "int32") else x.dtype if x.is_float else None
            left = x.shape if op == "cumsum" else _reduced(x, given["dim"], given["keepdim"])
            return tensor(dtype if given.get("dtype") is None else None, left)
        case "take_at" if x.shape and len(args[1]) == 1 and (index := type_of(args[1][0])).is_integer:
            return tensor(x.dtype, None if index.shape is None else (*index.shape, *x.shape[1:]))
        case "embedding" if x.shape and operands[1].shape is not None:
            return tensor(x.dtype, (*operands[1].shape, *x.shape[1:]))
        case "linear" | "fusedops.affine" | "transformers.grouped_mm_fallback" | "_grouped_mm":
            return tensor(_promoted(operands[:2]), x.shape and (*x.shape[:-1], None))
        case "matmul" | "bmm" | "mm":
            ranks = [operand.rank or 0 for operand in operands]
            return tensor(_promoted(operands), (None,) * max(ranks) if min(ranks) > 1 else None)
        case "dot_product_attention" | "scaled_dot_product_attention":
            return tensor(_promoted(operands[:3]), x.shape and (*x.shape[:-1], None), name="attn_output")
        case "take_at" | "transpose" | "flatten" | "movedim" | "index_put" | "index_copy" | "squeeze" | "repeat":
            return tensor(x.dtype, (None,) * len(x.shape) if x.shape and op in ("index_put", "index_copy") else None)
    if op in _KEEPING:
        return tensor(x.dtype if len(args) < 3 or "softmax" not in op else None, x.shape)
    if op not in OPERATORS:
        return tensor()
    if (OPERATORS[op].elementwise and op != "frexp") or (op == "where" and len(args) == 3):
        return _elementwise(node, operands)
    returned = OPERATORS[op].signature.return_annotation
    if getattr(returned, "array_type", returned) is not jax.Array:
        return Type()
    keeps_rank = "channels_last" in OPERATORS[op].signature.parameters and op not in ("cat", "to", "_to_copy")
    return tensor(x.dtype, x.shape and (None,) * len(x.shape)) if keeps_rank else tensor()
