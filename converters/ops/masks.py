"""A mask of attention as what it is: a window around each query, the padding, the documents, and two values."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

from converters.ops.arguments import is_symbolic
from converters.ops.deferred import Deferred
from converters.ops.registry import operator
from fusedops.kernels.boundaries import is_exporting

Part = Array | np.ndarray
"""Has the rank of its mask, and broadcasts to it."""

_LARGEST_CONCRETE_PLANE = 64 * 64


def constant_of(value: Any) -> Any:
    """Its one value, if that is known while JAX traces, and otherwise None."""
    if isinstance(value, np.ndarray):
        return value.flat[0].item() if value.size == 1 else None
    return value if isinstance(value, int | float) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """For query `i`, the keys from `i + first_offset` to `i + last_offset` for which `keep` is True."""

    first_offset: int | None = None
    last_offset: int | None = None
    keep: Bool[Part, "*#batch #queries #keys"] | None = None
    documents: Int[Part, "*#batch 1 keys"] | None = None
    """For a packed row, the document of each token. A query sees only the keys of its own."""

    @property
    def has_window(self) -> bool:
        return self.first_offset is not None or self.last_offset is not None

    @property
    def is_everything(self) -> bool:
        return not self.has_window and self.keep is None and self.documents is None

    def __and__(self, other: "Region") -> "Region":
        first = max((x.first_offset for x in (self, other) if x.first_offset is not None), default=None)
        last = min((x.last_offset for x in (self, other) if x.last_offset is not None), default=None)
        keeps = [x.keep for x in (self, other) if x.keep is not None]
        documents = [x.documents for x in (self, other) if x.documents is not None]
        keeps += [ids.mT == ids for ids in documents[1:]]
        return Region(first, last, _all_of(keeps), documents[0] if documents else None)

    def complement(self) -> "Region | None":
        """None if the other keys form no region, as those on both sides of a window do not."""
        if self.documents is not None:
            return None
        match self.first_offset, self.last_offset, self.keep:
            case int(first), None, None:
                return Region(last_offset=first - 1)
            case None, int(last), None:
                return Region(first_offset=last + 1)
            case None, None, keep if keep is not None:
                return Region(keep=~keep)
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    """A tensor that equals `inside` in a region, and the number `outside` elsewhere. `Mask.of` makes one."""

    shape: tuple[int, ...]
    inside: Shaped[Part, "*#batch #queries #keys"]
    region: Region
    outside: float

    @classmethod
    def of(cls, shape: Sequence[int], inside: Part, region: Region | None = None, outside: float = False) -> "Mask":
        """In its simplest form: a boolean array becomes part of the region."""
        inside, region = _with_rank(inside, len(shape)), region or Region()
        if isinstance(inside, np.ndarray) and inside.size and (inside == inside.flat[0]).all():
            inside = inside[(slice(1),) * inside.ndim + (...,)]
        if inside.dtype == bool and constant_of(inside) is None:
            region &= Region(keep=~inside if outside else inside)
            inside = np.full((1,) * len(shape), not outside)
        return cls(tuple(shape), inside, Region() if constant_of(inside) == outside else region, outside)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether it keeps its structure when it is broadcast to `shape`."""
        depends_on_places = self.region.has_window or self.region.documents is not None
        return not depends_on_places or self.shape[-2:] == tuple(shape[-2:])

    def reshaped(self, shape: tuple[int, ...]) -> "Mask":
        """With the same last two axes."""
        parts = self.region.keep, self.region.documents
        keep, documents = (None if part is None else regroup(part, self.shape, shape) for part in parts)
        region = dataclasses.replace(self.region, keep=keep, documents=documents)
        return Mask(shape, regroup(self.inside, self.shape, shape), region, self.outside)

    def region_of(self, value: float) -> Region:
        """Where it has that value."""
        inside = constant_of(self.inside)
        if inside == value:
            return self.region
        rest = self.region.complement() if inside is not None and self.outside == value else None
        return rest or Region(keep=self.compact() == value)

    def compact(self) -> Part:
        """The smallest array that broadcasts to it."""
        if self.region.is_everything:
            return self.inside
        first, last, keep = self.region.first_offset, self.region.last_offset, self.region.keep
        library = self._library()
        conditions = [] if keep is None else [keep]
        if (documents := self.region.documents) is not None:
            conditions.append(documents.mT == documents)
        if self.region.has_window:
            offsets = library.arange(self.shape[-1])[None] - library.arange(self.shape[-2])[:, None]
            conditions += [] if first is None else [offsets >= first]
            conditions += [] if last is None else [offsets <= last]
        is_inside = _with_rank(_all_of(conditions), len(self.shape))
        if self.inside.dtype == bool:
            return ~is_inside if self.outside else is_inside
        return library.where(is_inside, self.inside, np.array(self.outside, self.inside.dtype))

    def dense(self) -> Part:
        return self._library().broadcast_to(self.compact(), self.shape)

    def deferred(self) -> Deferred:
        return Deferred(self.shape, self.inside.dtype, self.dense, self)

    def _library(self) -> Any:
        """A small tensor of integers or booleans stays known under `jit`, as it does for any other operator."""
        parts = self.inside, self.region.keep, self.region.documents
        is_known = not (is_symbolic(*self.shape) or any(isinstance(part, jax.Array) for part in parts))
        is_small = is_known and math.prod(self.shape[-2:]) <= _LARGEST_CONCRETE_PLANE
        return np if is_small and self.inside.dtype.kind in "biu" else jnp


