"""Matrix and tensor products."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from converters.ops.arithmetic import add
from converters.ops.facts import outputs_on_axis
from converters.ops.promotion import align, promote
from converters.ops.registry import operator
from fusedops.kernels.linear import project


@operator("matmul", "linalg_matmul")
def matmul(x: Array, other: Array) -> Array:
    x, other = promote(x, other)
    if other.ndim <= 2:
        return jnp.tensordot(x, other, 1)
    return jnp.matmul(*align(x, other)) if x.ndim > 1 else jnp.einsum("i,...io->...o", x, other)


@operator("mm", "bmm")
def mm(x: Array, mat2: Array) -> Array:
    return matmul(x, mat2)


@operator()
def mv(x: Array, vec: Array) -> Array:
    return matmul(x, vec)


@operator()
def dot(x: Array, tensor: Array) -> Array:
    return matmul(x, tensor)


@operator()
def vdot(x: Array, other: Array) -> Array:
    return matmul(jnp.conj(x), other)


@operator("outer", "ger")
def outer(x: Array, vec2: Array) -> Array:
    x, vec2 = promote(x, vec2)
    return jnp.outer(x, vec2)


@operator("fusedops.linear_of_few_rows")  # saved models have this name for a tied output layer
@operator(weights=("weight", "bias"), matrices=outputs_on_axis(0))
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    x, weight = promote(x, weight)
    y = project(x, weight, None, is_transposed=True) if _fits_kernel(weight) else matmul(x, weight.T)
    return y if bias is None else add(y, bias)


@operator(weights=("weight", "bias"))
def bilinear(input1: Array, input2: Array, weight: Array, bias: Array | None = None) -> Array:
    y = einsum("...i,oij,...j->...o", [input1, weight, input2])
    return y if bias is None else add(y, bias)


@operator()
def addmm(x: Array, mat1: Array, mat2: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    product = matmul(mat1, mat2)
    product = product if alpha == 1 else alpha * product
    return product if beta == 0 else add(product, x, beta)  # with a zero `beta`, even a NaN in `x` is ignored


@operator()
def baddbmm(x: Array, batch1: Array, batch2: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    return addmm(x, batch1, batch2, beta=beta, alpha=alpha)


@operator()
def einsum(equation: str, tensors: Sequence[Array], *, path: Sequence[int] | None = None) -> Array:
    return jnp.einsum(equation.replace(" ", ""), *promote(*tensors))


@operator()
def tensordot(x: Array, other: Array, dims_self: Sequence[int], dims_other: Sequence[int]) -> Array:
    x, other = promote(x, other)
    for mine, theirs in zip(dims_self, dims_other, strict=True):
        if x.shape[mine] != other.shape[theirs] and 1 in (x.shape[mine], other.shape[theirs]):  # it is broadcast
            x, other = x.sum(mine, keepdims=True), other.sum(theirs, keepdims=True)
    return jnp.tensordot(x, other, (dims_self, dims_other))


@operator("fusedops.affine", weights=("weight", "bias"), matrices=outputs_on_axis(1))
def affine(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`linear` for a weight of `[inputs, outputs]`."""
    x, weight = promote(x, weight)
    y = project(x, weight, None) if _fits_kernel(weight) else matmul(x, weight)
    return y if bias is None else add(y, bias)


def _fits_kernel(weight: Array) -> bool:
    return weight.ndim == 2 and not jnp.iscomplexobj(weight)


@operator()
def linalg_cross(x: Array, other: Array, *, dim: int = -1) -> Array:
    x, other = promote(x, other)
    return jnp.cross(x, other, axis=dim)


@operator()
def cross(x: Array, other: Array, dim: int | None = None) -> Array:
    return linalg_cross(x, other, dim=x.shape.index(3) if dim is None else dim)


@operator()
def addmv(x: Array, mat: Array, vec: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    return addmm(x, mat, vec, beta=beta, alpha=alpha)


@operator()
def addbmm(x: Array, batch1: Array, batch2: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    """The sum over the batch is one product of the matrices laid side by side."""
    side_by_side = batch1.swapaxes(0, 1).reshape(batch1.shape[1], -1)
    return addmm(x, side_by_side, batch2.reshape(-1, batch2.shape[2]), beta=beta, alpha=alpha)


@operator()
def addr(x: Array, vec1: Array, vec2: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    return addmm(x, vec1[:, None], vec2[None], beta=beta, alpha=alpha)


@operator()
def inner(x: Array, other: Array) -> Array:
    return jnp.inner(*promote(x, other))


@operator()
def kron(x: Array, other: Array) -> Array:
    return jnp.kron(*promote(x, other))


@operator()
def linalg_vecdot(x: Array, y: Array, *, dim: int = -1) -> Array:
    x, y = align(*promote(x, y))
    return (x.conj() * y).sum(dim)
