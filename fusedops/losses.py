"""An output layer together with its loss."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jaxtyping import Array, ArrayLike, Float, Int

from fusedops.checks import check_choice, check_fraction, check_shape
from fusedops.kernels import backends, cross_entropy, native
from fusedops.kernels.devices import accumulator
from fusedops.kernels.linear import project


def linear_cross_entropy(
    x: Float[ArrayLike, "*batch features"],
    kernel: Float[ArrayLike, "features classes"] | Float[ArrayLike, "classes features"],
    labels: Int[ArrayLike, "*batch"],
    bias: Float[ArrayLike, " classes"] | None = None,
    *,
    transposed: bool = False,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    soft_cap: float | None = None,
    precision: PrecisionLike = None,
) -> Float[Array, "..."]:
    """Computes the cross entropy of the logits `x @ kernel + bias`, without ever holding all of them.

    It works through the rows in chunks, and leaves out those that have no label. The result is that of PyTorch's
    `cross_entropy`, in at least float32. A batch that is sharded over a mesh is computed whole.

    Args:
      x: the output layer's input, of shape `[..., features]`.
      kernel: its weights, of shape `[features, classes]`.
      labels: the class of each row of `x`. They are not shifted. A label that is no class gives NaN.
      bias: an array of shape `[classes]`.
      transposed: whether `kernel` is `[classes, features]`, as an embedding is. Unlike `kernel.T`, this copies nothing.
      ignore_index: the label of the rows to leave out.
      reduction: "mean" averages over the rows that have a label, and "sum" adds them up. "none" gives each row's loss,
        with zeros for the others. Its backward pass must compute the logits again.
      label_smoothing: the share of the target that is spread evenly over all classes.
      soft_cap: if given, each logit `s` becomes `soft_cap * tanh(s / soft_cap)`.
      precision: JAX's precision for the matrix multiplications.

    Examples:
      >>> x, kernel = jnp.ones((2, 3, 8)), jnp.ones((8, 50))
      >>> labels = jnp.array([[4, 7, -100], [1, -100, -100]])
      >>> round(float(fusedops.linear_cross_entropy(x, kernel, labels)), 3)  # the logarithm of 50
      3.912
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_fraction("label_smoothing", label_smoothing)
    if soft_cap is not None and not soft_cap > 0:
        raise ValueError(f"`soft_cap` must be positive, but is {soft_cap}.")
    x, kernel, labels = jnp.asarray(x), jnp.asarray(kernel), jnp.asarray(labels)
    weights = [kernel] if bias is None else [kernel, jnp.asarray(bias)]
    _check_operands(x, labels, transposed, *weights)
    # Derivatives trace the layer again, after the settings that are in force now may have ended.
    layer = _OutputLayer(transposed, soft_cap, native.resolve_precision(precision), backends.resolve(None))
    labels = labels.astype(jnp.result_type(labels, jnp.int32))  # a narrow one could not hold `ignore_index`
    return _linear_cross_entropy(layer, reduction, x, labels, labels != ignore_index, label_smoothing or None, *weights)


@dataclasses.dataclass(frozen=True)
class _OutputLayer:
    is_transposed: bool
    soft_cap: float | None
    precision: PrecisionLike
    implementation: str | None

    def __call__(self, x: Array, needed: Array | None, kernel: Array, bias: Array | None = None) -> Array:
        with backends.preferring(self.implementation):
            logits = project(x, kernel, self.precision, is_transposed=self.is_transposed, needed=needed)
        logits = logits.astype(accumulator(logits.dtype))
        logits = logits if bias is None else logits + jax.lax.broadcast_to_rank(bias, logits.ndim)
        return logits if self.soft_cap is None else self.soft_cap * jnp.tanh(logits / self.soft_cap)


# A call outside `jit` then compiles its loop only once, and a rewrite of a traced model finds the loss by this name.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _linear_cross_entropy(
    layer: _OutputLayer, reduction: str, x: Array, labels: Array, counts: Array, smoothing: Array | None,
    *weights: Array,
) -> Array:  # fmt: skip
    # A single chunk would save no memory, and cost further passes over the kernel's gradient.
    if cross_entropy.can_chunk(x) and labels.size > cross_entropy.FEWEST_ROWS:
        in_chunks = cross_entropy.chunked_losses if reduction == "none" else cross_entropy.chunked_sum
        losses = in_chunks(layer, labels.ravel(), counts.ravel(), smoothing, x.reshape(-1, x.shape[-1]), *weights)
    else:
        x = jnp.where(counts[..., None], x, 0)  # a NaN in a row without a label must not reach the gradients
        losses = cross_entropy.row_losses(layer(x, None, *weights), labels, counts, smoothing)
    if reduction == "none":
        return losses.reshape(labels.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / counts.sum()


def _check_operands(x: Array, labels: Array, transposed: bool, kernel: Array, bias: Array | None = None) -> None:
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(f"`labels` must be integers, but has dtype {labels.dtype}.")
    for name, array in {"x": x, "kernel": kernel}.items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(f"`{name}` must be floating-point, but has dtype {array.dtype}.")
    if not x.ndim or labels.shape != x.shape[:-1]:
        raise ValueError(f"`labels` must have one class for each row of `x` {x.shape}, but has shape {labels.shape}.")
    axes = {"features": x.shape[-1], "classes": None}
    check_shape("kernel", kernel, dict(reversed(axes.items())) if transposed else axes)
    if bias is not None:
        check_shape("bias", bias, {"classes": kernel.shape[0 if transposed else 1]})
