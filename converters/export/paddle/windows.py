"""Writes the strides and the padding of a convolution that has taken another's place."""

from collections.abc import Sequence
from typing import Any

from flax import nnx

from converters.common.errors import ConversionError
from converters.formats.paddle_program import Operation
from converters.ops.arguments import per_axis

Pairs = list[tuple[int, int]]


def _padding(layer: Any, reaches: Sequence[int], strides: Sequence[int]) -> Pairs | None:
    """Before and after each axis, as JAX counts it. None if it depends on the size of the input."""
    is_transposed, padding = isinstance(layer, nnx.ConvTranspose), layer.padding
    if not isinstance(padding, str):
        sides = [padding] * len(reaches) if isinstance(padding, int) else padding
        return [(side, side) if isinstance(side, int) else tuple(side) for side in sides]
    match padding, is_transposed:
        case "VALID", False:
            return [(0, 0)] * len(reaches)
        case "SAME", False:
            return [(reach // 2, reach - reach // 2) for reach in reaches] if set(strides) == {1} else None
        case "VALID", True:
            return [(reach, max(reach, stride - 1)) for reach, stride in zip(reaches, strides, strict=True)]
        case "SAME", True:
            totals = [reach + stride - 1 for reach, stride in zip(reaches, strides, strict=True)]
            befores = [min(reach, (total + 1) // 2) for reach, total in zip(reaches, totals, strict=True)]
            return [(before, total - before) for before, total in zip(befores, totals, strict=True)]
    raise ConversionError(f"Paddle's convolution has no {padding} padding")


def window_of(layer: Any) -> dict[str, Any]:
    """The attributes of the operator that does what this `nnx.Conv` or `nnx.ConvTranspose` does."""
    rank = len(layer.kernel_size)
    strides, dilations = (list(per_axis(each or 1, rank)) for each in (layer.strides, layer.kernel_dilation))
    reaches = [(size - 1) * step for size, step in zip(layer.kernel_size, dilations, strict=True)]
    pairs = _padding(layer, reaches, strides)
    if pairs is None and set(dilations) != {1}:
        raise ConversionError("Paddle's SAME padding ignores the dilation. Give the padding as numbers")

    window: dict[str, Any] = {"strides": strides, "dilations": dilations}
    window["padding_algorithm"] = "SAME" if pairs is None else "EXPLICIT"
    if isinstance(layer, nnx.ConvTranspose) and pairs:
        # JAX counts what it adds to the input, and Paddle what it cuts from the result.
        cuts = [(reach - before, reach - after) for reach, (before, after) in zip(reaches, pairs, strict=True)]
        window["output_padding"] = [max(before - after, 0) if after < 0 else 0 for before, after in cuts]
        pairs = [(before, before if after < 0 else after) for before, after in cuts]
    window["paddings"] = [side for pair in pairs or [(0, 0)] * rank for side in pair]
    return window


def for_operator(window: dict[str, Any], op: Operation) -> dict[str, Any]:
    """`window`, checked against the operator that gets it."""
    rank, old = len(op.attributes["strides"]), op.attributes["paddings"]
    is_even = len(old) == rank or old[::2] == old[1::2]
    # For these, the model has steps of its own around the layer, which were made for the old one.
    if not is_even or op.attributes.get("padding_algorithm") == "SAME" or op.attributes.get("output_size"):
        raise ConversionError("the source pads or crops it in a way that fits only its own strides and padding")
    if min(window["paddings"]) < 0:
        raise ConversionError("Paddle has no operator with this padding")
    if len(window["strides"]) == rank:
        return window
    raise ConversionError("a convolution over one axis must keep its strides, its dilation and its padding")
