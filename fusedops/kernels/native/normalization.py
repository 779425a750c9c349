"""Batch norm of channels-last arrays, and layer norm over the last axis."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fusedops.kernels.native.kernel import Arrays, Kernel
from fusedops.kernels.native.library import as_rows, floats, gradient_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNorm(Kernel):
    """Of `x`, `scale` and `bias`. The outputs are the result, and the batch's mean and variance, without gradients."""

    epsilon: float

    def fallback(self, *operands: Array) -> Arrays:
        return self.in_xla(*operands, self.epsilon)

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        x, scale, bias = operands
        rough, rest, variance = self.call("batch_statistics", [as_rows(x)], [floats(len(scale))] * 3)
        gain = lax.rsqrt(variance + self.epsilon) * scale
        center, gain, shift = (lax.broadcast_to_rank(v, x.ndim) for v in (rough, gain, bias - rest * gain))
        return [(x - center) * gain + shift, rough + rest, variance], [rough.view(jnp.uint32), rest.view(jnp.uint32)]

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        x, scale, _ = operands
        inverse_deviation = lax.rsqrt(outputs[2] + self.epsilon)
        rough, rest = (part.view(jnp.float32) for part in saved)
        return _gradients(self, x, rough, rest, inverse_deviation, scale, d_outputs[0], wanted[0], from_batch=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StaticBatchNorm(Kernel):
    """Of `x`, `scale`, `bias`, `mean` and `variance`. Only its gradient has sums, so only that is in C++."""

    epsilon: float

    def fallback(self, *operands: Array) -> Arrays:
        return [self.in_xla(*operands, self.epsilon)]

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        return self.fallback(*operands), []

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        x, scale, _, mean, variance = operands
        inverse_deviation = lax.rsqrt(variance + self.epsilon)
        d_x, d_scale, d_bias = _gradients(
            self, x, mean, jnp.zeros_like(mean), inverse_deviation, scale, d_outputs[0], wanted[0], from_batch=False
        )
        gain = inverse_deviation * scale
        return d_x, d_scale, d_bias, -d_bias * gain, -0.5 * d_scale * gain * inverse_deviation


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerNorm(Kernel):
    """Of `x` `[..., features]`, `scale` and `bias`. Finding the statistics again costs less than saving them."""

    epsilon: float
    centers: bool = True
    """If not, it is an RMS norm."""

    def fallback(self, *operands: Array) -> Arrays:
        return [self.in_xla(*operands, self.epsilon, self.centers)]

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        x, scale, bias = operands
        rows = as_rows(x)
        (y,) = self.call("layer_norm", [rows, scale, bias], [floats(*rows.shape)], **self._options)
        return [y.reshape(x.shape)], []

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Arrays:
        x, scale, bias = operands
        inputs = as_rows(x), scale, as_rows(d_outputs[0])
        types = gradient_of(as_rows(x)), gradient_of(scale), gradient_of(bias)
        d_x, d_scale, d_bias = self.call("layer_norm_gradients", inputs, types, **self._options)
        return d_x.reshape(x.shape), d_scale, d_bias

    @property
    def _options(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon, "centers": self.centers}


def _gradients(
    kernel: Kernel, x: Array, rough: Array, rest: Array, inverse_deviation: Array, scale: Array, d_y: Array,
    wants_x: bool, *, from_batch: bool,
) -> tuple[Array | None, Array, Array]:  # fmt: skip
    inputs = as_rows(x), rough, rest, inverse_deviation, scale, as_rows(d_y)
    types = gradient_of(as_rows(x), wants_x), gradient_of(scale), gradient_of(scale)
    d_x, d_scale, d_bias = kernel.call("batch_norm_gradients", inputs, types, from_batch=from_batch)
    return d_x.reshape(x.shape) if wants_x else None, d_scale, d_bias
