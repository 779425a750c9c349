"""Thin subclasses of stock layers, for what PyTorch's and Paddle's can do and Flax's cannot, or for a faster kernel."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn.linear import canonicalize_padding
from flax.typing import Dtype, PrecisionLike
from jaxtyping import Array, Float, Int

from converters.common.ties import Borrower
from converters.layers.wrappers import stand_in
from fusedops.kernels.convolution import convolve, mirrored
from fusedops.kernels.devices import on_one_cpu
from fusedops.kernels.linear import project
from fusedops.kernels.normalization import layer_norm, rms_norm
from fusedops.stochastic import draw_dropout


class Embed(Borrower, nnx.Embed):
    """An embedding whose padding row gets no gradient, and that gives NaN for a negative id as for a large one."""

    def __init__(self, num_embeddings: int, features: int, *, padding_idx: int | None = None, **options: Any) -> None:
        super().__init__(num_embeddings, features, **options)
        self.padding_idx = padding_idx

    def __call__(self, inputs: Int[Array, "*batch"], *args: Any, **kwargs: Any) -> Float[Array, "*batch features"]:
        ids = jnp.asarray(inputs)
        layout = jax.typeof(ids).sharding
        if not args and (layout.mesh.explicit_axes or jax.typeof(self.embedding[...]).sharding.mesh.explicit_axes):
            # Explicit axes ask how the rows are to be sharded: as the ids are.
            kwargs.setdefault("out_sharding", jax.P(*layout.spec, None))
        table, places = self.embedding[...], jnp.where(ids < 0, self.num_embeddings, ids)
        if table.dtype in (jnp.bfloat16, jnp.float16) and on_one_cpu(table) and not (args or kwargs):
            rows = _narrow_rows(table, places)
        else:
            # Flax would cast the whole table first, and so add up the gradients of a repeated id in half precision.
            as_stored = stand_in(self, {})
            vars(as_stored)["dtype"] = None
            rows = nnx.Embed.__call__(as_stored, places, *args, **kwargs)
        rows = rows.astype(self.dtype or rows.dtype)
        if self.padding_idx is None:
            return rows
        return jnp.where(ids[..., None] == self.padding_idx, jax.lax.stop_gradient(rows), rows)


@jax.custom_jvp
def _narrow_rows(table: Float[Array, "rows features"], ids: Int[Array, "*batch"]) -> Float[Array, "*batch features"]:
    """Gathers the bits. For floats in half precision, XLA's CPU compiler would first widen the whole table."""
    return jnp.take(table.view(jnp.uint16), ids, axis=0, fill_value=0xFFFF).view(table.dtype)  # which is a NaN


_narrow_rows.defjvps(lambda tangent, _, table, ids: jnp.take(tangent, ids, axis=0), None)


class TiedLinear(Borrower):
    """An output layer that shares its `weight` with an embedding, and so has it as `[out_features, in_features]`."""

    def __init__(
        self, in_features: int, out_features: int, *, use_bias: bool = True, dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32, precision: PrecisionLike = None, rngs: nnx.Rngs,
    ) -> None:  # fmt: skip
        initializer = nnx.initializers.lecun_normal(in_axis=1, out_axis=0)
        self.weight = nnx.Param(initializer(rngs.params(), (out_features, in_features), param_dtype))
        self.bias = nnx.Param(jnp.zeros(out_features, param_dtype)) if use_bias else nnx.data(None)
        self.in_features, self.out_features, self.use_bias = in_features, out_features, use_bias
        self.dtype, self.param_dtype, self.precision = dtype, param_dtype, precision

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        dtype = self.dtype or jnp.result_type(x, self.weight.dtype)
        y = project(jnp.asarray(x, dtype), self.weight[...].astype(dtype), self.precision, is_transposed=True)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias[...].astype(dtype), y.shape)


class PaddedConv(nnx.Conv):
    """A convolution that first pads its input by `margins`, in one of the modes of `jnp.pad`."""

    def __init__(self, *args: Any, margins: tuple[tuple[int, int], ...], mode: str, **options: Any) -> None:
        super().__init__(*args, **options)
        self.margins = margins
        self.mode = mode

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        widths = [(0, 0)] * (inputs.ndim - len(self.margins) - 1) + [*self.margins, (0, 0)]
        return super().__call__(jnp.pad(inputs, widths, self.mode), *args, **kwargs)


class ConvTranspose(nnx.ConvTranspose):
    """Runs our kernel, unless it has options that only Flax's code knows."""

    def __call__(self, inputs: Array) -> Array:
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
    """Runs our kernel, unless it has options that only Flax's code knows."""

    def __call__(self, x: Float[Array, "*shape"], *, mask: Array | None = None) -> Float[Array, "*shape"]:
        if mask is not None or not is_over_last_axis(self, x):
            return super().__call__(x, mask=mask)
        scale, bias = (None if param is None else param[...] for param in (self.scale, self.bias))
        x, scale, bias = self.promote_dtype((x, scale, bias), dtype=self.dtype)
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        return layer_norm(wide, scale, bias, self.epsilon).astype(x.dtype)


class RMSNorm(nnx.RMSNorm):
    """Runs our kernel, unless it has options that only Flax's code knows."""

    def __call__(self, x: Float[Array, "*shape"], mask: Array | None = None) -> Float[Array, "*shape"]:
        if mask is not None or self.scale is None or not is_over_last_axis(self, x):
            return super().__call__(x, mask=mask)
        x, scale = self.promote_dtype((x, self.scale[...]), dtype=self.dtype)
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        return rms_norm(wide, scale, self.epsilon).astype(x.dtype)


class Dropout(nnx.Dropout):
    """Draws its mask by our hash, which is faster than `jax.random.bernoulli` and which fused attention can draw."""

    def __call__(self, inputs: Array, *, deterministic: bool | None = None, rngs: Any = None) -> Array:
        is_off = self.deterministic if deterministic is None else deterministic
        if is_off is not False or rngs is not None or not self.can_draw:
            return super().__call__(inputs, deterministic=deterministic, rngs=rngs)
        return draw_dropout(self.rngs, self.rate)(inputs) if self.rate else inputs

    @property
    def can_draw(self) -> bool:
        return isinstance(self.rngs, nnx.RngStream) and not self.broadcast_dims


class Identity(nnx.Module):
    """The output projection of attention whose source has none in the same module."""

    def __call__(self, x: Array) -> Array:
        return x
