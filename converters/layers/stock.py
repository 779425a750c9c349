"""Thin subclasses of stock layers, for what PyTorch's and Paddle's can do and Flax's cannot."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, PrecisionLike
from jaxtyping import Array, Float, Int

from converters.common.ties import Borrower
from converters.layers.wrappers import stand_in
from fusedops.kernels.convolution import convolve
from fusedops.kernels.devices import on_one_cpu
from fusedops.kernels.linear import project


class Buffer(nnx.Variable):
    """A tensor that is not trained: a buffer, a constant, or state that scripted code assigns to."""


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
        super().__init__(*args, **{"conv_general_dilated": convolve, **options})
        self.margins = margins
        self.mode = mode

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        widths = [(0, 0)] * (inputs.ndim - len(self.margins) - 1) + [*self.margins, (0, 0)]
        return super().__call__(jnp.pad(inputs, widths, self.mode), *args, **kwargs)


class Identity(nnx.Module):
    """The output projection of attention whose source has none in the same module."""

    def __call__(self, x: Array) -> Array:
        return x
