"""Spells out PyTorch's fast paths for attention, which have no gradients, in the operators of its slow ones."""

import math

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.nodes import Argument, Items, Node
from converters.graph.units import Unit


def _attention(
    b: Builder, query: Argument, key: Argument, value: Argument, width: int, heads: int, in_weight: Argument,
    in_bias: Argument, out_weight: Argument, out_bias: Argument, mask: Argument = None, need_weights: bool = True,
    average_attn_weights: bool = True, mask_type: int | None = None,
) -> tuple[Argument, Argument]:  # fmt: skip
    hidden = None if mask is None else b.ne(mask, 0)  # the fast path reads even a float mask so
    if mask is not None and mask_type == 1:  # [batch, keys]
        hidden = b.unsqueeze(b.unsqueeze(hidden, 1), 1)
    projections = zip((query, key, value), b.chunk(in_weight, 3, into=3), b.chunk(in_bias, 3, into=3), strict=True)
    q, k, v = (b.transpose(b.unflatten(b.linear(*each), 2, Items((heads, -1))), 1, 2) for each in projections)
    scores = b.matmul(b.mul(q, (width // heads) ** -0.5), b.transpose(k, 2, 3))
    weights = b.softmax(scores if hidden is None else b.masked_fill(scores, hidden, -math.inf), 3)
    output = b.linear(b.flatten(b.transpose(b.matmul(weights, v), 1, 2), 2), out_weight, out_bias)
    return output, None if not need_weights else b.mean(weights, 1) if average_attn_weights else weights


def _encoder_layer(
    b: Builder, x: Argument, width: int, heads: int, *rest: Argument, mask: Argument = None, mask_type: Argument = None
) -> Argument:
    attention, (use_gelu, norm_first, eps), norms, linears = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], mask, mask_type)[:2] if len(rest) != 16 else (rest[15], mask_type)

    def attend(x: Argument) -> Argument:
        return _attention(b, x, x, x, width, heads, *attention, mask, False, True, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Argument) -> Argument:
        return b.linear(b.emit("gelu" if use_gelu else "relu", b.linear(x, *linears[:2])), *linears[2:])

    for block, norm in ((attend, norms[:2]), (feed_forward, norms[2:])):
        x = b.add(x, block(b.layer_norm(x, Items((width,)), *norm, eps) if norm_first else x))
        x = x if norm_first else b.layer_norm(x, Items((width,)), *norm, eps)
    return x


def expand_native(root: Unit) -> None:
    graphs = [graph for unit in root.units() for graph in unit.methods.values()]
    has_nested = any(node.op == "_nested_tensor_from_mask" for graph in graphs for node in graph.nodes)

    def rule(b: Builder, node: Node) -> Argument:
        if node.op == "_native_multi_head_attention":
            return _attention(b, *node.args, **node.kwargs)
        if node.op != "_transformer_encoder_layer_fwd":
            return KEEP
        if not has_nested or any(mask is not None for mask in (*node.args[18:19], node.kwargs.get("mask"))):
            return _encoder_layer(b, *node.args, **node.kwargs)
        values, padding = b.emit("fusedops.unnest", node.args[0], into=2)
        output = _encoder_layer(b, values, *node.args[1:18], mask=padding, mask_type=1)
        return b.emit("fusedops.nest_like", output, node.args[0])

    for unit in root.units():
        unit.methods = {name: rewrite(graph, rule) for name, graph in unit.methods.items()}
