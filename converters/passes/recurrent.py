"""Recovers `LSTM`, `GRU` and `SimpleRNN`."""

from collections.abc import Sequence
from typing import Any

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import arguments
from converters.graph.nodes import Argument, Callee, Graph, Node, Training
from converters.graph.units import Binding, Layer, Tensor, Unit
from converters.passes.layers import is_constant, is_stored, stored_like
from converters.passes.placement import Placement
from fusedops import GRU, LSTM, SimpleRNN

_LAYERS: dict[str, tuple[type, dict[str, Any]]] = {
    "lstm": (LSTM, {}),
    "gru": (GRU, {}),
    "rnn_tanh": (SimpleRNN, {"activation": "tanh"}),
    "rnn_relu": (SimpleRNN, {"activation": "relu"}),
}


def recurrent_layer(
    op: str, params: Sequence[Tensor], has_biases: bool, num_layers: int, p: float, bidirectional: bool,
    batch_first: bool,
) -> Layer:  # fmt: skip
    """The layer for the arguments of ATen's operator."""
    cls, options = _LAYERS[op]
    directions = ["", "_reverse"][: 1 + bidirectional]
    is_projected = len(params) // (num_layers * len(directions)) % 2
    kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * has_biases, *["weight_hr"] * is_projected]
    slots = [f"{kind}_l{depth}{side}" for depth in range(num_layers) for side in directions for kind in kinds]
    width = params[1].array.shape[1]
    return Layer.of(
        cls,
        *(Binding(slot, tensor) for slot, tensor in zip(slots, params, strict=True)),
        input_size=params[0].array.shape[1],
        hidden_size=params[len(kinds) - 1].array.shape[1] if is_projected else width,
        num_layers=num_layers,
        bidirectional=bidirectional,
        use_bias=has_biases,
        dropout_rate=p if num_layers > 1 else 0.0,
        batch_first=batch_first,
        **({"proj_size": width} if is_projected else {}),
        **options,
        **stored_like(params[0]),
    )


def recover_recurrent(graph: Graph, unit: Unit, placement: Placement) -> Graph:
    def rule(b: Builder, node: Node) -> Argument:
        if node.op not in _LAYERS:
            return KEEP
        given = arguments(node)
        settings = [given[name] for name in ("has_biases", "num_layers", "p", "bidirectional", "batch_first")]
        if not (isinstance(given["params"], tuple) and is_stored(*given["params"]) and is_constant(*settings)):
            return KEEP
        if given["p"] and not isinstance(given["train"], Training):
            return KEEP
        layer = recurrent_layer(node.op, given["params"], *settings)
        if (home := placement.fused(unit, layer, node.op.partition("_")[0])) is None:
            return KEEP
        lengths = {} if given["lengths"] is None else {"lengths": given["lengths"]}
        outputs, state = b.call(Callee(home), given["x"], given["hx"], **lengths, into=2)
        return (outputs, *b.identity(state, into=2)) if node.op == "lstm" else (outputs, state)

    return rewrite(graph, rule, blocks=True)
