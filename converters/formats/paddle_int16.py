"""The int16 weights that Paddle-Lite's optimizer writes for the XPU.

Such a tensor is still declared float32, and its integers fill the first half of its bytes. Only the scale among the
attributes of the operation that reads it shows what it is.
"""

import collections
import dataclasses

import numpy as np

from converters.common.errors import ConversionError
from converters.formats.paddle_program import Operation, Program

COPIES = ("io_copy", "io_copy_once")
"""These move a tensor to or from the device."""

_FLAG = "__xpu__float_to_fix"
_TRANSPOSED = {("match_matrix_tensor", "W"), ("__xpu__mmdnn_match_conv_topk", "input_w")}


def _scales(op: Operation) -> dict[str | int, str]:
    """For each slot that is encoded, the attribute with its scales."""
    if op.type.startswith("__xpu__mmdnn_"):
        patterns = ["{}_max", "{}_maxs"]
    else:
        patterns = ["__xpu__{}_max"] if op.attributes.get(_FLAG) else []
    attributes = {name.lower(): name for name in op.attributes}
    candidates = ((slot, pattern.format(slot).lower()) for slot in op.inputs for pattern in patterns)
    return {slot: attributes[name] for slot, name in candidates if name in attributes}


def _decoded(stored: np.ndarray, scales: float | list[float], is_transposed: bool) -> np.ndarray:
    """Several scales are for as many equal blocks."""
    blocks = stored.reshape(-1).view("<i2")[: stored.size].reshape(np.size(scales), -1)
    values = (blocks * np.reshape(scales, (-1, 1)) / 32767).astype(np.float32)
    return (values.reshape(-1, len(stored)).T if is_transposed else values).reshape(stored.shape)


def decode(program: Program) -> Program:
    """`program` with float32 weights, which its operations read without a copy between, and without their scales."""
    weights, operations = dict(program.weights), []
    originals: dict[str, str] = {}
    readers, encoded = collections.Counter[str](), list[str]()
    for op in program.operations:
        inputs = {slot: tuple(originals.get(name, name) for name in names) for slot, names in op.inputs.items()}
        for name in (name for names in op.outputs.values() for name in names):
            originals.pop(name, None)
        if op.type in COPIES and inputs["Input"][0] in weights:
            originals[op.outputs["Out"][0]] = inputs["Input"][0]
            continue
        readers.update(name for names in inputs.values() for name in names)
        scales = _scales(op)
        for slot, attribute in scales.items():
            (name,) = inputs[slot]
            weights[name] = _decoded(weights[name], op.attributes[attribute], (op.type, slot) in _TRANSPOSED)
            encoded.append(name)
        attributes = {name: value for name, value in op.attributes.items() if name not in (_FLAG, *scales.values())}
        operations.append(dataclasses.replace(op, inputs=inputs, attributes=attributes))
    if shared := [name for name in encoded if readers[name] > 1]:
        raise ConversionError(
            f"several operators share the weight {shared[0]!r}, which Paddle-Lite's optimizer has therefore destroyed "
            "in encoding it as int16; load the program that was given to the optimizer"
        )
    return dataclasses.replace(program, operations=tuple(operations), weights=weights, is_encoded=bool(encoded))
