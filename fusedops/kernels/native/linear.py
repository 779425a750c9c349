"""A matrix product that leaves out the rows that do not matter."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jaxtyping import Array, BFloat16, Bool, Float

from fusedops.kernels.native import library
from fusedops.kernels.native.kernel import Arrays, Kernel
from fusedops.kernels.native.library import as_rows, floats

_MANY = 32
"""With no side shorter than this, a product is limited by arithmetic and not by memory."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Linear(Kernel):
    """Of `x` `[..., inputs]`, `kernel` `[inputs, outputs]`, `needed`, and optionally `onto` `[..., outputs]`.

    `needed` is a scalar True, or marks the rows to compute. The product is added to `onto`, to which the other rows
    add nothing. Without `onto`, their results are arbitrary. The backward pass also leaves out each row whose gradient
    is zero. That happens inside C++, so it does not affect forward mode or higher derivatives.

    C++ computes in float32, and reads a kernel in bfloat16 as it is stored. If the processor can multiply in bfloat16
    and all rows are needed, XLA does that instead.
    """

    precision: PrecisionLike
    is_transposed: bool = False
    """Whether the kernel is `[outputs, inputs]`."""

    def fallback(self, *operands: Array) -> Arrays:
        x, kernel, needed, *onto = operands
        if onto:
            x = jnp.where(_for_each_row(needed, x)[..., None], x, 0)
        y = self.in_xla(x, kernel.T if self.is_transposed else kernel, self.precision)
        return [sum(onto, y)]

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        x, kernel, needed, *onto = operands
        if self._is_in_bfloat16(*operands):
            y = _multiply(as_rows(x), self._transposed(kernel) if self.is_transposed else kernel)
        else:
            inputs = [*self._first_inputs(x, kernel, needed), *map(_wide_rows, (x, *onto))]
            result = floats(inputs[1].size, kernel.shape[0 if self.is_transposed else 1])
            (y,) = self.call(
                "linear", inputs, [result], {3: 0} if onto else {}, adds=len(onto), **self._options(kernel)
            )
        return [y.reshape(*x.shape[:-1], -1).astype(jnp.result_type(x, kernel, *onto))], []

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        (x, kernel, needed, *onto), (d_y,) = operands, d_outputs
        if self._is_in_bfloat16(*operands):
            d_x = _multiply(as_rows(d_y), kernel if self.is_transposed else self._transposed(kernel))
            left, right = map(as_rows, (d_y, x) if self.is_transposed else (x, d_y))
            d_kernel = _multiply(self._transposed(left), right)  # XLA drops the one that is not wanted
        else:
            inputs = [*self._first_inputs(x, kernel, needed), _wide_rows(d_y)]
            if wanted[1]:  # otherwise XLA can free `x` after the forward pass
                inputs.append(_wide_rows(x))
            types = [floats(*array.shape) if wanted[at] else floats(0) for at, array in enumerate((as_rows(x), kernel))]
            d_x, d_kernel = self.call("linear_gradients", inputs, types, **self._options(kernel))
        d_x = d_x.reshape(x.shape).astype(x.dtype) if wanted[0] else d_x
        return d_x, d_kernel.astype(kernel.dtype), None, *(d_y.astype(addend.dtype) for addend in onto)

    def _first_inputs(self, x: Array, kernel: Array, needed: Array) -> list[Array]:
        stored = kernel if kernel.dtype == jnp.bfloat16 else kernel.astype(jnp.float32)
        return [stored, _for_each_row(needed, x).ravel()]

    def _options(self, kernel: Array) -> dict[str, Any]:
        return {"is_transposed": self.is_transposed, "is_narrow": kernel.dtype == jnp.bfloat16}

    def _is_in_bfloat16(self, x: Array, kernel: Array, needed: Array, *onto: Array) -> bool:
        is_whole = needed.ndim == 0 and not onto and min(len(as_rows(x)), *kernel.shape) >= _MANY
        can_multiply = self.instruction_set == "avx512" and library.multiplies_bfloat16()
        return is_whole and can_multiply and x.dtype == kernel.dtype == jnp.bfloat16

    def _transposed(self, matrix: BFloat16[Array, "rows columns"]) -> BFloat16[Array, "columns rows"]:
        """XLA has its fast product only for plain operands, and its own transpose takes as long as that product."""
        return self.call("transposed", [matrix], [jax.ShapeDtypeStruct(matrix.shape[::-1], matrix.dtype)])[0]


def _for_each_row(needed: Array, x: Float[Array, "*rows inputs"]) -> Bool[Array, "*rows"]:
    return jnp.broadcast_to(needed.astype(bool), x.shape[:-1])


def _wide_rows(x: Array) -> Array:
    return as_rows(x).astype(jnp.float32)


def _multiply(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)  # or jax 0.10 widens the operands first
