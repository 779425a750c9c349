"""Linear systems and factorisations, over any leading axes.

Compiled code cannot raise as PyTorch does, so a matrix that is singular, or not positive definite, gives infinities or
NaN. The `info` of the `_ex` forms is then 1.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Inexact, Int

from converters.ops.arguments import axes_of, choose
from converters.ops.dtypes import DtypeCode, to_dtype
from converters.ops.products import matmul
from converters.ops.promotion import align, cast, promote
from converters.ops.reductions import linalg_vector_norm
from converters.ops.registry import operator
from converters.ops.tangents import with_gradient_of
from converters.ops.views import adjoint

Matrix = Inexact[Array, "... rows columns"]
Info = Int[Array, "..."]

_IS_UPPER = {"L": False, "U": True}


def _same_batch(a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
    a, b = promote(a, b)
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return jnp.broadcast_to(a, batch + a.shape[-2:]), jnp.broadcast_to(b, batch + b.shape[-2:])


def _hermitian(x: Matrix, upper: bool) -> Matrix:
    """PyTorch reads one triangle, but shares the gradient between both."""
    x = cast(x)
    lower = adjoint(x) if upper else x
    return with_gradient_of(jnp.tril(lower) + adjoint(jnp.tril(lower, -1)), (x + adjoint(x)) / 2)


def _info(result: Matrix) -> Info:
    return (~jnp.isfinite(result).all((-2, -1))).astype(jnp.int32)


def _lu(x: Matrix) -> tuple[Matrix, Array]:
    """LAPACK's form, whose pivots count from one."""
    factors, pivots, _ = lax.linalg.lu(lax.stop_gradient(cast(x)))
    return factors, pivots + 1


@operator()
def _linalg_check_errors(info: Info, api_name: str, *, is_matrix: bool) -> None:
    """A decomposed export has this after each `_ex` form. A failure shows in the result instead."""


@operator("linalg_inv", "inverse")
def linalg_inv(x: Matrix) -> Matrix:
    return jnp.linalg.inv(x)


@operator()
def linalg_inv_ex(x: Matrix, *, check_errors: bool = False) -> tuple[Matrix, Info]:
    inverse = linalg_inv(x)
    return inverse, _info(inverse)


@operator()
def linalg_solve(a: Matrix, b: Array, *, left: bool = True) -> Array:
    if not left:
        return linalg_solve(a.mT, b.mT).mT
    if b.ndim == 1 or b.shape == a.shape[:-1]:  # a vector, or one for each matrix
        return jnp.linalg.solve(*_same_batch(a, b[..., None]))[..., 0]
    return jnp.linalg.solve(*_same_batch(a, b))


@operator()
def _linalg_solve_ex(
    a: Matrix, b: Array, *, left: bool = True, check_errors: bool = False
) -> tuple[Array, Matrix, Array, Info]:
    factors, pivots = _lu(a)
    is_singular = (factors.diagonal(0, -2, -1) == 0).any(-1)
    return linalg_solve(a, b, left=left), factors, pivots, is_singular.astype(jnp.int32)


@operator()
def linalg_solve_ex(a: Matrix, b: Array, *, left: bool = True, check_errors: bool = False) -> tuple[Array, Info]:
    solution, _, _, info = _linalg_solve_ex(a, b, left=left)
    return solution, info


