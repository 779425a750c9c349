"""What a model keeps of its Paddle program: the weights that it needs, and the operators that carry a range."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from converters.common.errors import ConversionError
from converters.formats.paddle_program import Program, Variable, walk
from converters.frontends.paddle.quantization import stored_ranges
from converters.frontends.paddle.rules import rule_for
from converters.graph.provenance import CallSignature, PaddleProgram, Ranges, RangeStep, Source, TensorSpec
from converters.ops.facts import RangeRule
from converters.ops.registry import OPERATORS

_COUNTERPARTS = {
    **dict.fromkeys(("transpose", "transpose2", "fused_transpose", "fused_transpose2"), "permute"),
    **dict.fromkeys(("reshape", "reshape2", "shape"), "reshape"),
    **dict.fromkeys(("nearest_interp", "nearest_interp_v2"), "upsample_nearest2d"),
    **dict.fromkeys(("split", "split_with_num"), "split"),
    **{"pool2d": "max_pool2d", "slice": "slice", "concat": "cat", "relu": "relu"},
}
"""The operators through which Paddle's own pass carries a range, each with the graph operator whose rule it follows."""

_ACTIVATIONS = {"conv2d": "fuse_activation", "fused_conv2d": "fuse_activation", "fc": "activation_type"}
"""Where an operator names the activation that is fused into it."""


def _steps(program: Program) -> Iterator[RangeStep]:
    constants: dict[str, float] = {}  # PIR passes a factor as a tensor
    for op in walk(program.operations):
        if (rule := rule_for(op)) is None:
            continue
        kind = op.kind
        try:
            variables, attributes = rule.bind(op)
        except ConversionError:  # `outputs` has left it out
            continue
        inputs, outputs = variables.get("x", ()), rule.results(op)[0]
        if kind in ("full", "fill_constant"):
            constants |= dict.fromkeys(outputs, attributes.get("value", 0.0))
        if kind == "scale":
            factor = constants.get(variables["scale"][0]) if "scale" in variables else attributes.get("scale", 1.0)
            range_rule = _scale_rule(factor, attributes)
        else:
            range_rule = _counterpart_rule(kind, op.attributes)
        if range_rule:
            yield RangeStep(range_rule.kind, inputs, outputs, range_rule.factor, range_rule.offset)


def _counterpart_rule(kind: str, attributes: Mapping[str, Any]) -> RangeRule | None:
    activation = attributes.get(_ACTIVATIONS.get(kind, ""))
    counterpart = activation if activation in ("relu", "relu6") else _COUNTERPARTS.get(kind)
    return OPERATORS[counterpart].range_rule(lambda name: None) if counterpart else None


def _scale_rule(factor: float | None, attributes: Mapping[str, Any]) -> RangeRule | None:
    """`scale` is a `mul` and an `add` in one, with no name for the tensor between them."""
    if factor is None:
        return None
    offset = attributes.get("bias", 0.0)
    return RangeRule("affine", factor, offset if attributes.get("bias_after_scale", True) else offset * factor)


def _thresholds(program: Program) -> Iterator[tuple[str, float]]:
    for op in walk(program.operations):
        if (rule := rule_for(op)) and "out_threshold" in op.attributes:
            yield from ((name, op.attributes["out_threshold"]) for name in rule.results(op)[0])


def _input(name: str, variable: Variable) -> TensorSpec:
    return TensorSpec(name, variable.dtype, tuple(-1 if size is None else size for size in variable.shape))


def describe(program: Program, runs: Program) -> Source:
    """`runs` is `program` with Paddle-Lite's fused operators spelled out."""
    computed = [name for name in {**runs.variables, **program.variables} if name not in program.weights]
    is_for_paddle = runs is program and not program.is_encoded and program.format != "paddle-lite"
    inputs = tuple(_input(name, program.variables[name]) for name in program.inputs)
    return Source(
        "paddle",
        signature=CallSignature(inputs=inputs, outputs=program.outputs),
        program=PaddleProgram(
            data=zlib.compress(program.data, 1) if is_for_paddle else b"",
            records=tuple(TensorSpec.of(name, program.weights[name]) for name in sorted(program.weights)),
            structured_names=tuple(program.structured_names.items()),
            is_encoded=program.is_encoded,
        ),
        ranges=Ranges(
            steps=tuple(_steps(runs)),
            names=tuple((name, name) for name in computed),
            listed=frozenset(computed),
            thresholds=(*_thresholds(runs), *stored_ranges(runs)),
        ),
    )
