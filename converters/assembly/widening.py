"""Makes a model that was recorded in half precision compute in a wider dtype.

A recording holds each cast with the dtype that it had then: `x.to(self.weight.dtype)` has become `x.to(bfloat16)`.
Wider weights alone would be rounded again by those casts, so the casts and the constants are widened with them.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np
from flax import nnx

from converters.common.trees import nested_map
from converters.graph.dataflow import argument, operator_of, with_argument
from converters.graph.nodes import Argument, Graph, Literal, Node, substitute
from converters.graph.provenance import Source
from converters.graph.variables import Buffer
from converters.model.interface import GraphModule, set_graphs, set_source, source_of, stored_graphs
from converters.ops.dtypes import CODES, DtypeCode

_CODE_OF = {name: code for code, name in CODES.items()}


def widen(model: GraphModule, narrow: Collection[str], wide: np.dtype) -> None:
    """Replaces the dtypes named in `narrow` in a model that is yet to be placed. `place` casts its weights."""
    widening = _Widening(narrow, wide)
    for _, node in nnx.iter_graph(model):
        if isinstance(node, Buffer | nnx.BatchStat):
            node.set_value(nested_map(widening.array, node.get_value()))
        elif isinstance(node, GraphModule):
            set_graphs(node, {name: widening.graph(graph) for name, graph in stored_graphs(node).items()})
            node.dtype = wide  # inputs in half precision are widened on their way in
    if source := source_of(model):
        set_source(model, widening.source(source))


@dataclasses.dataclass(frozen=True)
class _Widening:
    narrow: Collection[str]
    wide: np.dtype

    def array(self, value: Any) -> Any:
        is_narrow = isinstance(value, np.ndarray | np.generic) and value.dtype.name in self.narrow
        return value.astype(self.wide) if is_narrow else value

    def graph(self, graph: Graph) -> Graph:
        defaults = {name: substitute(value, self._literal) for name, value in graph.defaults.items()}
        return self._with_casts(substitute(graph, self._literal)).replace(defaults=defaults)

    def source(self, source: Source) -> Source:
        inputs = (spec._replace(dtype=self._code(spec.dtype)) for spec in source.signature.inputs)
        return source.with_signature(inputs=tuple(inputs))

    def _literal(self, leaf: Argument) -> Argument:
        return Literal(leaf.values, self._code(leaf.dtype)) if isinstance(leaf, Literal) else leaf

    def _code(self, code: DtypeCode | Argument) -> Any:
        """The wide dtype for a narrow one, spelled in the same way. Any other argument is returned as it is."""
        if type(code) is int and CODES.get(code) in self.narrow:
            return _CODE_OF[self.wide.name]
        if isinstance(code, str) and code in self.narrow:
            return self.wide.name
        return code

    def _with_casts(self, graph: Graph) -> Graph:
        return graph.replace(nodes=tuple(map(self._node, graph.nodes)))

    def _node(self, node: Node) -> Node:
        if node.blocks:
            return node.replace(args=tuple(self._with_casts(x) if isinstance(x, Graph) else x for x in node.args))
        if node.op == "to":  # its dtype has no fixed position
            node = node.replace(args=tuple(map(self._code, node.args)))
        operator = operator_of(node)
        for name in operator.signature.parameters if operator else ():
            if name.endswith("dtype") and (code := argument(node, name)) is not None:
                node = with_argument(node, name, self._code(code))
        return node
