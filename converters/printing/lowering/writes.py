"""Replaces the writes in place that the passes had to leave: those in loops and branches, and those to Variables.

A write gives a new value to the *root*, the name of which the tensor is a view. Each view of such a root is taken
again wherever it is read. That is right unless the memory has yet another name, which `aliases.py` rules out.
"""

from converters.graph.builder import Builder, fresh
from converters.graph.dataflow import operator_of
from converters.graph.nodes import Argument, Graph, Items, Node, Ref, Target, names, substitute
from converters.graph.variables import Member, Weight
from converters.layouts.slots import Layout
from converters.ops.registry import pure_form
from converters.passes.normal.mutation import put_back
from converters.printing.syntax import Unwritable

OVERWRITE = "overwrite"
"""`overwrite(root, value, is_tracked)` is the root's next value. Unless tracked, it has the old one's gradient."""

Values = dict[Argument, Argument]

_DETACHING = ("detach", "data")
_IN_PARTS = ("chunk", "split", "split_with_sizes", "unbind")
_INVERTIBLE = "slice select view view_as unsqueeze squeeze unflatten permute transpose swapaxes swapdims t numpy_T mT"


def destination_of(node: Node) -> Argument:
    """The tensor that the node writes to, or None. With a list on its right, `+=` extends another list."""
    if pure_form(node.op) == node.op:
        return node.kwargs.get("out")
    return None if node.op == "add_" and isinstance(node.args[1], Items) else node.args[0]


class Views:
    """Which names of one method are views of which."""

    def __init__(self, graph: Graph) -> None:
        self._makers = {Ref(name): node for node in graph.walk() for name in names(node.target)}

    def step(self, value: Argument) -> tuple[Node, Argument] | None:
        """The node that made a view, and what it is a view of."""
        if (made := self._makers.get(value) if isinstance(value, Ref) else None) is None:
            return None
        if (destination := destination_of(made)) is not None:
            return made, destination
        is_view = made.op in (_IN_PARTS if isinstance(made.target, tuple) else (*_INVERTIBLE.split(), *_DETACHING))
        return (made, made.args[0]) if is_view else None

    def root(self, value: Argument) -> Argument:
        return self.root(step[1]) if (step := self.step(value)) else value

    def written_in(self, graph: Graph) -> list[Argument]:
        destinations = (destination_of(node) for node in graph.walk())
        return list(dict.fromkeys(self.root(each) for each in destinations if each is not None))


def with_own_names(graph: Graph) -> Graph:
    """A stored graph numbers its values from zero, as `fresh` does in a new process. These names cannot clash."""

    def rename(name: str) -> str:
        return name if name in graph.inputs else f"{name}%"

    return substitute(graph, lambda leaf: Ref(rename(leaf.name)) if isinstance(leaf, Ref) else leaf, rename)


def without_writes(graph: Graph) -> Graph:
    views = Views(graph)
    return _Functional(views, views.written_in(graph)).block(graph, {}) if views.written_in(graph) else graph


