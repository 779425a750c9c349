"""Finds which tensors may share memory at each write, and which of those are read afterwards.

Names that may share memory form a group, and groups only grow as the code goes on. A list is in the group of what it
holds. Within a group, some names are known to be views of others.
"""

import collections
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from converters.graph.builder import bound_inputs
from converters.graph.dataflow import operator_of
from converters.graph.nodes import Graph, Node, Ref, leaves, names, reads
from converters.graph.units import State, Tensor, Unit
from converters.ops.guards import GUARDS
from converters.ops.tensors import QUERIES
from converters.ops.views import MAY_COPY
from converters.passes.normal.kinds import changes_shape, is_in_place, is_static, sizes_in, tensors_in

_OUTSIDE = "%outside"
"""Stands for all that outlives a call, such as weights and buffers."""
_RESULT = "%result"

WRITABLE_VIEWS = frozenset(
    "slice select transpose swapaxes swapdims t numpy_T mT permute view view_as unflatten squeeze unsqueeze".split()  # noqa: SIM905
)
"""Those for which `mutation.py` can put the view back into its base."""

_ON_LISTS_TOO = frozenset({"add", "add_", "mul", "copy"})
_KEEP_NOTHING = frozenset({*GUARDS, "_assert", "__is__", "__isnot__", "isinstance", "tap"})

Input = tuple[Hashable, int]
"""A kind of module, and the position of one of its inputs."""


class Write(NamedTuple):
    """A write whose whole effect is known."""

    name: str
    """The first name of the tensor that is written to."""
    bases: list[Node]
    """The views through which it must be put back, from its own upward."""
    stale: list[Node]
    """The views that must then be taken again, in order."""
    inputs: set[Input]
    """Those that it may change too."""


class Sharing:
    """Looks at all graphs of a model."""

    def __init__(self, root: Unit) -> None:
        self._scans: dict[tuple[Unit, str], _Scan | None] = {}
        self.seen: set[Input] = set()
        """The inputs whose memory some caller reads after the call."""
        self.passed_to = collections.defaultdict[Input, set[Input]](set)
        for unit in root.units():
            for method in unit.methods:
                self.scan(unit, method)
        pending = list(self.seen)
        while pending:
            pending += (more := self.passed_to[pending.pop()] - self.seen)
            self.seen |= more

    def scan(self, unit: Unit, method: str) -> "_Scan | None":
        """None for a method that is missing, or that calls itself."""
        if (unit, method) not in self._scans and method in unit.methods:
            self._scans[unit, method] = None
            self._scans[unit, method] = _Scan(self, unit, unit.methods[method])
        return self._scans.get((unit, method))

    def known_writes(self, unit: Unit, method: str) -> tuple[dict[Node, Write], dict[str, str]]:
        """Also returns, for the result of each in-place operator, the first name of that tensor."""
        scan = self.scan(unit, method)
        assert scan is not None
        known = {node: write for node, write in scan.writes.items() if write.inputs.isdisjoint(self.seen)}
        return known, scan.first_names


class _Place(NamedTuple):
    """A position in a graph or in one of its blocks."""

    position: int
    last_reads: dict[str, int]
    """For each name that the block itself defines."""


