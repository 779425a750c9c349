"""What a model keeps of its Paddle program: the weights that it needs, and the operators that carry a range."""

import re
from collections.abc import Iterator

from converters.formats.paddle_program import PIR_PREFIX, Program
from converters.frontends.paddle.rules import rule_for
from converters.provenance import Outline, Source, Step

_KEEPS = re.compile(r"(fused_)?transpose2?|reshape2?|pool2d|slice|nearest_interp(_v2)?|split(_with_num)?|shape")
_ACTIVATIONS = {"conv2d": "fuse_activation", "fused_conv2d": "fuse_activation", "fc": "activation_type"}


def _steps(program: Program) -> Iterator[Step]:
    constants: dict[str, float] = {}  # PIR passes a factor as a tensor
    for op in program.operations:
        if (rule := rule_for(op)) is None:
            continue
        kind, (variables, attributes) = op.type.removeprefix(PIR_PREFIX).rstrip("_"), rule.bind(op)
        inputs, outputs = variables.get("x", ()), rule.results(op)[0]
        if kind in ("full", "fill_constant"):
            constants |= dict.fromkeys(outputs, attributes.get("value", 0.0))
        elif _KEEPS.fullmatch(kind) or kind == "concat":
            yield Step("concat" if kind == "concat" else "keep", inputs, outputs)
        elif kind == "relu" or op.attributes.get(_ACTIVATIONS.get(kind, "")) in ("relu", "relu6"):
            yield Step("unsigned", inputs, outputs)
        elif kind == "scale":
            factor = constants.get(variables["scale"][0]) if "scale" in variables else attributes.get("scale", 1.0)
            if factor is not None:
                offset = attributes.get("bias", 0.0) * (1 if attributes.get("bias_after_scale", True) else factor)
                yield Step("affine", inputs, outputs, factor, offset)


def _thresholds(program: Program) -> Iterator[tuple[str, float]]:
    for op in program.operations:
        if (rule := rule_for(op)) and "out_threshold" in op.attributes:
            yield from ((name, op.attributes["out_threshold"]) for name in rule.results(op)[0])


def describe(program: Program, runs: Program) -> Source:
    """`runs` is `program` with Paddle-Lite's fused operators spelled out."""
    computed = [name for name in {**runs.variables, **program.variables} if name not in program.weights]
    return Source(
        "paddle",
        records=tuple(Outline.of(name, program.weights[name]) for name in sorted(program.weights)),
        structured_names=tuple(program.structured_names.items()),
        is_encoded=program.is_encoded,
        steps=tuple(_steps(runs)),
        names=tuple((name, name) for name in computed),
        listed=frozenset(computed),
        thresholds=tuple(_thresholds(runs)),
    )
