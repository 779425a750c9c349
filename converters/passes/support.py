"""Finds, before anything runs, the operators that a model needs and we lack."""

import collections

from converters.errors import ConversionError, printable
from converters.graph.nodes import Graph
from converters.graph.units import Unit
from converters.runtime.dispatch import is_supported
from converters.runtime.executor import CONTROL

_PACKED = ("_pack_padded_sequence", "_pad_packed_sequence")


def check_support(root: Unit) -> None:
    """Scripted branches are left out: most never run, and one that does raises its own error."""
    paths = {unit: ".".join(path) or "the model itself" for path, unit in root.walk()}
    users, seen = collections.defaultdict[str, dict[str, None]](dict), set()

    def visit(unit: Unit, graph: Graph | None) -> None:
        if graph is None or id(graph) in seen:
            return
        seen.add(id(graph))
        for node in graph.nodes:
            if node.op == "call":
                visit(node.args[0].module, node.args[0].module.methods.get(node.args[0].method))
            elif node.op == "cond":
                for block in node.blocks:
                    visit(unit, block)
            elif node.op == "unsupported" or not (node.op in CONTROL or is_supported(node.op)):
                users[node.args[0] if node.op == "unsupported" else node.op][paths[unit]] = None

    visit(root, root.methods.get("forward"))
    if not users:
        return
    lines = [
        printable(f"  {op}, in {', '.join(list(places)[:5])}{f' and {len(places) - 5} more' * (len(places) > 5)}")
        for op, places in users.items()
    ]
    advice = "Add them with `converters.register_operator`, or write the model in Flax and use `load_weights`."
    if users.keys() & _PACKED:
        advice = "For packed sequences, write the model in Flax, pass `lengths` to the layer, and use `load_weights`."
    raise ConversionError("\n".join(["The model uses operators that are not supported:", *lines, advice]))
