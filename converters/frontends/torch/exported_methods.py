"""Adds the export of another method, such as `encode`, to the units of the same live module."""

import functools
import itertools
from collections.abc import Collection

from converters.formats.pt2 import Exported
from converters.frontends.torch.exported import ExportedModel
from converters.frontends.torch.exported_training import find_tensor
from converters.graph.builder import fresh
from converters.graph.nodes import Argument, Callee, Graph, Ref, canonical, substitute
from converters.graph.outlining import outline_methods
from converters.graph.units import Shape, Unit


class ExportedMethod(ExportedModel):
    """It has no tensors of its own, and reads those of `first`."""

    def __init__(self, exported: Exported, first: ExportedModel) -> None:
        self._first = first
        super().__init__(exported)

    def _add_tensor(self, exported: Exported, name: str, kind: str, requires_grad: bool) -> Argument:
        self.stored[name] = find_tensor(self._first, exported, name, kind, requires_grad)
        return self.stored[name]

    def finish_in(self, root: Unit) -> Graph:
        """Returns the method's own graph. A submodule gets a new graph only if none of its graphs does the same."""
        entry, _, run, _, shapes, _ = self.recording
        body, graphs = outline_methods(root, run, self.nested_output(), shapes)

        def with_final_callees(graph: Graph) -> Graph:
            return substitute(graph, lambda leaf: final_callee(leaf) if isinstance(leaf, Callee) else leaf)

        @functools.cache
        def final_callee(callee: Callee) -> Callee:
            unit, graph = callee.module, with_final_callees(graphs[callee])
            # Its own name comes first, so that a caller which calls it twice stays equal too.
            for name in (callee.method, *unit.methods):
                if name in unit.methods and canonical(unit.methods[name]) == canonical(graph):
                    return Callee(unit, name)
            names = (f"forward{number or ''}" for number in itertools.count())
            name = next(name for name in names if name not in unit.methods)
            unit.methods[name] = with_new_names(graph, shapes, root.shapes)
            return Callee(unit, name)

        graph = with_final_callees(entry.replace(nodes=entry.nodes + body.nodes, output=body.output))
        return with_new_names(graph, shapes, root.shapes, kept=graph.inputs)


def with_new_names(
    graph: Graph, shapes: dict[str, Shape], all_shapes: dict[str, Shape], kept: Collection[str] = ()
) -> Graph:
    """The units have one table of shapes, and the first export has used the same names."""
    for name in kept:  # it now stands for two values, so only a shape that both have is known
        if all_shapes.get(name) != shapes.get(name):
            all_shapes.pop(name, None)

    @functools.cache
    def rename(name: str) -> str:
        if name in kept:
            return name
        new = fresh(name)
        if name in shapes:
            all_shapes[new] = shapes[name]
        return new

    return substitute(graph, lambda leaf: Ref(rename(leaf.name)) if isinstance(leaf, Ref) else leaf, rename)