@operator()
def linalg_solve_triangular(
    a: Matrix, b: Matrix, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Matrix:
    return lax.linalg.triangular_solve(*_same_batch(a, b), left_side=left, lower=not upper, unit_diagonal=unitriangular)


@operator()
def triangular_solve(
    x: Matrix, a: Matrix, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Matrix, Matrix]:
    """The older form, which also returns a copy of `a`."""
    a, x = _same_batch(a, x)
    system = a.mT if transpose else a
    return linalg_solve_triangular(system, x, upper=upper != transpose, unitriangular=unitriangular), a


@operator()
def linalg_cholesky(x: Matrix, *, upper: bool = False) -> Matrix:
    lower = lax.linalg.cholesky(_hermitian(x, upper), symmetrize_input=False)
    return adjoint(lower) if upper else lower


@operator()
def linalg_cholesky_ex(x: Matrix, *, upper: bool = False, check_errors: bool = False) -> tuple[Matrix, Info]:
    factor = linalg_cholesky(x, upper=upper)
    return factor, _info(factor)


@operator()
def cholesky(x: Matrix, upper: bool = False) -> Matrix:
    return linalg_cholesky(x, upper=upper)


@operator()
def cholesky_solve(x: Matrix, input2: Matrix, upper: bool = False) -> Matrix:
    lower, x = _same_batch(adjoint(input2) if upper else input2, x)
    # PyTorch differentiates the system itself, so the triangle that was not read gets a gradient too.
    return lax.custom_linear_solve(
        lambda y: lower @ (adjoint(lower) @ y),
        x,
        solve=lambda _, y: jax.scipy.linalg.cho_solve((lower, True), y),
        transpose_solve=lambda _, y: jax.scipy.linalg.cho_solve((lower.conj(), True), y),
    )


@operator()
def cholesky_inverse(x: Matrix, upper: bool = False) -> Matrix:
    return cholesky_solve(jnp.eye(x.shape[-1], dtype=x.dtype), x, upper)


@operator()
def linalg_qr(x: Matrix, mode: str = "reduced") -> tuple[Matrix, Matrix]:
    q, r = lax.linalg.qr(cast(x), full_matrices=mode == "complete" and x.shape[-2] > x.shape[-1])
    return (jnp.zeros(0, q.dtype) if mode == "r" else q), r


@operator()
def qr(x: Matrix, some: bool = True) -> tuple[Matrix, Matrix]:
    return linalg_qr(x, "reduced" if some else "complete")


@operator()
def linalg_svdvals(x: Matrix, *, driver: str | None = None) -> Array:
    return jnp.linalg.svd(x, compute_uv=False)


@operator()
def linalg_svd(x: Matrix, full_matrices: bool = True, *, driver: str | None = None) -> tuple[Matrix, Array, Matrix]:
    u, values, vh = jnp.linalg.svd(x, full_matrices=False)
    if full_matrices and x.shape[-2] != x.shape[-1]:
        # The vectors that complete a basis are arbitrary, so they have no gradient.
        all_u, _, all_vh = jnp.linalg.svd(lax.stop_gradient(x), full_matrices=True)
        rank = values.shape[-1]
        u, vh = jnp.concatenate([u, all_u[..., rank:]], -1), jnp.concatenate([vh, all_vh[..., rank:, :]], -2)
    return u, values, vh


@operator()
def _linalg_svd(
    x: Matrix, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None
) -> tuple[Array, Array, Array]:
    nothing = jnp.zeros(0, x.dtype)
    return linalg_svd(x, full_matrices) if compute_uv else (nothing, linalg_svdvals(x), nothing)


@operator()
def svd(x: Matrix, some: bool = True, compute_uv: bool = True) -> tuple[Matrix, Array, Matrix]:
    if compute_uv:
        u, values, vh = linalg_svd(x, full_matrices=not some)
        return u, values, adjoint(vh)
    u, v = (jnp.zeros((*x.shape[:-2], size, size), x.dtype) for size in x.shape[-2:])
    return u, linalg_svdvals(x), v


@operator()
def linalg_eigh(x: Matrix, UPLO: str = "L") -> tuple[Array, Matrix]:
    matrix = _hermitian(x, choose("UPLO", UPLO.upper(), _IS_UPPER))
    vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False)
    return values, vectors


@operator()
def linalg_eigvalsh(x: Matrix, UPLO: str = "L") -> Array:
    return linalg_eigh(x, UPLO)[0]


@operator()
def _linalg_eigh(x: Matrix, UPLO: str = "L", compute_v: bool = True) -> tuple[Array, Array]:
    values, vectors = linalg_eigh(x, UPLO)
    return values, vectors if compute_v else jnp.zeros(0, vectors.dtype)


@operator("linalg_det", "det")
def linalg_det(x: Matrix) -> Array:
    return jnp.linalg.det(x) if x.shape[-1] else jnp.ones(x.shape[:-2], x.dtype)


@operator("linalg_slogdet", "slogdet")
def linalg_slogdet(x: Matrix) -> tuple[Array, Array]:
    return tuple(jnp.linalg.slogdet(x))


@operator()
def _linalg_det(x: Matrix) -> tuple[Array, Matrix, Array]:
    return linalg_det(x), *_lu(x.mT)  # PyTorch factorises the transpose, which LAPACK takes without a copy


@operator()
def _linalg_slogdet(x: Matrix) -> tuple[Array, Array, Matrix, Array]:
    return *linalg_slogdet(x), *_lu(x.mT)


