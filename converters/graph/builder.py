"""Writing and rewriting graphs."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from converters.graph.nodes import Argument, Graph, Node, Ref, Target, names, reads, stem, substitute

_SERIALS = itertools.count()


def fresh(name: str = "") -> str:
    return f"{stem(name)}%{next(_SERIALS)}"


def refs(target: Target) -> Argument:
    return Ref(target) if isinstance(target, str) else substitute(target, Ref)


def bound_inputs(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """What a call gives each of the graph's inputs."""
    by_stem = {**graph.defaults, **kwargs}
    by_name = {name: by_stem[stem(name)] for name in graph.inputs if stem(name) in by_stem}
    return by_name | dict(zip(graph.inputs, args, strict=False))


class Builder:
    """Collects nodes. `b.relu(x)` is short for `b.emit("relu", x)`."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def emit(self, op: str, /, *args: Argument, into: Target | int | None = None, **kwargs: Argument) -> Any:
        """Adds a node and returns its result. `into` names the result, or says into how many to unpack it."""
        target = fresh() if into is None else tuple(fresh() for _ in range(into)) if isinstance(into, int) else into
        self.nodes.append(Node(op, args, kwargs, target))
        return refs(target)

    def add_node(self, node: Node) -> Any:
        """Emits a node like this one, under a new name."""
        return self.emit(node.op, *node.args, **node.kwargs)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return functools.partial(self.emit, op)

    def inline(self, graph: Graph, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> Argument:
        """Adds the nodes of `graph` under new names, and returns its output."""
        given = bound_inputs(graph, args, kwargs)
        rename = functools.cache(fresh)

        def change(leaf: Argument) -> Argument:
            if not isinstance(leaf, Ref):
                return leaf
            return given[leaf.name] if leaf.name in graph.inputs else Ref(rename(leaf.name))

        self.nodes += substitute(graph.nodes, change, rename)
        return substitute(graph.output, change)

    def graph(self, inputs: Iterable[str], output: Argument, **defaults: Argument) -> Graph:
        return Graph(tuple(inputs), tuple(self.nodes), output, defaults)


KEEP = object()


def rewrite(graph: Graph, rule: Callable[[Builder, Node], Argument], blocks: bool = False) -> Graph:
    """Offers each node to `rule`, which emits its replacement and returns the result, or returns `KEEP`.

    A result that the rule has just made takes over the name of the one that it replaces.
    """
    return _rewrite(graph, rule, blocks, {})


def _rewrite(graph: Graph, rule: Callable[[Builder, Node], Argument], blocks: bool, results: dict[str, Any]) -> Graph:
    nodes: list[Node] = []

    def current(leaf: Argument) -> Argument:
        return results.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf

    builder = Builder()
    for original in graph.nodes:
        is_changed = results and not results.keys().isdisjoint(reads(original))
        node = substitute(original, current) if is_changed else original
        if blocks and node.blocks:
            args = (_rewrite(arg, rule, True, results) if isinstance(arg, Graph) else arg for arg in node.args)
            node = node.replace(args=tuple(args))
        builder.nodes = []
        if (result := rule(builder, node)) is KEEP:
            nodes.append(node)
        else:
            nodes += _named(builder, node.target, result, results)
    if not results and tuple(nodes) == graph.nodes:  # most rules apply to few graphs
        return graph
    return graph.replace(nodes=tuple(nodes), output=substitute(graph.output, current))


def _named(builder: Builder, target: Target, result: Argument, results: dict[str, Argument]) -> tuple[Node, ...]:
    """The builder's nodes, with `result` named `target`. What cannot be renamed is noted in `results`."""
    made = {name for node in builder.nodes for name in names(node.target)}
    renamed, others = dict[str, str](), dict[str, Argument]()

    def change(leaf: Argument) -> Argument:
        return Ref(renamed.get(leaf.name, leaf.name)) if isinstance(leaf, Ref) else leaf

    pending = [(target, result)]
    while pending:
        part, value = pending.pop(0)
        if isinstance(part, str):
            if isinstance(value, Ref) and value.name in made and value.name not in renamed:
                renamed[value.name] = part
            else:
                others[part] = value
        elif isinstance(value, tuple) and len(value) == len(part):
            pending[:0] = zip(part, value, strict=True)
        elif names(part):
            builder.emit("identity", value, into=part)
    results.update({name: substitute(value, change) for name, value in others.items()})
    return substitute(tuple(builder.nodes), change, lambda name: renamed.get(name, name))
