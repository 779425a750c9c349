"""Turns operators on stored weights into stock Flax layers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import Dataflow, arguments, is_constant, is_stored, prune
from converters.graph.layers import stored_like
from converters.graph.nodes import Argument, Callee, Graph, Node, Ref, Training
from converters.graph.placement import Placement
from converters.graph.units import Binding, Layer, Tensor, Unit
from converters.layers import ConvTranspose, Dropout, Embed, LayerNorm, PaddedConv, RMSNorm, TiedLinear
from converters.ops.arguments import per_axis
from converters.ops.convolution import margins
from converters.ops.padding import MODES
from converters.ops.registry import OPERATORS
from fusedops.kernels.convolution import convolve
from fusedops.kernels.linear import linear_dot_general


class Found(NamedTuple):
    layer: Layer
    x: Argument
    channel_axis: int | None = None


def _layer(cls: type, weight: Tensor, bias: Tensor | None, inputs_first: bool = False, /, **options: Any) -> Layer:
    bindings = [Binding("weight", weight, inputs_first=inputs_first)]
    if bias is not None:
        bindings.append(Binding("bias", bias))
    return Layer.of(cls, *bindings, **options, **stored_like(weight))


def _linear(x: Argument, weight: Tensor, bias: Tensor | None, inputs_first: bool = False) -> Found | None:
    if weight.array.ndim != 2:
        return None
    inputs, outputs = weight.array.shape if inputs_first else weight.array.T.shape
    if bias is not None and bias.array.shape != (outputs,):
        return None
    sizes = {"in_features": inputs, "out_features": outputs}
    return Found(_layer(nnx.Linear, weight, bias, inputs_first, **sizes, dot_general=linear_dot_general), x)


def _convolution(
    x: Argument, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int,
    transposed: bool = False, output_padding: Any = 0, **ignored: Any,
) -> Found | None:  # fmt: skip
    first, second, *window = weight.array.shape
    rank = len(window)
    pads = margins(window, padding, dilation, transposed, output_padding)
    options = {"kernel_size": tuple(window), "strides": per_axis(stride, rank)}
    options |= {"kernel_dilation": per_axis(dilation, rank)}
    if transposed:
        if groups != 1:
            return None
        sizes = {"in_features": first, "out_features": second}
        layer = _layer(ConvTranspose, weight, bias, **sizes, **options, padding=pads, transpose_kernel=True)
        return Found(layer, x, -rank - 1)
    sizes = {"in_features": second * groups, "out_features": first, "feature_group_count": groups}
    layer = _layer(nnx.Conv, weight, bias, **sizes, **options, padding=pads, conv_general_dilated=convolve)
    return Found(layer, x, -rank - 1)


def _embedding(weight: Tensor, indices: Argument, padding_idx: int, scale_grad_by_freq: bool, **_: Any) -> Found | None:
    if scale_grad_by_freq or weight.array.ndim != 2:
        return None
    rows, width = weight.array.shape
    padding = None if padding_idx < 0 else padding_idx
    return Found(_layer(Embed, weight, None, num_embeddings=rows, features=width, padding_idx=padding), indices)


def _norm(cls: type, weight: Tensor, bias: Tensor | None, eps: float, **options: Any) -> Layer:
    return _layer(cls, weight, bias, num_features=weight.array.size, epsilon=eps, use_fast_variance=False, **options)


def _layer_norm(x: Argument, weight: Tensor, bias: Tensor | None, eps: float, **_: Any) -> Found | None:
    return Found(_norm(LayerNorm, weight, bias, eps), x) if weight.array.ndim == 1 else None


def _rms_norm(x: Argument, weight: Tensor, eps: float | None, **_: Any) -> Found | None:
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    return Found(_norm(RMSNorm, weight, None, eps), x) if weight.array.ndim == 1 else None


def _group_norm(x: Argument, num_groups: int, weight: Tensor, bias: Tensor | None, eps: float, **_: Any) -> Found:
    return Found(_norm(nnx.GroupNorm, weight, bias, eps, num_groups=num_groups), x, 1)


def _instance_norm(x: Argument, weight: Tensor, bias: Tensor | None, eps: float, **rest: Any) -> Found | None:
    plain = rest["running_mean"] is None and rest["use_input_stats"] is True
    return Found(_norm(nnx.InstanceNorm, weight, bias, eps), x, 1) if plain else None


_RULES: dict[str, tuple[str, Callable[..., Found | None]]] = {
    "linear": ("linear", _linear),
    "fusedops.affine": ("linear", lambda **given: _linear(**given, inputs_first=True)),
    "embedding": ("embedding", _embedding),
    "layer_norm": ("norm", _layer_norm),
    "rms_norm": ("norm", _rms_norm),
    "group_norm": ("norm", _group_norm),
    "instance_norm": ("norm", _instance_norm),
    **dict.fromkeys(("convolution", "_convolution", "_convolution_mode"), ("conv", _convolution)),
    **{f"conv{rank}d": ("conv", _convolution) for rank in (1, 2, 3)},
    **{f"conv_transpose{n}d": ("conv", lambda **given: _convolution(**given, transposed=True)) for n in (1, 2, 3)},
}


_INPUTS = ("x", "indices", "normalized_shape")
"""The parameters that may be computed. A layer needs all others, apart from the weights, to be constants."""


def _with_margins(found: Found, pad: Sequence[Argument], mode: str) -> Found:
    """A convolution's `padding_mode` is a separate operator in the file."""
    margins = tuple(zip(pad[::2], pad[1::2], strict=True))[::-1]
    options = dict(found.layer.arguments) | {"margins": margins, "mode": MODES[mode]}
    return found._replace(layer=Layer.of(PaddedConv, *found.layer.bindings, **options))


def _tied_to_embedding(found: Found) -> Found:
    """An output layer that shares its weight with an embedding needs that weight in the embedding's layout."""
    options = {name: value for name, value in found.layer.arguments if name != "dot_general"}
    return found._replace(layer=Layer.of(TiedLinear, *found.layer.bindings, **options))


def recover_layers(graph: Graph, unit: Unit, placement: Placement) -> Graph:
    flow = Dataflow(graph)

    def rule(b: Builder, node: Node) -> Argument:
        if node.op in ("dropout", "dropout_") and isinstance(node.args[2], Training) and is_constant(node.args[1]):
            x, rate = node.args[:2]
            dropped = b.call(Callee(placement.dropout(unit, Layer.of(Dropout, rate=rate))), x)
            return dropped if node.op == "dropout" else b.copy_(x, dropped)
        if node.op not in _RULES:
            return KEEP
        name, find = _RULES[node.op]
        given = arguments(node)
        weights = OPERATORS[node.op].weights
        settings = [value for key, value in given.items() if key not in (*weights, *_INPUTS)]
        if not (given["weight"] and is_stored(*(given[key] for key in weights)) and is_constant(*settings)):
            return KEEP
        if (found := find(**given)) is None:
            return KEEP
        if unit.is_standard and found.layer.cls is nnx.Conv and (padding := flow.producer(found.x, "pad")):
            given = arguments(padding)
            if isinstance(given["x"], Ref) and is_constant(given["pad"]) and not given["value"]:
                found = _with_margins(found, given["pad"], given["mode"])._replace(x=given["x"])
        if found.layer.cls is nnx.Linear and placement.is_embedding_table(given["weight"]):
            if node.op != "linear":
                return KEEP
            found = _tied_to_embedding(found)
        if (home := placement.plain(unit, found.layer, name)) is None:
            return KEEP
        return b.call(Callee(home, channel_axis=found.channel_axis), found.x)

    return prune(rewrite(graph, rule, blocks=True))
