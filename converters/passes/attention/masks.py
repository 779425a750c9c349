"""Replaces the code that builds a mask of attention by one `fusedops.attention_mask` node.

That code compares the positions of queries and keys, or takes a triangle of a filled tensor. It combines the result
with the padding, and expands it. The pass goes through a graph once, and notes which values are of these kinds.
"""

from typing import NamedTuple

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import Dataflow, argument, is_constant, number, only_rearranges, operator_of, prune
from converters.graph.nodes import Argument, Graph, Items, Node, Ref, leaves
from converters.ops.dtypes import CODES
from converters.ops.given_masks import CHOSEN, PADDING
from converters.ops.masks import Region
from converters.passes.normal.kinds import PREDICATES, may_write, writes

Size = tuple[Argument, ...]

_ANDS = ("__and__", "bitwise_and", "logical_and")
_BOUNDS = {"le": (True, 0), "lt": (True, -1), "ge": (False, 0), "gt": (False, 1)}
"""Whether each comparison of integers is an upper bound, and how far that lies from its second operand."""
_FILLS = ("full", "ones", "zeros")


class _Positions(NamedTuple):
    """Counts up from `start` along one axis, and is the same along all others."""

    size: Size
    axis: int
    """Negative."""
    start: int


class _Distances(NamedTuple):
    """`sign * (key - query) + start`, or its absolute value."""

    size: Size
    sign: int
    start: int
    is_absolute: bool = False


class _Window(NamedTuple):
    """A boolean `attention_mask`."""

    size: Size
    region: Region
    values: Argument = True


def recover_masks(graph: Graph) -> Graph:
    return prune(rewrite(graph, _Recovery(graph).rule))


def _whole(value: Argument) -> int | None:
    return found if type(found := number(value)) is int else None


