"""`int8_scales`: the scales of the weights, and those that follow from the given ones."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from converters.adapters.merging import with_merged_adapters
from converters.common.errors import ConversionError, closest_names, printable
from converters.common.processes import gather
from converters.common.trees import walk
from converters.graph.provenance import RangeStep, Source
from converters.graph.variables import origin_of
from converters.int8.activations import Grid, activations_of, key_of, stored_grids
from converters.int8.flow import Flow, Value
from converters.int8.kernels import Kernel, kernels_in_code, kernels_of
from converters.int8.layers import Rounded
from converters.model.entries import Entry, entries
from converters.model.interface import source_of
from converters.model.module import Model
from converters.ops.rounding import largest_magnitude
from fusedops import MultiHeadAttention


class Scale(NamedTuple):
    """The int8 scale of a tensor, which is 1 over its largest absolute value.

    Attributes:
      values: a single number for an activation, or one number for each output channel of a weight.
      unsigned: whether the tensor is never negative, so that it can be stored as uint8.

    Examples:
      The output of a ReLU6 lies between 0 and 6:

      >>> converters.Scale(np.array([1 / 6]), unsigned=True).values.round(3).tolist()
      [0.167]
    """

    values: Float[np.ndarray, " channels"]
    unsigned: bool = False


class ScaleTable(dict[str, Scale]):
    def to_json(self) -> str:
        """An object that has `{"scale": [...], "unsigned": false}` for each name."""
        return json.dumps({name: {"scale": s.values.tolist(), "unsigned": s.unsigned} for name, s in self.items()})


class _Range(NamedTuple):
    scale: float
    unsigned: bool = False


def int8_scales(model: Model, given: Mapping[str, ArrayLike | Scale] | None = None) -> ScaleTable:
    """Returns the int8 scales of the weights, and of every activation whose range is known or can be derived.

    Args:
      model: a model from `load_model` or `quantize`. The scales of its weights are computed from their current values.
      given: the scales of some activations, each under the name of an input, the path of a layer or the name of a
        tensor. They are used together with the ranges that the source stores and the ones that `quantize` measured.

    Returns:
      A dict from the source's tensor names to `Scale`s. It also has a method `to_json()`.

    Examples:
      >>> import torch
      >>> model = converters.load_model(torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 8))))
      >>> converters.int8_scales(model)["0.weight"].values.shape  # one for each output channel
      (8,)
    """
    source, given = whole_source(model), given or {}
    model = with_merged_adapters(model)
    flow, weights = Flow(model), weight_kernels(model, source)
    names, listed, steps = activations_of(flow, source)
    ranges = {name: _Range(1 / largest) for name, largest in source.ranges.thresholds if 0 < largest < math.inf}
    stored = {key: _scale_of(grid) for key, grid in stored_grids(flow).items()}
    ranges |= {key: _Range(float(s.values[0]), s.unsigned) for key, s in stored.items() if s.values.size == 1}
    by_value = dict(_calibrated_ranges(flow))
    calibrated = {key_of(value): known for value, known in by_value.items()}
    calibrated |= {names[name]: by_value[x] for name, x in flow.named.items() if x in by_value and name in names}
    ranges |= calibrated
    for name, scale in given.items():
        if name not in names:
            close = closest_names(name, listed)
            raise ConversionError(printable(f"`given` has {name!r}, which the model never computes. It has {close}."))
        ranges[names[name]] = _checked(name, scale)
        calibrated.pop(names[name], None)
    _propagate(steps, ranges)
    ranges |= calibrated  # the model rounds to these, whatever the rules make of their neighbours
    shown = ((name, ranges[key]) for name, key in names.items() if key in ranges and (name in listed or name in given))
    table = ScaleTable({name: Scale(np.array([scale]), unsigned) for name, (scale, unsigned) in shown})
    table.update({name: Scale(joined_scales(kernels)) for name, (_, kernels) in weights.items()})
    table.update(_scales_of_rounded_weights(model, source, stored))
    return table


def _calibrated_ranges(flow: Flow) -> Iterator[tuple[Value, _Range]]:
    """Of the activations that a model from `quantize` rounds."""
    input_ranges = {}
    for step in flow.steps:
        is_attention = isinstance(step.layer, MultiHeadAttention)
        readers = [step.layer.q_proj, step.layer.k_proj, step.layer.v_proj] if is_attention else [step.layer]
        for layer, value in zip(readers, step.inputs, strict=False):
            if isinstance(layer, Rounded) and isinstance(value, Value):
                input_ranges[value] = layer.input_range
    for value in {*input_ranges, *flow.named.values(), *(step.result for step in flow.steps)}:
        variable = input_ranges.get(value) if value.rounded_to is None else value.rounded_to
        if variable is not None and (largest := float(abs(variable[...]).max())):
            yield value, _Range(1 / largest, unsigned=bool(variable[0] >= 0))


def _scale_of(grid: Grid) -> Scale:
    return Scale(1 / largest_magnitude(grid.low, grid.high, grid.step), unsigned=bool((grid.low >= 0).all()))


def _scales_of_rounded_weights(model: Model, source: Source, stored: Mapping[str, Scale]) -> dict[str, Scale]:
    """Of the weights that a quantised source rounds in its own way."""
    scales = {}
    for name, entry in entries(model, source.framework).items():
        origin = origin_of(variable := entry.pieces[0].variable)
        if origin and origin.rounding:
            scales[name] = Scale(origin.rounding.scales(origin.layout.to_source(variable.get_value())))
        elif key_of(variable) in stored:
            scales[name] = stored[key_of(variable)]
    return scales


def whole_source(model: Model) -> Source:
    if (source := source_of(model)) is None:
        raise TypeError(f"`model` must be a whole model from `load_model`, but is a {type(model).__name__} on its own.")
    return source


def weight_kernels(model: Model, source: Source) -> dict[str, tuple[Entry, list[Kernel]]]:
    """Each source tensor that has scales, with the kernel of each of its pieces."""
    kernels = {
        id(kernel.variable): kernel
        for _, module in walk(model)
        for kernel in (kernels_in_code(module) if isinstance(module, Model) else kernels_of(module))
    }
    return {
        name: (entry, [kernels[id(piece.variable)] for piece in entry.pieces])
        for name, entry in entries(model, source.framework).items()
        if entry.spelling is None and all(id(piece.variable) in kernels for piece in entry.pieces)
    }


def joined_scales(kernels: Iterable[Kernel]) -> np.ndarray:
    return np.concatenate([gather(kernel.scales()) for kernel in kernels])


def _checked(name: str, scale: ArrayLike | Scale) -> _Range:
    values, unsigned = scale if isinstance(scale, Scale) else (scale, False)
    if np.size(values) != 1 or not 0 < (value := float(np.ravel(values)[0])) < math.inf:
        raise ValueError(printable(f"The scale of {name!r} must be one positive, finite number, but is {values}."))
    return _Range(value, unsigned)


def _propagate(steps: Sequence[RangeStep], ranges: dict[str, _Range]) -> None:
    for name in (name for step in steps if step.kind == "unsigned" for name in step.outputs if name in ranges):
        ranges[name] = ranges[name]._replace(unsigned=True)
    for _ in range(len(steps) + 1):  # a range travels at least one step backward in each round
        before = dict(ranges)
        for step in steps:
            if step.inputs and step.outputs:
                ranges |= _follow(step, ranges)
        if ranges == before:
            return


def _follow(step: RangeStep, ranges: Mapping[str, _Range]) -> dict[str, _Range]:
    before, after = ranges.get(step.inputs[0]), ranges.get(step.outputs[0])
    match step.kind:
        case "keep" if before:
            return dict.fromkeys(step.outputs, before)
        case "keep" if after:
            return {step.inputs[0]: after}
        case "concat" if after:
            return {name: ranges.get(name, after)._replace(scale=after.scale) for name in step.inputs}
        case "affine" if abs(step.factor) < 1e-6:
            return {}
        case "affine" if before and not after:
            return {step.outputs[0]: _mapped(before, step.factor, step.offset)}
        case "affine" if after and not before:
            return {step.inputs[0]: _mapped(after, 1 / step.factor, -step.offset / step.factor)}
    return {}


def _mapped(known: _Range, factor: float, offset: float) -> _Range:
    ends = [factor * end / known.scale + offset for end in (0 if known.unsigned else -1, 1)]
    return _Range(1 / max(map(abs, ends)), min(ends) >= 0)
