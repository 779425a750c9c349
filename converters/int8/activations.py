"""The names of a model's activations, and what its operators say about their ranges."""

from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from converters.graph.dataflow import argument, number
from converters.graph.nodes import Literal
from converters.graph.provenance import RangeStep, Source
from converters.int8.flow import Flow, Step, Value, values_in


class Activations(NamedTuple):
    names: dict[str, str]
    """Each name of a computed tensor, with the key that `steps` use for it."""
    listed: frozenset[str]
    """The names that a table of scales shows."""
    steps: tuple[RangeStep, ...]


class Grid(NamedTuple):
    """The values to which one of PyTorch's `fake_quantize` operators rounds: `step` times `low` to `high`."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray


def key_of(tensor: Value | nnx.Variable) -> str:
    return f"%{id(tensor)}"


def activations_of(flow: Flow, source: Source) -> Activations:
    """A Paddle program also names the tensors inside fused layers, so its names are those noted at conversion."""
    if source.framework == "paddle":
        return Activations(dict(source.ranges.names), source.ranges.listed, source.ranges.steps)
    shown = flow.layers | flow.inputs
    taken = set(shown.values())
    in_root = [name for name, value in flow.tensors.items() if value not in taken and name in flow.in_root]
    names = {name: key_of(value) for name, value in flow.named.items()}
    return Activations(names, frozenset({*shown, *in_root}), tuple(filter(None, map(_range_step, flow.steps))))


def _range_step(step: Step) -> RangeStep | None:
    def constant(name: str) -> float | str | None:
        value = argument(step.node, name)
        return value if isinstance(value, str) else number(value)

    inputs = values_in(step.inputs[:1])
    if not inputs or step.operator is None or (rule := step.operator.range_rule(constant)) is None:
        return None
    # Each result of a view is a part of its input. Another operator's second result is something else, such as indices.
    outputs = [step.result, *step.other_results] if step.operator.view else [step.result]
    return RangeStep(rule.kind, tuple(map(key_of, inputs)), tuple(map(key_of, outputs)), rule.factor, rule.offset)


def stored_grids(flow: Flow) -> dict[str, Grid]:
    """By the key of each activation and weight that is so rounded. Training may have moved them since conversion."""
    grids: dict[str, Grid] = {}
    for step in flow.steps:
        if step.operator is None or "fake_quant" not in step.op or "quant_min" not in step.operator.positions:
            continue
        scale, zero_point, low, high = (
            _stored(argument(step.node, name)) for name in ("scale", "zero_point", "quant_min", "quant_max")
        )
        if scale is None or zero_point is None or low is None or high is None:
            continue
        x = argument(step.node, "x")
        rounded = [x] if isinstance(x, nnx.Variable) else [*values_in(x), step.result]
        grids |= dict.fromkeys(map(key_of, rounded), Grid(low - zero_point, high - zero_point, scale))
    return grids


def _stored(operand: Any) -> np.ndarray | None:
    """None for a value that is computed."""
    match operand:
        case nnx.Variable():
            return np.ravel(operand[...])
        case Literal():
            return operand.array.ravel()
        case int() | float():
            return np.array([operand])
    return None
