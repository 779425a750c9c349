"""From a trace to a finished ONNX model."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from converters.common.errors import ConversionError, printable
from converters.export.onnx import fusion, guards, int8
from converters.export.onnx.builder import Builder, onnx_type, port_dtype, working_dtype
from converters.export.onnx.lowering import UNSUPPORTED, lower
from converters.export.onnx.signature import Port
from converters.export.onnx.tensors import Tensor, dense
from converters.export.onnx.tracing import Trace

OLDEST_OPSET = 14

_SINCE = {"LayerNormalization": 17, "Gelu": 20, "Attention": 23, "RMSNormalization": 23}
_SINCE |= dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"), 18)
_SCATTERS_SINCE = {"add": 16, "mul": 16, "min": 18, "max": 18}
_AXES_AS_INPUT = 18
"""From this opset on, all reductions take their axes as an input. `ReduceSum` has done so since 13."""


class Options(NamedTuple):
    """As `export_onnx` has them."""

    opset: int
    max_opset: int
    signed_weights: bool


def assemble(name: str, trace: Trace, inputs: Sequence[Port], outputs: Sequence[Port], options: Options) -> ir.Model:
    b = Builder(name)
    avals = trace.jaxpr.in_avals
    values = [b.input(port_dtype(port.dtype), aval.shape, port.name) for port, aval in zip(inputs, avals, strict=True)]
    guard = guards.read_sizes(b, trace, values)
    results = lower(b, trace.jaxpr, [_read_input(b, *pair) for pair in zip(values, avals, strict=True)])
    for port, result in zip(outputs, results, strict=True):
        value, dtype = dense(b, result), port_dtype(port.dtype)
        if dtype != working_dtype(result.dtype):
            value = b.cast(value, dtype)
        b.output(guards.guarded(b, value, guard), dtype, result.shape, port.name)

    model = ir.Model(b.graph, ir_version=onnx.IR_VERSION, producer_name="fusedops")
    model.opset_imports[""] = options.max_opset
    passes.RemoveUnusedNodesPass()(model)
    _refuse_unsupported(model)
    _simplify(model, options.signed_weights)
    _set_opset(model, options.opset, options.max_opset)
    return model


def _read_input(b: Builder, value: ir.Value, aval: Any) -> Tensor:
    dtype = working_dtype(aval.dtype)
    return Tensor.of(value if value.dtype == onnx_type(dtype) else b.cast(value, dtype), aval)


def _refuse_unsupported(model: ir.Model) -> None:
    places = collections.defaultdict(list)
    for node in model.graph.all_nodes():
        if node.op_type == UNSUPPORTED:
            places[node.attributes.get_string("what")].append(node.attributes.get_string("layer"))
    if not places:
        return
    lines = []
    for what, layers in places.items():
        place = f"`{layers[0]}`" if layers[0] else "the model's own code"
        lines.append(printable(f"  {what}, in {place}"))
    advice = "Export the part before it, with `load_model(..., outputs=...)` or in a module of your own."
    raise ConversionError("\n".join(["The model uses what cannot be written as ONNX:", *lines, advice]))


def _simplify(model: ir.Model, signed_weights: bool) -> None:
    tidy = ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.DeduplicateHashedInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
    )
    fusion.fuse(model.graph)
    int8.use_integers(model.graph, signed_weights)
    tidy(model)
    passes.IdentityEliminationPass()(model)


def _needed_opset(node: ir.Node) -> int:
    if node.op_type == "ScatterElements" and "reduction" in node.attributes:
        return _SCATTERS_SINCE[node.attributes["reduction"].as_string()]
    return _SINCE.get(node.op_type, OLDEST_OPSET)


def _set_opset(model: ir.Model, opset: int, max_opset: int) -> None:
    needed = {node.op_type: _needed_opset(node) for node in sorted(model.graph.all_nodes(), key=_needed_opset)}
    if too_new := [f"{op} needs {since}" for op, since in needed.items() if since > max_opset]:
        raise ConversionError(f"`max_opset` is {max_opset}, but {' and '.join(too_new)}.")
    opset = max(opset, OLDEST_OPSET, *needed.values())
    model.opset_imports[""] = opset
    # Runtimes refuse a format newer than they are.
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    if opset >= _AXES_AS_INPUT:
        return
    for node in model.graph.all_nodes():
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            axes: np.ndarray = fusion.constant_of(node.inputs[1])  # type: ignore[assignment]
            node.attributes["axes"] = ir.AttrInt64s("axes", axes.tolist())
            node.resize_inputs(1)
    passes.RemoveUnusedNodesPass()(model)
