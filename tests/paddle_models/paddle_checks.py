"""Runs a converted model as a user would, and compares it with Paddle."""

import json
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from fusedops import Ragged

DATA = Path(__file__).parents[1] / "data"


def run(model, *inputs):
    return jax.jit(lambda model, *inputs: model(*inputs))(model, *inputs)


def outputs_of(result):
    return jax.tree.leaves(result, is_leaf=lambda leaf: isinstance(leaf, Ragged))


def assert_matches(result, expected, atol=1e-5, rtol=0.0):
    """Each expected output is an array, or the rows and the offsets of a LoD tensor."""
    for index, (actual, wanted) in enumerate(zip(outputs_of(result), expected, strict=True)):
        if isinstance(wanted, tuple):
            (actual, offsets), (wanted, wanted_offsets) = actual.to_lod(), wanted
            assert offsets.tolist() == list(wanted_offsets)
        wanted = wanted.astype(jax.dtypes.canonicalize_dtype(wanted.dtype))
        np.testing.assert_allclose(np.asarray(actual), wanted, rtol, atol, err_msg=f"output {index}", strict=True)


def with_junk(rows, offsets):
    """A `Ragged` whose padding would spoil any result that it reached."""
    ragged = Ragged.from_lod(rows, offsets, pad_to=int(max(np.diff(offsets))) + 2)
    values = np.array(ragged.values)
    values[~np.asarray(ragged.mask)] = np.nan if values.dtype.kind == "f" else 10**6
    return Ragged(values, ragged.lengths)


def read_case(folder):
    """The file to open, the inputs, and the outputs that Paddle computed."""
    case, io = json.loads((folder / "case.json").read_text()), dict(np.load(folder / "io.npz"))
    offsets = {key[4:]: value for key, value in io.items() if key.startswith("lod.")} | case.get("lod", {})
    inputs = [
        with_junk(io[f"in.{name}"], offsets[name]) if name in offsets else io[f"in.{name}"] for name in case["feeds"]
    ]
    outputs = [io[f"out.{index}"] for index in range(sum(key.startswith("out.") for key in io))]
    if "ragged_outputs" in case:
        lods = [offsets.get(f"out.{index}") for index in range(len(outputs))]
    else:  # each has the offsets of the one input, if that has any
        lods = [offsets.get(case["feeds"][0])] * len(outputs)
    return (
        folder / case["entry"],
        inputs,
        [rows if lod is None else (rows, lod) for rows, lod in zip(outputs, lods, strict=True)],
    )


def loss_of(result):
    arrays = [
        x.values * x.mask.reshape(*x.mask.shape, *[1] * (x.values.ndim - 2)) if isinstance(x, Ragged) else x
        for x in outputs_of(result)
    ]
    return sum((array**2).sum() for array in arrays if array.dtype.kind == "f")


def outputs_and_gradients(model, *inputs):
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, rest, *inputs):
        result = nnx.merge(graph, params, rest, copy=True)(*inputs)
        return loss_of(result), result

    gradients, result = jax.jit(jax.grad(loss, has_aux=True))(params, rest, *inputs)
    return result, gradients


def modules(model, kind):
    return [module for _, module in nnx.iter_graph(model) if isinstance(module, kind)]
