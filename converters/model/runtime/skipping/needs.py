"""Says which elements of an array matter. That may depend on a mask whose values are not known while JAX traces."""

import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
from jaxtyping import Int

Places = Int[np.ndarray, "..."]
"""Broadcasts to an array. For each element, the place in a flattened mask that decides about it, or `NEVER`."""

NEVER = -1
_MOST_TERMS = 12


class Reason(enum.Enum):
    """Stands for a mask that is true everywhere."""

    READ = enum.auto()
    MIXED = enum.auto()
    """An operator combines rows, of which only some matter afterwards."""
    POOLED = enum.auto()
    """An operator combines all rows, and no mask is known to follow."""
    UNCLEAR = enum.auto()
    """An operator that there is no rule for may read them."""


class Term:
    """The elements that `mask` selects. Reshaping or slicing an array changes only the `places`."""

    def __init__(self, mask: Hashable, places: Places) -> None:
        for axis in range(places.ndim):  # the fewer places, the more terms are equal
            first = places[(slice(None),) * axis + (slice(1),)]
            places = first if (places == first).all() else places
        self.mask, self.places = mask, places.astype(np.int32)
        self._key = mask, self.places.shape, self.places.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self._key == other._key

    @classmethod
    def of_mask(cls, mask: Hashable, shape: Sequence[int]) -> "Term":
        return cls(mask, np.arange(np.prod(shape, dtype=int)).reshape(shape))

    @property
    def is_static(self) -> bool:
        return isinstance(self.mask, Reason)

    @property
    def is_everything(self) -> bool:
        return self.is_static and self.places.size == 1


Need = frozenset[Term]
"""An element matters if any of the terms selects it."""

NOTHING: Need = frozenset()


@functools.cache
def everything(rank: int, reason: Reason = Reason.READ) -> Need:
    return frozenset({Term(reason, np.zeros((1,) * rank, int))})


def is_everything(need: Need) -> bool:
    return any(term.is_everything for term in need)


def union(terms: Iterable[Term]) -> Need:
    static: dict[Hashable, Term] = {}
    dynamic = set[Term]()
    for term in terms:
        if not (term.places != NEVER).any():
            continue
        if not term.is_static:
            dynamic.add(term)
        elif (other := static.setdefault(term.mask, term)) != term:
            static[term.mask] = Term(term.mask, np.maximum(term.places, other.places))
    if len(dynamic) > _MOST_TERMS:  # each layer shifts the rows a little further
        return everything(dynamic.pop().places.ndim, Reason.MIXED)
    return frozenset({*dynamic, *static.values()})


def moved(need: Need, move: Callable[[Places], Places]) -> Need:
    """For an operator that only rearranges. `move` takes places in its result to those in its operand."""
    return union(Term(term.mask, move(term.places)) for term in need)


def is_uniform(places: Places, axes: Iterable[int]) -> bool:
    """Whether one place of the mask decides about all elements along these axes."""
    chosen = places.max(tuple(axes), keepdims=True)
    return bool(((places == chosen) | (places == NEVER)).all())


def any_along(need: Need, axes: Iterable[int], otherwise: Reason = Reason.MIXED) -> Need:
    """An element matters if any along these axes does. They get size 1."""
    axes = tuple(axes)

    def reduced(term: Term) -> Term:
        places = term.places.max(axes, keepdims=True)
        return Term(term.mask, places) if is_uniform(term.places, axes) else Term(otherwise, np.minimum(places, 0))

    return union(map(reduced, need))


def rows_of(need: Need) -> Need:
    """For an operator that treats each row alone, but reads all of it."""
    return any_along(need, [-1], Reason.READ)
