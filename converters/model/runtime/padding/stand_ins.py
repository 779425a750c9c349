"""Simpler code that a trial traces in place of some of our own, whose trace would not show that it is safe."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from converters.model.runtime.handles import put_view
from converters.ops.registry import OPERATORS
from fusedops.kernels.dropout import Dropout, DropoutMask


def _dropout_mask(dropout: Dropout, shape: tuple[int, ...]) -> DropoutMask:
    """The real one numbers its rows, padding included. That changes only which mask it draws."""
    seeds = jax.random.bits(dropout.key, shape)
    return DropoutMask(seeds[..., :1], seeds, dropout.rate)


def _put_view(base: Array, take: Callable[[Array], Array], view: Array) -> Array:
    """The real one flattens `base`, which hides its time axes."""
    put = jax.linear_transpose(take, jax.ShapeDtypeStruct(base.shape, jnp.float32))
    (is_written,), (values,) = put(jnp.ones(view.shape, jnp.float32)), put(jnp.asarray(view, jnp.float32))
    return jnp.where(is_written > 0, values.astype(base.dtype), base)


def _ctc_loss(log_probs: Array, *args: Any, **kwargs: Any) -> Array:
    """It reads each sequence only up to the length that it is given."""
    return OPERATORS["ctc_loss"].function(log_probs[:1], *args, **kwargs)


_STAND_INS: dict[Any, Callable[..., Any]] = {Dropout.mask: _dropout_mask, put_view: _put_view, "ctc_loss": _ctc_loss}


def stand_in(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The exporter that `fusedops.kernels.boundaries.exporting` takes."""
    return _STAND_INS[original](*args, **kwargs) if original in _STAND_INS else NotImplemented
