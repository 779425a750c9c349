"""The operators that the capture of a live module adds to an export, and what they become. `live/` emits them."""

import json
from collections.abc import Collection

from converters.graph.builder import fresh
from converters.graph.calls import defined_names
from converters.graph.modes import is_random
from converters.graph.nodes import Argument, Graph, Items, Node, Ref, leaves, names, reads, substitute
from converters.graph.units import Tensor
from converters.passes.support import missing_operator
from converters.provenance import Signature

NAMESPACE = "fusedops_capture"

TAKES = f"{NAMESPACE}.takes"
"""`takes(tensors, description)` starts a call of a module. `recorded_signature` reads the description."""

RETURNS = f"{NAMESPACE}.returns"
"""`returns(tensors)` ends a call of a module."""

BACKWARD_START = f"{NAMESPACE}.backward_start"
"""`backward_start(outputs)` gives a cotangent for each output of an `autograd.Function`. Its backward pass follows."""

BACKWARD_END = f"{NAMESPACE}.backward_end"
"""`backward_end(cotangents, outputs, inputs, gradients, is_complete)` gives the function's results."""


def recorded_signature(takes: Node) -> Signature:
    tensors, description = takes.args[0], json.loads(takes.args[1])
    # A stored tensor is left out. The module reads that itself, and would ignore another in its place.
    pairs = zip(description["tensors"], tensors, strict=True)
    named = [(tuple(place), (tensor.name,)) for place, tensor in pairs if isinstance(tensor, Ref)]
    sizes = [(tuple(place), ()) for place in description["sizes"]]
    constants = tuple((tuple(place), value) for place, value in description["constants"])
    return Signature(tuple(description["positional"]), (*named, *sizes), constants)


def cut_out_backward(nodes: list[Node], end: Node, numbers: Collection[str]) -> tuple[Node, bool]:
    """Takes a backward pass off the end of `nodes`, and returns the `custom_gradient` node that holds it.

    Args:
      nodes: all that came before `end`.
      end: a `BACKWARD_END`.
      numbers: the names of Python numbers.

    Returns:
      The node, and whether its backward pass can run here. If not, it raises an error.
    """
    _, outputs, inputs, gradients, is_complete = end.args
    start = next(index for index in reversed(range(len(nodes))) if nodes[index].op == BACKWARD_START)
    cotangents, recorded = names(nodes[start].target), nodes[start + 1 :]
    del nodes[start:]

    # The exporter computes each size once, so later code may read one that the backward pass was the first to need.
    inner, block = set(cotangents), []
    for node in recorded:
        if node.target in numbers and inner.isdisjoint(reads(node)) and node.op != "item":
            nodes.append(node)
        elif node.op not in (TAKES, RETURNS):
            block.append(node)
            inner.update(names(node.target))
    can_run = is_complete and not any(missing_operator(node) or is_random(node) for node in block)
    if not can_run:
        lost = fresh()
        block = [Node("fusedops.lost_backward", (Items(map(Ref, cotangents)),), {}, lost)]
        gradients = [Ref(lost)] * len(inputs)

    # It runs long after the forward pass, so all that it reads from there must be passed to it.
    body = Graph((), tuple(block), tuple(gradients))
    inner.update(defined_names(block))
    outer = (leaf for leaf in leaves(body) if isinstance(leaf, Tensor | Ref))
    saved: dict[Argument, str] = {leaf: fresh() for leaf in outer if isinstance(leaf, Tensor) or leaf.name not in inner}
    body = substitute(body, lambda leaf: Ref(saved[leaf]) if isinstance(leaf, Tensor | Ref) and leaf in saved else leaf)
    backward = body.replace(inputs=(*cotangents, *saved.values()))
    return Node("custom_gradient", (outputs, inputs, Items(saved), backward), {}, end.target), can_run
