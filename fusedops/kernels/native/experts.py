"""The grouped product of a mixture of experts."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fusedops.kernels.native.kernel import Arrays, Kernel
from fusedops.kernels.native.library import floats, gradient_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedProduct(Kernel):
    """Of `x` `[rows, inputs]`, `weights` `[groups, outputs, inputs]` and `ends` `[groups]`.

    C++ computes in float32, and reads weights in bfloat16 as they are stored.
    """

    def fallback(self, *operands: Array) -> Arrays:
        x, weights, ends = operands
        return [self.in_xla(x, weights.mT, ends)]

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        x, weights, _ = operands
        (y,) = self._call("grouped_product", operands, [floats(x.shape[0], weights.shape[1])])
        return [y.astype(x.dtype)], []

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Arrays:
        types = [floats(*gradient_of(array, wanted[at]).shape) for at, array in enumerate(operands[:2])]
        gradients = self._call("grouped_product_gradients", [*operands, *d_outputs], types)
        return [gradient.astype(operands[at].dtype) for at, gradient in enumerate(gradients)]

    def _call(self, name: str, inputs: Arrays, outputs: Sequence[jax.ShapeDtypeStruct]) -> Arrays:
        x, weights, ends, *d_y = inputs
        x, *d_y = (rows.astype(jnp.float32) for rows in (x, *d_y))
        return self.call(name, [x, weights, ends, *d_y], outputs, is_narrow=weights.dtype == jnp.bfloat16)
