"""Writes the rounding of a model from `quantize` as `quantize_linear` and `dequantize_linear` operators."""

import collections
import warnings
from typing import Any

import numpy as np
from flax import nnx

from converters.common.errors import ConversionError, ConversionWarning, printable
from converters.common.processes import gather
from converters.common.trees import follow
from converters.export.paddle.editing import Quantize
from converters.export.paddle.index import Read, operand_of, result_of
from converters.export.paddle.layers import Layers
from converters.export.paddle.writer import Writer
from converters.graph.nodes import Ref, stem
from converters.int8.flow import ROUNDING
from converters.int8.kernels import Kernel, kernels_of
from converters.int8.layers import IntegerRange, Rounded
from converters.model.entries import Entry
from converters.model.interface import GraphModule, graphs_of

_SMALLEST_RANGE = 1e-8
"""For a channel that is all zero, since runtimes divide by the range."""
_PIR_IS_NOT_ROUNDED = (
    "On a CPU, the predictor of Paddle 3.3 takes `quantize_linear` out of a PIR program, and computes in float with "
    "the rounded weights. `paddle.jit.load` gives wrong results for such a program. Both run a `.pdmodel` correctly."
)


def _operator(kind: str, scale: str, zero_point: str, **attributes: int) -> Quantize:
    defaults = {"quant_axis": -1, "bit_length": 8, "qmin": -128, "qmax": 127, "round_type": 0}
    return Quantize(kind, scale, zero_point, defaults | attributes | {"is_test": True, "only_observer": False})


def _store_range(writer: Writer, name: str, peaks: np.ndarray) -> tuple[str, str]:
    """Paddle's scale is the largest magnitude."""
    scale = writer.add_constant(f"{name}@scale", np.maximum(peaks, _SMALLEST_RANGE).astype(np.float32))
    return scale, writer.add_constant(f"{name}@zero_point", np.zeros(peaks.shape, np.int32))


def _rounding(writer: Writer, name: str, variable: nnx.Variable) -> tuple[Quantize, Quantize]:
    """The pair of operators that rounds an activation to this range."""
    ends = np.asarray(variable[...])
    scale, zero_point = _store_range(writer, name, np.abs(ends).max(keepdims=True))
    grid = {}
    if ends[0] >= 0:
        grid = {"qmin": 0, "qmax": 255}
    elif not isinstance(variable, IntegerRange):
        grid = {"qmin": -127, "round_type": 1}  # only this type stops at -127
    quantize = _operator("quantize_linear", scale, zero_point, **grid)
    return quantize, quantize._replace(kind="dequantize_linear")


def write_rounding(model: GraphModule, layers: Layers, writer: Writer) -> None:
    """Call it once the writer has the float tensors."""
    rounded = {id(module): (path, module) for path, module in layers.modules.items() if isinstance(module, Rounded)}
    calibrated = {path: layer for path, layer in rounded.values() if layer.input_range is not None}
    if calibrated and not writer.editor.stores_integers:
        warnings.warn(_PIR_IS_NOT_ROUNDED, ConversionWarning, stacklevel=3)
    _write_tensors(list(calibrated.values()), layers, writer)
    _write_inputs(calibrated, layers, writer)
    _write_results(model, layers, writer)


def _write_tensors(calibrated: list[Any], layers: Layers, writer: Writer) -> None:
    kernels = {id(kernel.variable): kernel for layer in calibrated for kernel in kernels_of(layer)}
    biases = {id(layer.bias): layer.round_bias for layer in calibrated if hasattr(layer, "bias")}
    for name, entry in layers.entries.items():
        variables = [piece.variable for piece in entry.pieces]
        if own := [kernels[id(variable)] for variable in variables if id(variable) in kernels]:
            if len(own) < len(variables):
                raise ConversionError(printable(f"Only a part of {name!r} is rounded. Exclude all of it, or none."))
            _write_weight(writer, name, entry, own)
        elif all(id(variable) in biases for variable in variables):
            parts = [gather(biases[id(variable)](variable.get_value())) for variable in variables]
            writer.tensors[name] = entry.join(parts).astype(entry.dtype)


