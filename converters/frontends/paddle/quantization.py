"""Brings the several forms of PaddleSlim's quantised programs to one.

A weight may be stored as floats that an operator rounds, or as integers that are scaled before or after the product.
Each becomes a float tensor that knows how it is rounded, and that the product reads directly. So the passes find the
same layers as in a float program.
"""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from converters.common.errors import ConversionError
from converters.formats.paddle_program import Operation, Program, walk
from converters.frontends.paddle.operators.quantized import grid
from converters.frontends.paddle.rules import rule_for
from converters.graph.units import Tensor
from converters.ops.rounding import WeightRounding, as_bytes

_QUANTIZING = re.compile(r"fake_\w*quantize\w*|(de)?quantize_linear|dequantize_abs_max|moving_average_abs_max_scale")
PRODUCTS = {
    **dict.fromkeys(("conv2d", "depthwise_conv2d", "conv2d_transpose"), ("Input", "Filter")),
    **dict.fromkeys(("mul", "matmul", "matmul_v2"), ("X", "Y")),
}
"""The slots of the input and of the weight, in ProgramDesc."""


def is_quantizing(op: Operation) -> bool:
    return _QUANTIZING.fullmatch(op.kind) is not None and rule_for(op) is not None


def _names(slots: Mapping[Any, tuple[str, ...]]) -> list[str]:
    return [name for slot in slots.values() for name in slot]


class Quantizer(NamedTuple):
    """A quantising operator, in terms that both dialects share."""

    op: Operation
    kind: str
    x: str
    result: str
    scales: tuple[str, ...]
    options: dict[str, Any]

    def grid(self) -> tuple[int, int, bool]:
        return grid(**{key: self.options[key] for key in ("bit_length", "round_type", "qmax") if key in self.options})

    @property
    def axis(self) -> int | None:
        axis = self.options.get("quant_axis", -1)
        return None if axis < 0 else axis


def quantizers(program: Program) -> Iterator[Quantizer]:
    """Without those that are malformed, which the translator reports."""
    for op in filter(is_quantizing, walk(program.operations)):
        rule = rule_for(op)
        assert rule is not None
        try:
            variables, attributes = rule.bind(op)
            (x,), (result,) = variables.pop("x"), rule.results(op)[0]
            options = {name: parameter.default for name, parameter in rule.parameters.items()} | attributes
            found = Quantizer(op, op.kind, x, result, tuple(_names(variables)), options)
            found.grid()
        except (ConversionError, KeyError, TypeError, ValueError):
            continue
        yield found


def range_names(program: Program) -> list[str]:
    """The stored tensors that only say how others are rounded."""
    found = list(quantizers(program))
    named = {name for quantizer in found for name in _names(quantizer.op.inputs) + _names(quantizer.op.outputs)}
    named -= {quantizer.x for quantizer in found}
    return [name for name in program.weights if name in named]


def stored_ranges(program: Program) -> Iterator[tuple[str, float]]:
    """The largest magnitude of each activation that is rounded to a stored range, before and after."""
    for quantizer in quantizers(program):
        # An observer's range is what it writes in training.
        names = quantizer.scales or quantizer.op.outputs.get("OutScale", ())
        is_stored = quantizer.kind == "moving_average_abs_max_scale" or len(quantizer.scales) == 1
        peaks = program.weights.get(names[0]) if names and is_stored else None
        if peaks is None or peaks.size != 1 or quantizer.x in program.weights or "dequantize_max" in quantizer.kind:
            continue
        if quantizer.kind != "dequantize_linear":
            yield quantizer.x, peaks.item()
        if "dequantize" in quantizer.kind or not quantizer.scales:
            yield quantizer.result, peaks.item()


def moving_ranges(program: Program) -> tuple[str, ...]:
    """The structured names of the ranges that a program from training mode updates."""
    in_training = [each for each in quantizers(program) if each.op.attributes.get("is_test") is False]
    names = [name for each in in_training for name in each.scales]
    return tuple(program.structured_names.get(name, name) for name in names)


