"""The `rnn` operator, the older recurrent operators on LoD tensors, and the last step of a beam search."""

from typing import Any

from converters.common.errors import ConversionError
from converters.frontends.paddle.rules import rule
from converters.frontends.paddle.values import Emitter, Scratch, Sequences, Value
from converters.graph.nodes import Argument
from converters.ops.arguments import choose
from fusedops.kernels.fluid import ACTIVATIONS

_MODES = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "rnn_tanh", "RNN_RELU": "rnn_relu"}


@rule("rnn", outputs="Out _ State")
def rnn(
    b: Emitter, x: Value, pre_state: list[Value], weight_list: list[Value], sequence_length: Value | None = None,
    dropout_state: Scratch = None, *, mode: str, input_size: int, hidden_size: int, num_layers: int = 1,
    is_bidirec: bool = False, dropout_prob: float = 0.0, is_test: bool = True,
) -> tuple[Argument, list[Argument]]:  # fmt: skip
    """Paddle lists all the matrices and then all the biases, and ATen one cell after another."""
    half = 2 * num_layers * (1 + is_bidirec)
    matrices, biases = weight_list[:half], weight_list[half:]
    params = [tensor for i in range(0, half, 2) for tensor in (*matrices[i : i + 2], *biases[i : i + 2])]
    state = pre_state if mode == "LSTM" else pre_state[0]
    out, *final = b.emit(
        choose("mode", mode, _MODES), x, state, params, bool(biases), num_layers, dropout_prob, b.is_training(is_test),
        is_bidirec, False, into=1 + len(pre_state), **({"lengths": sequence_length} if sequence_length else {}),
    )  # fmt: skip
    return out, final


def _checked(*activations: str) -> tuple[str, ...]:
    for name in activations:
        choose("an activation", name, ACTIVATIONS)
    return activations


def _gru(
    b: Emitter, x: Sequences, h0: Value | None, weight_x: Value | None, weight_h: Value, bias: Value | None,
    activations: tuple[str, str], is_reverse: bool, origin_mode: bool,
) -> Sequences:  # fmt: skip
    options: dict[str, Any] = {"activations": _checked(*activations), "reverse": is_reverse, "origin_mode": origin_mode}
    return Sequences(b.emit("ragged.gru", x, h0, weight_x, weight_h, bias, **options), lengths=x.lengths)


@rule("gru", outputs="_ _ _ Hidden")
def gru(
    b: Emitter, x: Sequences, h0: Value | None, weight: Value, bias: Value | None = None, *,
    activation: str = "tanh", gate_activation: str = "sigmoid", is_reverse: bool = False, origin_mode: bool = False,
) -> Sequences:  # fmt: skip
    return _gru(b, x, h0, None, weight, bias, (gate_activation, activation), is_reverse, origin_mode)


@rule("fusion_gru", outputs="_ _ _ _ Hidden", use_onednn="use_mkldnn")
def fusion_gru(
    b: Emitter, x: Sequences, h0: Value | None, weight_x: Value, weight_h: Value,
    bias: Value | None = None, *, activation: str = "tanh", gate_activation: str = "sigmoid", is_reverse: bool = False,
    origin_mode: bool = False, use_mkldnn: bool = False,
) -> Sequences:  # fmt: skip
    if origin_mode and not use_mkldnn:
        raise ConversionError("Paddle's own kernels disagree on origin_mode=True; load the program before fusion")
    return _gru(b, x, h0, weight_x, weight_h, bias, (gate_activation, activation), is_reverse, origin_mode)


@rule("multi_gru", outputs="Hidden")
def multi_gru(
    b: Emitter, x: Sequences, weight_x: list[Value], weight_h: list[Value], bias: list[Value] | None = None, *,
    layers: int = 1, activation: str = "tanh", gate_activation: str = "sigmoid", origin_mode: bool = False,
) -> Sequences:  # fmt: skip
    activations = gate_activation, activation
    for layer in range(layers):
        both = [
            _gru(b, x, None, weight_x[i], weight_h[i], bias[i] if bias else None, activations, i % 2 == 1, origin_mode)
            for i in (2 * layer, 2 * layer + 1)
        ]
        x = Sequences(b.emit("ragged.side_by_side", both), lengths=x.lengths)
    return x


@rule("fusion_lstm", outputs="Hidden Cell")
def fusion_lstm(
    b: Emitter, x: Sequences, weight_x: Value | None, weight_h: Value, bias: Value, h0: Value | None = None,
    c0: Value | None = None, *, use_peepholes: bool = True, is_reverse: bool = False, gate_activation: str = "sigmoid",
    cell_activation: str = "tanh", candidate_activation: str = "tanh",
) -> tuple[Sequences, ...]:  # fmt: skip
    """Few programs read the cell states, so these get a node of their own, which is then dropped."""
    activations = _checked(gate_activation, candidate_activation, cell_activation)
    options: dict[str, Any] = {"activations": activations, "reverse": is_reverse, "peepholes": use_peepholes}
    return tuple(
        Sequences(b.emit("ragged.lstm", x, h0, c0, weight_x, weight_h, bias, cells=cells, **options), lengths=x.lengths)
        for cells in (False, True)
    )


@rule("lstm", outputs="Hidden Cell")
def lstm(
    b: Emitter, x: Sequences, h0: Value | None, c0: Value | None, weight: Value,
    bias: Value, *, use_peepholes: bool = True, is_reverse: bool = False, gate_activation: str = "sigmoid",
    cell_activation: str = "tanh", candidate_activation: str = "tanh",
) -> tuple[Sequences, ...]:  # fmt: skip
    return fusion_lstm(
        b, x, None, weight, bias, h0, c0, use_peepholes=use_peepholes, is_reverse=is_reverse,
        gate_activation=gate_activation, cell_activation=cell_activation, candidate_activation=candidate_activation,
    )  # fmt: skip


@rule("gather_tree")
def gather_tree(b: Emitter, ids: Value, parents: Value) -> Argument:
    return b.emit("paddle.gather_tree", ids, parents)
