"""Cuts the flat graph of an export back into the source's modules."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from converters.graph.builder import Builder, refs
from converters.graph.dataflow import is_pure, prune
from converters.graph.nodes import Argument, Callee, Graph, Node, Ref, names, reads, substitute
from converters.graph.units import Unit
from converters.ops.python import PYTHON
from converters.ops.registry import OPERATORS, pure_form


class Level(NamedTuple):
    key: str
    """Differs between two calls of one module."""
    path: str
    kind: str


Stack = tuple[Level, ...]


@dataclasses.dataclass
class _Call:
    unit: Unit
    method: str
    steps: list["Node | _Call"] = dataclasses.field(default_factory=list)

    def nodes(self) -> Iterator[Node]:
        for step in self.steps:
            yield from step.nodes() if isinstance(step, _Call) else [step]


def outline(root: Unit, flat: Graph, stacks: Mapping[Node, Stack], sizes: Mapping[str, int | str | None]) -> Graph:
    """Gives the units below `root` their methods, and returns what is left of `flat`.

    Args:
      root: has the shapes of all tensors.
      flat: the whole model.
      stacks: the calls that each node was recorded in.
      sizes: the names of Python numbers, each with its formula if it has one.
    """
    flat = prune(flat)
    return _Outliner(root, flat, sizes).graph(_nest(root, flat, stacks), flat.output)


def _shared(first: Stack, second: Stack) -> Stack:
    return tuple(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _nest(root: Unit, flat: Graph, stacks: Mapping[Node, Stack]) -> _Call:
    following, coming = Stack(), dict[Node, Stack]()
    for node in reversed(flat.nodes):
        coming[node] = following = stacks.get(node, following)
    current, calls = Stack(), [_Call(root, "forward")]
    for node in flat.nodes:
        # A node that the exporter added has no stack. It goes where it interrupts no call.
        kept = _shared(current, coming[node])
        current = stacks.get(node, kept)
        del calls[len(kept) + 1 :]
        for level in current[len(kept) :]:
            unit = root.descend(level.path.split("."))
            unit.kind, method = level.kind, f"forward{len(unit.methods) or ''}"
            unit.methods[method] = Graph((), (), None)
            calls[-1].steps.append(call := _Call(unit, method))
            calls.append(call)
        calls[-1].steps.append(node)
    return calls[0]


def _free(nodes: list[Node], output: Argument = ()) -> list[str]:
    """The names that are read and not made, in the order of first use."""
    made = {name for node in Graph((), tuple(nodes), None).walk() for name in names(node.target)}
    return [name for name in dict.fromkeys(reads((*nodes, output))) if name not in made]


class _Outliner:
    def __init__(self, root: Unit, flat: Graph, sizes: Mapping[str, int | str | None]) -> None:
        self.shapes, self.sizes = root.shapes, sizes
        self.makers = {node.target: node for node in flat.nodes if node.target in sizes and is_pure(node)}
        in_place = (node for node in flat.walk() if pure_form(node.op) != node.op)
        self.reshaped = {name for n in in_place if OPERATORS[pure_form(n.op)].view for name in reads(n.args[0])}

    def graph(self, call: _Call, output: Argument) -> Graph:
        """Goes backwards, as a call returns just what the steps after it read."""
        axes: dict[int | str | None, tuple[int, Ref, int]] = {}
        made = (names(step.target) if isinstance(step, Node) else [] for step in call.steps)
        for position, tensors in enumerate([_free(list(call.nodes())), *made]):
            for name in (name for name in tensors if name not in self.reshaped):
                for axis, size in enumerate(self.shapes.get(name, ())):
                    axes.setdefault(size, (position, Ref(name), axis))

        needed, kept = set(reads(output)), list[Node]()
        for position, step in reversed(list(enumerate(call.steps))):
            node = self._call(step, needed) if isinstance(step, _Call) else step
            if node is not None and (needed.intersection(names(node.target)) or not is_pure(node)):
                for each in reversed(self._with_own_sizes(node, position, axes)):
                    needed.update(reads(each))
                    kept.append(each)
        kept.reverse()
        return Graph(tuple(_free(kept, output)), tuple(kept), output)

    def _call(self, call: _Call, needed: set[str]) -> Node | None:
        results = tuple(name for node in call.nodes() for name in names(node.target) if name in needed)
        target = results[0] if len(results) == 1 else results
        call.unit.methods[call.method] = graph = self.graph(call, refs(target))
        if not graph.nodes:
            del call.unit.methods[call.method]
            return None
        return Node("call", (Callee(call.unit, call.method), *refs(graph.inputs)), {}, target)

    def _with_own_sizes(self, node: Node, position: int, axes: Mapping[int | str | None, tuple]) -> list[Node]:
        """The exporter reads each size once for all modules. One that reads its own can be called alone."""
        b = Builder()

        def local(leaf: Argument, depth: int = 0) -> Argument:
            if not (isinstance(leaf, Ref) and leaf.name in self.sizes) or depth > 8:
                return leaf
            since, *where = axes.get(self.sizes[leaf.name], (position + 1,))
            if since <= position:
                return b.size(*where)
            maker = self.makers.get(leaf.name)
            if maker is None or maker.op not in PYTHON or not all(name in self.sizes for name in reads(maker)):
                return leaf
            return b.emit(maker.op, *substitute(maker.args, lambda inner: local(inner, depth + 1)))

        if node.blocks or not any(name in self.sizes for name in reads(node)):
            return [node]
        node = substitute(node, local)
        return [*b.nodes, node]