class _Lifting:
    """Finds the weights that are only ever read through one rounding."""

    def __init__(self, program: Program) -> None:
        self.program, self.variables = program, dict(program.variables)
        self.quantizers = {id(quantizer.op): quantizer for quantizer in quantizers(program)}
        self.producers = {name: op for op in walk(program.operations) for name in _names(op.outputs)}
        self.readers = collections.defaultdict[str, list[Operation | None]](list)
        for op in walk(program.operations):
            for name in _names(op.inputs):
                self.readers[name].append(op)
        yielded = [name for op in walk(program.operations) for block in op.blocks for name in block.results]
        for name in (*program.outputs, *yielded):
            self.readers[name].append(None)
        self.roundings: dict[str, WeightRounding] = {}
        self.replaced: dict[int, list[Operation]] = {}

        # An observer passes its input on. Its readers read that directly, or it would part a product from its bias.
        writes = collections.Counter(name for op in walk(program.operations) for name in _names(op.outputs))
        self.observed: dict[str, str] = {}
        for each in self.quantizers.values():
            is_observer = each.kind == "moving_average_abs_max_scale" or each.options.get("only_observer") is True
            if is_observer and writes[each.x] == writes[each.result] == 1:
                self.observed[each.result] = self.observed.get(each.x, each.x)

    def _quantizers_reading(self, name: str) -> list[Quantizer]:
        """Empty if anything else reads it too."""
        found = [self.quantizers.get(id(op)) for op in self.readers[name]]
        return [] if any(each is None or each.x != name for each in found) else found  # type: ignore[return-value]

    def _with_peaks(self, name: str, rounding: WeightRounding, peaks: Any) -> WeightRounding | None:
        """None unless the peaks are stored and fit the weight, and a weight of integers lies on the grid."""
        weight = self.program.weights[name]
        channels = (1,) if rounding.axis is None else weight.shape[rounding.axis :][:1]
        if peaks is None or (np.size(peaks),) != channels or not (np.asarray(peaks) >= 0).all():
            return None
        if rounding.stored_as and not np.array_equal(weight, np.clip(np.round(weight), rounding.low, rounding.high)):
            return None
        return dataclasses.replace(rounding, steps=as_bytes(np.float32(peaks) / np.float32(rounding.high)))

    def _rounding(self, name: str, first: Quantizer) -> WeightRounding | None:
        """What `first`, with the operators that turn its integers back, does to the weight."""
        weights, (low, high, ties_away) = self.program.weights, first.grid()
        rounding = WeightRounding(low, high, first.axis, ties_away=ties_away)
        peaks = weights.get(first.scales[0]) if first.scales else None
        if first.options.get("only_observer") is True:
            return None
        if "quantize_dequantize" in first.kind:
            return self._with_peaks(name, rounding, peaks) if first.scales else rounding
        if first.kind == "dequantize_linear":
            integers = dataclasses.replace(rounding, low=-high - 1, stored_as=weights[name].dtype.name)
            return self._with_peaks(name, integers, peaks)

        def undoes(second: Quantizer) -> bool:
            is_alike = second.axis == first.axis and second.grid()[1] == high and not second.options["only_observer"]
            return is_alike and np.array_equal(weights.get(second.scales[0], ()), peaks)  # type: ignore[arg-type]

        seconds = self._quantizers_reading(first.result) if first.kind == "quantize_linear" else []
        if seconds and all(second.kind == "dequantize_linear" and undoes(second) for second in seconds):
            return self._with_peaks(name, rounding, peaks)
        return None

    def lift_before_product(self, name: str) -> None:
        firsts = self._quantizers_reading(name)
        roundings = {self._rounding(name, first) for first in firsts}
        if len(roundings) != 1 or (rounding := roundings.pop()) is None:
            return
        chain = [*firsts]
        for first in firsts:
            chain += self._quantizers_reading(first.result) if first.kind == "quantize_linear" else []
        by_products = {output for each in chain for output in _names(each.op.outputs) if output != each.result}
        if any(self.readers[output] for output in by_products - {scale for each in chain for scale in each.scales}):
            return
        self.roundings[name] = rounding
        for each in chain:
            self.replaced[id(each.op)] = [Operation("assign", {"X": (each.x,)}, {"Out": (each.result,)}, {})]

    def rewritten(self, operations: tuple[Operation, ...]) -> tuple[Operation, ...]:
        result = []
        for op in operations:
            blocks = tuple(dataclasses.replace(each, operations=self.rewritten(each.operations)) for each in op.blocks)
            for new in self.replaced.get(id(op), [dataclasses.replace(op, blocks=blocks)]):
                inputs = {slot: tuple(self.observed.get(x, x) for x in names) for slot, names in new.inputs.items()}
                result.append(dataclasses.replace(new, inputs=inputs))
        return tuple(result)

    def lift_after_product(self, last: Quantizer) -> None:
        """A frozen program multiplies integers by integers, and then scales the result by the steps of both."""
        product = self.producers.get(last.x)
        if product is None or product.type not in PRODUCTS or len(self.readers[last.x]) != 1:
            return
        x_slot, weight_slot = PRODUCTS[product.type]
        (x,), (name,) = product.inputs[x_slot], product.inputs[weight_slot]
        first = self.quantizers.get(id(self.producers.get(x)))
        if first is None or name not in self.program.weights or len(self.readers[name]) != 1:
            return
        if any(product.attributes.get(flag) for flag in ("transpose_Y", "trans_y")) or "Bias" in product.inputs:
            return

        x_high, dtype = first.grid()[1], self.program.weights[name].dtype.name
        if last.kind == "fake_dequantize_max_abs":
            high = grid(product.attributes.get("weight_bits", 8))[1]
            axis, peaks = None, high * x_high / last.options["max_range"]
        elif len(last.scales) == 2:
            high, x_high = (grid(bits)[1] for bits in last.options["quant_bits"])
            axis, peaks = int(not product.type.endswith("conv2d")), self.program.weights.get(last.scales[0])
        else:
            return
        if rounding := self._with_peaks(name, WeightRounding(-high - 1, high, axis, stored_as=dtype), peaks):
            self.roundings[name] = rounding
            self.variables[scaled := f"{last.x}.input"] = self.variables[x]
            operands: Any = {"X": (x,), "Scale": last.scales[-1:]}
            scaling = Operation("fake_dequantize_max_abs", operands, {"Out": (scaled,)}, {"max_range": x_high})
            outputs = dict.fromkeys(product.outputs, (last.result,))
            floating = dataclasses.replace(product, inputs={**product.inputs, x_slot: (scaled,)}, outputs=outputs)
            self.replaced |= {id(product): [scaling, floating], id(last.op): []}


