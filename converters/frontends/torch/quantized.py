"""Takes the switches out of PyTorch's quantised layers, and finds the ranges that they store."""

from typing import Any

import numpy as np

from converters.common.caveats import Caveat
from converters.graph.builder import KEEP, Builder, fresh, rewrite
from converters.graph.dataflow import arguments
from converters.graph.nodes import Argument, Node, Ref, substitute
from converters.graph.units import Tensor, Unit
from converters.ops.quantized import step_and_zero_point

FIXED_RANGE = (
    "its observer is on, so the source updates its quantisation range with every call, but the converted model keeps "
    "the range fixed. Call `model.apply(torch.ao.quantization.disable_observer)` first, or use "
    "`FusedMovingAvgObsFakeQuantize`, whose updates are converted."
)
_OBSERVING = "fused_moving_avg_obs_fake_quant"
_DYNAMIC_LINEAR = {f"quantized.linear_{relu}dynamic{half}" for relu in ("", "relu_") for half in ("", "_fp16")}


def lower_quantized(root: Unit) -> None:
    for path, unit in root.walk():
        if _is_scripted_fake_quantize(unit):
            _replace_fake_quantize(unit)
            if unit.class_name == "FakeQuantize" and _is_on(unit.members["observer_enabled"]):
                root.caveats.append(Caveat((".".join(path),), FIXED_RANGE))
        ops = {node.op for graph in unit.methods.values() for node in graph.walk()}
        if ops & {_OBSERVING, *_DYNAMIC_LINEAR, "quantized_lstm"}:
            unit.methods = {name: rewrite(graph, _simplify, blocks=True) for name, graph in unit.methods.items()}
        if unit.kind.endswith(".nn.quantized.dynamic.modules.linear.Linear"):
            unit.kind = "torch.nn.modules.linear.Linear"  # so it becomes a layer, and its callers round its input


def _is_on(switch: Any) -> bool:
    return bool(switch.array.any())


def _is_scripted_fake_quantize(unit: Unit) -> bool:
    is_known = unit.kind.startswith("torch.") and unit.class_name in ("FakeQuantize", "FixedQParamsFakeQuantize")
    return is_known and unit.knows_modes and "forward" in unit.methods


def _replace_fake_quantize(unit: Unit) -> None:
    """Its code branches on its buffers, and has the whole observer in one branch."""
    b, inputs, observer = Builder(), unit.methods["forward"].inputs, unit.children["activation_post_process"]
    operands = Ref(inputs[0]), unit.members["scale"], unit.members["zero_point"]
    limits = observer.settings["quant_min"], observer.settings["quant_max"]
    if not _is_on(unit.members["fake_quant_enabled"]):
        y = operands[0]
    elif unit.settings.get("is_per_channel"):
        y = b.fake_quantize_per_channel_affine(*operands, unit.settings["ch_axis"], *limits)
    else:
        y = b.fake_quantize_per_tensor_affine(*operands, *limits)
    unit.methods, observer.methods = {"forward": b.graph(inputs, y)}, {}


def _simplify(b: Builder, node: Node) -> Argument:
    if node.op == _OBSERVING:
        return _without_observer(b, arguments(node))
    if node.op == "quantized_lstm":  # its last two arguments only repeat how its parameters are packed
        return b.emit(node.op, *node.args[:9], into=substitute(node.target, fresh))
    if node.op not in _DYNAMIC_LINEAR or not isinstance(node.args[1], tuple):
        return KEEP
    x, (weight, bias, is_int8), reduce_range = arguments(node).values()
    y = b.linear(b.emit("fusedops.round_dynamically", x, reduce_range) if is_int8 else x, weight, bias)
    return b.relu(y) if "relu" in node.op else y


def _without_observer(b: Builder, given: dict[str, Any]) -> Argument:
    """An observer that is off writes nothing new, so the model need have no state that changes."""
    stored = [given[name] for name in ("observer_on", "fake_quant_on", "running_min", "running_max")]
    scale, zero_point, limits = given["scale"], given["zero_point"], (given["quant_min"], given["quant_max"])
    if not all(isinstance(tensor, Tensor) for tensor in (*stored, scale, zero_point)) or _is_on(stored[0]):
        return KEEP
    if not _is_on(stored[1]):
        return given["x"]
    # Each call of the source works these two out afresh, so the stored ones may be out of date.
    step, zero = step_and_zero_point(
        stored[2].array.ravel(), stored[3].array.ravel(), *limits, given["symmetric_quant"]
    )
    scale.array, zero_point.array = np.asarray(step, scale.array.dtype), np.asarray(zero, zero_point.array.dtype)
    if given["per_row_fake_quant"]:
        return b.fake_quantize_per_channel_affine(given["x"], scale, zero_point, given["ch_axis"], *limits)
    return b.fake_quantize_per_tensor_affine(given["x"], scale, zero_point, *limits)
