"""The operators that the capture of a live module adds to an export, and what they become. `live/` emits them."""

import functools
import json
import textwrap
from collections.abc import Collection
from typing import Any

import numpy as np

from converters.graph.builder import Builder, fresh
from converters.graph.calls import Interface, defined_names
from converters.graph.dataflow import is_random
from converters.graph.nodes import Argument, Graph, Items, Keyed, Literal, Node, Ref, leaves, names, reads, substitute
from converters.graph.units import Tensor
from converters.model.runtime.derivatives import TRANSFORMS
from converters.passes.support import missing_operator

NAMESPACE = "fusedops_capture"

TAKES = f"{NAMESPACE}.takes"
"""`takes(tensors, sizes, description)` starts a call of a module."""

RETURNS = f"{NAMESPACE}.returns"
"""`returns(tensors, sizes, description, arguments)` ends it. `arguments` are the tensors of `takes` again."""

BLOCK_START, BLOCK_END = f"{NAMESPACE}.block_start", f"{NAMESPACE}.block_end"
"""`block_start(given, key)` and `block_end(results, key)` lie around a block that later ones may repeat."""

REPEATS = f"{NAMESPACE}.repeats"
"""`repeats(given, like, key, hidden)` gives the results of that block for other inputs and weights.

`hidden` is JSON. It names the weights that follow `given`, and that are no inputs of the program.
"""

HIDDEN_WEIGHTS = "fusedops_hidden_weights"
"""The key under which the capture adds the names of all such weights to the program."""

BACKWARD_START = f"{NAMESPACE}.backward_start"
"""`backward_start(outputs)` gives a cotangent for each output of an `autograd.Function`. Its backward pass follows."""

BACKWARD_END = f"{NAMESPACE}.backward_end"
"""`backward_end(cotangents, outputs, inputs, gradients, is_complete)` gives the function's results."""

FIXED = f"{NAMESPACE}.fixed"
"""`fixed(x, values, shape, inputs, is_strict)` gives `x`, which had these values and follows from those inputs.

Unless `is_strict`, the program holds for other values too, and needs them only as sizes under `jit`.
"""

REQUIRES_GRAD = f"{NAMESPACE}.requires_grad"
"""`requires_grad(x)` says from where on derivatives follow `x`."""


_parsed = functools.lru_cache(maxsize=256)(json.loads)
"""Equal blocks have equal descriptions."""


def depth_of(marker: Node) -> int:
    """How many calls of modules lie around this one."""
    return _parsed(marker.args[2])["depth"]


def recorded_interface(takes: Node, returns: Node) -> Interface:
    call = _parsed(takes.args[2])
    return Interface(
        parameters=tuple(call["parameters"]),
        defaults={name: _nest(value, takes) for name, value in call["defaults"].items()},
        args=tuple(_nest(value, takes) for value in call["args"]),
        kwargs={name: _nest(value, takes) for name, value in call["kwargs"].items()},
        result=_nest(_parsed(returns.args[2])["result"], returns),
    )


def _nest(description: Any, marker: Node) -> Argument:
    tensors, sizes = marker.args[:2]
    match description:
        case {"tensor": index}:
            return tensors[index]
        case {"size": index}:
            return sizes[index]
        case {"tuple": items}:
            return tuple(_nest(item, marker) for item in items)
        case {"list": items}:
            return Items(_nest(item, marker) for item in items)
        case {"keyed": [op, label, keys, items]}:
            label = tuple(label) if isinstance(label, list) else label
            return Keyed((op, label, tuple(keys), tuple(_nest(item, marker) for item in items)))
    return description


def check_fixed(b: Builder, marker: Node) -> str | None:
    """Emits the check that a `FIXED` marker stands for, and returns the text of its caveat, if it needs one."""
    x, values, shape, inputs, is_strict = marker.args
    example = Literal.of(np.array(values, np.int64).reshape(shape))
    used = (
        b.identity(example, into=marker.target)
        if is_strict
        else b.emit("fusedops.known_or", x, example, into=marker.target)
    )
    when = "" if is_strict else " under `jit`"
    advice = (
        f"Its code takes sizes from those values, so they are fixed{when}. Convert it again for each that you need."
    )
    condition = f"sizes({inputs}) == {textwrap.shorten(str(example.array.tolist()), 60)}"
    b.check_guard(b.item(b.emit("fusedops.is_same", x, used)), condition, advice)
    if not inputs:
        return None
    return (
        f"its code takes sizes from the values of `{inputs}`, so{when} the conversion had to fix those sizes at the "
        "example's, and others will raise an error. Resize or pad your data to match, or convert it once for each."
    )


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
        elif node.op not in (TAKES, RETURNS, REQUIRES_GRAD):
            block.append(node)
            inner.update(names(node.target))
    can_run = is_complete and not any(
        missing_operator(node) or is_random(node) or node.op in TRANSFORMS for node in block
    )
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
