"""`rounding_errors`: which layers suffer most from int8."""

import collections
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from flax import nnx

from converters.int8.calibration import real_values, watch
from converters.int8.layers import Rounded
from converters.layouts import walk
from converters.model import Model
from converters.tables import Tabular


class RoundingErrors(Tabular, dict[str, float]):
    def _table(self) -> tuple[str, list[tuple[str, str]]]:
        rows = [(path, f"{error:.2%}") for path, error in self.items()]
        return "Rounding error of each layer alone, relative to its output", [("Layer", "Error"), *rows]


def rounding_errors(model: Model, batches: Iterable[Any]) -> RoundingErrors:
    """Measures what rounding does to each layer of a model from `quantize`, given the float model's inputs to it.

    Args:
      model: from `quantize`.
      batches: as for `quantize`.

    Returns:
      A dict from each rounded layer's path to the root mean square of its error over that of its output, worst first.
      It prints as a table.
    """
    model = nnx.clone(model)
    model.eval()
    paths = {id(layer): prefix[:-1] for prefix, layer in walk(model) if isinstance(layer, Rounded)}
    if not paths:
        raise ValueError("`model` rounds nothing. Pass the result of `quantize`.")
    squares = collections.defaultdict[str, np.ndarray](lambda: np.zeros(2))

    def compare(layer: Rounded, *args: Any, **kwargs: Any) -> Any:
        results = layer.call_in_float(*args, **kwargs), layer.call_rounded(*args, **kwargs)
        exact, rounded = (real_values(y[0] if isinstance(y, tuple) else y, layer, kwargs) for y in results)
        squares[paths[id(layer)]] += [np.square(part, dtype=float).sum() for part in (rounded - exact, exact)]
        return results[0]

    watch(model, batches, compare, "Measuring")
    errors = {path: math.sqrt(error / total) if total else 0.0 for path, (error, total) in squares.items()}
    return RoundingErrors(sorted(errors.items(), key=lambda item: -item[1]))
