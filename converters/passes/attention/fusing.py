"""Replaces the attention that did not become a layer by one `fusedops.attention` node. Its layers keep their paths."""

import itertools

from converters.graph.builder import Builder, fresh
from converters.graph.dataflow import Dataflow, arguments, number, only_rearranges, prune
from converters.graph.nodes import Argument, Graph, Node, Ref, reads
from converters.graph.units import Tensor, Unit
from converters.ops.registry import pure_form
from converters.ops.spelled_attention import MATMUL, RESHAPES, SOFTMAXES
from converters.passes.attention.core import (
    CASTS,
    FUSED,
    PRODUCTS,
    Core,
    Mismatch,
    cores_around,
    data_users,
    inner_node,
    is_dropout,
    is_product,
    operand,
    require,
)
from converters.passes.normal.kinds import may_write

_UNKNOWN_STEP = "the scores go through an operator that the kernel does not have"


def fuse_attention(graph: Graph, unit: Unit) -> Graph:
    """Also notes on `unit` how far each call was fused."""
    for node in (node for node in graph.nodes if inner_node(node).op in (*SOFTMAXES, FUSED)):
        flow = Dataflow(graph)
        reason = unit.attention.why_no_layer.get(node.target, "its softmax is a module of its own")
        try:
            graph = graph if node.op == FUSED else _fused_around(flow, node, unit)
            unit.attention.calls.append(("kernel", reason))
        except Mismatch as mismatch:
            if _follows_product(flow, operand(node)) and _reaches_product(flow, node):
                unit.attention.calls.append(("none", str(mismatch)))
    return graph


def _follows_product(flow: Dataflow, value: Argument, depth: int = 0) -> bool:
    if (node := flow.producer(value)) is None or depth > 8:
        return False
    return is_product(node) or (node.op != "call" and any(_follows_product(flow, x, depth + 1) for x in node.args))


def _reaches_product(flow: Dataflow, node: Node, depth: int = 0) -> bool:
    users = data_users(flow, node) if depth < 5 else ()
    return any(inner_node(user).op in PRODUCTS or _reaches_product(flow, user, depth + 1) for user in users)


def _fused_around(flow: Dataflow, softmax: Node, unit: Unit) -> Graph:
    reasons = []
    for core in cores_around(flow, softmax):
        try:
            return _fused(flow, core, softmax, unit)
        except Mismatch as mismatch:
            reasons.append(mismatch)
    raise reasons[0]


def _fused(flow: Dataflow, core: Core, softmax: Node, unit: Unit) -> Graph:
    chain, weights = [core.first, *core.middle], core.middle[-1]
    for node in chain[: chain.index(softmax)]:
        require(
            len(data_users(flow, node)) == 1 and node.target not in flow.returned, "other code reads the scores too"
        )
    # The new node reads all its operands at one time.
    harmless = [node for node in flow.graph.nodes if node.op == "call" and not may_write(node)]
    is_undisturbed = not flow.writes_between(core.first, core.second, [*chain, *harmless])
    require(is_undisturbed, "other code writes to a tensor between its products")

    b = Builder()
    query, key, options, steps = _first_product(b, flow, core.first, unit)
    for before, node in itertools.pairwise(chain):
        steps += _steps(b, flow, node, Ref(str(before.target)))
    if "call" in (core.first.op, core.second.op):
        options["products"] = tuple(x.args[0] if x.op == "call" else MATMUL for x in (core.first, core.second))

    # It stands as early as it can, so that the other readers of the weights come after it and can take them from it.
    makers = [weights, *filter(None, (flow.producer(Ref(name)) for name in reads(core.second)))]
    last_maker = max(makers, key=flow.position.__getitem__)
    gives_weights = all(flow.position[user] > flow.position[last_maker] for user in flow.users(weights))
    value, order = _second_product(b, core.second, Ref(str(weights.target)))
    targets = fresh() if order else core.second.target, weights.target if gives_weights else fresh()
    output, _ = b.emit("fusedops.attention", query, key, value, tuple(steps), **options, into=targets)
    if order:
        b.permute(output, order, into=core.second.target)

    nodes = list(flow.graph.nodes)
    after = flow.position[last_maker] + 1
    nodes[after:after] = b.nodes
    replaced = (core.second, weights) if gives_weights else (core.second,)
    graph = prune(flow.graph.replace(nodes=tuple(node for node in nodes if node not in replaced)), chain)
    # A second dropout would draw another mask.
    require(not any(map(is_dropout, set(chain).intersection(graph.nodes))), "other code reads the weights too early")
    return graph