def with_float_weights(program: Program, tensors: Mapping[str, Tensor]) -> Program:
    """The program to translate. The `tensors` that it rounds learn how, and become floats if they were integers."""
    lifting = _Lifting(program)
    if not lifting.quantizers:
        return program
    for name in program.weights:
        lifting.lift_before_product(name)
    for quantizer in lifting.quantizers.values():
        if "dequantize_max_abs" in quantizer.kind:
            lifting.lift_after_product(quantizer)

    for name in range_names(program):
        tensors[name].kind, tensors[name].is_frozen = "buffer", False
    for name, rounding in lifting.roundings.items():
        tensor, stored = tensors[name], program.weights[name]
        tensor.rounding = rounding
        if rounding.stored_as:
            tensor.array = stored * np.asarray(rounding.step_sizes(jnp.asarray(stored)))
            tensor.kind = "parameter"

    # A range that an operator would update in training stays as stored. One that it works out is no longer stored.
    weights = dict(program.weights)
    for key, quantizer in lifting.quantizers.items():
        op = dataclasses.replace(quantizer.op, type=quantizer.op.type.rstrip("_"))
        if quantizer.scales or quantizer.kind == "moving_average_abs_max_scale":
            outputs = {slot: names for slot, names in op.outputs.items() if weights.keys().isdisjoint(names)}
            op = dataclasses.replace(op, outputs=outputs)
        for name in _names(op.outputs):
            weights.pop(name, None)
        lifting.replaced.setdefault(key, [op])

    variables = lifting.variables
    if any(quantizer.kind.endswith("linear") for quantizer in lifting.quantizers.values()):
        # Paddle has no gradient for these operators, and marks what they touch. That is no choice of the model's.
        variables = {name: dataclasses.replace(variable, stops_gradient=False) for name, variable in variables.items()}
        for name in lifting.roundings:
            tensors[name].is_frozen = False
    operations = lifting.rewritten(program.operations)
    return dataclasses.replace(program, operations=operations, variables=variables, weights=weights)
