"""Pairs up the outputs and the constants of a live module's two captures, before they are merged."""

from collections.abc import Iterable, Mapping

import numpy as np

from converters.common.caveats import Caveat
from converters.graph.nodes import Argument, Ref
from converters.graph.units import Shape, Tensor, constant

OTHER_OUTPUTS = (
    "in training it returns other outputs than in eval mode, but the converted model always returns those of eval "
    "mode. To train on the others, convert a wrapper that returns them, or your loss, in both modes."
)

Outputs = Mapping[tuple, Argument]
"""By the keys that lead to each in the nest that the model returns."""


class TrainingFailure(Exception):
    """The training behaviour of the module at `path` cannot be captured. `path` is None if no module is to blame."""

    def __init__(self, reason: str, path: str | None) -> None:
        super().__init__(reason)
        self.path = path

    def caveat(self, paths: tuple[str, ...]) -> Caveat:
        text = (
            f"in training {self}. The converted module therefore always runs its eval-mode code, though dropout and "
            "batch norm still follow `train()`. Do the missing step in JAX, outside the model or in a layer that "
            "replaces this one."
        )
        return Caveat(paths, text)


def training_constant(name: str, array: np.ndarray, in_eval: Iterable[Argument]) -> Argument:
    """Each capture numbers the constants as it meets them, so only their values tell which is which."""
    for known in in_eval:
        is_constant = isinstance(known, Tensor) and known.kind == "constant"
        if is_constant and known.array.dtype == array.dtype and np.array_equal(known.array, array, equal_nan=True):
            return known
    return constant(name, array)


def output_candidates(
    evaluated: Outputs, trained: Outputs, eval_shapes: Mapping[str, Shape], training_shapes: Mapping[str, Shape]
) -> dict[tuple, list[Argument]]:
    """For each output of eval mode, those of training that may stand for it."""
    found = {}
    for place, wanted in evaluated.items():
        is_named = place and isinstance(place[-1], str)
        if place in trained and (is_named or evaluated.keys() == trained.keys()):
            found[place] = [trained[place]]
        elif not isinstance(wanted, Ref):
            found[place] = [wanted]
        else:
            shape, tensors = eval_shapes.get(wanted.name, ()), (y for y in trained.values() if isinstance(y, Ref))
            found[place] = [y for y in tensors if _may_be_equal(shape, training_shapes.get(y.name, ()))]
    if not all(found.values()):
        raise TrainingFailure("its outputs have nothing in common with those of eval mode", "")
    return found


def _may_be_equal(first: Shape, second: Shape) -> bool:
    sizes = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int))
