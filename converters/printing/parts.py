"""The tree of modules, and the form in which each is written: as a class, a list of layers, or a function."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from flax import nnx

from converters.common.ties import members_of
from converters.common.trees import Path, follow
from converters.graph.dataflow import is_constant, operator_of
from converters.graph.nodes import CACHED, Callee, Graph, Node, Ref
from converters.graph.stacks import FOR_EACH
from converters.layers.containers import channel_axis_of
from converters.model.interface import (
    GraphModule,
    attributes_of,
    graphs_of,
    kind_of,
    member_names,
    stack_of,
    stored_graphs,
)
from converters.model.runtime.signature import FORWARD
from converters.ops.registry import pure_form
from converters.printing.syntax import Unwritable, attribute, code, refusal

LIST, SEQUENTIAL = "ModuleList", "Sequential"
_NOT_ELEMENTWISE = ("flatten", "softmax", "log_softmax", "pixel_shuffle", "glu")
"""With pooling, padding and resizing, the other operators that a function in an attribute may be."""


class Each(Callee):
    """In the body of a loop: the layer of this list whose turn it is."""


@dataclasses.dataclass(eq=False)
class Part:
    """A converted module, at its first path."""

    module: GraphModule
    path: Path
    members: dict[str, Any]
    graphs: dict[str, Graph]
    container: str = ""
    """`LIST` or `SEQUENTIAL`, if it is written as one."""
    channels_first: bool = False
    function: Node | None = None
    """The one operator that it applies, if it is written as a function."""

    @property
    def kind(self) -> str:
        return kind_of(self.module)

    @property
    def attributes(self) -> dict[str, Any]:
        attributes = attributes_of(self.module)
        return dict(attributes.values) if attributes else {}

    @property
    def is_numbered(self) -> bool:
        return list(self.members) == [str(index) for index in range(len(self.members))]

    @property
    def base(self) -> str:
        """`LIST` or `SEQUENTIAL`, if it holds its layers as one does. It may still have code of its own."""
        has_only_layers = not any(isinstance(member, nnx.Variable) for member in self.members.values())
        return self.container or (LIST if self.members and self.is_numbered and has_only_layers else "")

    @property
    def is_class(self) -> bool:
        if not self.path:
            return True
        if self.container:  # a subclass of `Sequential` keeps its name
            return bool(self.graphs) and self.kind != SEQUENTIAL
        return self.function is None and bool(self.members or self.graphs)


class Tree:
    def __init__(self, module: GraphModule) -> None:
        self.parts: dict[int, Part] = {}
        """By the id of the module, children first."""
        graphs = (graph for _, inner in nnx.iter_modules(module) for graph in stored_graphs(inner).values())
        self._called = {node.args[0].method for graph in graphs for node in graph.walk() if node.op == "call"}
        self.top = self._add(module, ())
        for part in self.parts.values():
            part.graphs = {name: self._with_sequentials(part, graph) for name, graph in part.graphs.items()}

    def part_of(self, member: Any) -> Part | None:
        return self.parts.get(id(member))

    def at(self, part: Part, path: Path) -> Any:
        try:
            return follow(part.module, path)
        except AttributeError:
            raise Unwritable(f"it needs `{'.'.join(path)}`, which has been removed or replaced") from None

    def callees(self, part: Part, callee: Callee) -> list[Any]:
        member = self.at(part, callee.module)
        inner = self.part_of(member)
        return list(inner.members.values()) if inner and isinstance(callee, Each) else [member]

    def access(self, part: Part, path: Path, known: tuple[Path, Any] | None = None) -> Any:
        """The expression for what lies at `path`. `known` is a start of that, with its expression."""
        start, expression = known or ((), code("self"))
        owner = follow(part.module, start)
        for name in path[len(start) :]:
            holder = self.part_of(owner)
            if isinstance(owner, nnx.List) or (holder and holder.base and holder.is_numbered):
                expression = code("owner[index]", owner=expression, index=int(name))
            else:
                expression = attribute(expression, name)
            owner = follow(owner, (name,))
        return expression

    def _add(self, module: GraphModule, path: Path) -> Part:
        held = members_of(module)
        added = [name for name, value in held.items() if isinstance(value, nnx.Module | nnx.Variable)]
        names = [name for name in dict.fromkeys((*member_names(module), *added)) if name in held and name != "rngs"]
        for name in names:
            if isinstance(held[name], GraphModule) and id(held[name]) not in self.parts:
                self._add(held[name], (*path, name))
        graphs = {name: graph for name, graph in stored_graphs(module).items() if not name.startswith(CACHED)}
        if "__len__" not in self._called:
            graphs.pop("__len__", None)  # a script has one for each list
        part = self.parts[id(module)] = Part(module, path, {name: held[name] for name in names}, graphs)
        if not graphs:
            part.container = LIST if names and (part.is_numbered or stack_of(module) is not None) else ""
        elif not names:
            part.function = _function_of(graphs) if path else None
        elif (axes := self._axes_of_chain(part)) is not None:
            _make_sequential(part, axes)
        return part

    def _axes_of_chain(self, part: Part) -> list[int | None] | None:
        """The `channel_axis` of each layer, if all that the module does is call its layers in order."""
        axes: list[int | None] = []
        for name in part.graphs:
            graph = graphs_of(part.module)[name]
            if not FORWARD.fullmatch(name) or len(graph.inputs) != 1 or len(graph.nodes) != len(part.members):
                return None
            value, axes = Ref(graph.inputs[0]), []
            for node, (child, layer) in zip(graph.nodes, part.members.items(), strict=True):
                if not _is_step(node, (child,), value):
                    return None
                inner = self.part_of(layer)
                if inner and not inner.function and node.args[0].method != "forward":
                    return None
                value = Ref(str(node.target))
                axes.append(node.args[0].channel_axis)
            if graph.output != value:
                return None
        is_list = part.kind == SEQUENTIAL or (stack_of(part.module) is not None and part.is_numbered)
        return axes if is_list else None

    def _with_sequentials(self, part: Part, graph: Graph) -> Graph:
        """A loop that only chains the layers of a `Sequential`, or layers that move their channels, becomes a call."""
        nodes = []
        for node in graph.nodes:
            if node.op == FOR_EACH and not part.container:
                stack = self.parts[id(self.at(part, node.args[0].module))]
                axes = [item.channel_axis for item in stack_of(stack.module) or ()]
                if _is_chain(node) and stack is not part and (any(axes) or stack.kind == SEQUENTIAL):
                    _make_sequential(stack, axes)
                if _is_chain(node) and stack.container == SEQUENTIAL:
                    node = Node("call", (Callee(node.args[0].module), *node.args[1]), {}, node.target[0])
                elif any(axes) or not stack.container:
                    return graphs_of(part.module)[next(key for key, own in part.graphs.items() if own is graph)]
            nodes.append(node)
        return graph.replace(nodes=tuple(nodes))


def _is_step(node: Node, path: Path, value: Ref) -> bool:
    is_call = node.op == "call" and node.args[0].module == path and isinstance(node.target, str)
    return is_call and node.args[1:] == (value,) and not node.kwargs


def _is_chain(loop: Node) -> bool:
    stack, carried, body = loop.args
    if len(carried) != 1 or len(body.nodes) != 1 or not _is_step(body.nodes[0], stack.module, Ref(body.inputs[0])):
        return False
    return body.nodes[0].args[0].method == "forward" and tuple(body.output) == (Ref(body.nodes[0].target),)


def _make_sequential(part: Part, axes: list[int | None]) -> None:
    if not any(axes) or axes == [channel_axis_of(layer) for layer in part.members.values()]:
        part.container, part.channels_first = SEQUENTIAL, any(axes)


def _function_of(graphs: dict[str, Graph]) -> Node | None:
    """The operator with its constant arguments. The input is None."""
    found = []
    for name, graph in graphs.items():
        if not FORWARD.fullmatch(name) or len(graph.inputs) != 1 or len(graph.nodes) > 1:
            return None
        value = Ref(graph.inputs[0])
        (node,) = graph.nodes or [Node("identity", (value,), {}, value.name)]
        if node.args[:1] != (value,) or graph.output != Ref(str(node.target)):
            return None
        if not is_constant(node.args[1:], *node.kwargs.values()) or not _can_be_function(node):
            return None
        found.append(Node(pure_form(node.op), (None, *node.args[1:]), node.kwargs))
    return found[0] if len(set(map(repr, found))) == 1 else None


def _can_be_function(node: Node) -> bool:
    if (operator := operator_of(node)) is None:
        return node.op == "identity"
    if operator.is_random or operator.passes_through or "dtype" in node.kwargs:
        return False
    return operator.elementwise or "channels_last" in operator.signature.parameters or node.op in _NOT_ELEMENTWISE


@contextlib.contextmanager
def blamed_on(part: Part) -> Iterator[None]:
    try:
        yield
    except Unwritable as reason:
        raise refusal(part.path, reason) from None
