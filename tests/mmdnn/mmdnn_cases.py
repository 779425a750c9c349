"""The programs in `data/mmdnn`, with the inputs and the outputs of Paddle-Lite's x86 kernels."""

import collections
import json
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from fusedops import Ragged, mmdnn

CASES = Path(__file__).parents[1] / "data" / "mmdnn"
UNFUSED, FUSED = 1e-5, 5e-4
"""Absolute tolerances. The second allows for weights rounded to int16."""


def describe(name):
    return json.loads((CASES / name / "case.json").read_text())


def is_ragged(value):
    return isinstance(value, Ragged)


def with_junk(x):
    """`x` with padding that would spoil any result which it reached."""
    values = np.array(x.values)
    values[~np.asarray(x.mask)] = np.nan if values.dtype.kind == "f" else 10**6
    return Ragged(values, x.lengths)


def read(name):
    """The inputs, and for each output its rows and, if it is ragged, their offsets."""
    case, io = describe(name), np.load(CASES / name / "io.npz")

    def feed(key):
        if f"{key}.lod" not in io:
            return io[key]
        offsets = io[f"{key}.lod"]
        return with_junk(Ragged.from_lod(io[key], offsets, pad_to=int(np.diff(offsets).max()) + 2))

    outputs = [(io[f"out.{index}"], io.get(f"in.{rows}.lod")) for index, rows in enumerate(case["output_rows"])]
    return [feed(f"in.{name}") for name in case["feeds"]], outputs


_compiled = {}


def run(model, *inputs):
    """Under `jit`. Models that trace to the same program, as most twins do, share one compilation."""
    leaves, structure = jax.tree.flatten((model, inputs))

    def call(leaves):
        model, inputs = jax.tree.unflatten(structure, leaves)
        return model(*inputs)

    lowered = jax.jit(call, keep_unused=True).lower(leaves)
    if (text := lowered.as_text()) not in _compiled:
        _compiled[text] = lowered.compile()
    return _compiled[text](leaves)


def assert_matches(result, expected, tolerance):
    for index, (actual, (rows, offsets)) in enumerate(zip(jax.tree.leaves(result, is_ragged), expected, strict=True)):
        if is_ragged(actual):
            assert offsets is None or np.array_equal(actual.lengths, np.diff(offsets))
            actual = np.asarray(actual.values)[np.arange(actual.values.shape[1]) < np.asarray(actual.lengths)[:, None]]
        else:
            assert offsets is None
        np.testing.assert_allclose(actual, rows, 0, tolerance, False, f"output {index}", strict=True)


def blocks(model):
    """The outermost modules of `fusedops.mmdnn`, by their paths."""
    kinds = tuple(kind for kind in vars(mmdnn).values() if isinstance(kind, type))
    found = {path: module for path, module in nnx.iter_modules(model) if isinstance(module, kinds)}
    return {path: module for path, module in found.items() if path[:-1] not in found}


def census(model):
    return collections.Counter(type(module).__name__ for module in blocks(model).values())
