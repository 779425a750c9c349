"""A cell's scan as ONNX's `LSTM`, `GRU` or `RNN`. One that those cannot express stays a loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from converters.export.onnx.builder import Builder, Operand
from converters.export.onnx.node import write_nodes
from converters.export.onnx.replacements.registry import check_equal, replaces
from converters.ops.arguments import is_symbolic
from fusedops.kernels import cells, fluid
from fusedops.kernels.scan import Live, Sequences, Weights, scan
from fusedops.kernels.topk import topk_sums

GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}
"""Which of our gates ONNX has in each place: i, o, f, g of our i, f, g, o; and z, r, n of our r, z, n."""


class Operator(NamedTuple):
    name: str
    gates: Sequence[int]
    """Which of the cell's gates ONNX has in each place."""
    weights: Weights
    attributes: dict[str, Any]
    negates_update: bool = False
    """Whether the cell's update gate weighs the candidate, where ONNX's weighs the old state."""
    peepholes: Array | None = None


def _with_candidate(weights: Weights, kernel: Array, bias: Array | None = None) -> Weights:
    """A cell that resets first holds the candidate's part of the hidden weights itself."""
    bias_hh = None if bias is None or weights.bias_hh is None else jnp.concatenate([weights.bias_hh, bias])
    return weights._replace(kernel_hh=jnp.concatenate([weights.kernel_hh, kernel], 1), bias_hh=bias_hh)


def _operator(cell: cells.Cell, weights: Weights) -> Operator | None:
    match cell:
        case cells.LSTMCell(projection=None):
            return Operator("LSTM", GATES["LSTM"], weights, {})
        case cells.GRUCell():
            return Operator("GRU", [cell.order[gate] for gate in GATES["GRU"]], weights, {"linear_before_reset": 1})
        case cells.ResetFirstGRUCell():
            return Operator("GRU", GATES["GRU"], _with_candidate(weights, cell.kernel, cell.bias), {})
        case cells.SimpleCell():
            return Operator("RNN", GATES["RNN"], weights, {"activations": [cell.activation.title()]})
        case fluid.FluidGRUCell() if "identity" not in cell.activations:
            attributes = {"activations": [name.title() for name in cell.activations]}
            if cell.origin_mode or cell.activations[0] == "sigmoid":  # sigmoid(-x) is 1 - sigmoid(x)
                return Operator(
                    "GRU", (0, 1, 2), _with_candidate(weights, cell.kernel), attributes, not cell.origin_mode
                )
        case fluid.FluidLSTMCell(shows_cell=False) if "identity" not in cell.activations:
            attributes = {"activations": [name.title() for name in cell.activations]}
            peepholes = None if cell.peepholes is None else cell.peepholes[np.array([0, 2, 1])].reshape(1, -1)
            return Operator("LSTM", (1, 3, 2, 0), weights, attributes, peepholes=peepholes)
    return None


def _onnx_weights(operator: Operator, dtype: Any) -> list[Array]:
    """`W`, `R` and `B`."""
    kernel_ih, kernel_hh, *biases = operator.weights
    width = kernel_hh.shape[1]

    def by_gate(array: Array) -> Array:
        gates = jnp.split(array.T.astype(dtype), len(operator.gates))
        first, *rest = (gates[place] for place in operator.gates)
        return jnp.concatenate([-first if operator.negates_update else first, *rest])[None]

    if kernel_ih is None:  # the inputs have been multiplied already
        kernel_ih = jnp.asarray(np.eye(width, dtype=np.float32))
    bias = jnp.concatenate([by_gate(jnp.zeros(width) if part is None else part) for part in biases], 1)
    return [by_gate(kernel_ih), by_gate(kernel_hh), bias]


@replaces(scan)
def recurrence(
    cell: cells.Cell, weights: Weights, x: Sequences, carry: cells.Carry, live: Live = None, *, reverse: bool = False,
    **ignored: Any,
) -> Any:  # fmt: skip
    operator = _operator(cell, weights)
    if operator is None or x.size == 0 or x.dtype == jnp.float64:
        return NotImplemented
    (steps, batch, _), hidden = x.shape, weights.kernel_hh.shape[0]
    input_weights, *other_weights = _onnx_weights(operator, x.dtype)
    check_equal(x.shape[2], input_weights.shape[2])
    initial = [jnp.broadcast_to(part.astype(x.dtype), (1, batch, hidden)) for part in carry]
    lengths = None if live is None else jnp.broadcast_to(live.sum((0, 2)), (batch,))
    peepholes = [] if operator.peepholes is None else [operator.peepholes]
    attributes = operator.attributes | {"hidden_size": hidden, "direction": "reverse" if reverse else "forward"}

    def write(b: Builder, x: Operand, w: Operand, r: Operand, bias: Operand, *rest: Operand) -> Sequence[Operand]:
        counts = None if lengths is None else b.cast(rest[-1], np.int32)
        optional = rest if lengths is None else rest[:-1]
        return b.ops(operator.name, 1 + len(carry), x, w, r, bias, counts, *optional, **attributes)

    operands = [x, input_weights, *other_weights, *initial, *peepholes, *([] if lengths is None else [lengths])]
    outputs, *final = write_nodes(write, *operands, shapes=[(steps, 1, batch, hidden), *(h.shape for h in initial)])
    if lengths is not None:  # a sequence of length 0 keeps its initial state, where onnxruntime gives zeros
        final = [jnp.where(lengths[None, :, None] > 0, new, old) for new, old in zip(final, initial, strict=True)]
    return outputs.squeeze(1), tuple(part.squeeze(0) for part in final)


@replaces(topk_sums)
def sums_of_largest(x: Float[Array, "size *rows"], topks: tuple[int, ...]) -> Array:
    """The kernel is an insertion sort, which would be a loop."""
    most, rows = max(topks), jnp.moveaxis(x, 0, -1)
    if is_symbolic(x.shape[0]) or x.shape[0] < most:
        rows = jnp.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, most)], constant_values=-jnp.inf)
    best = lax.top_k(rows, most)[0]
    is_summed = np.arange(most)[:, None] < np.array([topks])
    return jnp.moveaxis(jnp.tensordot(jnp.where(best == -jnp.inf, 0, best), is_summed.astype(x.dtype), 1), -1, 0)
