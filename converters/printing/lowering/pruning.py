"""Removes what nothing reads, in blocks too: nodes, the results of branches, and what loops carry in vain."""

from converters.graph.nodes import Graph, Node, names, reads
from converters.graph.stacks import FOR_EACH
from converters.printing.lowering.rewriter import has_effect


def pruned(graph: Graph) -> Graph:
    needed, kept = set(reads(graph.output)), []
    for node in reversed(graph.nodes):
        if node.blocks:
            node = _with_needed_results(node, needed)
        if has_effect(node) or needed.intersection(names(node.target)):
            needed.update(reads(node))
            kept.append(node)
    return graph.replace(nodes=tuple(reversed(kept)))


def _only(values: tuple, positions: list[int]) -> tuple:
    return tuple(values[position] for position in positions)


def _with_needed_results(node: Node, needed: set[str]) -> Node:
    target = tuple(node.target)
    live = [position for position, name in enumerate(target) if name in needed]
    if node.op in ("if", "cond"):
        blocks = (pruned(block.replace(output=_only(block.output, live))) for block in node.blocks)
        return Node(node.op, (node.args[0], *blocks), {}, _only(target, live))

    (body,) = node.blocks
    if node.op == "custom_gradient":
        body, (outputs, inputs, saved) = pruned(body), node.args[:3]
        cotangents, rest = body.inputs[: len(outputs)], body.inputs[len(outputs) :]
        used = [position for position, name in enumerate(rest) if name in reads(body)]
        body = body.replace(inputs=(*cotangents, *_only(rest, used)))
        return node.replace(args=(outputs, inputs, _only(saved, used), body))

    extra = int(node.op != FOR_EACH)  # the index among the inputs, and the condition among the results
    carried, others = body.inputs[extra : extra + len(target)], body.inputs[extra + len(target) :]
    while True:
        new = pruned(body.replace(output=(*body.output[:extra], *_only(body.output[extra:], live))))
        before, live = (
            live,
            [position for position, name in enumerate(carried) if position in live or name in reads(new)],
        )
        if live == before:
            break
    used = [position for position, name in enumerate(others) if name in reads(new)]
    new = new.replace(inputs=(*body.inputs[:extra], *_only(carried, live), *_only(others, used)))
    *head, initial, _ = node.args[: 3 + extra]
    return Node(
        node.op, (*head, _only(initial, live), new, *_only(node.args[3 + extra :], used)), {}, _only(target, live)
    )
