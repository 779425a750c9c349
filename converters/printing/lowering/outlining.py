"""A Paddle program is one graph, and its modules only hold layers. This gives such a module the code that uses them."""

from collections.abc import Iterator, Sequence

from converters.common.trees import Path
from converters.graph.dataflow import is_random
from converters.graph.nodes import Argument, Callee, Graph, Node, Rate, Ref, Training, leaves, names, reads, substitute
from converters.graph.variables import Member, Weight
from converters.model.runtime.remat import paths_in
from converters.ops.guards import GUARDS
from converters.ops.python import MUTATORS
from converters.ops.registry import OPERATORS
from converters.printing.lowering.writes import OVERWRITE
from converters.printing.parts import Part, Tree

_MOST_INPUTS = 2


def outline(tree: Tree, part: Part) -> None:
    if list(part.graphs) != ["forward"] or part.container:
        return
    if any(node.op in (OVERWRITE, *MUTATORS) for node in part.graphs["forward"].walk()):
        return
    for path, holder in _holders(tree, part, ()):
        if found := _moved(part.graphs["forward"], path):
            part.graphs["forward"], holder.graphs["forward"] = found
            outline(tree, holder)


def _holders(tree: Tree, part: Part, path: Path) -> Iterator[tuple[Path, Part]]:
    """The modules without code, from the outside in. Those in one that has got code are then its own to outline."""
    for name, member in part.members.items():
        if (inner := tree.part_of(member)) and inner.path == (*part.path, name) and not inner.graphs:
            yield from [((*path, name), inner)] if inner.is_class else []
            yield from () if inner.graphs else _holders(tree, inner, (*path, name))


def _can_move(node: Node, path: Path) -> bool:
    if node.blocks or is_random(node) or node.op in GUARDS or (node.op != "call" and node.op not in OPERATORS):
        return False
    is_plain = not any(isinstance(leaf, Weight | Rate | Training) for leaf in leaves(node))
    return is_plain and all(own[: len(path)] == path for own in paths_in(node))


def inputs_of(nodes: Sequence[Node]) -> list[str]:
    made = {name for node in Graph((), tuple(nodes), None).walk() for name in names(node.target)}
    made |= {name for node in nodes for block in node.blocks for name in block.inputs}
    return [name for name in dict.fromkeys(reads(tuple(nodes))) if name not in made]


def _moved(graph: Graph, path: Path) -> tuple[Graph, Graph] | None:
    """The graph with a call of that module, and the module's own. None unless its layers are used in one stretch."""
    nodes = graph.nodes
    users = [at for at, node in enumerate(nodes) if any(own[: len(path)] == path for own in paths_in(node))]
    if sum(nodes[at].op == "call" for at in users) < 2:
        return None
    start, end = users[0], users[-1] + 1
    if not all(_can_move(node, path) for node in nodes[start:end]):
        return None
    inputs = inputs_of(nodes[start:end])

    def results(end: int) -> list[str]:
        later = set(reads((*nodes[end:], graph.output)))
        return [name for node in nodes[start:end] for name in names(node.target) if name in later]

    # A block in a list also gets the steps up to the next layer, such as its residual sum.
    while path[-1].isdecimal() and end < len(nodes) and nodes[end].op != "call" and _can_move(nodes[end], path):
        if inputs_of(nodes[start : end + 1]) != inputs or not set(reads(nodes[end])) - set(inputs):
            break
        end += 1
    end = next((at for at in range(end, users[-1], -1) if len(results(at)) == 1), 0)
    if not end or not 0 < len(inputs) <= _MOST_INPUTS:
        return None
    own = dict(zip(inputs, ("x", "y"), strict=False))
    if any(name in own.values() for node in nodes[start:end] for name in names(node.target)):
        return None

    def inside(leaf: Argument) -> Argument:
        if isinstance(leaf, Callee):
            return Callee(leaf.module[len(path) :], leaf.method, leaf.channel_axis)
        if isinstance(leaf, Member):
            return Member(leaf.path[len(path) :])
        return Ref(own.get(leaf.name, leaf.name)) if isinstance(leaf, Ref) else leaf

    (result,) = results(end)
    call = Node("call", (Callee(path), *map(Ref, inputs)), {}, result)
    body = Graph(tuple(own.values()), tuple(substitute(node, inside) for node in nodes[start:end]), Ref(result))
    return graph.replace(nodes=(*nodes[:start], call, *nodes[end:])), body
