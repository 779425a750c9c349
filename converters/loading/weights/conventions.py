"""Layers that will take their weights and still not behave as the source's did, because of a default."""

import numpy as np
from flax import nnx

from converters.common.frameworks import Framework
from converters.common.trees import walk
from fusedops import BatchNorm


def _caution(layer: object, framework: Framework) -> str | None:
    match layer:
        case nnx.LayerNorm(epsilon=1e-6) | nnx.GroupNorm(epsilon=1e-6):
            return "the layer has Flax's default epsilon=1e-6, but PyTorch's and Paddle's default is 1e-5"
        case nnx.BatchNorm(momentum=0.99):
            return "the layer has Flax's default momentum=0.99, but PyTorch's and Paddle's default corresponds to 0.9"
        case nnx.Conv(padding="SAME") if np.max(layer.strides or 1) > 1 and max(layer.kernel_size) > 1:
            return (
                "the layer has Flax's default padding='SAME', which pads unevenly with a stride, unlike the source's "
                "`padding=n`"
            )
        case BatchNorm() if layer.unbiased != (framework == "torch"):
            return f"pass unbiased={not layer.unbiased} to update the running variance as {framework} does"
    return None


def cautions(module: nnx.Module, framework: Framework) -> list[str]:
    places: dict[str, list[str]] = {}
    for prefix, layer in walk(module):
        if caution := _caution(layer, framework):
            places.setdefault(caution, []).append(prefix.removesuffix(".") or type(layer).__name__)
    return [
        f"In {first}{f' and {len(others)} more' if others else ''}, {caution}."
        for caution, (first, *others) in places.items()
    ]
