"""Reductions, running totals and sorting."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from converters.export.onnx.builder import Builder, Operand, integers, working_dtype
from converters.export.onnx.lowering.interpreter import lower_function, rule
from converters.export.onnx.sizes import Size
from converters.export.onnx.tensors import Tensor, dense

_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}


def _ordered(b: Builder, x: Tensor, axes: Sequence[int] | None = None) -> Operand:
    """ONNX does not order booleans."""
    return b.cast(dense(b, x, axes), np.int64) if x.dtype == bool else dense(b, x, axes)


def _reduced(y: Operand, result: Any, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`y` has kept the reduced axes, so that a result which is broadcast back needs no reshaping."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return Tensor.of(y, result, [kept.index(axis) if axis in kept else None for axis in x.layout])


def reduce(op: str, b: Builder, result: Any, x: Tensor, *, axes: Sequence[int], **ignored: Any) -> Tensor:
    if not axes:
        return x
    y: Operand = b.op(op, _ordered(b, x, x.layout), integers(*map(x.layout.index, axes)))
    if x.dtype == bool:
        y = b.op("Greater", y, np.array(0, np.int64))
    elif op in ("ReduceMax", "ReduceMin") and jnp.issubdtype(x.dtype, jnp.floating):
        # onnxruntime skips a NaN. A sum of magnitudes is NaN only if one of them is.
        total = b.op("ReduceL1", dense(b, x, x.layout), integers(*map(x.layout.index, axes)))
        y = b.op("Where", b.op("IsNaN", total), total, y)
    return _reduced(y, result, x, axes)


def _reduce_booleans(op: str, b: Builder, result: Any, x: Tensor, **params: Any) -> Tensor:
    if x.dtype != bool:
        raise NotImplementedError("a bitwise reduction")
    return reduce(op, b, result, x, **params)


for _name, _op in _REDUCTIONS.items():
    rule(f"reduce_{_name}")(functools.partial(_reduce_booleans if _name in ("or", "and") else reduce, f"Reduce{_op}"))


def _position(op: str, b: Builder, result: Any, x: Tensor, *, axes: Sequence[int], **ignored: Any) -> Tensor:
    values = _ordered(b, x, x.layout)
    if jnp.issubdtype(x.dtype, jnp.floating):  # a NaN wins, where onnxruntime skips it
        extreme = np.array(np.inf if op == "ArgMax" else -np.inf, working_dtype(x.dtype))
        values = b.op("Where", b.op("IsNaN", values), extreme, values)
    return _reduced(b.op(op, values, axis=x.layout.index(axes[0])), result, x, axes)


rule("argmax")(functools.partial(_position, "ArgMax"))
rule("argmin")(functools.partial(_position, "ArgMin"))


@rule("cumsum")
def running_sum(b: Builder, result: Any, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    y = b.op("CumSum", dense(b, x, x.layout), np.array(x.layout.index(axis), np.int64), reverse=int(reverse))
    return Tensor.of(y, result, x.layout)


def _running(combine: Callable[..., Any], b: Builder, result: Any, x: Tensor, *, axis: int, reverse: bool) -> Any:
    def step(state: tuple, row: jax.Array) -> tuple[tuple, jax.Array]:
        is_first, total = state
        total = jnp.where(is_first, row, combine(total, row))
        return (False, total), total

    def run(x: jax.Array) -> jax.Array:
        rows = jnp.moveaxis(x, axis, 0)
        _, totals = lax.scan(step, (True, jnp.zeros(rows.shape[1:], x.dtype)), rows, reverse=reverse)
        return jnp.moveaxis(totals, 0, axis)

    return lower_function(b, run, x)


_RUNNING = {"cumprod": jnp.multiply, "cummax": jnp.maximum, "cummin": jnp.minimum, "cumlogsumexp": jnp.logaddexp}
for _name, _combine in _RUNNING.items():
    rule(_name)(functools.partial(_running, _combine))


@rule("top_k")
def top_k(b: Builder, results: Any, x: Tensor, *, k: Size, axis: int = -1, **ignored: Any) -> list[Tensor]:
    found = b.ops("TopK", 2, dense(b, x, x.layout), b.sizes([k]), axis=x.layout.index(axis % x.ndim))
    return [Tensor.of(value, result, x.layout) for value, result in zip(found, results, strict=True)]


@rule("sort")
def sort(b: Builder, results: Any, *operands: Tensor, dimension: int, num_keys: int, **ignored: Any) -> Any:
    """`TopK` is stable, so several keys are sorted by one after another, from the last."""
    length = b.sizes([operands[0].shape[dimension]])
    for key in reversed(range(num_keys)):
        _, order = b.ops("TopK", 2, _ordered(b, operands[key]), length, axis=dimension, largest=0)
        operands = tuple(Tensor.of(b.op("GatherElements", dense(b, x), order, axis=dimension), x) for x in operands)
    return operands
