"""Convolution and max pooling of channels-last images with up to three axes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision, PrecisionLike
from jaxtyping import Array

from fusedops.kernels.native.kernel import Arrays, Kernel
from fusedops.kernels.native.library import gradient_of
from fusedops.kernels.windows import Geometry

MOST_AXES = 3


def _window_options(geometry: Geometry) -> dict[str, Any]:
    return {
        "window": geometry.window,
        "strides": geometry.strides,
        "dilation": geometry.dilation,
        "before": geometry.before,
    }


def _by_tap(kernel: Array) -> Array:
    return kernel.reshape(-1, *kernel.shape[-2:])


def _images_like(x: Array, size: Sequence[int], channels: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(x), *size, channels), x.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convolution(Kernel):
    """Of `x` `[batch, *space, inputs]` and `kernel` `[*window, inputs / groups, outputs]`."""

    geometry: Geometry
    precision: PrecisionLike

    def fallback(self, *operands: Array) -> Arrays:
        return [self.in_xla(*operands, self.geometry, self.precision)]

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        x, kernel = operands
        y = _images_like(x, self.geometry.result_size(x.shape[1:-1]), kernel.shape[-1])
        return self.call_widened("convolution", [x, _by_tap(kernel)], [y], **self._options(x, kernel)), []

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        x, kernel = operands
        inputs = x, _by_tap(kernel), d_outputs[0]
        types = list(map(gradient_of, inputs[:2], wanted))
        d_x, d_kernel = self.call_widened("convolution_gradients", inputs, types, **self._options(x, kernel))
        return d_x, d_kernel.reshape(kernel.shape) if wanted[1] else None

    def _options(self, x: Array, kernel: Array) -> dict[str, Any]:
        return _window_options(self.geometry) | {"winograd": self._suits_winograd(x, kernel)}

    def _suits_winograd(self, x: Array, kernel: Array) -> bool:
        """It needs a quarter of the multiplications, and rounds a few times as much."""
        geometry, (inputs, outputs) = self.geometry, kernel.shape[-2:]
        is_plain = (
            geometry.window == (3, 3) and {*geometry.strides, *geometry.dilation} == {1} and inputs == x.shape[-1]
        )
        # With few channels or few pixels, its transforms cost more than it saves.
        size = geometry.result_size(x.shape[1:-1])
        pays = min(inputs, outputs) >= 16 and min(size) >= 3 and len(x) * math.prod(size) >= 64
        return is_plain and pays and _allows_rounding(self.precision)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransposedConvolution(Convolution):
    """The input's gradient of the `Convolution` with these fields. Its operands are `d_y` and that one's kernel."""

    groups: int

    def fallback(self, *operands: Array) -> Arrays:
        return [self.in_xla(*operands, self.geometry, self.groups, self.precision)]

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        x, kernel = operands
        y = _images_like(x, self.geometry.input_size(x.shape[1:-1]), kernel.shape[-2] * self.groups)
        options = _window_options(self.geometry) | {"winograd": False}
        return self.call_widened("transposed_convolution", [x, _by_tap(kernel)], [y], **options), []

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        (x, kernel), (d_y,) = operands, d_outputs
        (d_x,), _ = super().forward(d_y, kernel)
        _, d_kernel = super().backward((d_y, kernel), (), (), [x], (False, True))
        return d_x, d_kernel


def _allows_rounding(precision: Any) -> bool:
    if isinstance(precision, tuple):
        return all(map(_allows_rounding, precision))
    return precision in (None, Precision.DEFAULT, Precision.HIGH, "default", "high", "bfloat16", "tensorfloat32")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaxPool(Kernel):
    """Of `x` `[batch, *space, channels]`, for a window of at most 256 taps. It saves which tap won."""

    geometry: Geometry

    def fallback(self, *operands: Array) -> Arrays:
        return [self.in_xla(*operands, self.geometry)]

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        (x,) = operands
        pooled = _images_like(x, self.geometry.result_size(x.shape[1:-1]), x.shape[-1])
        winners = jax.ShapeDtypeStruct((math.prod(pooled.shape[:-1]), math.ceil(x.shape[-1] / 16) * 16), jnp.uint8)
        y, saved = self.call_widened("max_pool", [x], [pooled, winners], **_window_options(self.geometry))
        return [y], [saved]

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Arrays:
        options = _window_options(self.geometry)
        return self.call_widened("max_pool_gradient", [*d_outputs, *saved], [gradient_of(operands[0])], **options)
