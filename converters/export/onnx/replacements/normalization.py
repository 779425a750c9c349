"""ONNX's own norms, for our kernels, the graph's operators and Flax's layers."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from converters.export.onnx.node import node
from converters.export.onnx.replacements.registry import check_equal, is_traced_float, replaces
from converters.ops.arguments import along, is_symbolic
from fusedops.kernels import normalization
from fusedops.layers import RMSNorm, is_over_last_axis


def _affine(x: Array, scale: Array | None, bias: Array | None, shape: Sequence[int]) -> tuple[Array, Array]:
    scale = jnp.ones(shape) if scale is None else scale
    bias = jnp.zeros(shape) if bias is None else bias
    check_equal(tuple(shape), scale.shape, bias.shape)
    return scale.astype(x.dtype), bias.astype(x.dtype)


@replaces(normalization.static_batch_norm)
def batch_norm(
    x: Array, scale: Array | None, bias: Array | None, mean: Array, variance: Array, epsilon: float, axis: int
) -> Any:
    if x.ndim < 2:
        return NotImplemented
    check_equal((x.shape[axis],), mean.shape, variance.shape)
    statistics = mean.astype(x.dtype), variance.astype(x.dtype)
    channels_first = jnp.moveaxis(x, axis, 1)
    y = node(
        "BatchNormalization", channels_first, *_affine(x, scale, bias, mean.shape), *statistics, epsilon=float(epsilon)
    )
    return jnp.moveaxis(y, 1, axis)


@replaces("layer_norm", since=17)
def layer_norm(
    x: Array, normalized_shape: Sequence[int], weight: Array | None = None, bias: Array | None = None,
    eps: float = 1e-5, cudnn_enable: bool = True,
) -> Any:  # fmt: skip
    if not is_traced_float(x):
        return NotImplemented
    axis = -len(normalized_shape)
    check_equal(tuple(normalized_shape), x.shape[axis:])
    return node("LayerNormalization", x, *_affine(x, weight, bias, x.shape[axis:]), axis=axis, epsilon=float(eps))


@replaces(normalization.layer_norm, since=17)
def last_axis_norm(x: Array, scale: Array | None, bias: Array | None, epsilon: float) -> Any:
    return layer_norm(x, x.shape[-1:], scale, bias, epsilon)


@replaces("rms_norm", since=23)
def rms_norm(x: Array, normalized_shape: Sequence[int], weight: Array | None = None, eps: float | None = None) -> Any:
    if not is_traced_float(x) or eps is None:
        return NotImplemented
    axis = -len(normalized_shape)
    return node("RMSNormalization", x, _affine(x, weight, None, x.shape[axis:])[0], axis=axis, epsilon=float(eps))


@replaces("group_norm")
def group_norm(
    x: Array, num_groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:  # fmt: skip
    """As an instance norm of the groups, which runtimes have a kernel for and `GroupNormalization` expands to."""
    if not is_traced_float(x) or x.ndim < 3 or is_symbolic(num_groups):
        return NotImplemented
    if num_groups == x.shape[1]:
        return node("InstanceNormalization", x, *_affine(x, weight, bias, [num_groups]), epsilon=float(eps))
    groups = x.reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    y = group_norm(groups, num_groups, eps=eps).reshape(x.shape)
    y = y if weight is None else y * along(weight.astype(x.dtype), 1, x)
    return y if bias is None else y + along(bias.astype(x.dtype), 1, x)


@replaces("instance_norm")
def instance_norm(
    x: Array, weight: Array | None, bias: Array | None, running_mean: Array | None, running_var: Array | None,
    use_input_stats: bool, momentum: float, eps: float, cudnn_enabled: bool = True,
) -> Any:  # fmt: skip
    return group_norm(x, x.shape[1], weight, bias, eps) if running_mean is None else NotImplemented


def _promoted(layer: Any, x: Array, *names: str) -> Sequence[Any]:
    """The input and the layer's Variables of those names, in the dtype that it computes in."""
    variables = [getattr(layer, name) for name in names]
    arrays = [None if variable is None else variable.get_value() for variable in variables]
    return layer.promote_dtype((x, *arrays), dtype=layer.dtype)


@replaces(nnx.LayerNorm, since=17)
def flax_layer_norm(layer: nnx.LayerNorm, x: Array) -> Any:
    if not is_over_last_axis(layer, x):
        return NotImplemented
    x, scale, bias = _promoted(layer, x, "scale", "bias")
    return last_axis_norm(x, scale, bias, layer.epsilon)


@replaces(nnx.RMSNorm, RMSNorm, since=23)
def flax_rms_norm(layer: nnx.RMSNorm, x: Array) -> Any:
    if not is_over_last_axis(layer, x):
        return NotImplemented
    x, scale = _promoted(layer, x, "scale")
    return rms_norm(x, x.shape[-1:], scale, layer.epsilon)


@replaces(nnx.BatchNorm)
def flax_batch_norm(layer: nnx.BatchNorm, x: Array) -> Any:
    if not isinstance(layer.axis, int) or x.shape[layer.axis] != layer.num_features:
        return NotImplemented
    x, scale, bias, mean, variance = _promoted(layer, x, "scale", "bias", "mean", "var")
    return batch_norm(x, scale, bias, mean, variance, layer.epsilon, layer.axis)


def _channels_last_group_norm(layer: Any, x: Array, groups: int, channels: int) -> Any:
    if x.ndim < 3 or x.shape[-1] != channels or layer.axis_name is not None:
        return NotImplemented
    x, scale, bias = _promoted(layer, x, "scale", "bias")
    y = group_norm(jnp.moveaxis(x, -1, 1), groups, scale, bias, layer.epsilon)
    return y if y is NotImplemented else jnp.moveaxis(y, 1, -1)


@replaces(nnx.GroupNorm)
def flax_group_norm(layer: nnx.GroupNorm, x: Array) -> Any:
    if layer.reduction_axes is not None:
        return NotImplemented
    return _channels_last_group_norm(layer, x, layer.num_groups, layer.num_groups * layer.group_size)


@replaces(nnx.InstanceNorm)
def flax_instance_norm(layer: nnx.InstanceNorm, x: Array) -> Any:
    if layer.feature_axes != -1:
        return NotImplemented
    return _channels_last_group_norm(layer, x, layer.num_features, layer.num_features)
