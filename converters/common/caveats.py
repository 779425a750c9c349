"""The ways in which a converted model differs from its source. Each is a warning, and stays on the model."""

import collections
from collections.abc import Collection, Iterable
from typing import NamedTuple

from converters.common.errors import printable

_MOST_NAMES = 4


class Caveat(NamedTuple):
    layers: tuple[str, ...]
    """The paths of the layers or tensors that it is about. The model's own is empty."""
    text: str
    """What differs, and the way out."""

    def __str__(self) -> str:
        return printable(f"{listed([f'`{path}`' if path else 'The model' for path in self.layers])}: {self.text}")


def listed(names: Collection[str]) -> str:
    """The first few, for a message."""
    shown = ", ".join(list(names)[:_MOST_NAMES])
    return shown if len(names) <= _MOST_NAMES else f"{shown} and {len(names) - _MOST_NAMES} more"


def grouped(caveats: Iterable[Caveat]) -> tuple[Caveat, ...]:
    """One for each text, so that twelve equal blocks give one warning."""
    layers = collections.defaultdict[str, dict[str, None]](dict)
    for caveat in caveats:
        layers[caveat.text] |= dict.fromkeys(caveat.layers)
    return tuple(Caveat(tuple(paths), text) for text, paths in layers.items())
