"""Recurrent layers and cells as functions, on the scan and the cells that the modules use."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from converters.errors import ConversionError
from converters.ops.products import linear
from converters.ops.registry import operator
from converters.ops.training import Rng, dropout
from fusedops.kernels import cells
from fusedops.kernels.scan import Weights, scan

CELLS = {
    "lstm": cells.LSTMCell(),
    "gru": cells.GRUCell(),
    "rnn_tanh": cells.SimpleCell("tanh"),
    "rnn_relu": cells.SimpleCell("relu"),
}


def _layers(
    cell: cells.Cell,
    x: Float[Array, "_ _ inputs"],
    hx: Array | Sequence[Array] | None,
    params: Sequence[Array],
    has_biases: bool,
    num_layers: int,
    p: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    lengths: Int[Array, " batch"] | None = None,
    rng: Rng,
) -> tuple[Array, ...]:
    """`params` holds for each cell the two matrices, the two biases if any, and the projection if any."""
    if not isinstance(has_biases, bool):
        raise ConversionError("packed sequences are not supported; write the model in Flax and use `load_weights`")
    x = jnp.asarray(x.swapaxes(0, 1) if batch_first else x, jnp.result_type(x, params[0]))
    states = hx if isinstance(hx, list | tuple) else [hx]
    live = None if lengths is None else jnp.arange(len(x))[:, None, None] < lengths.reshape(1, -1, 1)
    directions, precision, finals = 1 + bidirectional, jax.config.values["jax_default_matmul_precision"], []
    each = len(params) // (num_layers * directions)
    for layer in range(num_layers):
        x, outputs = dropout(x, p, train and layer > 0, rng=rng), []
        for row in range(layer * directions, (layer + 1) * directions):
            w_ih, w_hh, *rest = (param.astype(x.dtype) for param in params[row * each : (row + 1) * each])
            output, final = scan(
                cells.LSTMCell(rest[-1].T, precision) if each % 2 else cell,
                Weights(w_ih.T, w_hh.T, *(rest[:2] if has_biases else (None, None))),
                x,
                tuple(jnp.asarray(state)[row] for state in states),
                live,
                reverse=row % directions == 1,
                precision=precision,
            )
            outputs.append(output)
            finals.append(final)
        x = jnp.concatenate(outputs, axis=-1)
    return x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*finals, strict=True))


def _step(
    cell: cells.Cell,
    x: Float[Array, "batch inputs"],
    hx: Array | Sequence[Array],
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None = None,
    b_hh: Array | None = None,
) -> Array | tuple[Array, ...]:
    carry = tuple(hx) if isinstance(hx, list | tuple) else (hx,)
    by_input, by_state = linear(x, w_ih, b_ih), linear(carry[0], w_hh, b_hh)
    carry = cell((by_input + by_state,) if cell.additive else (by_input, by_state), carry)
    return carry if len(carry) > 1 else carry[0]


for _name, _cell in CELLS.items():
    operator(_name)(functools.partial(_layers, _cell))
    operator(f"{_name}_cell")(functools.partial(_step, _cell))
