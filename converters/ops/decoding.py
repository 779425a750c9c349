"""The cache of `generate`."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Float, Int, Shaped

from converters.common.errors import ConversionError
from converters.ops.registry import operator
from fusedops.dot_product import RECALL
from fusedops.kernels.devices import accumulator, on_cpu


class Cache:
    """The keys and values for one step. Each `fusedops.cached` node that runs takes the next array.

    So a graph holds no layer's number, and the cache fits whichever layers the model has now.

    Args:
      arrays: those that the step before has `written`, or none for a first step.
      start: where the new tokens go.
      length: how many tokens there is room for.
      shift: how far the model should see them rolled to the right, if at all.
    """

    def __init__(self, arrays: Sequence[Array], start: Int[Array, ""], length: int, shift: Array | None = None) -> None:
        self._remaining, self._start, self._length, self._shift = iter(arrays), start, length, shift
        self._trace = get_opaque_trace_state()
        self.written: list[Array] = []

    def write(self, new: Float[Array, "batch count heads depth"]) -> Float[Array, "batch length heads depth"]:
        if get_opaque_trace_state() != self._trace:
            raise ConversionError("the cache cannot be written inside a transformation such as `remat` or `scan`")
        dtype = accumulator(new.dtype) if on_cpu() else new.dtype  # there XLA cannot write half precision in place
        if (old := next(self._remaining, None)) is None:
            old = jnp.zeros((len(new), self._length, *new.shape[2:]), dtype)
        self.written.append(lax.dynamic_update_slice_in_dim(old, new.astype(dtype), self._start, axis=1))
        return self.shifted(self.written[-1]).astype(new.dtype)

    def shifted(self, x: Shaped[Array, "batch length *rest"]) -> Shaped[Array, "batch length *rest"]:
        return x if self._shift is None else x[:, jnp.arange(self._length) - self._shift]

    def recall(self, key: Array, value: Array, mask: Array | None) -> list[Array]:
        """For attention in written source. It attends to its own tokens if its mask has more keys than it does."""
        is_for_all_tokens = mask is not None and key.ndim == 4 and key.shape[1] < jnp.shape(mask)[-1] == self._length
        return [self.write(key), self.write(value)] if is_for_all_tokens else [key, value]


_CACHE: contextvars.ContextVar[Cache] = contextvars.ContextVar("cache")


@contextlib.contextmanager
def using(cache: Cache) -> Iterator[None]:
    """The cache reaches its nodes this way, because a module of the user's may lie between the model and them."""
    tokens = _CACHE.set(cache), RECALL.set(cache.recall)
    try:
        yield
    finally:
        _CACHE.reset(tokens[0])
        RECALL.reset(tokens[1])


@operator("fusedops.cached")
def cached(new: Float[Array, "batch heads count depth"]) -> Float[Array, "batch heads length depth"]:
    """Stores the keys or the values of the new tokens, and returns those of all tokens.

    The cache has its heads after its length, as the kernels of attention take it. These transposes cancel against
    the kernel's, and XLA then writes in place.
    """
    return _CACHE.get().write(new.swapaxes(1, 2)).swapaxes(1, 2)