class _Functional:
    """Each method takes `latest`, which has the present value of the roots that have been written to."""

    def __init__(self, views: Views, written: list[Argument]) -> None:
        self.views, self.written = views, written

    def block(self, graph: Graph, latest: Values, roots: tuple[Ref, ...] | None = None) -> Graph:
        """With `roots`, its output is a pair, whose second half has their values."""
        b = Builder()
        for node in graph.nodes:
            if destination_of(node) is not None:
                self._write(b, node, latest)
            elif node.blocks and node.op != "custom_gradient":
                self._control(b, node, latest)
            elif not any(self._is_taken_again(Ref(name)) for name in names(node.target)):
                b.nodes.append(self._now(b, node, latest))
        output = self._now(b, graph.output if roots is None else (graph.output, roots), latest)
        return graph.replace(nodes=tuple(b.nodes), output=output)

    def _is_taken_again(self, value: Argument) -> bool:
        return self.views.step(value) is not None and self.views.root(value) in self.written

    def _now(self, b: Builder, part: Argument, latest: Values) -> Argument:
        def value_of(leaf: Argument) -> Argument:
            if not isinstance(leaf, Ref):
                return leaf
            if (step := self.views.step(leaf)) is None or not self._is_taken_again(leaf):
                return latest.get(leaf, leaf)
            made, base = step
            if destination_of(made) is not None:
                return value_of(base)
            parts = self._taken(b, made, latest)
            return parts[names(made.target).index(leaf.name)]

        return substitute(part, value_of)

    def _taken(self, b: Builder, view: Node, latest: Values) -> list[Ref]:
        b.nodes.append(substitute(self._now(b, view, latest), lambda leaf: leaf, lambda _: fresh()))
        return list(map(Ref, names(b.nodes[-1].target)))

    def _write(self, b: Builder, node: Node, latest: Values) -> None:
        written, operator = destination_of(node), operator_of(node)
        options = {name: value for name, value in node.kwargs.items() if name != "out"}
        value = b.add_node(self._now(b, Node(pure_form(node.op), node.args, options, fresh()), latest))
        if operator and operator.view and "out" not in node.kwargs:  # it changes the shape, and no element
            if self.views.step(written) or not isinstance(written, Ref):
                raise Unwritable(f"its `{node.op}` changes the shape of a view or a Variable in place")
            latest[written] = value
            return
        if pure_form(node.op) not in ("copy", "fill"):
            value = b.type_as(value, self._now(b, written, latest))

        is_tracked = True
        while step := self.views.step(written):
            is_tracked &= step[0].op not in _DETACHING
            value, written = self._in_base(b, step[0], written, value, latest), step[1]
        if isinstance(written, Weight):
            if len(written.paths) > 1 or written.layout != Layout(axes=written.layout.axes):
                raise Unwritable(f"its `{node.op}` changes a weight in place that Flax holds in another form")
            axes = written.layout.axes
            value = value if axes is None else b.permute(value, tuple(map(axes.index, range(len(axes)))))
            written = Member(written.paths[0])
        result = b.emit(OVERWRITE, latest.get(written, written), value, is_tracked)
        latest |= {written: result} if isinstance(written, Ref) else {}

    def _in_base(self, b: Builder, view: Node, name: Ref, value: Argument, latest: Values) -> Argument:
        """What `view` is taken from, with `value` in the place of `name`."""
        if destination_of(view) is not None or view.op in _DETACHING:
            return value
        if view.op not in _IN_PARTS:
            return put_back(b, self._now(b, view, latest), value)
        parts = self._taken(b, view, latest)
        parts[names(view.target).index(name.name)] = value
        axis = view.kwargs.get("dim", (*view.args, 0)[1 if view.op == "unbind" else 2])
        return b.emit("stack" if view.op == "unbind" else "cat", Items(parts), axis)

    def _control(self, b: Builder, node: Node, latest: Values) -> None:
        """The roots that its blocks write to become further results."""
        inner = {name for block in node.blocks for each in block.walk() for name in names(each.target)}
        inner |= {name for each in Graph((), (node,), ()).walk() for block in each.blocks for name in block.inputs}
        written = self.views.written_in(Graph((), (node,), ()))
        roots = tuple(root for root in written if isinstance(root, Ref) and root.name not in inner)
        args: list[Argument] = [arg if isinstance(arg, Graph) else self._now(b, arg, latest) for arg in node.args]
        results = tuple(fresh() for _ in roots)
        target: Target
        if node.op == "loop":
            count, going, initial, body = args
            inputs = tuple(fresh() for _ in roots)
            body = self.block(body, latest | dict(zip(roots, map(Ref, inputs), strict=True)), roots)
            body = body.replace(inputs=(*body.inputs, *inputs), output=(*body.output[0], *body.output[1]))
            args, target = [count, going, (*initial, *self._now(b, roots, latest)), body], (*node.target, *results)
        else:
            args = [self.block(arg, dict(latest), roots or None) if isinstance(arg, Graph) else arg for arg in args]
            target = (node.target, results) if roots else node.target
        b.nodes.append(node.replace(args=tuple(args), target=target))
        latest |= dict(zip(roots, map(Ref, results), strict=True))
