"""From graph to graph. A pass rewrites only what it has proved equal, and whatever it leaves still runs."""

import functools
from collections.abc import Callable, Mapping, Sequence

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.nodes import CACHED, Argument, Graph, Node
from converters.graph.placement import Placement
from converters.graph.provenance import AttentionCall
from converters.graph.units import Unit
from converters.ops.spelled_attention import SOFTMAXES
from converters.passes.attention import recover_attention
from converters.passes.attention.core import FUSED
from converters.passes.attention.fusing import fuse_attention
from converters.passes.attention.heads import without_repeated_heads
from converters.passes.attention.masks import recover_masks
from converters.passes.batchnorm import recover_batchnorm
from converters.passes.fluid import recover_fluid
from converters.passes.layers import recover_layers
from converters.passes.mmdnn import recover_mmdnn
from converters.passes.modes import set_norm_modes
from converters.passes.normal import normalize
from converters.passes.one_hot import check_one_hot
from converters.passes.outputs import Taps
from converters.passes.rates import with_rates_in_layers
from converters.passes.recurrent import recover_recurrent
from converters.passes.rounding import round_loose_weights
from converters.passes.spelled_out import as_one_operator
from converters.passes.stacks import recover_loops
from converters.passes.support import check_support
from converters.passes.tidy import tidy
from fusedops import MultiHeadAttention

Pass = Callable[..., Graph]
"""Takes a `graph`, its `unit` and the `placement`."""

_OPEN = ("by_mode", "loop", "cond")
"""The nodes in whose blocks patterns are looked for."""

FUSING: tuple[Pass, ...] = (recover_attention, recover_batchnorm, recover_recurrent, recover_fluid, recover_mmdnn)


def run_passes(root: Unit, *, outputs: str | Sequence[str] | None, fuse: bool, static_batchnorm: bool) -> None:
    placement = Placement(root)
    taps = None if outputs is None else Taps(root, outputs)
    if taps:
        taps.insert()
    set_norm_modes(root, static_batchnorm)
    hoisted: dict[Unit, Mapping[str, Graph]] = {}
    for unit in _callees_first(root):
        for name, graph in unit.methods.items():
            unit.methods[name] = _in_blocks(tidy, _inline(graph, hoisted))
            if unit is not root:
                unit.methods[name] = as_one_operator(unit.methods[name], unit)
        for step in (*(FUSING if fuse else ()), recover_layers):
            for name, graph in unit.methods.items():
                unit.methods[name] = _in_blocks(functools.partial(step, unit=unit, placement=placement), graph)
        if unit.layer is not None:
            # The unit is now the layer itself. What else its code did, such as making a zero state, its callers do.
            hoisted[unit], unit.methods = unit.methods, {}
    if taps:
        taps.finish()
    for unit in root.units():
        unit.methods = {name: check_one_hot(round_loose_weights(graph)) for name, graph in unit.methods.items()}
    check_support(root)
    normalize(root)
    if fuse:
        _fuse_other_attention(root)
    for unit in root.units():
        unit.methods = {name: with_rates_in_layers(graph, unit) for name, graph in unit.methods.items()}
    recover_loops(root)


def with_explicit_attention(graph: Graph, unit: Unit) -> Graph:
    """The masks come first, since their code may read the scores for their shape."""
    return _in_blocks(lambda block: fuse_attention(recover_masks(block), unit), graph)


def _fuse_other_attention(root: Unit) -> None:
    nodes = (node for unit in root.units() for graph in unit.methods.values() for node in graph.walk())
    has_layers = any(unit.layer and unit.layer.cls is MultiHeadAttention for unit in root.units())
    may_attend = has_layers or any(node.op in (FUSED, *SOFTMAXES) for node in nodes)
    for unit in root.units() if may_attend else ():
        for name, graph in unit.methods.items():
            explicit = graph if name.startswith(CACHED) else with_explicit_attention(graph, unit)
            unit.methods[name] = _in_blocks(functools.partial(without_repeated_heads, shapes=unit.shapes), explicit)
    calls = []
    for path, unit in root.walk():
        is_layer = unit.layer is not None and unit.layer.cls is MultiHeadAttention
        calls += [
            AttentionCall(".".join(path), *call) for call in ([("layer", "")] if is_layer else unit.attention.calls)
        ]
    assert root.source is not None
    root.source = root.source.with_notes(attention=tuple(calls))


def _in_blocks(step: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """Applies `step` to a graph and to each block in it, since patterns match only straight-line code."""

    def visit(argument: Argument) -> Argument:
        return _in_blocks(step, argument) if isinstance(argument, Graph) else argument

    nodes = (node.replace(args=tuple(map(visit, node.args))) if node.op in _OPEN else node for node in graph.nodes)
    return step(graph.replace(nodes=tuple(nodes)))


def _callees_first(root: Unit) -> list[Unit]:
    """A module may call one that it does not own, which the order of the tree would put too late."""
    started, order = set[Unit](), list[Unit]()

    def visit(unit: Unit) -> None:
        if unit not in started:
            started.add(unit)
            for other in (*unit.children.values(), *(callee.module for callee in unit.calls())):
                visit(other)
            order.append(unit)

    visit(root)
    return order


def _inline(graph: Graph, hoisted: Mapping[Unit, Mapping[str, Graph]]) -> Graph:
    def rule(b: Builder, node: Node) -> Argument:
        method = hoisted.get(node.args[0].module, {}).get(node.args[0].method) if node.op == "call" else None
        return KEEP if method is None else b.inline(method, node.args[1:], node.kwargs)

    return rewrite(graph, rule, blocks=True)