@operator()
def logdet(x: Matrix) -> Array:
    sign, magnitude = linalg_slogdet(x)
    return magnitude + jnp.log(sign) if jnp.iscomplexobj(x) else jnp.where(sign < 0, jnp.nan, magnitude)


@operator("linalg_pinv", "pinverse")
def linalg_pinv(
    x: Matrix, rcond: ArrayLike | None = None, hermitian: bool = False, *, atol: ArrayLike | None = None,
    rtol: ArrayLike | None = None,
) -> Matrix:  # fmt: skip
    """Singular values count as zero up to `atol`, or up to `rtol` times the largest."""
    x = cast(x)
    rtol = rcond if rtol is None else rtol
    if rtol is None:
        rtol = jnp.where(cast(0.0 if atol is None else atol) > 0, 0, max(x.shape[-2:]) * jnp.finfo(x.dtype).eps)
    matrix = with_gradient_of(_hermitian(x, upper=False), x) if hermitian else x
    if atol is not None and x.size:
        rtol, atol, largest = align(cast(rtol), cast(atol), linalg_svdvals(lax.stop_gradient(matrix))[..., 0])
        rtol = jnp.maximum(rtol, atol / largest)
    return _pinv(matrix, jnp.broadcast_to(cast(rtol), x.shape[:-2]))


@jax.custom_jvp
def _pinv(x: Matrix, rtol: Array) -> Matrix:
    return jnp.linalg.pinv(x, rtol)


@_pinv.defjvp
def _pinv_jvp(primals: tuple, tangents: tuple) -> tuple[Matrix, Matrix]:
    """JAX's own rule keeps `rtol` as a constant, which fails if it was traced inside an inner `jit`."""
    x, rtol = primals
    return jax.jvp(lambda x: jnp.linalg.pinv(x, rtol), [x], [tangents[0]])


@operator("linalg_matrix_power", "matrix_power")
def linalg_matrix_power(x: Matrix, n: int) -> Matrix:
    return jnp.linalg.matrix_power(x, n)


@operator("linalg_matrix_exp", "matrix_exp")
def linalg_matrix_exp(x: Matrix) -> Matrix:
    return jax.scipy.linalg.expm(x) if x.size else x


@operator()
def linalg_multi_dot(tensors: Sequence[Array]) -> Array:
    return functools.reduce(matmul, tensors)


@operator()
def linalg_matrix_norm(
    x: Array, ord: float | str = "fro", dim: Sequence[int] = (-2, -1), keepdim: bool = False, *,
    dtype: DtypeCode | None = None,
) -> Array:  # fmt: skip
    if ord == "fro":
        return linalg_vector_norm(x, 2, dim, keepdim, dtype=dtype)
    matrices = jnp.moveaxis(cast(x, to_dtype(dtype)), dim, (-2, -1))
    if ord == "nuc":
        norms = linalg_svdvals(matrices).sum(-1)
    else:
        # Each of the others is the largest or the smallest of the singular values, or of the sums of columns or rows.
        order = float(ord)
        if abs(order) == 2:
            candidates = linalg_svdvals(matrices)
        else:
            candidates = linalg_vector_norm(matrices, 1, -2 if abs(order) == 1 else -1)
        if not candidates.shape[-1]:
            candidates = jnp.zeros((*candidates.shape[:-1], 1), candidates.dtype)
        norms = candidates.max(-1) if order > 0 else candidates.min(-1)
    return jnp.expand_dims(norms, tuple(dim)) if keepdim else norms


@operator()
def nuclear_norm(x: Array, dim: Sequence[int] | bool = (0, 1), keepdim: bool = False) -> Array:
    if isinstance(dim, bool):
        return nuclear_norm(x, keepdim=dim)
    return linalg_matrix_norm(x, "nuc", dim, keepdim)


@operator()
def linalg_norm(
    x: Array, ord: float | str | None = None, dim: int | Sequence[int] | None = None, keepdim: bool = False, *,
    dtype: DtypeCode | None = None,
) -> Array:  # fmt: skip
    if ord is not None and len(axes := axes_of(x, dim)) == 2:
        return linalg_matrix_norm(x, ord, axes, keepdim, dtype=dtype)
    return linalg_vector_norm(x, 2 if ord is None else float(ord), dim, keepdim, dtype=dtype)
