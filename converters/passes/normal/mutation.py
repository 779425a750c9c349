"""Replaces writes by pure operators: `y[0] += 1` becomes a new `y`, which all later code reads instead.

`sharing.py` says which writes can go. The others stay, and the executor carries them out on its handles.
"""

from collections.abc import Mapping

from flax import nnx

from converters.graph.builder import KEEP, Builder, bound_inputs, rewrite
from converters.graph.dataflow import is_constant, number, operator_of, prune
from converters.graph.nodes import Argument, Callee, Graph, Node, Ref, substitute
from converters.graph.units import Unit
from converters.ops.registry import pure_form
from converters.passes.normal.kinds import PREDICATES, changes_shape, is_in_place, is_static, sizes_in
from converters.passes.normal.sharing import Sharing, Write

_KEEP_THE_DTYPE = ("copy", "fill", "masked_", "index_", "scatter", "put", "tril", "triu", "dropout", "feature_dropout")
"""How their names start."""


def remove_mutation(root: Unit) -> None:
    activations = _purify_activations(root)
    sharing = Sharing(root)
    plans = {(unit, method): sharing.known_writes(unit, method) for unit in root.units() for method in unit.methods}
    for (unit, method), (writes, first_names) in plans.items():
        if writes:
            graph = unit.methods[method]
            unit.methods[method] = _Rewriter(graph, writes, first_names, activations).block(graph, {})


def _purify_activations(root: Unit) -> set[Callee]:
    """A module such as `ReLU(inplace=True)` becomes pure, and its callers store its result in its argument."""
    activations = set()
    for unit in root.units():
        for method, graph in unit.methods.items():
            if len(graph.nodes) != 1 or len(graph.inputs) != 1:
                continue
            (node,), x = graph.nodes, Ref(graph.inputs[0])
            is_activation = is_in_place(node) and node.args[0] == x and is_constant(*node.args[1:])
            is_returned = isinstance(node.target, str) and graph.output in (x, Ref(node.target), None)
            if is_activation and is_returned and not changes_shape(node) and not _may_promote(node, set()):
                pure = node.replace(op=pure_form(node.op))
                unit.methods[method] = graph.replace(nodes=(pure,), output=Ref(str(node.target)))
                activations.add(Callee(unit, method))

    def rule(b: Builder, node: Node) -> Argument:
        if node.op != "call" or (callee := node.args[0]) not in activations:
            return KEEP
        (x,) = bound_inputs(callee.module.methods[callee.method], node.args[1:], node.kwargs).values()
        return b.copy_(x, b.add_node(node))

    for unit in root.units():
        unit.methods = {name: rewrite(graph, rule, blocks=True) for name, graph in unit.methods.items()}
    return activations


def _may_promote(node: Node, sizes: set[str]) -> bool:
    """Whether the pure operator may give another dtype than that of the tensor which the node writes to."""
    name, operator = pure_form(node.op), operator_of(node)
    assert operator is not None
    if operator.view or name.startswith(_KEEP_THE_DTYPE):
        return False
    others = (*node.args[1:], *node.kwargs.values())
    are_numbers = all(number(other) is not None or is_static(other, sizes) for other in others)
    return name in PREDICATES or not (operator.elementwise and are_numbers)


class _Rewriter:
    def __init__(
        self, graph: Graph, writes: Mapping[Node, Write], first_names: Mapping[str, str], activations: set[Callee]
    ) -> None:
        self.writes, self.first_names, self.activations = writes, first_names, activations
        self.sizes = sizes_in(graph)
        self.makers = {Ref(node.target): node for node in graph.walk() if isinstance(node.target, str)}

    def block(self, graph: Graph, outer: Mapping[str, Argument]) -> Graph:
        b, latest = Builder(), dict(outer)
        """For each tensor that has been written to, by its first name: its value now."""

        def current(leaf: Argument) -> Argument:
            return latest.get(self.first_names.get(leaf.name, leaf.name), leaf) if isinstance(leaf, Ref) else leaf

        for node in graph.nodes:
            if (write := self.writes.get(node)) is None:
                args = (self.block(x, latest) if isinstance(x, Graph) else substitute(x, current) for x in node.args)
                b.nodes.append(substitute(node.replace(args=()), current).replace(args=tuple(args)))
                continue
            if self._copies_to_itself(node):
                latest[write.name] = current(node.args[0])
                continue
            name, value = write.name, self._result(b, node, substitute(node, current))
            for view in write.bases:
                value = put_back(b, substitute(view, current), value)
                name = self.first_names.get(view.args[0].name, view.args[0].name)
            latest[name] = value
            if write.bases:  # a query may still ask for its size
                latest.setdefault(write.name, Ref(write.name))
            for view in write.stale:
                latest[str(view.target)] = b.add_node(substitute(view, current))
        return prune(graph.replace(nodes=tuple(b.nodes), output=substitute(graph.output, current)))

    def _result(self, b: Builder, original: Node, node: Node) -> Argument:
        """What the tensor that `node` writes to holds afterwards."""
        if node.op == "copy_" and self._is_its_own_result(*original.args[:2]):
            return node.args[1]
        result = b.add_node(node.replace(op=pure_form(node.op)))
        return b.type_as(result, node.args[0]) if _may_promote(original, self.sizes) else result

    def _is_its_own_result(self, x: Argument, result: Argument) -> bool:
        """Whether an in-place module has made `result` of `x`, so that it has the same shape and dtype."""
        call = self.makers.get(result) if isinstance(result, Ref) else None
        if call is None or call.op != "call" or [*call.args[1:], *call.kwargs.values()] != [x]:
            return False
        layer = call.args[0].module.layer
        return call.args[0] in self.activations or (layer is not None and issubclass(layer.cls, nnx.Dropout))

    def _copies_to_itself(self, node: Node) -> bool:
        """Python runs `y[0] += 1` as a write to a view, and then an assignment of that view to the same place."""
        return node.op == "copy_" and self._path(node.args[0]) == self._path(node.args[1])

    def _path(self, value: Argument) -> str:
        if not isinstance(value, Ref):
            return repr(value)
        first = Ref(self.first_names.get(value.name, value.name))
        view = self.makers.get(first)
        if view is None or view.op not in ("slice", "select") or not is_static(view.args[1:], self.sizes):
            return repr(first)
        return f"{self._path(view.args[0])}.{view.op}{view.args[1:]}{view.kwargs}"


def put_back(b: Builder, view: Node, value: Argument) -> Argument:
    """The base of `view`, with `value` in the view's place."""
    base, *rest = view.args
    if view.op in ("slice", "select"):
        return b.emit(f"{view.op}_scatter", base, value, *rest, **view.kwargs)
    if view.op == "permute":
        return b.movedim(value, tuple(range(len(rest[0]))), rest[0])
    if view.op in ("transpose", "swapaxes", "swapdims", "t", "numpy_T", "mT"):
        return b.emit(view.op, value, *rest, **view.kwargs)
    return b.view_as(value, base)
