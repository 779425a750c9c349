"""The call with which a recurrent layer is exported when there are no example inputs."""

from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array

from fusedops.recurrent import LSTM, Recurrent


class RecurrentCall(nnx.Module):
    """Gives a layer's inputs and results the names that they have in the file."""

    def __init__(self, layer: Recurrent) -> None:
        self.layer = layer

    def __call__(
        self, x: Array, lengths: Array | None = None, h0: Array | None = None, c0: Array | None = None
    ) -> dict[str, Any]:
        y, final = self.layer(x, h0 if c0 is None else (h0, c0), lengths=lengths)
        return {"y": y, "h": final[0], "c": final[1]} if isinstance(self.layer, LSTM) else {"y": y, "h": final}


def example_inputs(layer: Recurrent, *, lengths: bool, state: bool) -> dict[str, np.ndarray]:
    # Axes of one size are taken to belong together, so the batch and the steps get sizes that no other axis has.
    rng, cells, output_size = np.random.default_rng(0), len(layer.cells), layer.proj_size or layer.hidden_size
    batch, steps, *_ = (
        size for size in range(3, 9) if size not in (cells, layer.input_size, output_size, layer.hidden_size)
    )
    leading = (batch, steps) if layer.batch_first else (steps, batch)

    inputs = {"x": rng.standard_normal((*leading, layer.input_size), np.float32)}
    if lengths:
        inputs["lengths"] = np.linspace(0, steps, batch).astype(np.int32)
    if state:
        inputs["h0"] = rng.standard_normal((cells, batch, output_size), np.float32)
    if state and isinstance(layer, LSTM):
        inputs["c0"] = rng.standard_normal((cells, batch, layer.hidden_size), np.float32)
    return inputs
