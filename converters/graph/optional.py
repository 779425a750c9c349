"""Makes inputs optional in a graph that was recorded with all of them.

The graph then starts by filling in each input that is None, and ends by leaving out the outputs that need labels.
`handing_down.py` does the same for an input that only a submodule reads.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from converters.graph.builder import Builder
from converters.graph.dataflow import prune
from converters.graph.nodes import Argument, Graph, Items, Node, Ref, stem, substitute
from converters.ops.registry import pure_form


class Default(NamedTuple):
    """One way to compute an input that a call leaves out."""

    graph: Graph
    """Its inputs are among the model's."""
    if_given: tuple[str, ...] = ()
    """It applies only to a call that has these inputs."""
    if_omitted: tuple[str, ...] = ()
    """It applies only to a call that lacks these."""


def filled_with(value: int, dtype: str, sizes: Sequence[int | tuple[str, int]]) -> Default:
    """A tensor of one value. Each of its `sizes` is a number, or the name of another input with one of its axes."""
    b = Builder()
    shape = Items(size if isinstance(size, int) else b.size(Ref(size[0]), size[1]) for size in sizes)
    inputs = dict.fromkeys(size[0] for size in sizes if not isinstance(size, int))
    return Default(b.graph(inputs, b.full(shape, value, dtype=dtype)))


def with_defaults(graph: Graph, defaults: Mapping[str, Sequence[Default]]) -> Graph:
    """Each input takes the first of its defaults that applies. A default may read the inputs that come before it."""
    b = Builder()
    filled: dict[str, Ref] = {}
    for name, choices in defaults.items():
        filled[name] = given_or_default(b, name, choices, filled)

    body = substitute(graph, lambda leaf: filled.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf)
    return body.replace(nodes=(*b.nodes, *body.nodes), defaults={**graph.defaults, **dict.fromkeys(defaults)})


def given_or_default(b: Builder, name: str, choices: Sequence[Default], values: Mapping[str, Ref]) -> Ref:
    """`values` stand for the inputs that the defaults read, where those have other names."""
    is_omitted = b.emit("__is__", Ref(name), None)
    return b.emit("if", is_omitted, _first_that_applies(name, choices, values), Graph((), (), Ref(name)))


def _first_that_applies(name: str, choices: Sequence[Default], filled: Mapping[str, Ref]) -> Graph:
    b = Builder()
    if not choices:
        return b.graph((), b.emit("raise", f"it needs `{stem(name)}`."))
    choice, *others = choices
    block = Builder()
    value = block.inline(choice.graph, [filled.get(other, Ref(other)) for other in choice.graph.inputs], {})
    if not (choice.if_given or choice.if_omitted):
        return block.graph((), value)
    applies = _has_inputs(b, choice.if_given, choice.if_omitted)
    return b.graph((), b.emit("if", applies, block.graph((), value), _first_that_applies(name, others, filled)))


def _has_inputs(b: Builder, given: Collection[str], omitted: Collection[str] = ()) -> Ref:
    conditions = [b.emit("__isnot__", Ref(name), None) for name in given]
    conditions += [b.emit("__is__", Ref(name), None) for name in omitted]
    return b.all(Items(conditions))


def with_other_output(graph: Graph, needed: Collection[str], otherwise: Graph) -> Graph:
    """A call that lacks one of the `needed` inputs returns `otherwise`, and skips what only the full output reads."""
    shared = set(prune(graph.replace(output=(otherwise.nodes, otherwise.output)), _losses(graph)).nodes)
    b = Builder()
    b.nodes += [node for node in graph.nodes if node in shared]
    rest: tuple[Node, ...] = tuple(node for node in graph.nodes if node not in shared)
    output: Argument = b.emit("if", _has_inputs(b, needed), Graph((), rest, graph.output), otherwise)
    return graph.replace(nodes=tuple(b.nodes), output=output)


def _losses(graph: Graph) -> list[Node]:
    """With the steps that change one in place, as `loss += penalty` does."""
    found: dict[Argument, Node] = {}
    for node in graph.nodes:
        if node.op.endswith("_loss") or (pure_form(node.op) != node.op and node.args[0] in found):
            found[Ref(str(node.target))] = node
    return list(found.values())
