"""Recovers the five MMDNN blocks, and the GRNNs and attentions outside them."""

from typing import Any

from converters.graph.builder import KEEP, Builder, fresh, rewrite
from converters.graph.dataflow import Dataflow, prune
from converters.graph.nodes import Argument, Callee, Graph, Items, Node, Ref, names, reads
from converters.graph.placement import Placement
from converters.graph.units import Tensor, Unit
from converters.passes.mmdnn.patterns import PATTERNS, Block, Matched, attention_chain
from converters.passes.mmdnn.terms import Term, Terms, argument


def recover_mmdnn(graph: Graph, unit: Unit, placement: Placement) -> Graph:
    if not any(node.op.startswith("search.") for node in graph.nodes):
        return graph
    graph = _join_attention(graph, unit)
    terms = Terms(graph)
    for pattern in PATTERNS:
        blocks = [block for term in terms for block in pattern(term, terms)]
        # The optimizer reorders operators. Going by the weights gives the modules the same names before and after.
        for block in sorted(blocks, key=lambda block: block.layer.bindings[0].tensor.name):
            if _is_separable(graph, unit, block) and (home := placement.fused(unit, block.layer, block.name)):
                graph = _replace(graph, unit, block, home)
                _hand_over(unit, home, block.layer.tensors)
    return _skip_rows(graph)


def _value(b: Builder, unit: Unit, value: Any) -> Argument:
    """`value` as a module takes it, which for sequences is as a `Ragged`."""
    if isinstance(value, list):
        return Items(_value(b, unit, item) for item in value)
    if isinstance(value, Matched):
        return b.emit("search.as_long_as", _value(b, unit, value.value), _value(b, unit, value.like))
    given = argument(value)
    is_rows = isinstance(given, Ref) and given.name in unit.program.lengths
    return b.emit("ragged.pack", given, unit.program.lengths[given.name]) if is_rows else given


def _join_attention(graph: Graph, unit: Unit) -> Graph:
    chains = {term.node: found for term in Terms(graph) if (found := attention_chain(term))}
    b = Builder()
    for node in graph.nodes:
        if node in chains:
            b.emit("search.attention", *[_value(b, unit, arg) for arg in chains[node]], into=node.target)
        else:
            b.nodes.append(node)
    return prune(graph.replace(nodes=tuple(b.nodes)))


def _outputs(block: Block) -> list[Term | None]:
    return [block.outputs] if isinstance(block.outputs, Term) else list(block.outputs)


def _replace(graph: Graph, unit: Unit, block: Block, home: Unit | None) -> Graph:
    """A call takes the place of the block's first output, and its results take the names of all."""
    b, outputs = Builder(), _outputs(block)
    own: list[Any] = [fresh() if term is None else term.node.target for term in outputs]
    targets = tuple(fresh() if name in unit.program.lengths else name for name in own)
    inputs = [_value(b, unit, value) for value in block.inputs]
    b.call(Callee(home), *inputs, into=targets[0] if isinstance(block.outputs, Term) else targets)
    for name, target in zip(own, targets, strict=True):
        if name != target:
            b.emit("ragged.rows", Ref(target), into=name)
    replaced = {term.node for term in outputs if term is not None}
    first = min(map(graph.nodes.index, replaced))
    rest = (node for node in graph.nodes[first:] if node not in replaced)
    return prune(graph.replace(nodes=(*graph.nodes[:first], *b.nodes, *rest)))


def _is_separable(graph: Graph, unit: Unit, block: Block) -> bool:
    """Whether the block is still there, its inputs are ready in time, and only its outputs are read."""
    if any(term is not None and term.node not in graph.nodes for term in (*_outputs(block), *block.inner)):
        return False
    known, inner = set(graph.inputs), {term.node for term in block.inner}
    for node in _replace(graph, unit, block, None).nodes:
        if node in inner or not known.issuperset(reads(node)):
            return False
        known.update(names(node.target))
    return True


def _hand_over(unit: Unit, home: Unit, tensors: set[Tensor]) -> None:
    """A block gathers tensors from many units. Those that would be left as second names for its weights go."""
    for _, owner in list(unit.walk()):  # children first
        if owner.layer is None:
            kept = owner.members.items()
            owner.members = {name: member for name, member in kept if member not in tensors and not _is_empty(member)}
    home.members = {tensor.name: tensor for tensor in sorted(tensors, key=lambda tensor: tensor.name)}


def _is_empty(member: Any) -> bool:
    return isinstance(member, Unit) and not (member.members or member.methods or member.layer)


def _skip_rows(graph: Graph) -> Graph:
    """Between two modules, sequences need not become rows and be packed again."""
    flow = Dataflow(graph)

    def rule(b: Builder, node: Node) -> Argument:
        source = flow.producer(node.args[0]) if node.op == "ragged.pack" else None
        while source is not None and source.op == "alias":
            source = flow.producer(source.args[0])
        return b.alias(source.args[0]) if source is not None and source.op == "ragged.rows" else KEEP

    return prune(rewrite(graph, rule))
