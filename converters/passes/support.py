"""Finds, before anything runs, the operators that a model needs and we lack."""

import collections
import functools

from converters.common.errors import ConversionError, printable
from converters.graph.dataflow import argument, operator_of
from converters.graph.nodes import Graph, Node
from converters.graph.units import Unit
from converters.model.runtime.dispatch import is_supported
from converters.model.runtime.executor import CONTROL
from converters.ops.dtypes import CODES
from converters.ops.python import PYTHON
from converters.ops.registry import Operator


def missing_operator(node: Node) -> str | None:
    """What keeps `node` from running, if anything does: its operator, or the way in which it calls that."""
    if node.op == "unsupported":
        return node.args[0]
    if node.op in CONTROL or (node.op in PYTHON and not node.kwargs):  # the latter may be meant for Python's values
        return None
    if not is_supported(node.op):
        return node.op
    operator = operator_of(node)
    how = _refused_arguments(node, operator) if operator else None
    return f"{node.op} {how}" if how else None


def _refused_arguments(node: Node, operator: Operator) -> str | None:
    keywords = {name: value for name, value in node.kwargs.items() if name != "out"}
    if operator.is_random:
        keywords["rng"] = None  # the executor passes it
    try:
        given = operator.signature.bind(*node.args, **keywords).arguments
    except TypeError as error:  # another overload of the same name
        return f"with these arguments ({error})"

    for code in (given.get("dtype"), *given.get("how", ())):  # `to` takes its dtype among others
        if type(code) is int and code not in CODES:
            return f"with PyTorch's dtype number {code}"
    return operator.refuses(functools.partial(argument, node)) if operator.refuses else None


def check_support(root: Unit) -> None:
    """Scripted branches are left out: most never run, and one that does raises its own error."""
    paths = {unit: ".".join(path) or "the model itself" for path, unit in root.walk()}
    users, seen = collections.defaultdict[str, dict[str, None]](dict), set()
    unknown_operators: set[str] = set()

    def visit(unit: Unit, graph: Graph | None) -> None:
        if graph is None or id(graph) in seen:
            return
        seen.add(id(graph))
        for node in graph.nodes:
            if node.op == "call":
                visit(node.args[0].module, node.args[0].module.methods.get(node.args[0].method))
            elif node.op in ("cond", "by_mode", "loop"):
                for block in node.blocks:
                    visit(unit, block)
            elif missing := missing_operator(node):
                users[missing][paths[unit]] = None
                if missing == node.op:
                    unknown_operators.add(missing)

    # A script has all its methods, whether its user needs them or not.
    for name in root.methods if root.settings.get("is_live") else ["forward"]:
        visit(root, root.methods.get(name))
    if not users:
        return
    lines = [
        printable(f"  {op}, in {', '.join(list(places)[:5])}{f' and {len(places) - 5} more' * (len(places) > 5)}")
        for op, places in users.items()
    ]
    if unknown_operators:
        advice = "Add them with `converters.register_operator`, or write the model in Flax and use `load_weights`."
    else:
        advice = "Change the source so that it does without them, or write the model in Flax and use `load_weights`."
    raise ConversionError("\n".join(["The model uses operators that are not supported:", *lines, advice]))