def _write_inputs(calibrated: dict[str, Any], layers: Layers, writer: Writer) -> None:
    names = {id(piece.variable): name for name, entry in layers.entries.items() for piece in entry.pieces}
    written: dict[int, nnx.Variable] = {}
    for path, layer in calibrated.items():
        for op in layers.products.get(id(layer)) or writer.index.users(names[id(kernels_of(layer)[0].variable)]):
            if id(op) not in written:
                written[id(op)] = layer.input_range
                writer.before(writer.index.input_of(op), *_rounding(writer, operand_of(op), layer.input_range))
            elif not np.array_equal(written[id(op)][...], layer.input_range[...]):  # packed projections have one range
                raise ConversionError(
                    printable(f"`{path}` lies inside the operator {op.type}, where its input cannot be rounded.")
                )


def _write_weight(writer: Writer, name: str, entry: Entry, kernels: list[Kernel]) -> None:
    integers = entry.join([gather(kernel.integers()) for kernel in kernels])
    scales = entry.join([np.broadcast_to(kernel.spread_scales(), kernel.variable.shape) for kernel in kernels])
    peaks = np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)
    writer.tensors[name] = (integers * peaks / 127).astype(entry.dtype)

    # The channels of a GRU's packed weight lie along no axis. It keeps its rounded floats, and gets no operators.
    channels = sum(kernel.scales().size for kernel in kernels)
    for axis in (0, 1):
        by_channel = np.moveaxis(peaks, axis, 0).reshape(peaks.shape[axis], -1)
        if len(by_channel) != channels or (by_channel != by_channel[:, :1]).any():
            continue
        stored = _store_range(writer, name, by_channel[:, 0])
        steps = [_operator("dequantize_linear", *stored, quant_axis=axis)]
        if writer.editor.stores_integers:
            writer.tensors[name] = integers
        else:
            steps.insert(0, _operator("quantize_linear", *stored, quant_axis=axis))
        for read in writer.index.reads[name]:
            writer.before(read, *steps)
        return


def _write_results(model: GraphModule, layers: Layers, writer: Writer) -> None:
    """A program is one graph, whose values have the names of its variables."""
    nodes = list(graphs_of(model)["forward"].walk())
    roundings = [node for node in nodes if node.op == ROUNDING]
    range_before = {Ref(str(node.target)): follow(model, node.args[1].path) for node in roundings}
    sums = [node for node in nodes if node.op == "add" and all(operand in range_before for operand in node.args)]
    operands = {operand.name for node in sums for operand in node.args}
    range_after = {node.args[0]: follow(model, node.args[1].path) for node in roundings if node.target not in operands}

    calls = collections.Counter[int]()
    for node in nodes:
        result = Ref(str(node.target))
        if node.op == "call" and result in range_after:
            layer = follow(model, node.args[0].module)
            if id(layer) not in layers.last_operations:
                raise ConversionError(printable(f"The result of `{'.'.join(node.args[0].module)}` cannot be rounded."))
            # A layer that is called twice has two operations, in the order of its calls.
            for op in layers.last_operations[id(layer)][calls[id(layer)] :][:1]:
                writer.after(op, *_rounding(writer, result_of(op), range_after[result]))
            calls[id(layer)] += 1
        elif node in sums and result in range_after:
            op = writer.index.writer(stem(result.name))
            if op.kind not in ("add", "elementwise_add"):
                raise ConversionError(printable(f"A sum inside the operator {op.type} cannot be rounded."))
            for slot, operand in zip(sorted(op.inputs), node.args, strict=False):
                writer.before(Read(op, slot, 0), *_rounding(writer, op.inputs[slot][0], range_before[operand]))
            writer.after(op, *_rounding(writer, result_of(op), range_after[result]))
