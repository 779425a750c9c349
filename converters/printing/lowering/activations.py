"""A `Sequential` that starts with `ReLU(inplace=True)` changes its caller's tensor, as in many skip connections.

An array cannot change. So in the written source, the caller applies that activation to its own tensor too.
"""

import dataclasses

from flax import nnx

from converters.common.trees import follow_or_none
from converters.graph.builder import KEEP, Builder, bound_inputs, rewrite
from converters.graph.dataflow import is_random, only_node, only_rearranges
from converters.graph.nodes import Argument, Callee, Graph, Node, Ref, reads, substitute
from converters.model.interface import GraphModule, set_graphs, stack_of, stored_graphs
from converters.printing.lowering.writes import with_own_names


def pass_activations_up(model: GraphModule) -> None:
    """In place."""
    modules = [module for _, module in nnx.iter_modules(model) if isinstance(module, GraphModule)]
    in_loops = {id(layer) for module in modules if stack_of(module) is not None for layer in vars(module).values()}
    activations: dict[int, Callee] = {}
    for module in modules:
        graphs = stored_graphs(module)
        has_plain_callers = graphs.keys() - {"__len__"} == {"forward"} and id(module) not in (id(model), *in_loops)
        if has_plain_callers and (found := _without_leading_write(module, graphs["forward"])):
            activations[id(module)] = found[0]
            set_graphs(module, graphs | {"forward": found[1]})

    for module in modules if activations else ():

        def rule(b: Builder, node: Node, module: GraphModule = module) -> Argument:
            callee = follow_or_none(module, node.args[0].module) if node.op == "call" else None
            if (inner := activations.get(id(callee))) is None:
                return KEEP
            (x,) = bound_inputs(stored_graphs(callee)["forward"], node.args[1:], node.kwargs).values()
            result = b.add_node(node)
            b.copy_(x, b.call(dataclasses.replace(inner, module=(*node.args[0].module, *inner.module)), x))
            return result

        graphs = stored_graphs(module)
        set_graphs(module, {name: rewrite(with_own_names(g), rule, blocks=True) for name, g in graphs.items()})


def _without_leading_write(module: GraphModule, graph: Graph) -> tuple[Callee, Graph] | None:
    """The activation and the pure graph, if it stores an activation in its input, and hands that to one layer."""
    if len(graph.inputs) != 1 or [node.op for node in graph.nodes[:3]] != ["call", "copy_", "call"]:
        return None
    (activation, write, reader), x = graph.nodes[:3], Ref(graph.inputs[0])
    callee = activation.args[0]
    function = only_node(stored_graphs(follow_or_none(module, callee.module)).get(callee.method))
    if function is None or is_random(function) or only_rearranges(function):
        return None
    result, stored = Ref(str(activation.target)), (x, Ref(str(write.target)))
    layer = follow_or_none(module, reader.args[0].module)
    if activation.args[1:] != (x,) or write.args != (x, result) or isinstance(layer, GraphModule | nnx.Dropout):
        return None
    if {value.name for value in (result, *stored)}.intersection(reads((*graph.nodes[3:], graph.output))):
        return None
    reader = substitute(reader, lambda leaf: result if leaf in stored else leaf)
    return callee, graph.replace(nodes=(activation, reader, *graph.nodes[3:]))