def _first_product(b: Builder, flow: Dataflow, node: Node, unit: Unit) -> tuple[Argument, Argument, dict, list]:
    """The query, the key, the options that describe those, and the steps that the product has built in."""
    if node.op == "einsum":
        (left, right, output), (query, key) = _letters(node), node.args[1]
        depth = "".join(set(left) - set(output))
        require(len(depth) == 1, _UNKNOWN_STEP)
        query = _arranged(b, query, left, output[:-1] + depth)
        return query, _arranged(b, key, right, output[:-2] + output[-1:] + depth), {}, []

    steps: list[Argument] = []
    if node.op == "baddbmm":
        bias, query, key, beta, alpha = arguments(node).values()
        steps = [("mul", alpha)] if beta == 0 else [("mul", alpha), ("add", bias, beta)]
    else:
        query, key = node.args[-2:]
    if turn := flow.producer(key, "transpose", "mT"):
        rank = len(unit.shapes.get(key.name, ()))
        if turn.op == "mT" or {axis - rank if axis in range(rank) else axis for axis in turn.args[1:]} == {-1, -2}:
            return query, turn.args[0], {}, steps
    return query, key, {"transposes_key": False}, steps


def _second_product(b: Builder, node: Node, weights: Ref) -> tuple[Argument, tuple[int, ...] | None]:
    """The value, and the order of the result's axes if that is not the usual one."""
    if node.op != "einsum":
        require(node.args[-1] != weights, _UNKNOWN_STEP)
        return node.args[-1], None
    (left, right, output), (first, value) = _letters(node), node.args[1]
    width = "".join(set(right) - set(left))
    usual = left[:-1] + width
    require(first == weights != value and len(width) == 1 and sorted(usual) == sorted(output), _UNKNOWN_STEP)
    order = None if usual == output else tuple(map(usual.index, output))
    return _arranged(b, value, right, left[:-2] + left[-1] + width), order


def _letters(einsum: Node) -> list[str]:
    require(isinstance(einsum.args[0], str) and isinstance(einsum.args[1], tuple), _UNKNOWN_STEP)
    terms = einsum.args[0].replace(" ", "").replace("->", ",").split(",")
    are_plain = all(term.isalpha() and len(set(term)) == len(term) > 1 for term in terms)
    require(are_plain and len(terms) == 3 and len(einsum.args[1]) == 2, _UNKNOWN_STEP)
    return terms


def _arranged(b: Builder, x: Argument, letters: str, wanted: str) -> Argument:
    require(sorted(letters) == sorted(wanted), _UNKNOWN_STEP)
    return x if letters == wanted else b.permute(x, tuple(map(letters.index, wanted)))


def _steps(b: Builder, flow: Dataflow, node: Node, scores: Ref) -> list[Argument]:
    """What the node does to the scores, for `fusedops.attention`. That computes in float32, so a cast is no step."""
    op = pure_form(node.op)
    if op in (*CASTS, "contiguous"):
        return []
    if op == "call":
        return [node.args[0]]
    require(isinstance(node.target, str) and "out" not in node.kwargs, _UNKNOWN_STEP)
    given = list(arguments(node).values())
    given.remove(scores)
    if op == "dropout":
        return [("drop", b.emit("fusedops.draw_dropout", *given[:2]))]
    if op in (*SOFTMAXES, "tanh"):
        return [("softmax" if op == "_softmax" else op, *given[:1])]
    if op in RESHAPES:
        return [(op, *given)]
    if op in ("masked_fill", "where"):
        mask, value = given
        if (expansion := flow.producer(mask, "expand_as")) and expansion.args[1] == scores:
            mask = expansion.args[0]
        return [("keep" if op == "where" and node.args[1] == scores else "hide", mask, value)]
    if op in ("add", "sub"):
        other, alpha = given[0], number(given[1])
        require(alpha == 1 or (alpha is not None and node.args[0] == scores), _UNKNOWN_STEP)
        factor = alpha if op == "add" else -alpha  # type: ignore[operator]
        return [("add", other) if factor == 1 else ("add", other, factor)]
    is_scaling = op in ("mul", "div", "true_divide") and not any(isinstance(mode, str) for mode in given[1:])
    require(is_scaling and not _is_stored_mask(flow, given[0]), _UNKNOWN_STEP)
    return [("mul" if op == "mul" else "div", given[0])]


def _is_stored_mask(flow: Dataflow, value: Argument) -> bool:
    """Its values cannot be known to be zeros and ones."""
    while (node := flow.producer(value)) and only_rearranges(node):
        value = node.args[0]
    return isinstance(value, Tensor) and value.array.shape[-1:] not in ((), (1,))
