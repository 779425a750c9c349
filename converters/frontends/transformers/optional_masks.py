"""Lets a block take None for its mask, as its source does, and finds the masks that may have any dtype.

A capture always has a mask. For a batch without padding transformers passes None instead, and attention is then either
causal or unmasked. One run without padding shows which.
"""

import collections
import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from converters.frontends.transformers.running import Inputs, try_to_run
from converters.frontends.transformers.stand_ins import FILL_VALUES
from converters.graph.builder import KEEP, Builder, bound_inputs, rewrite
from converters.graph.handing_down import graph_of, is_returned, readers_of
from converters.graph.nodes import CACHED, Argument, Callee, Graph, Node, Ref, reads, stem
from converters.graph.units import Unit
from converters.ops.given_masks import CHOSEN

_ATTENTION = "scaled_dot_product_attention"
_MASK, _IS_CAUSAL = 3, 5
"""Their positions among its arguments."""

_Needs = dict[Callee, set[str]]


def make_masks_optional(root: Unit, module: Any, inputs: Inputs) -> None:
    graphs = (graph for unit in root.units() for graph in unit.methods.values())
    attends = any(node.op == _ATTENTION for graph in graphs for node in graph.walk())
    causality = _attention_without_masks(module, inputs) if attends else {}
    needs: _Needs = {}
    for path, unit in root.walk():  # a module comes after its children
        is_causal = causality.get(".".join(path))
        for method, graph in unit.methods.items():
            if unit is root or method.startswith(CACHED):
                continue
            needed = needs[Callee(unit, method)] = _needed_inputs(graph, needs, has_optional_mask=is_causal is not None)
            sizes = {name: shape for name, shape in graph.sizes.items() if name in needed}
            if is_causal:
                graph = rewrite(graph, _causal_without_mask)
            unit.methods[method] = graph.replace(sizes=sizes)


def allow_any_dtype(root: Unit) -> None:
    """Notes on each chosen mask whether only attention reads it. Other code may have asked for its dtype."""
    for unit in root.units():
        for method, graph in unit.methods.items():

            def rule(b: Builder, node: Node, graph: Graph = graph) -> Argument:
                is_free = node.op == CHOSEN and _only_masks_attention(graph, str(node.target))
                return b.emit(CHOSEN, *node.args, any_dtype=True) if is_free else KEEP

            if any(node.op == CHOSEN for node in graph.nodes):
                unit.methods[method] = rewrite(graph, rule)


def _only_masks_attention(graph: Graph, name: str) -> bool:
    def is_harmless(node: Node) -> bool:
        if node.op == "call":
            called = graph_of(node.args[0])
            taking = [own for own, x in bound_inputs(called, node.args[1:], node.kwargs).items() if x == Ref(name)]
            return len(taking) == reads(node).count(name) and all(_only_masks_attention(called, x) for x in taking)
        if node.op in ("slice", "alias"):
            return _only_masks_attention(graph, str(node.target))
        return node.op in ("size", "__is__") or (node.op == _ATTENTION and name not in reads(node.args[:_MASK]))

    return not is_returned(graph, name) and all(map(is_harmless, readers_of(graph, name)))


class _AttentionCalls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.running: list[str] = []
        self.seen = collections.defaultdict[str, set[bool | None]](set)
        """For each module, the `is_causal` of its calls. None stands for a call that does not tell."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            # transformers never calls a single query causal.
            tells = given.get("attn_mask") is None and given["query"].shape[-2] > 1
            self.seen[self.running[-1]].add(bool(given.get("is_causal")) if tells else None)
        return func(*args, **kwargs or {})

    def leave(self, *_: Any) -> None:
        self.running.pop()


def _attention_without_masks(module: Any, inputs: Inputs) -> dict[str, bool | None]:
    """For the path of each module that attends, whether that is causal when it gets no mask. None if unknown."""
    unpadded = {name: x for name, x in inputs.items() if name not in FILL_VALUES}
    with contextlib.ExitStack() as hooks, _AttentionCalls() as calls:
        for path, inner in module.named_modules():
            hooks.enter_context(inner.register_forward_pre_hook(lambda *_, path=path: calls.running.append(path)))
            hooks.enter_context(inner.register_forward_hook(calls.leave))
        try_to_run(module, unpadded)
    return {path: seen.pop() for path, seen in calls.seen.items() if len(seen) == 1}


def _needed_inputs(graph: Graph, needs: _Needs, has_optional_mask: bool) -> set[str]:
    """The parameters that cannot be None. The others are only a mask, or are only handed to such a parameter."""
    needed = set(reads(graph.output))
    for node in graph.nodes:
        operands: Any = node
        if node.op == _ATTENTION and has_optional_mask:
            operands = node.replace(args=node.args[:_MASK] + node.args[_MASK + 1 :])
        elif node.op == "call" and (callee := node.args[0]) in needs:
            parameters = map(stem, callee.module.methods[callee.method].inputs)
            given = dict(zip(parameters, node.args[1:], strict=False)) | dict(node.kwargs)
            operands = tuple(value for name, value in given.items() if name in needs[callee])
        needed.update(reads(operands))
    return {stem(name) for name in graph.inputs if name in needed}


def _causal_without_mask(b: Builder, node: Node) -> Argument:
    if node.op != _ATTENTION or len(node.args) <= _MASK or not isinstance(node.args[_MASK], Ref):
        return KEEP
    is_omitted = b.emit("__is__", node.args[_MASK], None)
    return b.emit(_ATTENTION, *node.args[:_IS_CAUSAL], **{**node.kwargs, "is_causal": is_omitted})
