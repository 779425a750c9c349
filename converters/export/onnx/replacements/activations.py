"""Activations and means that ONNX has as one operator, and JAX as several."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from converters.export.onnx.builder import Builder, Operand, integers
from converters.export.onnx.node import node, write_nodes
from converters.export.onnx.replacements.registry import is_traced_float, replaces
from converters.ops.arguments import Ints, axes_of


def _activation(op: str, x: Array, *bounds: Any, **attributes: Any) -> Any:
    if not is_traced_float(x) or not all(
        isinstance(value, int | float | str) for value in (*bounds, *attributes.values())
    ):
        return NotImplemented
    scalars = [jnp.array(bound, x.dtype) for bound in bounds]
    return node(op, x, *scalars, is_elementwise=True, **attributes)


replaces("hardswish")(functools.partial(_activation, "HardSwish"))
replaces("hardsigmoid")(functools.partial(_activation, "HardSigmoid", alpha=1 / 6, beta=0.5))


@replaces("hardtanh")
def hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Any:
    return _activation("Clip", x, min_val, max_val)


@replaces("relu6")
def relu6(x: Array) -> Any:
    return hardtanh(x, 0, 6)


@replaces("leaky_relu")
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Any:
    return _activation("LeakyRelu", x, alpha=negative_slope * 1.0)


@replaces("gelu", since=20)
def gelu(x: Array, *, approximate: str = "none") -> Any:
    return _activation("Gelu", x, approximate=approximate)


@replaces("gelu")
def gelu_by_erf(x: Array, *, approximate: str = "none") -> Any:
    """The order of steps that runtimes recognise."""
    if approximate != "none" or not is_traced_float(x):
        return NotImplemented
    return x * (lax.erf(x / math.sqrt(2)) + 1) * 0.5


def _softmax(op: str, x: Array, dim: int, dtype: Any = None) -> Any:
    if not is_traced_float(x) or x.ndim == 0 or dtype not in (None, False):
        return NotImplemented
    return node(op, x, axis=dim)


replaces("softmax", "_softmax")(functools.partial(_softmax, "Softmax"))
replaces("log_softmax", "_log_softmax")(functools.partial(_softmax, "LogSoftmax"))


@replaces("mean")
def mean(x: Array, dim: Ints | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not is_traced_float(x) or x.ndim == 0 or dtype is not None:
        return NotImplemented
    axes = axes_of(x, dim)

    def write(b: Builder, x: Operand) -> list[Operand]:
        return [b.op("ReduceMean", x, integers(*axes))]

    (y,) = write_nodes(write, x, shapes=[tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))])
    return y if keepdim else y.squeeze(axes)
