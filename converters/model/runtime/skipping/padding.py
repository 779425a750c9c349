"""`skip_padding`: finds the positions of the results that are padding, and refuses a model that mixes them in."""

import collections
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from converters.common.errors import ConversionError
from converters.model.runtime.skipping.analysis import Findings
from converters.model.runtime.skipping.needs import NEVER, Need, Places, Reason, Term, everything, union


class Positions(NamedTuple):
    """Stands for the mask of one result, until the analysis has shown which mask that is."""

    result: int
    size: int


def need_of_result(number: int, shape: tuple[int, ...]) -> Need:
    """A result with two axes may have a number for each token. With more, the last has the features."""
    if len(shape) < 2 or 0 in shape or shape[1:] == (1,):
        return everything(len(shape))
    positions = shape if len(shape) == 2 else (*shape[:-1], 1)
    return frozenset({Term.of_mask(Positions(number, int(np.prod(positions))), positions)})


class Padding:
    """A result's position is padding if it comes from a row that attention hides as a key."""

    def __init__(self, findings: Findings) -> None:
        self._masks: dict[Hashable, tuple[Hashable, Places]] = {}
        for need in findings.meetings:
            for keys in (term for term in need if term.mask in findings.key_masks):
                for term in need:
                    self._match(term, keys)

    def _match(self, term: Term, keys: Term) -> None:
        if not isinstance(term.mask, Positions) or term.places.shape != keys.places.shape:
            return
        is_own = term.places != NEVER
        if np.array_equal(np.sort(term.places[is_own]), np.arange(term.mask.size)) and NEVER not in keys.places:
            places = np.full(term.mask.size + 1, NEVER)  # the last is for `NEVER` itself
            places[term.places[is_own]] = keys.places[is_own]
            self._masks[term.mask] = keys.mask, places

    def resolved(self, need: Need) -> Need:
        """With the true masks in place of `Positions`."""

        def resolve(term: Term) -> Term:
            if not isinstance(term.mask, Positions):
                return term
            if term.mask not in self._masks:
                return Term(Reason.UNCLEAR, np.minimum(term.places, 0))
            mask, places = self._masks[term.mask]
            return Term(mask, places[term.places])

        return union(map(resolve, need))


def check(findings: Findings) -> None:
    """The results are right in any case. This refuses a model for which the option could do nothing."""
    if findings.key_masks and (findings.mixes_inputs or any(_mixes(need, findings) for need in findings.meetings)):
        raise ConversionError(
            "`skip_padding=True` is not possible for this model: it mixes the padded positions into its other results, "
            "as a convolution, a recurrence or a mean over all tokens does. Convert it without that option."
        )
    if findings.has_kernels and not findings.reads_masks:
        raise ConversionError(
            "`skip_padding=True` needs attention with a padding mask, to tell the padding from the real positions. "
            "This model has none, or its example inputs leave the mask out. Convert it without that option."
        )


def _mixes(need: Need, findings: Findings) -> bool:
    """Whether a row of tokens is needed even if it is padding, or is needed because a neighbour is not."""
    if not any(term.mask in findings.key_masks for term in need):
        return False
    if any(term.is_everything and term.mask in (Reason.MIXED, Reason.POOLED) for term in need):
        return True
    uses = collections.defaultdict[Hashable, list[Places]](list)
    for term in need:
        if term.mask in findings.key_masks or isinstance(term.mask, Positions):
            uses[term.mask].append(term.places)
    return any(_disagree(first, other) for first, *others in uses.values() for other in others)


def _disagree(first: Places, second: Places) -> bool:
    return bool(((first != second) & (first != NEVER) & (second != NEVER)).any())
