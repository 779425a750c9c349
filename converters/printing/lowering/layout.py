"""Rules that move a transpose behind the operators that do not mind it, until it meets its inverse.

A layer that wants its channels last, and attention, get a transpose on each side. So images then stay in Flax's layout
from one convolution to the next, and the rotation of queries and keys works on `[batch, length, heads, depth]`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from converters.graph.builder import KEEP
from converters.graph.nodes import Argument, Items, Node
from converters.ops.registry import OPERATORS
from converters.printing.lowering.rewriter import Rewriter, is_elementwise, rule, rule_for_any
from converters.printing.lowering.tensors import trimmed
from converters.printing.lowering.types import WHOLE, Span

Order = tuple[int, ...]


def inverse(order: Sequence[int]) -> Order:
    return tuple(np.argsort(order).tolist())


def channels_first(rank: int) -> Order:
    """The transpose from Flax's layout to the source's."""
    return 0, rank - 1, *range(1, rank - 1)


def transposed(b: Rewriter, x: Argument) -> tuple[Argument, Order] | None:
    """What `x` is a transpose of, and how."""
    made = b.maker(x, "permute")
    return made.args if made and type(made.args[1]) is tuple else None


def with_channels_last(b: Rewriter, x: Argument, axis: int, apply: Callable[[Argument], Argument]) -> Argument:
    rank = b.type(x).rank
    if rank is None and axis > 0:
        return b.add("movedim", apply(b.add("movedim", x, axis, -1)), -1, axis)
    rank = rank or 1 - axis  # an image without its batch axis then fails, and does not go wrong
    order = (*(other for other in range(rank) if other != axis % rank), axis % rank)
    return b.emit("permute", apply(b.emit("permute", x, order)), inverse(order))


@rule("transpose", "swapaxes", "swapdims")
def transpose(b: Rewriter, x: Argument, dim0: Argument, dim1: Argument) -> Argument:
    if not (isinstance(dim0, int) and isinstance(dim1, int)):
        return KEEP
    if rank := b.type(x).rank:
        order = list(range(rank))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return b.emit("permute", x, tuple(order))
    made = b.maker(x, "transpose")
    return made.args[0] if made and set(made.args[1:]) == {dim0, dim1} else b.add("transpose", x, dim0, dim1)


@rule("permute")
def permute(b: Rewriter, x: Argument, dims: Argument) -> Argument:
    if not isinstance(dims, tuple) or not all(isinstance(axis, int) for axis in dims):
        return KEEP
    order = tuple(axis % len(dims) for axis in dims)
    if inner := transposed(b, x):
        x, order = inner[0], tuple(inner[1][axis] for axis in order)
    if order == tuple(range(len(order))):
        return x
    if (key := _with_new_axes_moved(b, x, order)) is not None:
        return b.emit("subscript", b.makers[x.name].args[0], key)
    return b.add("permute", x, order)


def _with_new_axes_moved(b: Rewriter, x: Argument, order: Order) -> tuple | None:
    """If `x` only has new axes, and the transpose moves only those: the subscript that does both."""
    made = b.maker(x, "subscript")
    if made is None or any(item is not None and item != WHOLE for item in made.args[1]):
        return None
    key = [*made.args[1], *[WHOLE] * len(order)]
    own = [axis for axis in order if key[axis] is not None]
    return trimmed([key[axis] for axis in order]) if own == sorted(own) else None


def _before(b: Rewriter, x: Argument, order: Order) -> Argument:
    """The operand as it is before the transpose, if that costs nothing. Otherwise `KEEP`."""
    type = b.type(x)
    if type.kind in ("number", "none", "text"):
        return x
    if (inner := transposed(b, x)) and inner[1] == order:
        return inner[0]
    if type.rank is None or type.rank > len(order):
        return KEEP
    if order[len(order) - type.rank :] == tuple(range(len(order) - type.rank, len(order))):
        return x
    is_free = type.rank == len(order) and _with_new_axes_moved(b, x, inverse(order)) is not None
    return b.emit("permute", x, inverse(order)) if is_free else KEEP


def _all_before(b: Rewriter, operands: Sequence[Argument]) -> tuple[list[Argument], Order] | None:
    inner = next(filter(None, (transposed(b, x) for x in operands)), None)
    if inner is None:
        return None
    before = [_before(b, x, inner[1]) for x in operands]
    return None if any(x is KEEP for x in before) else (before, inner[1])


def takes_channels_last(op: str) -> bool:
    is_special = op in ("cat", "concat", "concatenate", "to", "type_as", "_to_copy") or op not in OPERATORS
    return not is_special and not OPERATORS[op].is_random and "channels_last" in OPERATORS[op].signature.parameters


def image_in(b: Rewriter, x: Argument) -> Argument:
    """`x` with its channels last, if it was made so. Otherwise None."""
    inner = transposed(b, x)
    return inner[0] if inner and len(inner[1]) > 2 and inner[1] == channels_first(len(inner[1])) else None


@rule_for_any
def sink(b: Rewriter, node: Node) -> Argument:
    if node.op == "astype" and (inner := transposed(b, node.args[0])):
        return b.emit("permute", b.emit("astype", inner[0], node.args[1]), inner[1])
    has_plain_options = all(b.type(value).kind in ("number", "none", "text") for value in node.kwargs.values())
    if is_elementwise(node) and has_plain_options and (found := _all_before(b, node.args)):
        return b.emit("permute", b.emit(node.op, *found[0], **node.kwargs), found[1])
    if takes_channels_last(node.op) and node.args and (image := image_in(b, node.args[0])):
        result = b.add(node.op, image, *node.args[1:], **node.kwargs, channels_last=True)
        return b.emit("permute", result, channels_first(b.type(image).rank or len(b.makers[node.args[0].name].args[1])))
    return KEEP


@rule("subscript")
def subscript(b: Rewriter, x: Argument, key: tuple) -> Argument:
    inner = transposed(b, x)
    if inner is None or not all(isinstance(item, Span) for item in key):
        return KEEP
    spans = [*key, *[WHOLE] * len(inner[1])]
    return b.emit("permute", b.emit("subscript", inner[0], trimmed([spans[at] for at in inverse(inner[1])])), inner[1])


@rule("cat", "concat", "concatenate")
def cat(b: Rewriter, tensors: Argument, dim: Argument = 0) -> Argument:
    if not (isinstance(tensors, tuple) and isinstance(dim, int) and (found := _all_before(b, tensors))):
        return _rotated(b, tensors, dim) or b.add("cat", tensors, dim)
    parts, order = found
    axis = -1 if order[dim] == len(order) - 1 else order[dim]
    return b.emit("permute", b.emit("cat", Items(parts), axis), order)


def _rotated(b: Rewriter, tensors: Argument, dim: Argument) -> Argument:
    """The halves of the last axis change places, and one its sign, as rotary positions have it. Otherwise None."""
    negated = b.maker(tensors[0], "neg") if isinstance(tensors, tuple) and len(tensors) == 2 else None
    second, first = (b.maker(x, "subscript") for x in ((negated.args[0], tensors[1]) if negated else (None, None)))
    if first is None or second is None or first.args[0] != second.args[0]:
        return None
    x = first.args[0]
    *others, depth = b.type(x).shape or (None,)
    if not isinstance(depth, int) or dim not in (-1, len(others)):
        return None
    halves = [(*[WHOLE] * len(others), span) for span in ((None, depth // 2, None), (depth // 2, None, None))]
    return b.add("rotate_half", x) if [first.args[1], second.args[1]] == halves else None


@rule("mean")
def mean(b: Rewriter, x: Argument, dim: Argument, keepdim: Argument = False) -> Argument:
    inner = transposed(b, x)
    if inner is None or not (isinstance(dim, tuple) and dim and all(isinstance(axis, int) for axis in dim)):
        return KEEP
    axes = Items(sorted(inner[1][axis] for axis in dim))
    if keepdim is True:
        return b.emit("permute", b.emit("mean", inner[0], axes, True), inner[1])
    others = [axis for axis in inner[1] if axis not in axes]
    return b.emit("mean", inner[0], axes) if keepdim is False and others == sorted(others) else KEEP