class _Scan:
    def __init__(self, sharing: Sharing, unit: Unit, graph: Graph) -> None:
        self.sharing, self.graph = sharing, graph
        # Modules that look alike answer for each other, or the first of a stack might come to differ from the rest.
        kind = unit.kind, tuple(child.kind for child in unit.children.values())
        self.inputs: dict[str, Input] = {name: (kind, position) for position, name in enumerate(graph.inputs)}
        self.writes: dict[Node, Write] = {}
        self.first_names: dict[str, str] = {}

        self._sizes, self._tensors = sizes_in(graph), tensors_in(graph, unit.shapes)
        self._groups: dict[str, set[str]] = {}
        self._views: dict[str, Node] = {}
        self._modes: set[Ref] = set()
        self._tracks_gradients = True
        for name, default in graph.defaults.items():
            self._join(Ref(name), default)
        self._block(graph, graph.inputs)
        self._join(Ref(_RESULT), graph.output)

    def group(self, *parts: Any) -> set[str]:
        """The names that may share memory with a tensor in `parts`."""
        return set().union(*(self._groups.get(name, {name}) for name in self._memory_in(parts)))

    def _memory_in(self, parts: tuple) -> Iterable[str]:
        for leaf in leaves(parts):
            if isinstance(leaf, Tensor | State):
                yield _OUTSIDE
            elif isinstance(leaf, Ref) and leaf.name not in self._sizes:
                yield leaf.name

    def _join(self, *parts: Any) -> None:
        groups = [self._groups.setdefault(name, {name}) for name in self._memory_in(parts)]
        largest = max(groups, key=len, default=set())
        for group in groups:
            if group is not largest:
                largest |= group
                self._groups.update(dict.fromkeys(group, largest))

    def _block(self, block: Graph, own: Iterable[str] = ()) -> None:
        last_reads = dict.fromkeys([*own, *(name for node in block.nodes for name in names(node.target))], -1)
        last_reads |= {name: -1 for node in block.nodes for inner in node.blocks for name in _defined_in(inner)}
        for position, part in enumerate([*block.nodes, block.output]):
            if not (isinstance(part, Node) and part.op in QUERIES):
                last_reads |= {name: position for name in reads(part) if name in last_reads}
        for position, node in enumerate(block.nodes):
            self._node(node, _Place(position, last_reads))

    def _node(self, node: Node, place: _Place) -> None:
        results, operator = tuple(map(Ref, names(node.target))), operator_of(node)
        given = (*(arg for arg in node.args if not isinstance(arg, Graph)), *node.kwargs.values())
        is_on_tensors = node.op not in _ON_LISTS_TOO or node.target in self._tensors
        if node.blocks:
            carried = tuple(Ref(name) for block in node.blocks for name in block.inputs)
            self._join(carried, given if carried else ())
            for block in node.blocks:
                self._block(block)
            self._join(results, carried, *(block.output for block in node.blocks))
        elif node.op == "call":
            self._call(node, results, place)
        elif node.op == "is_grad_enabled":
            self._modes.update(results)
        elif node.op == "set_grad_enabled":
            self._tracks_gradients = node.args[0] is True or node.args[0] in self._modes
        elif node.op in ("stash", "stashed"):
            self._join(results, given, Ref(_OUTSIDE))
        elif operator is None or not is_on_tensors:
            if node.op not in _KEEP_NOTHING:
                self._join(results, given)
        elif is_in_place(node) or "out" in node.kwargs:
            self._write(node, results, place)
        elif operator.view or operator.passes_through:
            self._join(results, node.args[0])
            is_certain = operator.view and node.op not in MAY_COPY and isinstance(node.args[0], Ref)
            if is_certain and isinstance(node.target, str) and is_static(given[1:], self._sizes):
                self._views[node.target] = node

    def _call(self, node: Node, results: tuple[Ref, ...], place: _Place) -> None:
        callee, args = node.args[0], node.args[1:]
        if (layer := callee.module.layer) is not None:
            if not layer.bindings:  # dropout returns its input in eval mode
                self._join(results, args)
            return
        if (inner := self.sharing.scan(callee.module, callee.method)) is None:
            self._join(results, args, *node.kwargs.values(), Ref(_OUTSIDE))
            return

        given = bound_inputs(inner.graph, args, node.kwargs)
        for name, value in given.items():
            group, others = self.group(value), self.group(*(x for key, x in given.items() if key != name))
            if group and (self._read_later(group, place) or group & others or not self._tracks_gradients):
                self.sharing.seen.add(inner.inputs[name])
            for own in group & self.inputs.keys():
                self.sharing.passed_to[self.inputs[own]].add(inner.inputs[name])
        outer = given | {_RESULT: results, _OUTSIDE: Ref(_OUTSIDE)}
        for name in outer:
            self._join(*(outer[other] for other in inner.group(Ref(name)) if other in outer))

    def _read_later(self, group: set[str], place: _Place) -> set[str]:
        """A name from outside the block counts as read."""
        later = (name for name in group if place.last_reads.get(name, place.position + 1) > place.position)
        return {self.first_names.get(name, name) for name in later}

    def _write(self, node: Node, results: tuple[Ref, ...], place: _Place) -> None:
        written = node.args[0] if is_in_place(node) else node.kwargs["out"]
        self._join(results, written)
        if not isinstance(written, Ref):
            return
        group, name = self.group(written), self.first_names.get(written.name, written.name)
        if is_in_place(node) and isinstance(node.target, str):
            self.first_names[node.target] = name
        # Under `no_grad`, a tensor keeps the gradient of what it held before.
        is_plain = is_in_place(node) and len(results) <= 1 and self._tracks_gradients
        if is_plain and (write := self._effect(node, name, group, place)):
            self.writes[node] = write
        else:
            # It will run on the strides that the earlier writes have left, so those stay too.
            self.writes = {other: write for other, write in self.writes.items() if write.name not in group}
        if changes_shape(node):
            self._views = {view: taken for view, taken in self._views.items() if view not in group}

    def _effect(self, node: Node, name: str, group: set[str], place: _Place) -> Write | None:
        """None unless each tensor that is read later is a known view of one base, or that base itself."""
        read = self._read_later(group, place)
        if not read <= place.last_reads.keys() or (changes_shape(node) and not read <= {name}):
            return None
        own, lineages = self._lineage(name), [self._lineage(other) for other in read]
        base = next((base for base in own if all(base in lineage for lineage in lineages)), None)
        if base is None:
            return None
        bases = [self._views[view] for view in own[: own.index(base)]]
        if not all(view.op in WRITABLE_VIEWS for view in bases):
            return None
        stale = {view for lineage in lineages for view in lineage[: lineage.index(base)]}
        in_order = [taken for view, taken in self._views.items() if view in stale]
        return Write(name, bases, in_order, {self.inputs[other] for other in group & self.inputs.keys()})

    def _lineage(self, name: str) -> list[str]:
        """Itself, the tensor that it is known to be a view of, and so on."""
        lineage = [name]
        while view := self._views.get(lineage[-1]):
            lineage.append(self.first_names.get(view.args[0].name, view.args[0].name))
        return lineage


def _defined_in(block: Graph) -> list[str]:
    inner = (name for node in block.nodes for nested in node.blocks for name in _defined_in(nested))
    return [*block.inputs, *(name for node in block.nodes for name in names(node.target)), *inner]
