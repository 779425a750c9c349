"""Subclasses of Flax's layers that take the same arguments, hold the same weights, and run our kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn.linear import canonicalize_padding
from jaxtyping import Array, Float

from fusedops.kernels import dropout
from fusedops.kernels.convolution import convolve, mirrored
from fusedops.kernels.interception import hidden
from fusedops.kernels.linear import linear_dot_general
from fusedops.kernels.normalization import layer_norm, rms_norm
from fusedops.stochastic import draw_dropout


class Linear(nnx.Linear):
    """An `nnx.Linear` that is faster on a CPU. Its backward pass skips the rows whose gradient is zero.

    Examples:
      >>> fusedops.Linear(8, 3, rngs=nnx.Rngs(0))(jnp.ones((2, 8))).shape
      (2, 3)
    """

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, **{"dot_general": linear_dot_general, **options})

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        # `nnx.capture` sees only the methods that a module's own class defines.
        return super().__call__(inputs, *args, **kwargs)


class Conv(nnx.Conv):
    """An `nnx.Conv` that is faster on a CPU.

    Examples:
      >>> fusedops.Conv(3, 8, (3, 3), strides=2, padding=1, rngs=nnx.Rngs(0))(jnp.ones((1, 6, 6, 3))).shape
      (1, 3, 3, 8)
    """

    def __init__(self, in_features: int, out_features: int, *args: Any, **options: Any) -> None:
        super().__init__(in_features, out_features, *args, **{"conv_general_dilated": convolve, **options})

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        return super().__call__(inputs, *args, **kwargs)


class ConvTranspose(nnx.ConvTranspose):
    """An `nnx.ConvTranspose` that is faster on a CPU, if it has `transpose_kernel=True` and numbers for its padding.

    Examples:
      >>> layer = fusedops.ConvTranspose(3, 4, (2, 2), 2, padding=1, transpose_kernel=True, rngs=nnx.Rngs(0))
      >>> layer(jnp.ones((1, 5, 5, 3))).shape
      (1, 10, 10, 4)
    """

    def __call__(self, inputs: Array) -> Array:
        with hidden():  # Qwix would take the mirrored kernel for the stored one
            return self._convolve(inputs)

    def _convolve(self, inputs: Array) -> Array:
        rank = len(self.kernel_size)
        is_plain = self.transpose_kernel and self.mask is None and self.preferred_element_type is None
        if not is_plain or isinstance(self.padding, str) or jnp.ndim(inputs) != rank + 2:
            return super().__call__(inputs)
        bias = None if self.bias is None else self.bias[...]
        x, kernel, bias = self.promote_dtype((inputs, self.kernel[...], bias), dtype=self.dtype)
        spread, dilation = (
            np.broadcast_to(steps or 1, rank).tolist() for steps in (self.strides, self.kernel_dilation)
        )
        padding = canonicalize_padding(self.padding, rank)
        y = convolve(x, mirrored(kernel, 1), (1,) * rank, padding, spread, dilation, precision=self.precision)
        return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)


def is_over_last_axis(norm: nnx.LayerNorm | nnx.RMSNorm, x: Array) -> bool:
    is_plain = norm.reduction_axes == norm.feature_axes == -1 and norm.axis_name is None
    return is_plain and jnp.shape(x)[-1:] == (norm.num_features,)


class LayerNorm(nnx.LayerNorm):
    """An `nnx.LayerNorm` that is faster on a CPU, if it normalises the last axis.

    Examples:
      >>> fusedops.LayerNorm(2, rngs=nnx.Rngs(0))(jnp.array([1.0, 3.0])).round().tolist()
      [-1.0, 1.0]
    """

    def __call__(self, x: Float[Array, "*shape"], *, mask: Array | None = None) -> Float[Array, "*shape"]:
        if mask is not None or not is_over_last_axis(self, x):
            return super().__call__(x, mask=mask)
        scale, bias = (None if param is None else param[...] for param in (self.scale, self.bias))
        x, scale, bias = self.promote_dtype((x, scale, bias), dtype=self.dtype)
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        return layer_norm(wide, scale, bias, self.epsilon).astype(x.dtype)


class RMSNorm(nnx.RMSNorm):
    """An `nnx.RMSNorm` that is faster on a CPU, if it normalises the last axis.

    Examples:
      >>> fusedops.RMSNorm(2, rngs=nnx.Rngs(0))(jnp.array([-3.0, 3.0])).round().tolist()
      [-1.0, 1.0]
    """

    def __call__(self, x: Float[Array, "*shape"], mask: Array | None = None) -> Float[Array, "*shape"]:
        if mask is not None or self.scale is None or not is_over_last_axis(self, x):
            return super().__call__(x, mask=mask)
        x, scale = self.promote_dtype((x, self.scale[...]), dtype=self.dtype)
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        return rms_norm(wide, scale, self.epsilon).astype(x.dtype)


class Dropout(nnx.Dropout):
    """An `nnx.Dropout` whose mask is a hash. That is faster to draw, and `dot_product_attention` can draw it too.

    Examples:
      >>> fusedops.Dropout(0.5, rngs=nnx.Rngs(0))(jnp.ones(100)).max().item()
      2.0
    """

    def __call__(self, inputs: Array, *, deterministic: bool | None = None, rngs: Any = None) -> Array:
        is_off = self.deterministic if deterministic is None else deterministic
        if is_off is not False or rngs is not None or not self.can_draw:
            return super().__call__(inputs, deterministic=deterministic, rngs=rngs)
        return draw_dropout(self.rngs, self.rate)(inputs) if self.rate else inputs

    def draw(self, rngs: nnx.RngStream | None = None) -> dropout.Dropout | None:
        """A fresh mask, from `rngs` or else from the layer's own stream. It is None if nothing is to be dropped."""
        if self.deterministic or not self.rate:
            return None
        stream = self.rngs if rngs is None else rngs
        if not isinstance(stream, nnx.RngStream) or self.broadcast_dims:
            raise ValueError("To drop inside attention, a `Dropout` needs a random stream and no `broadcast_dims`.")
        return draw_dropout(stream, self.rate)

    @property
    def can_draw(self) -> bool:
        return isinstance(self.rngs, nnx.RngStream) and not self.broadcast_dims
