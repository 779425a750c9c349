"""The grouped product of a mixture of experts."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from converters.common.errors import ConversionError
from converters.ops.dtypes import DtypeCode, to_dtype
from converters.ops.registry import operator
from fusedops.kernels.experts import grouped_product


@operator("_grouped_mm", "transformers.grouped_mm_fallback", weights=("mat2",))
def grouped_mm(
    x: Float[Array, "rows inputs"],
    mat2: Float[Array, "groups inputs outputs"],
    offs: Int[Array, " groups"] | None = None,
    bias: None = None,
    out_dtype: DtypeCode | None = None,
) -> Float[Array, "rows outputs"]:
    """`offs` has the end of each group. Rows after the last give zeros."""
    if offs is None or x.ndim != 2 or mat2.ndim != 3 or bias is not None:
        raise ConversionError("a grouped matrix multiplication needs a 2D input, a 3D stack of matrices, and offsets")
    dtype = jnp.result_type(x, mat2)
    y = grouped_product(jnp.asarray(x, dtype), jnp.asarray(mat2, dtype), jnp.asarray(offs, jnp.int32))
    return y.astype(to_dtype(out_dtype, dtype))