class _Recovery:
    def __init__(self, graph: Graph) -> None:
        self.flow = Dataflow(graph)
        self.may_copy_views = not any(map(writes, graph.walk()))
        self.known: dict[Argument, _Positions | _Distances | _Window | None] = {}
        self.fills: dict[Argument, Node] = {}
        """The node that makes each tensor whose elements are all equal."""
        self.masks: set[Argument] = set()
        """Those that are made here, and what is computed from them element by element."""

    def rule(self, b: Builder, node: Node) -> Argument:
        if may_write(node):
            self.known.clear()
            self.fills.clear()
        if may_write(node) or not isinstance(node.target, str) or (operator := operator_of(node)) is None:
            return KEEP
        result, (x, *others) = Ref(node.target), node.args or (None,)
        is_pointwise = operator.elementwise or node.op in ("to", "where")
        if node.op.removeprefix("new_").removesuffix("_like") in _FILLS or (
            is_pointwise and isinstance(x, Ref) and x in self.fills and is_constant(*others) and not operator.is_random
        ):
            self.fills[result] = node
        elif node.op in ("tril", "triu") and x in self.fills:
            self.masks.add(result)
            offset = "last_offset" if node.op == "tril" else "first_offset"
            return b.emit("fusedops.attention_mask", *self._fill(b, x), **{offset: argument(node, "diagonal")})
        elif window := self._window(b, node):
            self.known[result] = window
            self.masks.add(result)
            return _emit(b, window)
        elif (is_pointwise or operator.view) and self.masks.intersection(leaves(node.args)):
            self.masks.add(result)
            if node.op in ("where", "masked_fill"):
                return b.emit(node.op, *(self._without_building(b, arg) for arg in node.args), **node.kwargs)
        elif node.op == CHOSEN:
            self.masks.add(result)
        elif node.op == "eq" and all(self.flow.producer(arg, "index") for arg in node.args):
            # transformers compares the documents of a packed row. Where there is only one, this hides nothing.
            self.masks.add(result)
            return b.eq(b.emit("fusedops.attention_mask", x, Items((1, 1))), *others)
        elif node.op in ("gt", "ge") and (near := self._compared(node, is_negated=True)):
            self.masks.add(result)
            return b.logical_not(_emit(b, near))
        else:
            self.known[result] = self._counted(b, node)
        return KEEP

    def _without_building(self, b: Builder, x: Argument) -> Argument:
        value, size = self._fill(b, x) if x in self.fills else (x, ())
        return x if size == () else b.emit("fusedops.attention_mask", value, size)

    def _fill(self, b: Builder, x: Argument) -> tuple[Argument, Argument]:
        """Its one value as a tensor without axes, and its size."""
        node = self.fills[x]
        name = node.op.removeprefix("new_").removesuffix("_like")
        if name not in _FILLS:
            value, size = self._fill(b, node.args[0])
            return b.emit(node.op, value, *node.args[1:], **node.kwargs), size
        size, *rest = node.args[1:] if node.op.startswith("new_") else node.args
        options = dict(node.kwargs)
        if name != node.op and options.get("dtype") is None:
            options["dtype"] = b.dtype(node.args[0])
        return b.emit(name, Items(), *rest, **options), b.size(size) if node.op.endswith("_like") else size

    def _counted(self, b: Builder, node: Node) -> _Positions | _Distances | None:
        if node.op == "arange":
            return self._arange(node)
        if node.op == "index":
            return self._looked_up(*node.args)
        x, *others = (self.known.get(arg, arg) if isinstance(arg, Ref) else arg for arg in node.args or (None,))
        match node.op, x, others if not node.kwargs else None:
            case "unsqueeze", _Positions(size, axis, _), [int(dim)]:
                dim %= len(size) + 1
                return x._replace(size=(*size[:dim], 1, *size[dim:]), axis=axis - (dim > len(size) + axis))
            case "view" | "reshape", _Positions(size, axis, _), [tuple(new)] if _is_vector(size) and _is_vector(new):
                place = next(index for index, length in enumerate(new) if length != 1)
                return x._replace(size=(*new[:place], size[axis], *new[place + 1 :]), axis=place - len(new))
            case "add" | "sub", _Positions() | _Distances(is_absolute=False), [y] if (step := _whole(y)) is not None:
                return x._replace(start=x.start + (step if node.op == "add" else -step))
            case "sub", _Positions(), [_Positions() as y]:
                return _difference(x, y)
            case "abs", _Distances(), []:
                return x._replace(is_absolute=True)
        return None

    def _arange(self, node: Node) -> _Positions | None:
        start, end = (0, *node.args)[-2:] if len(node.args) < 3 else node.args[:2]
        dtype = node.kwargs.get("dtype")
        is_exact = dtype is None or (is_constant(dtype) and CODES.get(dtype, dtype) in ("int64", "int32", "float32"))
        if (
            not is_exact
            or _whole(start) is None
            or _whole(argument(node, "step")) != 1
            or node.kwargs.keys() - {"dtype"}
        ):
            return None
        is_size = start == 0 and (type(end) is int or self.flow.producer(end, "size"))
        return _Positions((end if is_size else _LengthOf(Ref(str(node.target))),), -1, _whole(start) or 0)

    def _looked_up(self, table: Argument, indices: tuple) -> _Positions | None:
        """transformers repeats the positions for each row of the batch, and then indexes them."""
        while node := self.flow.producer(table, "expand", "repeat"):
            if not (isinstance(node.args[1], tuple) and node.args[1][1:] == (1 if node.op == "repeat" else -1,)):
                return None
            table = node.args[0]
        match [self.known.get(x) for x in (table, *indices)]:
            case [_Positions((1, _), -1, start), _Positions((rows, 1, 1, 1), -4), _Positions((1, *size), axis, first)]:
                return _Positions((rows, *size), axis, start + first) if len(size) == 3 and first >= 0 else None
        return None

    def _compared(self, node: Node, is_negated: bool = False) -> _Window | None:
        if node.op not in _BOUNDS or len(node.args) != 2:
            return None
        (is_upper, shift), (x, y) = _BOUNDS[node.op], (self.known.get(arg) for arg in node.args)
        bound = _whole(node.args[1])
        if isinstance(x, _Positions) and isinstance(y, _Positions):
            x, bound = _difference(x, y), 0
        if bound is None or x is None:
            return None
        bound += shift
        if is_negated:
            is_upper, bound = True, bound - 1
        if isinstance(x, _Positions) and not is_upper and x.start >= bound and len(x.size) > 1:
            return _Window(x.size, Region())
        if not isinstance(x, _Distances) or (x.is_absolute and not is_upper):
            return None
        low, high = (-bound if x.is_absolute else None, bound) if is_upper else (bound, None)
        first, last = [None if limit is None else x.sign * (limit - x.start) for limit in (low, high)][:: x.sign]
        return _Window(x.size, Region(first, last))

    def _window(self, b: Builder, node: Node) -> _Window | None:
        if node.op == "expand" and self.may_copy_views and isinstance(size := node.args[1], tuple) and len(size) > 2:
            return self._expanded(node.args[0], size)
        if node.op not in _ANDS or len(node.args) != 2:
            return self._compared(node)
        x, y = sorted(node.args, key=lambda arg: not isinstance(self.known.get(arg), _Window))
        if not isinstance(window := self.known.get(x), _Window):
            return None
        if isinstance(other := self.known.get(y), _Window) and other.size == window.size:
            window, y = window._replace(region=window.region & other.region), other.values
        elif y in self.masks or not self._is_boolean(y):
            return None
        elif y in self.fills and self.fills[y].op.endswith("ones") and argument(self.fills[y], "size") == ():
            y = True
        values = [value for value in (window.values, y) if value is not True]
        return window._replace(values=b.logical_and(*values) if len(values) == 2 else next(iter(values), True))

    def _expanded(self, x: Argument, size: Size) -> _Window | None:
        window = self.known.get(x)
        if not isinstance(window, _Window):
            last = self.flow.producer(x, "unsqueeze")
            first = last and self.flow.producer(last.args[0], "unsqueeze")
            is_padding = first and last and (first.args[1], last.args[1], len(size)) in ((1, 1, 4), (1, 2, 4))
            if x in self.masks or not (is_padding or self._is_boolean(x)):
                return None
            window = _Window((), Region(), x)
        own = (1,) * (len(size) - len(window.size)) + window.size
        size = tuple(old if new == -1 else new for old, new in zip(own, size, strict=False))
        fits = len(own) == len(size) and (not window.region.has_window or size[-2:] == own[-2:])
        return window._replace(size=size) if fits else None

    def _is_boolean(self, x: Argument) -> bool:
        if (node := self.flow.producer(x)) is None:
            return False
        if node.op == "to" or "dtype" in node.kwargs:
            return any(is_constant(code) and CODES.get(code, code) == "bool" for code in leaves(node))
        keeps_dtype = node.op in ("index", "bitwise_not") or (only_rearranges(node) and node.op != "type_as")
        return node.op in (*PREDICATES, PADDING) or (keeps_dtype and self._is_boolean(node.args[0]))


class _LengthOf(NamedTuple):
    """Stands in a size for the length of a vector, until a node needs it."""

    vector: Ref


def _is_vector(size: Size) -> bool:
    return size.count(1) == len(size) - 1


def _difference(x: _Positions, y: _Positions) -> _Distances | None:
    if {x.axis, y.axis} != {-1, -2}:
        return None
    keys, queries = (x, y) if x.axis == -1 else (y, x)
    rank = max(len(x.size), len(y.size))
    leading, *others = {z.size[:-2] for z in (x, y) if set(z.size[:-2]) - {1}} or {(1,) * (rank - 2)}
    if others or len(leading) != rank - 2:
        return None
    return _Distances((*leading, queries.size[-2], keys.size[-1]), 1 if x is keys else -1, x.start - y.start)


def _emit(b: Builder, window: _Window) -> Ref:
    offsets = {"first_offset": window.region.first_offset, "last_offset": window.region.last_offset}
    options = {name: offset for name, offset in offsets.items() if offset is not None}
    size = Items(b.size(length.vector, 0) if isinstance(length, _LengthOf) else length for length in window.size)
    return b.emit("fusedops.attention_mask", window.values, size, **options)
