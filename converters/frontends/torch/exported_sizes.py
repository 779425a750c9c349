"""The exporter reads each size once for all modules. This makes each module read its own, as its source does."""

import ast
import functools
import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from converters.formats import python_source
from converters.graph.builder import Builder
from converters.graph.calls import Call, Step, free_names, nodes_in
from converters.graph.dataflow import is_pure
from converters.graph.nodes import Argument, Graph, Node, Ref, names, reads, substitute
from converters.graph.units import Shape
from converters.ops.python import PYTHON
from converters.ops.registry import OPERATORS, pure_form
from converters.passes.normal.kinds import COMPARISONS

Formula = int | str | None

Sizes = dict[str, Formula]
"""The names of Python numbers, each with its formula if it has one."""

_DEEPEST = 8
_SMALL = 2**32
"""Any number in a formula is less than this, and any other `_fingerprint` is far more."""


class _Source(NamedTuple):
    """Where a module can read a size: from an axis of a tensor, or from a number that it has."""

    value: Ref
    axis: int | None = None

    def read(self, b: Builder) -> Ref:
        return self.value if self.axis is None else b.size(self.value, self.axis)


@functools.lru_cache(maxsize=1024)
def _fingerprint(formula: str) -> int:
    """The formula's value if each term that is no sum, product or number is a huge number of its own.

    So two fingerprints are related as their formulas are, however those are multiplied out.
    """

    def value(term: ast.expr) -> int:
        match term:
            case ast.Call(ast.Name("Add" | "Mul" as name), parts):
                return (sum if name == "Add" else math.prod)(map(value, parts))
            case ast.Call(ast.Name("Integer"), [ast.Constant(int(number))]):
                return number
            case ast.Call(ast.Name("Integer"), [ast.UnaryOp(ast.USub(), ast.Constant(int(number)))]):
                return -number
        return int.from_bytes(hashlib.sha256(ast.dump(term).encode()).digest())

    try:
        return value(python_source.parse_expression(formula))
    except (SyntaxError, ValueError):  # nothing else reads the formulas of a file, so it may still be good
        return value(ast.Constant(formula))


def _from_larger(b: Builder, formula: Formula, known: Mapping[Formula, _Source]) -> Ref | None:
    """The exporter simplifies `x.shape[0] // windows` to the batch size, which the module never gets.

    It does the same to `height - window`. This finds such a division or subtraction again.
    """
    if not isinstance(formula, str) or (wanted := _fingerprint(formula)) < _SMALL:
        return None
    sources = {_fingerprint(size): source for size, source in known.items() if isinstance(size, str)}
    for size, source in sources.items():
        quotient, remainder = divmod(size, wanted)
        if size == wanted:
            return source.read(b)
        if not remainder and 1 < quotient < _SMALL:
            return b.floordiv(source.read(b), quotient)
        if 0 < size - wanted < _SMALL:
            return b.sub(source.read(b), size - wanted)
    for size, source in sources.items():
        if dividend := sources.get(size * wanted):
            return b.floordiv(dividend.read(b), source.read(b))
    return None


def give_own_sizes(run: Call, flat: Graph, shapes: Mapping[str, Shape], sizes: Sizes) -> None:
    _OwnSizes(flat, shapes, sizes).give_to(run)


class _OwnSizes:
    def __init__(self, flat: Graph, shapes: Mapping[str, Shape], sizes: Sizes) -> None:
        self.shapes, self.sizes = shapes, sizes
        self.makers = {node.target: node for node in flat.nodes if node.target in sizes and is_pure(node)}
        in_place = (node for node in flat.walk() if pure_form(node.op) != node.op)
        self.reshaped = {name for n in in_place if OPERATORS[pure_form(n.op)].view for name in reads(n.args[0])}

    def give_to(self, call: Call) -> None:
        known: dict[Formula, _Source] = {}
        if call.interface:
            arguments = reads(call.interface.arguments)
            known |= {self.sizes[name]: _Source(Ref(name)) for name in arguments if self.sizes.get(name)}
            self._note_axes(known, arguments)
        else:
            self._note_axes(known, free_names(list(nodes_in(call.steps))))

        steps: list[Step] = []
        for step in call.steps:
            b = Builder()
            if isinstance(step, Node):
                step = self._localized(b, step, known)
                self._note_axes(known, names(step.target))
            elif isinstance(step, Call):
                self._enter(b, step, known)
            steps += [*b.nodes, step]
        if call.interface:
            b = Builder()
            call.interface = call.interface.with_result(self._local(b, call.interface.result, known))
            steps += b.nodes
        call.steps = steps

    def _enter(self, b: Builder, call: Call, known: dict[Formula, _Source]) -> None:
        if call.interface:
            call.interface = call.interface.with_arguments(self._local(b, call.interface.arguments, known))
        self.give_to(call)
        results = reads(call.interface.result) if call.interface else []
        self._note_axes(known, results)
        for name in results:
            if self.sizes.get(name):  # the caller reads it where its source does
                known[self.sizes[name]] = _Source(Ref(name))

    def _note_axes(self, known: dict[Formula, _Source], tensors: Iterable[str]) -> None:
        for name in tensors:
            for axis, size in enumerate(() if name in self.reshaped else self.shapes.get(name, ())):
                known.setdefault(size, _Source(Ref(name), axis))

    def _localized(self, b: Builder, node: Node, known: Mapping[Formula, _Source]) -> Node:
        if node.op in ("cond", "loop", "_assert") or not any(name in self.sizes for name in reads(node)):
            return node
        makers = filter(None, map(self.makers.get, reads(node)))
        if node.op in COMPARISONS and any(maker.op in ("item", "int") for maker in makers):
            return node  # it checks a value, whose formula is the one that the check will have proved
        args = tuple(arg if isinstance(arg, Graph) else self._local(b, arg, known) for arg in node.args)
        return node.replace(args=args, kwargs={name: self._local(b, x, known) for name, x in node.kwargs.items()})

    def _local(self, b: Builder, part: Argument, known: Mapping[Formula, _Source], depth: int = 0) -> Argument:
        """`part` with each size read from what is `known`, or computed from sizes that are."""

        def local(leaf: Argument) -> Argument:
            if not (isinstance(leaf, Ref) and leaf.name in self.sizes) or depth > _DEEPEST:
                return leaf
            formula, maker = self.sizes[leaf.name], self.makers.get(leaf.name)
            if source := known.get(formula):
                result = source.read(b)
            elif derived := _from_larger(b, formula, known):
                result = derived
            elif maker and maker.op in PYTHON and all(name in self.sizes for name in reads(maker)):
                result = b.emit(maker.op, *self._local(b, maker.args, known, depth + 1))
            else:
                return leaf
            self.sizes[result.name] = formula
            return result

        return substitute(part, local)
