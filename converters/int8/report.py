"""`rounding_errors`: which layers suffer most from int8."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from converters.int8.layers import Rounded
from converters.int8.measuring import as_list, measure, real_values
from converters.int8.results import remove_rounding
from converters.model.display.tables import Tabular
from converters.model.module import Model


class RoundingErrors(Tabular, dict[str, float]):
    def _table(self) -> tuple[str, list[tuple[str, str]]]:
        rows = [(path, f"{error:.2%}") for path, error in self.items()]
        return "Rounding error of each layer alone, relative to its output", [("Layer", "Error"), *rows]


def rounding_errors(model: Model, batches: Iterable[Any]) -> RoundingErrors:
    """Measures the error that quantisation causes in each layer, so that you can find the layers to exclude.

    Each layer gets the inputs that it has in the floating-point model, so errors from earlier layers do not count.

    Args:
      model: a model from `quantize`.
      batches: a few typical inputs, as for `quantize`.

    Returns:
      A dict from each quantised layer's path to its relative root mean square error, with the worst layer first. It
      prints as a table.

    Examples:
      >>> import torch
      >>> model = converters.load_model(torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 8))))
      >>> batches = [np.ones((3, 4), np.float32)]
      >>> errors = converters.rounding_errors(converters.quantize(model, batches), batches)
      >>> errors["0"] < 0.05
      True
    """
    squares = collections.defaultdict[str, list[Array]](list)

    def compare(path: str, layer: Rounded, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        results = layer.call_in_float(*args, **kwargs), call(*args, **kwargs)
        exact, rounded = (
            real_values(y[0] if isinstance(y, tuple) else y, layer, kwargs.get("lengths")) for y in results
        )
        jax.debug.callback(squares[path].append, jnp.stack([jnp.square(y).sum() for y in (rounded - exact, exact)]))
        return results[0]

    model = nnx.clone(model)
    remove_rounding(model)
    measure(model, as_list(batches), Rounded, compare, "Measuring")
    totals = {path: np.sum(sums, 0, float) for path, sums in squares.items() if sums}
    errors = {path: math.sqrt(error / total) if total else 0.0 for path, (error, total) in totals.items()}
    return RoundingErrors(sorted(errors.items(), key=lambda item: -item[1]))
