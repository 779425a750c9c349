"""PyTorch's packed sequences, kept as a padded batch and its lengths.

A packed tensor has one row for each real step, so its shape depends on the lengths and is not known under `jit`. The
usual chain of packing, a recurrent layer and padding never needs those rows. They are gathered only if other code reads
them, which works outside `jit`. `padding/` checks that the steps which `jit` cannot trim do no harm.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from converters.model.runtime.handles import Handle
from converters.model.runtime.padding import trials
from converters.ops.arguments import concrete
from fusedops.checks import check_lengths


def _is_real(lengths: Int[Array | np.ndarray, " batch"], steps: int) -> Bool[Array | np.ndarray, "steps batch"]:
    return np.arange(steps)[:, None] < lengths[None]


class PackedRows(Handle):
    """The `data` of a `PackedSequence`."""

    def __init__(self, padded: Shaped[Array, "steps batch *features"], lengths: Int[Array, " batch"]) -> None:
        super().__init__(None)
        self.padded, self.lengths = padded, lengths

    @property
    def is_gathered(self) -> bool:
        return self._array is not None

    def _current(self) -> Any:
        if not self.is_gathered:
            lengths = concrete(self.lengths, "Reading the `data` of a packed sequence")
            self._array = self.padded[np.nonzero(_is_real(lengths, len(self.padded)))]
        return super()._current()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored().shape

    def shape_and_dtype(self) -> jax.ShapeDtypeStruct:
        """Under `jit` the padding counts as rows. PyTorch's own code asks only for the other axes."""
        steps, batch, *features = self.padded.shape
        rows = steps * batch if isinstance(self.lengths, jax.core.Tracer) else int(self.lengths.sum())
        return jax.ShapeDtypeStruct((rows, *features), self.padded.dtype)


class BatchSizes(Handle):
    """The `batch_sizes` of a `PackedSequence`. Under `jit` it goes on with zeros up to the padded length."""

    def __init__(self, lengths: Int[Array, " batch"], steps: int) -> None:
        super().__init__(_is_real(lengths, steps).sum(1))
        self.lengths = lengths


def _pack(x: Handle, lengths: Handle, batch_first: bool) -> tuple[PackedRows, BatchSizes]:
    padded, counts = jnp.asarray(x.read()), lengths.read()
    padded = padded.swapaxes(0, 1) if batch_first else padded
    check_lengths(counts, len(padded))
    if isinstance(counts, jax.core.Tracer):
        padded, longest = trials.pack(padded, counts)
    else:
        counts = np.asarray(counts)
        longest = int(counts.max())
        padded = padded[:longest]
    return PackedRows(padded, counts), BatchSizes(counts, longest)


def _unpack(data: Handle, batch_sizes: Handle) -> tuple[Handle, Handle]:
    """The padded batch, with time first, and its lengths."""
    if isinstance(data, PackedRows) and not data.is_gathered:  # gathered rows may have been written to
        return Handle(data.padded), Handle(data.lengths)
    sizes = concrete(batch_sizes.read(), "Working on the `data` of a packed sequence")
    is_real, rows = np.arange(sizes[0])[None] < sizes[:, None], jnp.asarray(data.read())
    padded = jnp.zeros((*is_real.shape, *rows.shape[1:]), rows.dtype).at[np.nonzero(is_real)].set(rows)
    return Handle(padded), Handle(is_real.sum(0))


def _pad(
    data: Handle, batch_sizes: Handle, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Handle, Handle]:
    padded, lengths = (handle.read() for handle in _unpack(data, batch_sizes))
    steps = max(total_length, len(padded))
    if isinstance(lengths, jax.core.Tracer):
        steps = total_length or batch_sizes.shape[0]  # less than the padded length is fine if it covers the real steps
        if (stand_in := trials.pad(padded, steps, padding_value)) is not None:
            return Handle(stand_in.swapaxes(0, 1) if batch_first else stand_in), Handle(lengths)
    padded = jnp.pad(padded[:steps], [(0, max(steps - len(padded), 0))] + [(0, 0)] * (padded.ndim - 1))
    is_real = jnp.expand_dims(_is_real(lengths, steps), range(2, padded.ndim))
    padded = jnp.where(is_real, padded, jnp.asarray(padding_value, padded.dtype))
    return Handle(padded.swapaxes(0, 1) if batch_first else padded), Handle(lengths)


def _count_sequences(batch_sizes: Handle) -> Handle:
    """`batch_sizes[0]`, as a size that is known under `jit`."""
    count = len(batch_sizes.lengths) if isinstance(batch_sizes, BatchSizes) else batch_sizes.read()[0]
    return Handle(np.array(count, np.int64))


PACKING: dict[str, Callable[..., Any]] = {
    "_pack_padded_sequence": _pack,
    "_pad_packed_sequence": _pad,
    "fusedops.unpack": _unpack,
    "fusedops.repack": lambda padded, lengths: PackedRows(padded.read(), lengths.read()),
    "fusedops.count_sequences": _count_sequences,
}
"""The operators that work on these handles."""
