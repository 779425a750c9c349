"""What a model keeps of its PyTorch graph: the names of its tensors, and the operators that carry a range."""

import itertools
import re
from typing import Any

from converters.frontends.torch.quantized import stored_range
from converters.graph.builder import bound_inputs
from converters.graph.dataflow import argument, number, operator_of
from converters.graph.nodes import Graph, Node, Ref, Target, leaves, reads, stem, substitute
from converters.graph.units import Unit
from converters.provenance import CallSignature, Ranges, RangeStep, Source, StoredRange


def _step(node: Node, outputs: tuple[str, ...]) -> RangeStep | None:
    operator = operator_of(node)
    inputs = tuple(reads(node.args[:1]))
    if operator is None or not inputs or not outputs:
        return None

    def constant(name: str) -> float | str | None:
        value = argument(node, name)
        return value if isinstance(value, str) else number(value)

    if (rule := operator.range_rule(constant)) is None:
        return None
    # Each result of a view is a part of its input. Another operator's second result is something else, such as indices.
    return RangeStep(rule.kind, inputs, outputs if operator.view else outputs[:1], rule.factor, rule.offset)


class _Flattening:
    """Follows `forward` through its calls, and numbers each value that it computes."""

    def __init__(self, root: Unit) -> None:
        self.paths = {unit: ".".join(path) for path, unit in root.walk()}
        self.steps: list[RangeStep] = []
        self.ranges: list[StoredRange] = []
        self.tensors: dict[str, str] = {}
        self.layers: dict[str, str] = {}
        self.serials = itertools.count()

    def run(self, graph: Graph, values: dict[str, Any], path: str) -> Any:
        def resolve(part: Any) -> Any:
            return substitute(part, lambda leaf: values.get(leaf.name) if isinstance(leaf, Ref) else leaf)

        def bind(target: Target, value: Any) -> None:
            if not isinstance(target, str):
                fits = isinstance(value, tuple) and len(value) == len(target)
                for pair in zip(target, value if fits else [None] * len(target), strict=True):
                    bind(*pair)
                return
            values[target] = Ref(f"%{next(self.serials)}") if value is None else value
            if isinstance(values[target], Ref) and (name := stem(target)) and not re.fullmatch(r"_\d+", name):
                self.tensors[f"{path}.{name}" if path else name] = values[target].name
                self.tensors.setdefault(name, values[target].name)

        for node in graph.nodes:
            if node.op == "by_mode":  # int8 is for eval mode
                bind(node.target, self.run(node.args[0], values, path))
            elif node.op == "call":
                bind(node.target, self._call(node, resolve(node.args[1:]), resolve(tuple(node.kwargs.values()))))
                first = next(leaves(resolve(substitute(node.target, Ref))), None)
                if isinstance(first, Ref) and node.args[0].module in self.paths:
                    self.layers[self.paths[node.args[0].module]] = first.name
            else:
                bind(node.target, None)
                outputs = tuple(values[name].name for name in leaves(node.target))
                if not node.blocks and (step := _step(resolve(node), outputs)):
                    self.steps.append(step)
                if not node.blocks and (stored := stored_range(resolve(node), outputs)):
                    self.ranges.append(stored)
        return resolve(graph.output)

    def _call(self, node: Node, args: tuple, named: tuple) -> Any:
        callee = node.args[0]
        if (graph := callee.module.methods.get(callee.method)) is None:
            return None
        given = bound_inputs(graph, args, dict(zip(node.kwargs, named, strict=True)))
        return self.run(graph, given, self.paths.get(callee.module, ""))


def describe(root: Unit) -> Source:
    """A table lists the inputs, the layers' results, and those of the root's own tensors that are neither."""
    flat, forward = _Flattening(root), root.methods.get("forward", Graph((), (), None))
    inputs = {stem(name): name for name in forward.inputs}
    flat.run(forward, {name: Ref(name) for name in forward.inputs}, "")
    shown = flat.layers | inputs
    taken, own = set(shown.values()), {stem(name) for node in forward.nodes for name in leaves(node.target)}
    listed = {*shown, *(name for name in own & flat.tensors.keys() if flat.tensors[name] not in taken)}
    ranges = Ranges(
        steps=tuple(flat.steps),
        names=tuple((flat.tensors | shown).items()),
        listed=frozenset(listed),
        stored=tuple(flat.ranges),
    )
    return Source("torch", signature=root.source.signature if root.source else CallSignature(), ranges=ranges)
