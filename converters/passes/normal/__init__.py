"""Brings a model's graphs to their normal form: pure where that is proved, without idle steps, and checked first."""

from converters.graph.nodes import Node
from converters.graph.units import Unit
from converters.passes.normal.guards import with_guards_first
from converters.passes.normal.idle import without_idle_steps
from converters.passes.normal.kinds import changes_shape, reads_memory, writes
from converters.passes.normal.mutation import remove_mutation


def normalize(root: Unit) -> None:
    """Each step is decided for the whole model at once, so that equal blocks stay equal."""
    _simplify(root)
    nodes = _nodes(root)
    # Code that reads strides can tell a tensor from an equal one.
    if any(map(writes, nodes)) and not any(map(reads_memory, nodes)):
        remove_mutation(root)
        _simplify(root)


def _nodes(root: Unit) -> list[Node]:
    return [node for unit in root.units() for graph in unit.methods.values() for node in graph.walk()]


def _simplify(root: Unit) -> None:
    nodes = _nodes(root)
    if any(map(changes_shape, nodes)):  # then not even a tensor's size is the same each time
        return
    is_pure = not any(writes(node) or reads_memory(node) for node in nodes)
    for unit in root.units():
        for name, graph in unit.methods.items():
            unit.methods[name] = with_guards_first(without_idle_steps(graph, is_pure))
