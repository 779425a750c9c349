"""Writes a recurrent layer with ONNX's own `LSTM`, `GRU` or `RNN`.

Every operator used here has had one form since opset 7, so one graph serves them all.
"""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from flax import nnx

from converters.export.onnx.checking import compare
from converters.export.replacing import replacing
from converters.layouts.onnx import recurrent_weights
from fusedops.recurrent import GRU, LSTM, Recurrent, SimpleRNN


def export_layer(layer: Recurrent, path: Path, *, lengths: bool, state: bool, opset: int, check: bool) -> None:
    opsets = [onnx.helper.make_opsetid("", opset)]
    # Runtimes refuse a format newer than they are. Before format 4, every weight had to be an input too.
    ir_version = max(onnx.helper.find_min_ir_version_for(opsets), 4)
    graph = _graph(layer, lengths, state)
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="fusedops")
    with replacing(path, stale=re.escape(f"{path.name}.data")) as partial:
        onnx.save(model, os.fspath(partial), format="protobuf")
        if check:
            _check(layer, partial, lengths, state)


def _check(layer: Recurrent, file: Path, lengths: bool, state: bool) -> None:
    rng, batch, steps = np.random.default_rng(0), 3, 5
    leading = (batch, steps) if layer.batch_first else (steps, batch)
    x = rng.standard_normal((*leading, layer.input_size), np.float32)
    names = ["h0", "c0"] if isinstance(layer, LSTM) else ["h0"]
    initial = {name: rng.standard_normal((len(layer.cells), batch, layer.hidden_size), np.float32) for name in names}
    counts = {"lengths": np.array([steps, 0, 2], np.int32)} if lengths else {}

    layer = nnx.clone(layer)
    layer.dtype, layer.precision = np.float32, "highest"
    y, final = layer(x, list(initial.values()) if state else None, lengths=counts.get("lengths"), deterministic=True)
    expected = [y, *final] if isinstance(final, tuple) else [y, final]
    compare(file, {"x": x} | counts | (initial if state else {}), [np.asarray(array) for array in expected])


class _Nodes:
    """A graph being written. Tensors go by their names, and an array becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, name: str, array: np.ndarray) -> str:
        self.constants.append(onnx.numpy_helper.from_array(array, name))
        return name

    def add(self, op: str, *inputs: str | np.ndarray, outputs: list[str] | None = None, **attributes: Any) -> str:
        """Returns the node's first output."""
        name = f"{op}{len(self.nodes)}"
        names = [x if isinstance(x, str) else self.constant(f"{name}.{i}", x) for i, x in enumerate(inputs)]
        self.nodes.append(onnx.helper.make_node(op, names, outputs or [name], name, **attributes))
        return self.nodes[-1].output[0]


def _operator(layer: Recurrent, directions: int) -> tuple[str, dict[str, Any]]:
    shared = {"hidden_size": layer.hidden_size, "direction": "bidirectional" if layer.bidirectional else "forward"}
    if isinstance(layer, GRU):
        return "GRU", shared | {"linear_before_reset": int(layer.reset_after)}
    if isinstance(layer, SimpleRNN):
        return "RNN", shared | {"activations": [layer.activation.title()] * directions}
    return "LSTM", shared


def _graph(layer: Recurrent, lengths: bool, state: bool) -> onnx.GraphProto:
    graph, directions = _Nodes(), 1 + layer.bidirectional
    op, attributes = _operator(layer, directions)
    parts, width = "hc" if op == "LSTM" else "h", directions * layer.hidden_size

    # The operators' own `layout` attribute came with opset 14, and onnxruntime does not run it.
    x = graph.add("Transpose", "x", perm=[1, 0, 2]) if layer.batch_first else "x"
    for depth in range(layer.num_layers):
        rows = np.arange(depth * directions, (depth + 1) * directions, dtype=np.int64)
        cells = [layer.cells[row] for row in rows.tolist()]
        weights = [graph.constant(f"{name}.{depth}", array) for name, array in recurrent_weights(op, cells).items()]
        initial = [graph.add("Gather", f"{part}0", rows) for part in parts if state]
        results = [f"{part}.{depth}" for part in "y" + parts]
        y = graph.add(op, x, *weights, "lengths" if lengths else "", *initial, outputs=results, **attributes)
        # From [steps, directions, batch, hidden]. To `Reshape`, 0 means "as it is".
        last = depth == layer.num_layers - 1
        y = graph.add("Transpose", y, perm=[2, 0, 1, 3] if last and layer.batch_first else [0, 2, 1, 3])
        x = graph.add("Reshape", y, np.array([0, 0, width], np.int64), outputs=["y"] if last else None)

    for part in parts:
        finals = [f"{part}.{depth}" for depth in range(layer.num_layers)]
        if lengths and state:
            _keep_if_empty(graph, graph.add("Concat", *finals, axis=0), f"{part}0", part)
        else:
            graph.add("Concat", *finals, axis=0, outputs=[part])

    def declare(name: str, *shape: int | str, dtype: int = onnx.TensorProto.FLOAT) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, dtype, shape)

    leading = ("batch", "steps") if layer.batch_first else ("steps", "batch")
    hidden = len(layer.cells), "batch", layer.hidden_size
    inputs = [declare("x", *leading, layer.input_size)]
    inputs += [declare("lengths", "batch", dtype=onnx.TensorProto.INT32)] if lengths else []
    inputs += [declare(f"{part}0", *hidden) for part in parts if state]
    outputs = [declare("y", *leading, width), *(declare(part, *hidden) for part in parts)]
    return onnx.helper.make_graph(graph.nodes, type(layer).__name__, inputs, outputs, graph.constants)


def _keep_if_empty(graph: _Nodes, final: str, initial: str, output: str) -> None:
    """A sequence of length 0 keeps its initial state, where onnxruntime gives zeros. `Where` would need opset 9."""
    one = np.ones((), np.float32)
    lengths = graph.add("Cast", graph.add("Reshape", "lengths", np.array([-1, 1], np.int64)), to=onnx.TensorProto.FLOAT)
    empty = graph.add("Cast", graph.add("Less", lengths, one), to=onnx.TensorProto.FLOAT)
    moved = graph.add("Mul", final, graph.add("Sub", one, empty))
    graph.add("Add", moved, graph.add("Mul", initial, empty), outputs=[output])