def _with_rank(array: Part, rank: int) -> Part:
    return array if array.ndim >= rank else array.reshape((1,) * (rank - array.ndim) + array.shape)


def _all_of(conditions: Sequence[Part]) -> Any:
    """None if there are no conditions."""
    rank = max((condition.ndim for condition in conditions), default=0)
    aligned = [_with_rank(condition, rank) for condition in conditions]
    return functools.reduce(lambda x, y: x & y, aligned) if aligned else None


def regroup(array: Part, before: tuple[int, ...], after: tuple[int, ...]) -> Any:
    """An array that broadcasts to `before`, when that is reshaped to `after` with the same last two axes."""
    if before[:-2] == after[:-2]:
        return _with_rank(array, len(after))
    plane = (1, 1, *array.shape)[-2:]
    if math.prod(array.shape) == math.prod(plane):
        return array.reshape(*[1] * (len(after) - 2), *plane)
    return jnp.broadcast_to(array, (*before[:-2], *plane)).reshape(*after[:-2], *plane)


@operator("fusedops.attention_mask")
def attention_mask(
    values: ArrayLike, size: Sequence[int], *, first_offset: int | None = None, last_offset: int | None = None
) -> Part | Deferred:
    """`values`, broadcast against `size`, with zeros where `key - query` is not between the offsets.

    Args:
      values: True, the keys that are no padding, or a number such as minus infinity.
      size: ends with the numbers of queries and keys.
      first_offset: `1 - width` for a sliding window.
      last_offset: 0 for a causal mask.
    """
    array = values if isinstance(values, jax.Array) else np.asarray(values)
    shape = jnp.broadcast_shapes(array.shape, tuple(size))
    is_static = not (is_exporting() or is_symbolic(*shape, first_offset, last_offset))
    if is_static:  # an offset that hides no key would only keep some kernels from taking the mask
        first_offset = None if first_offset is None or first_offset <= 1 - size[-2] else first_offset
        last_offset = None if last_offset is None or last_offset >= size[-1] - 1 else last_offset
    mask = Mask.of(shape, array, Region(first_offset, last_offset))
    if not mask.fits(size):  # the window is for one query or one key, and `values` has more
        window = Mask.of(size, np.array(True), Region(first_offset, last_offset)).compact()
        mask = Mask.of(shape, array, Region(keep=_with_rank(window, len(shape))))
    return mask.deferred() if is_static else mask.dense()
